package docker

import (
	"testing"

	"github.com/sandpit-run/sandpit/runtimes"
)

func TestADeathIsTheProgramsOnlyWithEvidence(t *testing.T) {
	memory, processes := runtimes.LimitMemory, runtimes.LimitProcesses
	starved, crashed := &ending{exitCode: 137, oomKilled: true}, &ending{exitCode: 2}
	unsure := &ending{exitCode: 137, oomKilled: true, maybeHosts: true}
	for name, test := range map[string]struct {
		gvisor        bool
		state         *ending
		pressed, want runtimes.Limit
	}{
		"Docker is away":                  {gvisor: true, pressed: memory},
		"killed by someone":               {gvisor: true, state: &ending{exitCode: 137}, pressed: processes},
		"cut off from the worker":         {gvisor: true, state: &ending{}, pressed: processes},
		"a crash with no pressure":        {gvisor: true, state: crashed},
		"its own cgroup's OOM":            {gvisor: true, state: starved, want: memory},
		"an OOM that may be the host's":   {gvisor: true, state: unsure},
		"an OOM after pressure":           {gvisor: true, state: unsure, pressed: memory, want: memory},
		"gVisor crashed under a bomb":     {gvisor: true, state: crashed, pressed: processes, want: processes},
		"a guest that crashed under runc": {state: crashed, pressed: processes},
	} {
		s := sandbox{gvisor: test.gvisor}
		if got := s.causeOfDeath(test.state, func(limit runtimes.Limit) bool { return limit == test.pressed }); got != test.want {
			t.Errorf("%s: got %q, want %q", name, got, test.want)
		}
	}
}

func TestRootIsBlamedOnlyForWhatItCanDo(t *testing.T) {
	for _, c := range []struct {
		end             *ending
		onLinux, gvisor bool
	}{
		{nil, false, false},
		{&ending{}, false, false},
		{&ending{exitCode: exitKilled, oomKilled: true}, false, false},
		{&ending{exitCode: exitKilled}, false, true},
		{&ending{exitCode: 2}, true, true},
	} {
		if c.end.maybeSignalled(false) != c.onLinux || c.end.maybeSignalled(true) != c.gvisor {
			t.Errorf("%+v: want %t on Linux, and %t on gVisor", c.end, c.onLinux, c.gvisor)
		}
	}
}
