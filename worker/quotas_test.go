package worker_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/rig"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker"
	"github.com/sandpit-run/sandpit/worker/quotas"
)

func sql(t *testing.T, r *rig.Rig, query string) string {
	t.Helper()
	rows, err := r.Store.Answer(t.Context(), store.Recipe{SQL: query})
	must.Succeed(t, err)
	return strings.Join(rows, " | ")
}

func cpuCharged(t *testing.T, r *rig.Rig) (cpuMS float64) {
	t.Helper()
	_, err := fmt.Sscan(sql(t, r, `SELECT coalesce(sum(cpu_ms), 0) FROM queue_usage`), &cpuMS)
	must.Succeed(t, err)
	return cpuMS
}

// spendCPU has the queue use far more than its budget, also tomorrow, in case the test runs past midnight.
func spendCPU(t *testing.T, r *rig.Rig) {
	t.Helper()
	sql(t, r, `INSERT INTO sandpit_usage_entries (queue, day, cpu_ms) SELECT 'default', (now() AT TIME ZONE 'UTC')::date + d, 9e6 FROM generate_series(0, 1) d`)
}

func wantOverQuota(t *testing.T, what string, err error, quota string) {
	t.Helper()
	if !errors.Is(err, broker.ErrOverQuota) || !strings.Contains(err.Error(), quota) {
		t.Errorf("%s: got %v, want a refusal for %s", what, err, quota)
	}
}

// burn is a shell's loop that ends once that shell has used 300 ms of CPU time.
const burn = `until read -ra stat </proc/$BASHPID/stat && ((stat[13] + stat[14] >= 30)); do for i in {1..2000}; do :; done; done`

func TestJobsWaitForMaxRunning(t *testing.T) {
	t.Parallel()
	r := rig.New(t, "other")
	r.SetQuotas(t, store.QueueSettings{Queue: queue, MaxRunning: 2})
	for range 2 {
		config := onDocker(t)
		config.Slots, config.Queues = 3, []worker.Queue{{Name: queue}, {Name: "other"}}
		r.Worker(t, config)
	}
	var waits []func() jobs.Result
	for _, id := range []string{"hold-1", "hold-2"} {
		r.Start(t, hundredMB(id, "echo on; sleep 1000"))
		awaitOutput(t, r, id)
	}
	for i := range 8 {
		waits = append(waits, r.Start(t, hundredMB(fmt.Sprint("wait-", i), "echo ran")))
	}
	free := bash("free", "sleep 0.6")
	free.Queue = "other"
	want(t, r.Run(t, free), jobs.StatusSucceeded, "", "")
	if rows := sql(t, r, `SELECT count(*) FROM job_history WHERE id LIKE 'wait-%'`); rows != "0" {
		t.Fatalf("%s jobs have passed the quota", rows)
	}
	consumer, err := r.Broker.JetStream().Consumer(t.Context(), "SANDPIT_JOBS_default", "workers")
	must.Succeed(t, err)
	// Each worker may be handed a job or two before it learns that the queue is full.
	if count := consumer.CachedInfo().Delivered.Consumer; count > 10 {
		t.Errorf("%d deliveries while the queue was full", count)
	}

	must.Succeed(t, r.Broker.Cancel(t.Context(), queue, "hold-1"))
	for _, wait := range waits {
		wantRanOnce(t, wait())
	}
	// A job's times are those at which its statements began, so the test compares one's start with the middle of another.
	if pairs := sql(t, r, `SELECT count(*) FROM job_history a JOIN job_history b ON a.id <> b.id
		WHERE a.id LIKE 'wait-%' AND b.started_at BETWEEN a.started_at AND a.started_at + (a.finished_at - a.started_at) / 2 AND b.queue = a.queue`); pairs != "0" {
		t.Errorf("%s pairs of jobs shared the one free place", pairs)
	}

	// Lifting the quota opens the queue.
	r.Start(t, hundredMB("hold-3", "echo on; sleep 1000"))
	awaitOutput(t, r, "hold-3")
	wait := r.Start(t, hundredMB("last", "echo ran"))
	r.SetQuotas(t, store.QueueSettings{Queue: queue})
	wantRanOnce(t, wait())
	for _, id := range []string{"hold-2", "hold-3"} {
		must.Succeed(t, r.Broker.Cancel(t.Context(), queue, id))
	}
}

func TestAProgramCannotHideItsCPUTime(t *testing.T) {
	t.Parallel()
	for _, name := range []string{runtimes.Docker, runtimes.GVisor} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := rig.New(t)
			r.SetQuotas(t, store.QueueSettings{Queue: queue, CPUSPerDay: 1000})
			config := onOwnHost(t, name)
			config.Grace = time.Millisecond
			_, drain := r.Worker(t, config)
			const spinThenSleep = `for i in {1..200000}; do :; done; echo on; sleep 1000`
			job := bash("cancelled", spinThenSleep)
			job.Limits = jobs.Limits{TimeoutS: 1000, CPUs: 1}
			wait := r.Start(t, job)
			awaitOutput(t, r, job.ID)
			must.Succeed(t, r.Broker.Cancel(t.Context(), queue, job.ID))
			want(t, wait(), jobs.StatusCancelled, jobs.ReasonCancelled, "")
			first := cpuCharged(t, r)
			if first < 50 {
				t.Errorf("a cancelled job was charged %.0f ms", first)
			}

			// A child whose parent ignores its end adds nothing to that parent's times.
			job.ID, job.Code = "unwaited", `perl -e '$SIG{CHLD} = "IGNORE"; unless (fork) { $n++ for 1 .. 3e7; exit } wait'`
			result := r.Run(t, job)
			want(t, result, jobs.StatusSucceeded, "", "")
			if charged := cpuCharged(t, r) - first; charged < 200 || charged < result.CPUMS-0.01 {
				t.Errorf("a child that was not waited for was charged %.0f ms, and the result has %.0f", charged, result.CPUMS)
			}

			before := cpuCharged(t, r)
			job.ID, job.Code = "drained", spinThenSleep
			r.Start(t, job)
			awaitOutput(t, r, job.ID)
			if drain(); cpuCharged(t, r)-before < 50 {
				t.Errorf("a try that gave no result was charged %.0f ms", cpuCharged(t, r)-before)
			}
		})
	}
}

func TestABudgetSparesAJobThatHasStarted(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	r.SetQuotas(t, store.QueueSettings{Queue: queue, CPUSPerDay: 1000})
	config := onDocker(t)
	config.Grace = time.Millisecond
	_, drain := r.Worker(t, config)
	wait := r.Start(t, hundredMB("begun", "echo on; sleep 1000"))
	awaitOutput(t, r, "begun")
	spendCPU(t, r)
	drain()
	r.Worker(t, onDocker(t))
	testenv.Eventually(t, "it is tried again", func() bool {
		record, _ := r.Store.Summary(t.Context(), queue, "begun")
		return record.Epoch > 1 && record.Result.Status == jobs.StatusRunning
	})
	must.Succeed(t, r.Broker.Cancel(t.Context(), queue, "begun"))
	want(t, wait(), jobs.StatusCancelled, jobs.ReasonCancelled, "")
}

func TestBudgetsAndMaxSandboxes(t *testing.T) {
	r := newLiveRig(t)
	r.SetQuotas(t, store.QueueSettings{Queue: queue, MaxSandboxes: 1, CPUSPerDay: 1000, StorageMB: 1})
	for range 2 {
		r.Worker(t, onOwnHost(t, runtimes.Docker))
	}
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	defer cancel()
	small := jobs.Sandbox{Limits: jobs.Limits{MemoryMB: 64}}
	box := r.create(t, small)

	t.Run("a command counts once, as its sandbox's", func(t *testing.T) {
		result := r.prints(t, jobs.Job{Sandbox: box, Code: "echo mine >file; " + burn, Limits: jobs.Limits{TimeoutS: 120}}, "")
		state, err := r.Pause(ctx, queue, box, false)
		must.Succeed(t, err)
		if charged := cpuCharged(t, r.Rig); result.CPUMS < 250 || charged < 250 || charged > state.CPUMS+200 {
			t.Errorf("charged %.0f ms for a command of %.0f ms in a sandbox of %.0f ms", charged, result.CPUMS, state.CPUMS)
		}
	})

	t.Run("a resume waits for a place", func(t *testing.T) {
		second := r.create(t, small)
		wait := r.Start(t, in(box, "cat file"))
		testenv.Eventually(t, "the sandbox says why it waits", func() bool {
			state, _ := r.Get(ctx, queue, box)
			return state.State == jobs.SandboxPaused && strings.Contains(state.Message, "max_sandboxes, 1")
		})
		_, err := r.End(ctx, queue, second)
		must.Succeed(t, err)
		if result := wait(); result.Stdout != "mine\n" {
			t.Errorf("got %+v", result)
		}
	})

	t.Run("over storage_mb only what stores is refused", func(t *testing.T) {
		large := keeping("large", "head -c 1500000 /dev/urandom >blob")
		want(t, r.Rig.Run(t, large), jobs.StatusSucceeded, "", "")
		want(t, r.Rig.Run(t, keeping("more", ":")), jobs.StatusRejected, jobs.ReasonQuotaExceeded, "stores 1.4 MB, and its storage_mb is 1")
		want(t, r.Rig.Run(t, large), jobs.StatusSucceeded, "", "")
		reads := from("large", "echo small >note")
		reads.KeepWorkspace, reads.Artifacts = false, []string{"blob", "note"}
		if result := r.Rig.Run(t, reads); len(result.Artifacts) != 1 || !strings.Contains(result.ArtifactsOmitted, "storage_mb") {
			t.Errorf("got %d artifacts, omitted %q: %s", len(result.Artifacts), result.ArtifactsOmitted, result.Message)
		}
		_, err := r.Snapshot(ctx, queue, box, "")
		wantOverQuota(t, "a snapshot", err, quotas.Storage)
		_, err = r.Rig.Broker.Sandboxes().Pause(ctx, queue, box, false)
		wantOverQuota(t, "a pause over NATS", err, quotas.Storage)
		must.Succeed(t, quotas.Tally{Store: r.Rig.Store, Broker: r.Rig.Broker}.Update(ctx, true))
		if got := sql(t, r.Rig, `SELECT max(stored_bytes) / 100000 FROM queue_usage`); got != "15" {
			t.Errorf("stored_bytes is %s00000", got)
		}

		_, err = r.Rig.Broker.Release(ctx, queue, "large")
		must.Succeed(t, err)
		want(t, r.Rig.Run(t, keeping("after", ":")), jobs.StatusSucceeded, "", "")
	})

	t.Run("over cpu_s_per_day all is refused, and a sandbox keeps its files", func(t *testing.T) {
		queued := r.ask(t, small)
		endless := in(box, "echo on; sleep 1000")
		endless.ID = "endless"
		wait := r.Start(t, endless)
		awaitOutput(t, r.Rig, endless.ID)
		behind := r.Start(t, in(box, ":"))
		spendCPU(t, r.Rig)
		resets := "cpu_s_per_day is 1000; that resets at 2"
		want(t, r.Rig.Run(t, bash("refused", ":")), jobs.StatusRejected, jobs.ReasonQuotaExceeded, resets)
		want(t, r.Rig.Run(t, keeping("after", ":")), jobs.StatusSucceeded, "", "")
		want(t, wait(), jobs.StatusCancelled, jobs.ReasonQuotaExceeded, resets)
		r.await(t, box, jobs.SandboxPaused, jobs.ReasonQuotaExceeded)
		behind()
		if row, err := r.Rig.Store.Sandbox(ctx, queue, box); err != nil || row.Wanted {
			t.Errorf("a refused command would wake the sandbox when the budget resets: %+v, %v", row, err)
		}
		r.await(t, queued, jobs.SandboxEnded, jobs.ReasonQuotaExceeded)
		want(t, r.Rig.Run(t, in(box, ":")), jobs.StatusRejected, jobs.ReasonQuotaExceeded, resets)
		_, err := r.Resume(ctx, queue, box)
		wantOverQuota(t, "a resume", err, quotas.CPU)
		_, err = r.Rig.Broker.JetStream().Publish(ctx, "sandpit.sandboxes.default.plain", []byte(`{"language": "bash"}`))
		must.Succeed(t, err)
		r.await(t, "plain", jobs.SandboxEnded, jobs.ReasonQuotaExceeded)

		sql(t, r.Rig, `DELETE FROM sandpit_usage_entries; DELETE FROM sandpit_usage`)
		r.prints(t, in(box, "cat file"), "mine\n")
	})
}
