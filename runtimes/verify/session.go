package verify

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/client"
	"github.com/sandpit-run/sandpit/runtimes/verify/probe"
)

const (
	programName = "sandpit-probe"
	// probeTimeout only ends a probe that hangs. It has room for an emulated machine on a busy host.
	probeTimeout   = 2 * time.Minute
	cleanUpTimeout = 30 * time.Second
	findingsBytes  = 16 << 10
)

// session is a sandbox with the probe program in its workspace.
type session struct {
	*verifier
	sandbox runtimes.Sandbox
}

// trial runs one or more probes, and records their results.
type trial func(ctx context.Context, s session) error

// spec is generous with memory and CPU. Their probes get sandboxes of their own, so that no other meets those limits.
func (v *verifier) spec() runtimes.Spec {
	spec := runtimes.Spec{
		Image: v.Image, Mounts: v.Mounts,
		Size: runtimes.Size{
			MemoryMB: 256, CPUs: 1, Pids: processLimit, DiskMB: diskLimitMB,
			CarryMB: runtimes.CarryClass(int64(len(v.program))),
		},
	}
	if v.prefix == asRoot {
		spec.User, spec.Storage.WritableRoot = "root", true
	}
	return spec
}

// either picks the action for whom the programs run as.
func (v *verifier) either(plain, root string) string {
	if v.prefix == asRoot {
		return root
	}
	return plain
}

// inSandbox gives a sandbox its size in the way that a job's gets it, so that those are the limits that are tried.
func (v *verifier) inSandbox(ctx context.Context, spec runtimes.Spec, trials ...trial) (err error) {
	asked := spec
	resizing, resizes := v.Runtime.(runtimes.Resizing)
	if resizes {
		spec = resizing.Generalize(spec)
	}
	sandbox, err := v.Runtime.Start(ctx, spec)
	if err != nil {
		return err
	}
	defer func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanUpTimeout)
		defer cancel()
		err = errors.Join(err, sandbox.Destroy(ctx))
	}()
	if resizes {
		err := sandbox.Resize(ctx, asked.Size)
		if errors.Is(err, runtimes.ErrFixedSize) && resizing.Generalize(asked).Size != spec.Size {
			// The runtime has just found that this host refuses cells.
			return v.inSandbox(ctx, asked, trials...)
		} else if err != nil {
			return fmt.Errorf("give a sandbox its size: %w", err)
		}
	}
	s := session{v, sandbox}
	if err := s.load(ctx); err != nil {
		return err
	}
	for _, try := range trials {
		if err := try(ctx, s); err != nil {
			return err
		}
	}
	return nil
}

func (s session) load(ctx context.Context) error {
	return s.sandbox.Load(ctx, runtimes.Load{Files: []runtimes.File{{Path: programName, Content: s.program, Executable: true}}})
}

func command(action string, args ...any) runtimes.Exec {
	argv := []string{"./" + programName, probe.Command, action}
	for _, arg := range args {
		argv = append(argv, fmt.Sprint(arg))
	}
	return runtimes.Exec{Argv: argv, Timeout: probeTimeout, OutputBytes: findingsBytes}
}

// output runs an action that must end by itself, and succeed.
func (s session) output(ctx context.Context, action string, args ...any) (string, error) {
	outcome, err := s.sandbox.Exec(ctx, command(action, args...))
	if err == nil && !succeeded(outcome) {
		err = fmt.Errorf("the probe %q %s", action, describeExit(outcome))
	}
	return string(outcome.Stdout.Data), err
}

func (s session) count(ctx context.Context, action string, most int) (int, error) {
	output, err := s.output(ctx, action, most)
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(strings.TrimSpace(output))
}

// findings runs an action that judges for itself, and gives its results by name.
func (s session) findings(ctx context.Context, action string, args ...any) (map[string]Result, error) {
	output, err := s.output(ctx, action, args...)
	results := map[string]Result{}
	for line := range strings.Lines(output) {
		if fields := strings.SplitN(strings.TrimSpace(line), "\t", 3); len(fields) == 3 {
			results[fields[0]] = Result{Passed: fields[1] == probe.Held, Seen: client.Printable(fields[2])}
		}
	}
	return results, err
}

// recordFinding records a finding. One that is missing has not passed.
func (s session) recordFinding(name string, finding Result) {
	if finding.Seen == "" {
		finding = Result{Seen: "the probe gave no answer"}
	}
	s.results[s.prefix+name] = finding
}

func (s session) record(name string, passed bool, format string, args ...any) {
	s.results[s.prefix+name] = Result{Passed: passed, Seen: fmt.Sprintf(format, args...)}
}

func succeeded(outcome runtimes.Outcome) bool {
	return outcome.ExitCode == 0 && outcome.Signal == "" && !outcome.SandboxEnded
}

func describeExit(outcome runtimes.Outcome) string {
	how := fmt.Sprint("exited with code ", outcome.ExitCode)
	if outcome.Signal != "" {
		how = "ended on " + outcome.Signal
	}
	if outcome.Limit != "" {
		how += " at its " + string(outcome.Limit) + " limit"
	}
	if firstLine, _, _ := strings.Cut(string(outcome.Stderr.Data), "\n"); firstLine != "" {
		how += ": " + client.Printable(firstLine)
	}
	return how
}
