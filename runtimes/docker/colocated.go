package docker

import (
	"context"
	"net/netip"
	"net/url"
	"os"

	"github.com/docker/docker/api/types/system"
	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
)

// Beside wraps a runtime whose sandboxes run on this machine. If the daemon is here too, the runtime reports the
// daemon's id as its host's, so that workers of either kind share one budget of memory.
func (e *Engine) Beside(local runtimes.Runtime) runtimes.Runtime { return colocated{local, e} }

type colocated struct {
	runtimes.Runtime
	engine *Engine
}

func (c colocated) Check(ctx context.Context) (runtimes.Host, error) {
	host, err := c.Runtime.Check(ctx)
	if err != nil {
		return host, err
	}
	// The answer is kept, so that an outage of Docker does not stop a runtime that can do without it.
	info, err := c.engine.identity.get(ctx, "", func() (system.Info, error) { return c.engine.client.Info(ctx) })
	if err != nil {
		return host, c.engine.failed("ask Docker about its host", err)
	}
	if c.engine.sharesMachine(info, host) {
		host.ID = info.ID
	}
	return host, nil
}

// sharesMachine goes by what is the same inside a container, as Docker tells nothing that is unique to a machine.
// The address alone does not show it: a local socket may lead to a virtual machine, or through a tunnel.
func (e *Engine) sharesMachine(info system.Info, local runtimes.Host) bool {
	var kernel unix.Utsname
	if unix.Uname(&kernel) != nil || unix.ByteSliceToString(kernel.Release[:]) != info.KernelVersion || int(info.MemTotal>>20) != local.MemoryMB {
		return false
	}
	// The machines of a fleet can be alike in both.
	address, err := url.Parse(e.Address())
	if err != nil {
		return false
	}
	ip, _ := netip.ParseAddr(address.Hostname())
	name, _ := os.Hostname()
	return address.Scheme == "unix" || ip.IsLoopback() || address.Hostname() == "localhost" || info.Name == name
}
