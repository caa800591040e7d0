package worker_test

import (
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/rig"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes/docker"
)

// hundredMB gives a job that reserves just that.
func hundredMB(id, code string) jobs.Job {
	job := bash(id, code)
	job.Limits = jobs.Limits{TimeoutS: 1000, MemoryMB: 64, DiskMB: 36}
	return job
}

func TestSleepersHoldNoOneUpWhileThereIsMemory(t *testing.T) {
	t.Parallel()
	r, config := rig.New(t), onDocker(t).OnIdleCPUs()
	host, err := config.Runtimes[0].Check(t.Context())
	must.Succeed(t, err)
	slots := 2 * host.CPUs
	config.MemoryMB, config.Grace = 100*(slots+2), 1
	var resting sync.Map
	stop, err := r.Broker.OnResting(func(queue, id string) { resting.Store(queue+" "+id, true) })
	must.Succeed(t, err)
	defer stop()
	w, _ := r.Worker(t, config)

	for i := range slots + 1 {
		r.Start(t, hundredMB(fmt.Sprint("sleeper-", i), "sleep 1000"))
	}
	testenv.Eventually(t, "every sleeper rests", func() bool { return w.State().Busy == slots+1 && w.State().Slots == 2*slots+1 })
	testenv.Eventually(t, "gateways are told", func() bool { _, told := resting.Load("default sleeper-0"); return told })
	want(t, r.Run(t, hundredMB("quick", "true")), jobs.StatusSucceeded, "", "")

	r.Start(t, hundredMB("last", "sleep 1000"))
	testenv.Eventually(t, "the last rests", func() bool { _, told := resting.Load("default last"); return told })
	wait := r.Start(t, hundredMB("waits", "true"))
	testenv.Eventually(t, "a job with no memory is left for another replica", func() bool {
		delivery, err := r.Broker.PullJob(queue, 0)
		if delivery != nil {
			delivery.HandBack(0)
		}
		return err == nil && delivery != nil && delivery.ID == "waits"
	})
	must.Succeed(t, r.Broker.Cancel(t.Context(), queue, "last"))
	want(t, wait(), jobs.StatusSucceeded, "", "")
}

func TestLargeSleepersLeaveTheRestOfTheMemoryToSmallJobs(t *testing.T) {
	t.Parallel()
	r, config := rig.New(t), onDocker(t).OnIdleCPUs()
	host, err := config.Runtimes[0].Check(t.Context())
	must.Succeed(t, err)
	slots := 2 * host.CPUs
	config.MemoryMB, config.Grace = 500*slots+384, 1
	w, _ := r.Worker(t, config)
	for i := range slots {
		job := hundredMB(fmt.Sprint("sleeper-", i), "sleep 1000")
		job.Limits.MemoryMB += 400
		r.Start(t, job)
	}
	testenv.Eventually(t, "every sleeper rests", func() bool { return w.State().Slots == 2*slots })
	want(t, r.Run(t, bash("small", "true")), jobs.StatusSucceeded, "", "")
}

func TestNoJobRestsWhereStarvedTimeWouldCount(t *testing.T) {
	t.Parallel()
	r, config := rig.New(t), onEngine(t, docker.Config{NoCells: true}).OnIdleCPUs()
	w, _ := r.Worker(t, config)
	slots, wait := w.State().Slots, r.Start(t, bash("sleeper", "sleep 1"))
	testenv.Eventually(t, "the job is taken", func() bool { return w.State().Busy == 1 })
	for state := w.State(); state.Busy == 1; state = w.State() {
		if state.Slots != slots {
			t.Fatal("a job in a container gave its slot back")
		}
		time.Sleep(20 * time.Millisecond)
	}
	want(t, wait(), jobs.StatusSucceeded, "", "")
}

func TestASetNumberOfSlotsIsNeverPassed(t *testing.T) {
	t.Parallel()
	r, config := rig.New(t), onDocker(t).OnIdleCPUs()
	config.Slots = 1
	r.Worker(t, config)
	waitFirst, waitSecond := r.Start(t, bash("first", "sleep 1; date +%s%N")), r.Start(t, bash("second", "date +%s%N"))
	if first, second := waitFirst(), waitSecond(); first.Stdout == "" || first.Stdout > second.Stdout {
		t.Errorf("the first ended at %q, and the second ran at %q", first.Stdout, second.Stdout)
	}
}
