package queue_test

import (
	"errors"
	"io"
	"io/fs"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/rig"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/worker"
)

func TestTheClientFollowsASandboxsWholeLife(t *testing.T) {
	r, ctx := rig.New(t), t.Context()
	testenv.Image(t, "bash")
	r.Worker(t, worker.Config{Runtimes: []runtimes.Runtime{testenv.Engine(t).Runtime(runtimes.Docker)}})
	client, err := queue.Connect(r.NATSURL)
	must.Succeed(t, err)
	defer client.Close()
	read := func(sandbox *queue.Sandbox, path string) string {
		file, err := sandbox.Files().Read(ctx, path)
		must.Succeed(t, err)
		defer file.Close()
		content, err := io.ReadAll(file)
		must.Succeed(t, err)
		return string(content)
	}

	labels, small := map[string]string{"agent": "a"}, jobs.Limits{MemoryMB: 128, DiskMB: 64}
	sandbox, err := client.CreateSandbox(ctx, jobs.Sandbox{Language: "bash", Labels: labels, Limits: small, TTLS: 3000, WritableRoot: new(false)})
	must.Succeed(t, err)
	_, err = sandbox.Files().Write(ctx, "in", 0, strings.NewReader("hello"))
	must.Succeed(t, err)
	if result, err := sandbox.Run(ctx, jobs.Job{Code: "cat in", Limits: jobs.Limits{TimeoutS: 300}}); err != nil || result.Stdout != "hello" {
		t.Fatalf("a job: %+v, %v", result, err)
	}
	if state, err := sandbox.Extend(ctx, time.Hour); err != nil || time.Until(state.ExpiresAt) < 30*time.Minute {
		t.Errorf("extended: %+v, %v", state, err)
	}
	if listed, err := client.Sandboxes(ctx, "", queue.SandboxFilter{Labels: labels}); err != nil || len(listed) != 1 || listed[0].ID != sandbox.ID() {
		t.Errorf("listed %+v, %v", listed, err)
	}

	process, err := sandbox.Start(ctx, jobs.Process{Command: jobs.Command{Shell: "cat > out; exit 4"}, OpenStdin: true})
	must.Succeed(t, err)
	if state, err := sandbox.Pause(ctx); err != nil || state.State != jobs.SandboxPaused {
		t.Fatalf("paused: %+v, %v", state, err)
	}
	// The input resumes the sandbox, which has stayed frozen on its worker.
	must.Succeed(t, process.Input(ctx, strings.NewReader("typed")), process.CloseInput(ctx))
	if exit, err := process.Wait(ctx); err != nil || exit.ExitCode != 4 {
		t.Fatalf("the process: %+v, %v", exit, err)
	}

	snapshot, err := sandbox.Snapshot(ctx, "")
	must.Succeed(t, err)
	fork, err := client.CreateSandbox(ctx, jobs.Sandbox{From: snapshot.ID, TTLS: 3000})
	must.Succeed(t, err)
	if got := read(fork, "out"); got != "typed" {
		t.Errorf("the fork has %q", got)
	}
	_, portErr := fork.Dial(ctx, 8000)
	_, fileErr := fork.Files().Stat(ctx, "none")
	must.Succeed(t, sandbox.End(ctx), fork.End(ctx), client.RemoveSnapshot(ctx, "", snapshot.ID))
	_, missingErr := client.Sandbox("", "missing").Processes(ctx)
	if !errors.Is(portErr, queue.ErrPortClosed) || !errors.Is(fileErr, fs.ErrNotExist) || !errors.Is(missingErr, queue.ErrNotFound) {
		t.Errorf("errors: %v; %v; %v", portErr, fileErr, missingErr)
	}
	testenv.Eventually(t, "requests learn of the end", func() bool {
		_, err := sandbox.Processes(ctx)
		return errors.Is(err, queue.ErrSandboxEnded)
	})
}
