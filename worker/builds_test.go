package worker_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/rig"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/worker"
	"github.com/sandpit-run/sandpit/worker/plan"
)

// compiling offers the language "stamped". Its build runs the code and leaves a random stamp, which its run prints before its input.
func compiling(t *testing.T) worker.Config {
	t.Helper()
	config := onDocker(t)
	config.Offer.Policy = plan.DefaultPolicy()
	profile := config.Offer.Profiles["bash"]
	profile.Aliases, profile.Extensions, profile.CodeIsShell = nil, nil, false
	profile.Build, profile.Run = shell("cat /proc/sys/kernel/random/uuid >stamp; . ./main.sh"), shell("cat stamp -")
	profile.BuildLimits = jobs.Limits{MemoryMB: 128, DiskMB: 64}
	config.Offer.Profiles["stamped"] = profile
	return config
}

func stamped(id, code string) jobs.Job { return jobs.Job{ID: id, Language: "stamped", Code: code} }

func TestAnIdenticalBuildRunsOnceOnAnyWorker(t *testing.T) {
	t.Parallel()
	r, config := rig.New(t), compiling(t)
	config.Slots = 2
	r.Worker(t, config)
	r.Worker(t, config)
	job := stamped("", `sleep 1; printf 'warning \xff' >&2`)
	var waits []func() jobs.Result
	for i := range 6 {
		job.Stdin = fmt.Sprint(i)
		waits = append(waits, r.Start(t, job))
	}
	stamps, compiles := map[string]bool{}, 0
	for i, wait := range waits {
		result := wait()
		want(t, result, jobs.StatusSucceeded, "", "")
		stamp, input, _ := strings.Cut(result.Stdout, "\n")
		build, run := result.Steps[0], result.Steps[1]
		if stamps[stamp] = true; !build.Cached {
			compiles++
		}
		if input != fmt.Sprint(i) || run.Cached || string(build.StderrBase64) != "warning \xff" || *build.ExitCode != 0 || build.Cached != (build.WallMS == 0) {
			t.Errorf("got %+v", result)
		}
	}
	if len(stamps) != 1 || compiles != 1 {
		t.Errorf("%d compiles gave %d stamps", compiles, len(stamps))
	}

	job.Stdin, job.Tests = "", []jobs.Test{{Stdin: "a"}}
	if tested := r.Run(t, job); !tested.Steps[0].Cached || !stamps[strings.TrimSuffix(tested.Tests[0].Stdout, "\na")] {
		t.Errorf("got %+v", tested)
	}

	job.ID, job.Tests, job.BuildOnly, job.KeepWorkspace = "kept", nil, true, true
	if kept := r.Run(t, job); !kept.Steps[0].Cached || !strings.HasPrefix(kept.Stderr, "warning") || kept.Image == "" {
		t.Errorf("got %+v", kept)
	}
	var live []byte
	must.Succeed(t, r.Broker.Follow(t.Context(), queue, "kept", 0, r.Ledger.Get, func(frame jobs.Frame) error {
		live = append(append(live, frame.Data...), frame.Base64...)
		return nil
	}))
	if string(live) != "warning \xff" {
		t.Errorf("the live output is %q", live)
	}
	if later := r.Run(t, jobs.Job{Language: "stamped", From: "kept"}); !stamps[strings.TrimSpace(later.Stdout)] || later.Steps[0].Cached {
		t.Errorf("got %+v", later)
	}
}

func TestAJobThatWaitsTakesOverACancelledBuild(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	r.Worker(t, compiling(t))
	const code = "echo building; sleep 300"
	waitFirst := r.Start(t, stamped("first", code))
	awaitOutput(t, r, "first")
	waitHeir, waitImpatient := r.Start(t, stamped("heir", code)), r.Start(t, stamped("impatient", code))
	for _, id := range []string{"heir", "impatient"} {
		testenv.Eventually(t, id+" is claimed", func() bool {
			result, _ := r.Ledger.Get(t.Context(), queue, id)
			return result.Status == jobs.StatusRunning
		})
	}
	cancel := func(id string, wait func() jobs.Result, stdout string) {
		must.Succeed(t, r.Broker.Cancel(t.Context(), queue, id))
		result := wait()
		if want(t, result, jobs.StatusCancelled, jobs.ReasonCancelled, ""); result.Stdout != stdout {
			t.Errorf("%s printed %q", id, result.Stdout)
		}
	}
	cancel("impatient", waitImpatient, "")
	cancel("first", waitFirst, "building\n")
	awaitOutput(t, r, "heir")
	cancel("heir", waitHeir, "building\n")
}

// relabelled counts a runtime's loads, and lets a test change the digest that its sandboxes show.
type relabelled struct {
	runtimes.Runtime
	version, loads atomic.Int32
}

type relabelledSandbox struct {
	runtimes.Sandbox
	runtime *relabelled
}

func (r *relabelled) Start(ctx context.Context, spec runtimes.Spec) (runtimes.Sandbox, error) {
	sandbox, err := r.Runtime.Start(ctx, spec)
	return relabelledSandbox{sandbox, r}, err
}

func (s relabelledSandbox) ImageDigest() string { return fmt.Sprint("v", s.runtime.version.Load()) }

func (s relabelledSandbox) Load(ctx context.Context, load runtimes.Load) error {
	s.runtime.loads.Add(1)
	return s.Sandbox.Load(ctx, load)
}

func TestASharedBuildNeedsNoSandboxAndFollowsItsImage(t *testing.T) {
	t.Parallel()
	r, config := rig.New(t), compiling(t)
	runtime := &relabelled{Runtime: config.Runtimes[0]}
	config.Runtimes[0] = runtime
	r.Worker(t, config)
	stamps := map[string]string{}
	for _, version := range []int32{1, 1, 2, 2, 1} {
		runtime.version.Store(version)
		runtime.loads.Store(0)
		result := r.Run(t, stamped("", ":"))
		want(t, result, jobs.StatusSucceeded, "", "")
		stamp, built := stamps[result.Image]
		if result.Image != fmt.Sprint("v", version) || result.Steps[0].Cached != built || built && result.Stdout != stamp {
			t.Fatalf("with the stamps %q: got %+v", stamps, result)
		}
		stamps[result.Image] = result.Stdout
	}
	runtime.loads.Store(0)
	if result := r.Run(t, stamped("", ":")); !result.Steps[0].Cached || runtime.loads.Load() != 1 {
		t.Errorf("%d sandboxes were loaded for %+v", runtime.loads.Load(), result)
	}
}

func TestOnlyACleanCompileIsShared(t *testing.T) {
	t.Parallel()
	r, config := rig.New(t, "other"), compiling(t)
	folder := t.TempDir()
	must.Succeed(t, os.Chmod(folder, 0o755))
	mounted := config.Offer.Profiles["stamped"]
	mounted.Mounts = []runtimes.Mount{{Source: folder, Target: "/mnt"}}
	config.Offer.Profiles["mounted"] = mounted
	config.Queues, config.PoolMemoryMB = []worker.Queue{{Name: queue}, {Name: "other"}}, 200
	config.Offer.Egress = map[string][]string{queue: {"registry.test"}}
	r.Worker(t, config)

	for name, test := range map[string]struct {
		code         string
		both, second func(*jobs.Job)
		shared       bool
	}{
		"a plain build":   {code: ":", shared: true},
		"a failure":       {code: "false"},
		"a large one":     {code: "head -c 33M /dev/zero >large"},
		"a sparse one":    {code: "truncate -s 33M sparse"},
		"another queue":   {code: ":", second: func(job *jobs.Job) { job.Queue = "other" }},
		"other input":     {code: ":", both: func(job *jobs.Job) { job.BuildOnly = true }, second: func(job *jobs.Job) { job.Stdin = "new" }},
		"a network":       {code: ":", both: func(job *jobs.Job) { job.Network = &jobs.Network{Allow: []string{"registry.test"}} }},
		"a syntax check":  {code: ":", both: func(job *jobs.Job) { job.Language, job.BuildOnly = "bash", true }},
		"a job's command": {code: ":", both: func(job *jobs.Job) { job.Command, job.Kind = mounted.Build, jobs.KindBuild }},
	} {
		job := stamped("", test.code+" # "+name)
		if test.both != nil {
			test.both(&job)
		}
		r.Run(t, job)
		if test.second != nil {
			test.second(&job)
		}
		result := r.Run(t, job)
		if (result.Status == jobs.StatusSucceeded) == (test.code == "false") || len(result.Steps) == 0 || result.Steps[0].Cached != test.shared {
			t.Errorf("%s: got %+v", name, result)
		}
	}

	for _, content := range []string{"old", "new"} {
		must.Succeed(t, os.WriteFile(filepath.Join(folder, "header"), []byte(content), 0o644))
		if result := r.Run(t, jobs.Job{Language: "mounted", Code: "cp /mnt/header stamp"}); result.Stdout != content {
			t.Errorf("with %q in the operator's folder: got %+v", content, result)
		}
	}

	for _, test := range []struct {
		code, reuse    string
		reused, cached bool
	}{{": first", "k", false, false}, {": second", "k", true, false}, {": second", "", false, false}, {": second", "k", true, true}} {
		job := stamped("", test.code)
		job.Reuse, job.BuildOnly = test.reuse, true
		result := r.Run(t, job)
		if want(t, result, jobs.StatusSucceeded, "", ""); result.Reused != test.reused || result.Steps[0].Cached != test.cached {
			t.Errorf("%+v: got %+v", test, result)
		}
	}
}
