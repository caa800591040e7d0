package queue_test

import (
	"errors"
	"io"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/rig"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/worker"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestTheClientFollowsAJobsWholeLife(t *testing.T) {
	r, ctx := rig.New(t), t.Context()
	client, err := queue.Connect(r.NATSURL)
	must.Succeed(t, err)
	defer client.Close()

	id, err := client.Submit(ctx, jobs.Job{Language: "sh", Code: "echo hi | tee out", Artifacts: []string{"out"}, KeepWorkspace: true})
	must.Succeed(t, err)
	unwanted, err := client.Submit(ctx, jobs.Job{Language: "bash", Code: ":"})
	must.Succeed(t, err)
	must.Succeed(t, client.Cancel(ctx, jobs.DefaultQueue, unwanted))
	if state, err := client.Get(ctx, jobs.DefaultQueue, id); err != nil || state.Status != jobs.StatusQueued {
		t.Fatalf("with no worker up: %+v, %v", state, err)
	}

	testenv.Image(t, "bash")
	r.Worker(t, worker.Config{Runtimes: []runtimes.Runtime{testenv.Engine(t).Runtime(runtimes.Docker)}})
	live := ""
	must.Succeed(t, client.Output(ctx, jobs.DefaultQueue, id, 0, func(frame jobs.Frame) error {
		live += frame.Type + " " + frame.Data
		return nil
	}))
	result, err := client.Wait(ctx, "", id)
	must.Succeed(t, err)
	artifact, err := client.Artifact(ctx, result, "out")
	must.Succeed(t, err)
	if content, _ := io.ReadAll(artifact); string(content) != "hi\n" || live != "start stdout hi\nend " {
		t.Fatalf("artifact %q, live output %q", content, live)
	}
	if result, err := client.Wait(ctx, jobs.DefaultQueue, unwanted); err != nil || result.Status != jobs.StatusCancelled || result.Attempts != 0 {
		t.Fatalf("the cancelled job: %+v, %v", result, err)
	}
	must.Succeed(t, client.Release(ctx, jobs.DefaultQueue, id))
	if result, err := client.Run(ctx, jobs.Job{Language: "bash", From: id}); err != nil || result.Status != jobs.StatusRejected {
		t.Fatalf("from a released workspace: %+v, %v", result, err)
	}

	var invalid *jobs.InvalidError
	_, invalidErr := client.Run(ctx, jobs.Job{Code: ":"})
	_, queueErr := client.Run(ctx, jobs.Job{Queue: "missing", Language: "bash", Code: ":"})
	_, jobErr := client.Wait(ctx, jobs.DefaultQueue, "missing")
	if !errors.As(invalidErr, &invalid) || !errors.Is(queueErr, queue.ErrUnknownQueue) || !errors.Is(jobErr, queue.ErrNotFound) {
		t.Fatalf("errors: %v; %v; %v", invalidErr, queueErr, jobErr)
	}
}
