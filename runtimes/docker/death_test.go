package docker

import (
	"testing"

	"github.com/docker/docker/api/types/container"

	"github.com/sandpit-run/sandpit/runtimes"
)

func TestADeathIsTheProgramsOnlyWithEvidence(t *testing.T) {
	memory, processes := runtimes.LimitMemory, runtimes.LimitProcesses
	starved, crashed := &container.State{ExitCode: 137, OOMKilled: true}, &container.State{ExitCode: 2}
	for name, test := range map[string]struct {
		gvisor, unified bool
		state           *container.State
		pressed, want   runtimes.Limit
	}{
		"Docker is away":                  {gvisor: true, pressed: memory},
		"killed by someone":               {gvisor: true, state: &container.State{ExitCode: 137}, pressed: processes},
		"cut off from the worker":         {gvisor: true, state: &container.State{}, pressed: processes},
		"a crash with no pressure":        {gvisor: true, state: crashed},
		"its own cgroup's OOM":            {gvisor: true, state: starved, want: memory},
		"an OOM that may be the host's":   {gvisor: true, unified: true, state: starved},
		"an OOM after pressure":           {gvisor: true, unified: true, state: starved, pressed: memory, want: memory},
		"gVisor crashed under a bomb":     {gvisor: true, state: crashed, pressed: processes, want: processes},
		"a guest that crashed under runc": {state: crashed, pressed: processes},
	} {
		s := sandbox{gvisor: test.gvisor, unifiedCgroup: test.unified}
		if got := s.causeOfDeath(test.state, func(limit runtimes.Limit) bool { return limit == test.pressed }); got != test.want {
			t.Errorf("%s: got %q, want %q", name, got, test.want)
		}
	}
}
