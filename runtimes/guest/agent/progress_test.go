//go:build linux

package agent

import (
	"os/exec"
	"strconv"
	"testing"
	"time"
)

// The kernel's count of tasks stays the same when one child takes the place of another, so it cannot show that a listing is out of date.
func TestAStepIsAsleepOnlyIfAllOfItsProcessesAre(t *testing.T) {
	start := func(state func(processStatus) bool, argv ...string) int {
		command := exec.CommandContext(t.Context(), argv[0], argv[1:]...)
		if err := command.Start(); err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = command.Wait() })
		stat := "/proc/" + strconv.Itoa(command.Process.Pid) + "/stat"
		for deadline := time.Now().Add(time.Minute); !state(readStat(stat)); time.Sleep(time.Millisecond) {
			if time.Now().After(deadline) {
				t.Fatalf("%s is %+v", argv, readStat(stat))
			}
		}
		return command.Process.Pid
	}
	// One that has stopped itself cannot be waiting for the disk on its way to sleep.
	idle := func() int {
		return start(func(s processStatus) bool { return s.stopped }, "sh", "-c", "kill -STOP $$")
	}
	shell, sleeper := idle(), idle()
	worker := start(func(s processStatus) bool { return s.cpu > 20*time.Millisecond }, "sh", "-c", "while :; do :; done")
	ended := start(func(s processStatus) bool { return s.dead }, "true")

	for name, c := range map[string]struct {
		// listings are given in turn, and then the last one for ever.
		listings [][]int
		asleep   bool
	}{
		"a child that sleeps":          {listings: [][]int{{1, shell, sleeper}}, asleep: true},
		"a child not yet waited for":   {listings: [][]int{{1, shell, ended}}, asleep: true},
		"a child at work":              {listings: [][]int{{1, shell, worker}}},
		"a child at work, missed once": {listings: [][]int{{1, shell}, {1, shell, worker}}},
		"a sleeper, missed once":       {listings: [][]int{{1, shell}, {1, shell, sleeper}}, asleep: true},
		"a child gone when opened":     {listings: [][]int{{1, shell, 1 << 30}, {1, shell, worker}}},
		"children that are never seen": {listings: [][]int{{1, shell}}},
	} {
		list := func() []int {
			next := c.listings[0]
			c.listings = c.listings[min(1, len(c.listings)-1):]
			return next
		}
		var p progress
		asleep := false
		for range 4 {
			asleep = p.isStill(list, func() (int, error) { return 2, nil }) || asleep
		}
		if p.close(); asleep != c.asleep {
			t.Errorf("%s: found asleep: %v", name, asleep)
		}
	}
}
