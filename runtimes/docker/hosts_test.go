package docker

import (
	"os"
	"testing"

	"github.com/docker/docker/api/types/system"
	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes"
)

func TestATwinOfThisMachineIsAnotherHost(t *testing.T) {
	var kernel unix.Utsname
	name, err := os.Hostname()
	must.Succeed(t, err, unix.Uname(&kernel))
	for _, c := range []struct {
		address, name string
		same          bool
	}{
		{"unix:///run/docker.sock", "outside-our-container", true},
		{"tcp://[::1]:2375", "outside-our-container", true},
		{"tcp://here.invalid:2376", name, true},
		{"tcp://twin.invalid:2376", "twin", false},
	} {
		engine, err := New(Config{Host: c.address}) // It contacts nothing.
		must.Succeed(t, err)
		info := system.Info{Name: c.name, KernelVersion: unix.ByteSliceToString(kernel.Release[:]), MemTotal: 1 << 30}
		if got := engine.sharesMachine(info, runtimes.Host{MemoryMB: 1024}); got != c.same {
			t.Errorf("%+v: got %t", c, got)
		}
	}
}

func TestOnlyARunscWithNoNetworkMakesItsOwnLoopback(t *testing.T) {
	for _, c := range []struct {
		args []string
		own  bool
	}{
		{nil, false},
		{[]string{"--network=host"}, false},
		{[]string{"--network=none", "--network=sandbox"}, false},
		{[]string{"--network=none", "--platform=ptrace"}, true},
		{[]string{"--debug", "-network", "none"}, true},
	} {
		info := system.Info{Runtimes: map[string]system.RuntimeWithStatus{runscName: {Runtime: system.Runtime{Args: c.args}}}}
		if got := (runtime{name: runtimes.GVisor}).makesLoopback(info); got != c.own {
			t.Errorf("%q: got %t", c.args, got)
		}
	}
}
