package worker_test

import (
	"bytes"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/rig"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/docker"
	"github.com/sandpit-run/sandpit/runtimes/pool"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker"
)

const queue = jobs.DefaultQueue

func TestMain(m *testing.M) { testenv.Main(m) }

// onDocker keeps no idle sandboxes, as starting those would double the cost of a test.
func onDocker(t *testing.T) worker.Config {
	t.Helper()
	return onEngine(t, docker.Config{})
}

func onEngine(t *testing.T, config docker.Config) worker.Config {
	t.Helper()
	testenv.Image(t, "bash")
	return worker.Config{Runtimes: []runtimes.Runtime{testenv.EngineWith(t, config).Runtime(runtimes.Docker)}, PoolMemoryMB: 1}
}

// inCellsAndContainers runs a test on an engine of each kind.
func inCellsAndContainers(t *testing.T, test func(t *testing.T, config docker.Config)) {
	t.Parallel()
	for name, noCells := range map[string]bool{"cells": false, "containers": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, docker.Config{NoCells: noCells})
		})
	}
}

func working(t *testing.T) *rig.Rig {
	t.Helper()
	t.Parallel()
	r := rig.New(t)
	r.Worker(t, onDocker(t))
	return r
}

func bash(id, code string) jobs.Job { return jobs.Job{ID: id, Language: "bash", Code: code} }

func shell(line string) jobs.Command { return jobs.Command{Shell: line} }

func want(t *testing.T, got jobs.Result, status jobs.Status, reason, inMessage string) {
	t.Helper()
	if got.Status != status || got.Reason != reason || !strings.Contains(got.Message, inMessage) {
		t.Fatalf("%s: got %s (%s) %q, stderr %.300q; want %s (%s) with %q", got.ID, got.Status, got.Reason, got.Message, got.Stderr, status, reason, inMessage)
	}
}

// awaitOutput returns once the job's program has written something.
func awaitOutput(t *testing.T, r *rig.Rig, id string) {
	t.Helper()
	err := r.Broker.Follow(t.Context(), queue, id, 0, r.Ledger.Get, func(frame jobs.Frame) error {
		if frame.Type == jobs.FrameStdout {
			return io.EOF
		}
		return nil
	})
	if err == nil {
		t.Fatalf("%s ended with no output", id)
	}
}

func TestAJobRunsOnceAndItsFirstResultStands(t *testing.T) {
	r := working(t)
	job := bash("a", `cat /proc/sys/kernel/random/uuid in.txt -; echo "$WHO" >&2`)
	job.Stdin, job.Env, job.Labels = "typed", map[string]string{"WHO": "me"}, map[string]string{"run": "1"}
	job.Files = []jobs.File{{Path: "in.txt", Content: "filed "}}
	waitFirst, waitRepeat, waitOther := r.Start(t, job), r.Start(t, job), r.Start(t, bash("a", "echo other"))

	first := waitFirst()
	want(t, first, jobs.StatusSucceeded, "", "")
	if !strings.HasSuffix(first.Stdout, "\nfiled typed") || first.Stderr != "me\n" || *first.ExitCode != 0 || first.Attempts != 1 ||
		first.Runtime != runtimes.Docker || first.Image == "" || first.RunMS <= 0 || first.CPUMS <= 0 {
		t.Fatalf("got %+v", first)
	}
	want(t, waitOther(), jobs.StatusRejected, jobs.ReasonIDConflict, `"a"`)
	recorded, err := r.Broker.Get(t.Context(), queue, "a")
	must.Succeed(t, err)
	for _, again := range []jobs.Result{waitRepeat(), r.Run(t, job), recorded} {
		if again.Stdout != first.Stdout {
			t.Fatalf("got %+v after %+v", again, first)
		}
	}
	if rows, err := r.Store.History(t.Context(), store.Filter{Labels: job.Labels}); err != nil || len(rows) != 1 || rows[0].Status != jobs.StatusSucceeded {
		t.Fatalf("history has %+v, %v", rows, err)
	}
	testenv.Eventually(t, "every message is acked", func() bool {
		backlog, err := r.Broker.Backlog(t.Context(), queue)
		return err == nil && backlog == broker.Backlog{}
	})
}

func TestBadInputIsRejectedAndRecorded(t *testing.T) {
	r := working(t)
	for id, test := range map[string]struct{ body, cause string }{
		"empty":      {"", "empty"},
		"broken":     {"{\"language\x00\xff", "JSON"},
		"field":      {`{"language":"bash","code":":","limit":{}}`, "limits"},
		"language":   {`{"language":"cobol\u0000","code":":"}`, "language"},
		"range":      {`{"language":"bash","code":":","limits":{"memory_mb":99999999}}`, "memory_mb"},
		"path":       {`{"language":"bash","code":":","files":[{"path":"../x","content":""}]}`, "path"},
		"contradict": {`{"id":"other","language":"bash","code":":"}`, "subject"},
		"pointer":    {`{"object":"nothing"}`, "nothing"},
		"runtime":    {`{"language":"bash","code":":","runtime":"microvm"}`, "microvm"},
		"cache":      {`{"language":"bash","code":":","caches":["none"]}`, "caches"},
	} {
		want(t, r.StartMessage(t, broker.Message{Queue: queue, ID: id, Body: []byte(test.body)})(), jobs.StatusRejected, jobs.ReasonInvalidJob, test.cause)
		if record, err := r.Store.Record(t.Context(), queue, id); err != nil || record.Result.Status != jobs.StatusRejected || record.Result.Attempts != 0 {
			t.Errorf("%s: the row has %+v, %v", id, record.Result, err)
		}
	}
	for _, id := range []string{"a.b", "*", "é", strings.Repeat("x", 3500)} {
		_, err := r.Broker.JetStream().Publish(t.Context(), "sandpit.jobs.default."+id, []byte(`{"language":"bash","code":":"}`))
		must.Succeed(t, err)
	}
	testenv.Eventually(t, "jobs with bad ids leave the queue", func() bool {
		backlog, err := r.Broker.Backlog(t.Context(), queue)
		return err == nil && backlog == broker.Backlog{}
	})
	want(t, r.Run(t, bash("good", ":")), jobs.StatusSucceeded, "", "")
}

func TestStepsShareAWorkspaceAcrossLimits(t *testing.T) {
	r := working(t)
	result := r.Run(t, jobs.Job{Language: "bash", Stdin: "last", Limits: jobs.Limits{DiskMB: 4}, Steps: []jobs.Step{
		{Name: "make", Kind: jobs.KindBuild, Command: shell("head -c 20M /dev/zero > big; echo built")},
		{Name: "flaky", Command: shell("head -c 3M /dev/zero > more && exit 3"), ContinueOnFailure: true},
		{Name: "check", Command: shell("cat big more | wc -c; cat; kill -SEGV $$")},
	}})
	want(t, result, jobs.StatusFailed, jobs.ReasonSignal, `"check"`)
	steps := result.Steps
	if result.Stdout != "24117248\nlast" || result.ExitCode != nil || *result.Signal != "SIGSEGV" || steps[0].Stdout != "built\n" ||
		steps[0].Limits.MemoryMB != 2048 || steps[1].Limits.MemoryMB != 256 || *steps[1].ExitCode != 3 {
		t.Fatalf("got %+v", result)
	}

	result = r.Run(t, jobs.Job{Language: "bash", Steps: []jobs.Step{{Command: shell("make nothing")}, {Command: shell("echo unreached")}}})
	if want(t, result, jobs.StatusFailed, jobs.ReasonBuildFailed, "code 2"); len(result.Steps) != 1 || result.Steps[0].Rule == "" {
		t.Fatalf("got %+v", result.Steps)
	}
}

func TestLargeInputOutputAndArtifactsArriveWhole(t *testing.T) {
	r := working(t)
	input := bytes.Repeat([]byte("\x00\xff\n"), 1<<20)
	job := bash("", "head -c 900000 in; cp in out.big; echo small > out.txt; : > out.empty; exit 1")
	job.Files, job.Artifacts = []jobs.File{{Path: "in", Base64: input}}, []string{"out.*"}
	result := r.Run(t, job)
	if want(t, result, jobs.StatusFailed, jobs.ReasonExit, "code 1"); !bytes.Equal(result.StdoutBase64, input[:900000]) {
		t.Fatalf("%d bytes of output", len(result.StdoutBase64))
	}
	for path, content := range map[string][]byte{"out.big": input, "out.txt": []byte("small\n"), "out.empty": {}} {
		artifact, size, err := r.Broker.OpenArtifact(t.Context(), result, path)
		must.Succeed(t, err)
		if got, err := io.ReadAll(artifact); err != nil || !bytes.Equal(got, content) || size != int64(len(content)) {
			t.Errorf("%s: %d bytes, %v", path, len(got), err)
		}
		must.Succeed(t, artifact.Close())
	}
	if big, empty := result.Artifacts[0], result.Artifacts[1]; big.Base64 != nil || big.Object == "" || empty.Base64 == nil {
		t.Fatalf("artifacts %.100v and %v", big, empty)
	}
}

func TestARunningJobIsCancelledWithItsOutput(t *testing.T) {
	r := working(t)
	job := bash("a", "echo so far; sleep 300")
	job.Limits.TimeoutS = 300
	wait := r.Start(t, job)
	awaitOutput(t, r, "a")
	must.Succeed(t, r.Broker.Cancel(t.Context(), queue, "a"))
	result := wait()
	if want(t, result, jobs.StatusCancelled, jobs.ReasonCancelled, ""); result.Stdout != "so far\n" || result.Attempts != 1 {
		t.Fatalf("got %+v", result)
	}
}

func awaitWarm(t *testing.T, w *worker.Worker) {
	t.Helper()
	testenv.Eventually(t, "the pool is full", func() bool {
		stats := w.State().Pools
		return len(stats) > 0 && !slices.ContainsFunc(stats, func(stat pool.Stat) bool { return stat.Starting > 0 || stat.Idle < max(stat.Target, 1) })
	})
}

func TestAWarmCellTakesAJobsLimitsAndAWarmContainerServesOnlyItsOwn(t *testing.T) {
	inCellsAndContainers(t, func(t *testing.T, engine docker.Config) {
		r, config := rig.New(t), onEngine(t, engine)
		config.Warm, config.PoolMemoryMB = []string{"bash"}, 100
		w, _ := r.Worker(t, config)
		awaitWarm(t, w)
		usual := bash("usual", "cat /dev/zero >/tmp/full; wc -c </tmp/full")
		usual.Limits.TimeoutS = testenv.Patience.Seconds() / 2
		small := usual
		small.ID, small.Limits.DiskMB = "small", 2
		if got := r.Run(t, usual); !got.Warm || got.Stdout != "134217728\n" {
			t.Errorf("got %+v", got)
		}
		if got := r.Run(t, small); got.Warm == engine.NoCells || got.Stdout != "2097152\n" {
			t.Errorf("got %+v", got)
		}
	})
}

func TestPythonJobsOfEverySizeAreWarm(t *testing.T) {
	t.Parallel()
	testenv.Image(t, "python")
	r, config := rig.New(t), onDocker(t)
	config.Warm, config.PoolMemoryMB, config.Slots = []string{"python"}, 100, 1
	w, _ := r.Worker(t, config)
	// The kernel's copy of the environment shows whether the interpreter was started ahead.
	const code = "import os; print(os.cpu_count(), '.sandpit' in open('/proc/self/environ').read())"
	for _, test := range []struct {
		limits jobs.Limits
		stdout string
	}{
		{jobs.Limits{}, "1 True\n"},
		{jobs.Limits{MemoryMB: 100, CPUs: 1, Pids: 40, DiskMB: 2}, "1 True\n"},
		// Python reads the number of CPUs as it starts, so later jobs get interpreters of their own.
		{jobs.Limits{CPUs: 2}, "2 False\n"},
		{jobs.Limits{CPUs: 1.5, DiskMB: 300}, "2 True\n"},
	} {
		awaitWarm(t, w)
		test.limits.TimeoutS = testenv.Patience.Seconds() / 2
		if got := r.Run(t, jobs.Job{Language: "python", Code: code, Limits: test.limits}); !got.Warm || got.Stdout != test.stdout {
			t.Errorf("%+v: got %+v", test.limits, got)
		}
	}
}

func TestReuseStaysWithinItsQueueAndKey(t *testing.T) {
	t.Parallel()
	r, config := rig.New(t, "other"), onDocker(t)
	config.Queues, config.PoolMemoryMB = []worker.Queue{{Name: queue}, {Name: "other"}}, 200
	r.Worker(t, config)
	for _, test := range []struct {
		queue, key, code string
		reused           bool
	}{
		{queue, "k", "touch left", false},
		{queue, "k", "test ! -e left", true},
		{"other", "k", ":", false},
		{queue, "j", ":", false},
		{queue, "", ":", false},
	} {
		result := r.Run(t, jobs.Job{Queue: test.queue, Reuse: test.key, Language: "bash", Code: test.code})
		if want(t, result, jobs.StatusSucceeded, "", ""); result.Reused != test.reused {
			t.Errorf("%+v: reused is %v", test, result.Reused)
		}
	}
}
