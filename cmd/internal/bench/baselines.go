package bench

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/worker/plan"
)

// systemPath leaves out version managers, whose shims would slow the baseline.
const systemPath = "/usr/bin:/bin:/usr/local/bin"

// launcher gives the command that runs a step on the files in dir.
type launcher func(ctx context.Context, made plan.Plan, step plan.Step, dir string) (*exec.Cmd, error)

func (s *stack) plan(program Program) (plan.Plan, error) {
	program.Job.Runtime = s.Runtime
	return plan.Make(program.Job, plan.Offer{Policy: plan.DefaultPolicy(), Runtimes: []string{s.Runtime}, DefaultRuntime: s.Runtime})
}

// withoutSandpit times the same steps without Sandpit. Writing the files is not timed, and no limit is set: both favour the baseline.
func (s *stack) withoutSandpit(work workload, launch launcher) trial {
	return s.inFolder(s.programsDir(), work, launch)
}

// inFolder gives each program a folder of its own under parent.
func (s *stack) inFolder(parent string, work workload, launch launcher) trial {
	return func(ctx context.Context, number int) (ms float64, err error) {
		program := work(number)
		made, err := s.plan(program)
		if err != nil {
			return 0, err
		}
		dir, err := writeFiles(parent, made.Files)
		if err != nil {
			return 0, err
		}
		defer os.RemoveAll(dir)
		var stdout string
		for _, step := range made.Steps {
			command, err := launch(ctx, made, step, dir)
			if err != nil {
				return 0, err
			}
			if len(step.Stdin) > 0 {
				command.Stdin = bytes.NewReader(step.Stdin)
			}
			began := time.Now()
			if stdout, err = output(command); err != nil && !step.ContinueOnFailure {
				return 0, err
			}
			ms += millisecondsSince(began)
		}
		return ms, program.check(stdout)
	}
}

func (s *stack) programsDir() string { return filepath.Join(s.dir, "programs") }

func writeFiles(parent string, files []runtimes.File) (dir string, err error) {
	if err := os.MkdirAll(parent, 0o755); err != nil {
		return "", err
	}
	if dir, err = os.MkdirTemp(parent, ""); err != nil {
		return "", err
	}
	for _, file := range files {
		path := filepath.Join(dir, file.Path)
		err = errors.Join(err, os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, file.Content, 0o755))
	}
	return dir, err
}

// noSandbox runs the host's own tools.
func noSandbox(ctx context.Context, _ plan.Plan, step plan.Step, dir string) (*exec.Cmd, error) {
	program := step.Argv[0]
	for _, folder := range filepath.SplitList(systemPath) {
		if found, err := exec.LookPath(filepath.Join(folder, program)); err == nil && !strings.Contains(program, "/") {
			program = found
		}
	}
	if !strings.Contains(program, "/") {
		return nil, fmt.Errorf("this host has no %s", program)
	}
	command := exec.CommandContext(ctx, program, step.Argv[1:]...)
	command.Dir, command.Env = dir, append([]string{"PATH=" + systemPath, "LANG=C.UTF-8", "HOME=" + dir}, step.Env...)
	return command, nil
}

// docker gives a command for the daemon that Sandpit uses.
func (s *stack) docker(ctx context.Context, args ...string) *exec.Cmd {
	if s.Docker.Host != "" {
		args = append([]string{"--host", s.Docker.Host}, args...)
	}
	return exec.CommandContext(ctx, "docker", args...)
}

func (s *stack) dockerStep(ctx context.Context, before []string, target string, step plan.Step) *exec.Cmd {
	if len(step.Stdin) > 0 {
		before = append(before, "-i")
	}
	for _, entry := range step.Env {
		before = append(before, "-e", entry)
	}
	// The command is not cancelled with ctx, as a killed client would leave its container behind.
	return s.docker(context.WithoutCancel(ctx), slices.Concat(before, []string{target}, step.Argv)...)
}

func (s *stack) dockerOptions() []string {
	options := []string{"run", "--rm", "--network", "none", "--user", fmt.Sprint(os.Geteuid())}
	if s.Runtime == runtimes.GVisor {
		options = append(options, "--runtime", "runsc")
	}
	return options
}

func (s *stack) dockerRun(ctx context.Context, made plan.Plan, step plan.Step, dir string) (*exec.Cmd, error) {
	return s.dockerStep(ctx, append(s.dockerOptions(), "-v", dir+":/workspace", "-w", "/workspace"), made.Image, step), nil
}

// dockerExec starts a container that ends when its input is closed, so it cannot outlive the benchmark.
func (s *stack) dockerExec(ctx context.Context, work workload) (launch launcher, stop func(), err error) {
	made, err := s.plan(work(0))
	if err != nil {
		return nil, nil, err
	}
	if err := os.MkdirAll(s.programsDir(), 0o755); err != nil {
		return nil, nil, err
	}
	name := filepath.Base(s.dir)
	container := s.docker(context.WithoutCancel(ctx), append(s.dockerOptions(), "-i", "--name", name, "-v", s.programsDir()+":/programs", made.Image, "cat")...)
	input, inputErr := container.StdinPipe()
	echo, echoErr := container.StdoutPipe()
	if err := errors.Join(inputErr, echoErr, container.Start()); err != nil {
		return nil, nil, err
	}
	stop = func() { _, _ = input.Close(), container.Wait() }
	if _, err = input.Write([]byte{'\n'}); err == nil {
		_, err = echo.Read(make([]byte, 1))
	}
	if err != nil || ctx.Err() != nil {
		stop()
		return nil, nil, fmt.Errorf("no container started: %w", errors.Join(err, ctx.Err()))
	}
	return func(ctx context.Context, other plan.Plan, step plan.Step, dir string) (*exec.Cmd, error) {
		if other.Image != made.Image {
			return nil, errors.New("the jobs need more than one image")
		}
		return s.dockerStep(ctx, []string{"exec", "-w", "/programs/" + filepath.Base(dir)}, name, step), nil
	}, stop, nil
}

// goJudge times a program of one step on criyle/go-judge, with the same limits on memory and processes.
func (s *stack) goJudge(work workload) trial {
	return func(ctx context.Context, number int) (float64, error) {
		program := work(number)
		made, err := s.plan(program)
		if err != nil {
			return 0, err
		}
		if len(made.Steps) > 1 {
			return 0, errors.New("only jobs of one step are sent to it")
		}
		step, files := made.Steps[0], map[string]any{}
		for _, file := range made.Files {
			files[file.Path] = map[string]string{"content": string(file.Content)}
		}
		body, err := json.Marshal(map[string]any{"cmd": []any{map[string]any{
			"args": step.Argv, "env": append([]string{"PATH=" + systemPath}, step.Env...), "copyIn": files,
			"files": []map[string]any{
				{"content": string(step.Stdin)}, {"name": "stdout", "max": step.Limits.OutputBytes}, {"name": "stderr", "max": step.Limits.OutputBytes},
			},
			"cpuLimit": int64(step.Limits.TimeoutS * 1e9), "memoryLimit": step.Limits.MemoryMB << 20, "procLimit": step.Limits.Pids,
		}}})
		if err != nil {
			return 0, err
		}
		began := time.Now()
		answer, err := send(ctx, http.MethodPost, strings.TrimSuffix(s.GoJudge, "/")+"/run", body, http.Header{"Content-Type": {"application/json"}})
		ms := millisecondsSince(began)
		if err != nil {
			return 0, err
		}
		var results []struct {
			Status string
			Files  map[string]string
		}
		if json.Unmarshal(answer, &results) != nil || len(results) != 1 || results[0].Status != "Accepted" {
			return 0, fmt.Errorf("it answered %.200s", answer)
		}
		return ms, program.check(results[0].Files["stdout"])
	}
}

// baseline is something to compare Sandpit with.
type baseline struct {
	name string
	try  trial
	// slow marks one that takes hundreds of milliseconds, and so gets fewer tries.
	slow bool
}

// The baselines' names.
const (
	noSandboxName = "no sandbox"
	dockerRun     = "docker run"
	dockerExec    = "docker exec"
	runscRun      = "runsc run"
	goJudge       = "go-judge"
)

// eachBaseline measures the baselines in turn. One that fails is noted and left out.
func (s *stack) eachBaseline(ctx context.Context, work workload, label string, measure func(baseline) error) {
	run := func(b baseline) {
		if err := measure(b); err != nil {
			s.omit(label+b.name, err)
		}
	}
	if len(s.Jobs) == 0 || s.TrustJobs {
		run(baseline{noSandboxName, s.withoutSandpit(work, noSandbox), false})
	} else {
		s.omit(label+noSandboxName, "that would run your jobs on this host; --unsafe-native allows it")
	}
	run(baseline{dockerRun, s.withoutSandpit(work, s.dockerRun), true})
	prepared := func(name string, prepare func(context.Context, workload) (launcher, func(), error)) {
		launch, stop, err := prepare(ctx, work)
		if err != nil {
			s.omit(label+name, err)
			return
		}
		defer stop()
		run(baseline{name, s.withoutSandpit(work, launch), true})
	}
	prepared(dockerExec, s.dockerExec)
	if s.Runtime == runtimes.GVisor {
		prepared(runscRun, s.runscRun)
	}
	if s.GoJudge != "" {
		run(baseline{goJudge, s.goJudge(work), false})
	}
}
