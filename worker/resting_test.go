package worker_test

import (
	"fmt"
	"sync"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/rig"
	"github.com/sandpit-run/sandpit/jobs"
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
