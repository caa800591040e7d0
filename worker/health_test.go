package worker_test

import (
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/rig"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/worker"
)

// twoQueues has one slot, so a job that kept it would stop the other queue.
func twoQueues(t *testing.T) (*rig.Rig, *worker.Worker) {
	t.Helper()
	t.Parallel()
	r, config := rig.New(t, "other"), onDocker(t)
	config.Queues, config.Slots = []worker.Queue{{Name: queue}, {Name: "other"}}, 1
	w, _ := r.Worker(t, config)
	return r, w
}

func oneTry(id string) jobs.Job {
	job := bash(id, "echo ran")
	job.MaxAttempts = 1
	return job
}

func wantRanOnce(t *testing.T, result jobs.Result) {
	t.Helper()
	if want(t, result, jobs.StatusSucceeded, "", ""); result.Stdout != "ran\n" || result.Attempts != 1 {
		t.Fatalf("got %+v", result)
	}
}

func awaitNotReady(t *testing.T, w *worker.Worker, cause string) {
	t.Helper()
	testenv.Eventually(t, "the worker is not ready, because of "+cause, func() bool {
		err := w.Ready()
		return err != nil && strings.Contains(err.Error(), cause)
	})
}

func awaitReady(t *testing.T, w *worker.Worker) {
	t.Helper()
	testenv.Eventually(t, "the worker is ready", func() bool { return w.Ready() == nil })
}

func TestDeletedStreamsAreMadeAgain(t *testing.T) {
	r, w := twoQueues(t)
	js := r.Broker.JetStream()
	for _, stream := range []string{"SANDPIT_RESULTS_default", "SANDPIT_CANCEL_default", "SANDPIT_OUTPUT_default", "OBJ_sandpit-default", "OBJ_sandpit_layers-default"} {
		must.Succeed(t, js.DeleteStream(t.Context(), stream))
		job := oneTry(stream)
		job.KeepWorkspace = true
		wantRanOnce(t, r.Run(t, job))
		testenv.Eventually(t, stream+" is back", func() bool {
			return r.Broker.CheckQueue(t.Context(), queue) == nil && r.Broker.CheckLayers(t.Context(), queue) == nil
		})
	}
	for _, stream := range []string{"SANDPIT_JOBS_default", "SANDPIT_CANCEL_default"} {
		must.Succeed(t, js.DeleteConsumer(t.Context(), stream, "workers"))
		testenv.Eventually(t, "the consumer is back", func() bool { return r.Broker.CheckQueue(t.Context(), queue) == nil })
	}
	wantRanOnce(t, r.Run(t, oneTry("last")))
	awaitReady(t, w)
}

func TestABrokenQueueIsReportedAndHoldsUpNoOther(t *testing.T) {
	for name, c := range map[string]struct {
		damage func(*jetstream.StreamConfig)
		cause  string
	}{
		"seen by a check":    {func(c *jetstream.StreamConfig) { c.Subjects = []string{"elsewhere"} }, "no longer takes sandpit.results.default"},
		"seen only by a job": {func(c *jetstream.StreamConfig) { c.MaxMsgSize = 10 }, "exceeds maximum"},
	} {
		t.Run(name, func(t *testing.T) {
			r, w := twoQueues(t)
			js := r.Broker.JetStream()
			stream, err := js.Stream(t.Context(), "SANDPIT_RESULTS_default")
			must.Succeed(t, err)
			sound, damaged := stream.CachedInfo().Config, stream.CachedInfo().Config
			c.damage(&damaged)
			_, err = js.UpdateStream(t.Context(), damaged)
			must.Succeed(t, err)

			wait := r.Start(t, oneTry("held"))
			awaitNotReady(t, w, c.cause)
			other := oneTry("other")
			other.Queue = "other"
			wantRanOnce(t, r.Run(t, other))

			_, err = js.UpdateStream(t.Context(), sound)
			must.Succeed(t, err)
			wantRanOnce(t, wait())
			awaitReady(t, w)
		})
	}
}

func TestADatabaseThatRefusesJobsIsReported(t *testing.T) {
	r, w := twoQueues(t)
	conn, err := pgx.Connect(t.Context(), r.DatabaseURL)
	must.Succeed(t, err)
	defer conn.Close(t.Context())
	sql := func(text string) {
		t.Helper()
		_, err := conn.Exec(t.Context(), text)
		must.Succeed(t, err)
	}

	sql(`ALTER TABLE sandpit_jobs ADD CONSTRAINT no_default CHECK (queue <> 'default')`)
	wait := r.Start(t, oneTry("refused"))
	awaitNotReady(t, w, "no_default")
	other := oneTry("other")
	other.Queue = "other"
	wantRanOnce(t, r.Run(t, other))
	sql(`ALTER TABLE sandpit_jobs DROP CONSTRAINT no_default`)
	wantRanOnce(t, wait())
	awaitReady(t, w)

	// A result that can never be committed gives way to one that says so.
	sql(`ALTER TABLE sandpit_jobs ADD CONSTRAINT no_seven CHECK (exit_code <> 7)`)
	want(t, r.Run(t, bash("seven", "exit 7")), jobs.StatusError, "result_refused", "no_seven")
	awaitReady(t, w)
}
