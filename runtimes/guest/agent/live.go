//go:build linux

package agent

import (
	"errors"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// handleLive serves the requests that only a live sandbox takes.
func (a *agent) handleLive(r *request) (wire.Reply, error) {
	if !a.setup.Live {
		return wire.Reply{}, refused(errors.New("the sandbox is not a live one"))
	}
	switch r.first.Kind {
	case wire.KindAdopt:
		return decodeFor(r, a.adopt)
	case wire.KindLaunch:
		return decodeFor(r, a.launch)
	case wire.KindLaunched:
		return wire.Reply{}, a.listLaunched(r)
	case wire.KindAttach:
		return decodeFor(r, a.attach)
	case wire.KindSetLimits:
		return decodeFor(r, a.setLimits)
	case wire.KindSetProxy:
		return decodeFor(r, a.setProxy)
	case wire.KindUsage:
		return a.usage()
	case wire.KindFreeze:
		return decodeFor(r, a.setFrozen)
	}
	return decodeFor(r, a.fileOperation)
}

// adopt ends what was the last worker's, in a guest that is a copy.
func (a *agent) adopt(r *request, adopt wire.Adopt) (none wire.Reply, err error) {
	if adopt.Version != wire.Version {
		return none, errOtherRelease
	}
	if _, err := a.setProxy(r, wire.Switch{}); err != nil {
		return none, err
	}
	// Their own requests would kill them too, but perhaps not before the new worker looks.
	var abandoned []treeID
	a.commands.each(func(c *command) {
		if first := c.process.first; !c.launched && first != nil && !first.hasEnded() {
			abandoned = append(abandoned, c.tree)
		}
	})
	for _, tree := range abandoned {
		err = errors.Join(err, a.children.kill(tree))
	}
	a.monitor.wake()
	return wire.Reply{Root: a.children.hasRoot, Adopted: &wire.Adopted{LastID: a.commands.highestID(), Frozen: a.children.isFrozen()}}, err
}

func (a *agent) setLimits(_ *request, size runtimes.Size) (none wire.Reply, err error) {
	if err := a.share(); err != nil {
		return none, err
	}
	defer a.monitor.wake()
	return none, errors.Join(a.children.changeLimits(size), a.monitor.changeLimits(size))
}

func (a *agent) usage() (wire.Reply, error) {
	w, err := a.startWatch()
	if err != nil {
		return wire.Reply{}, err
	}
	usage := wire.Usage{CPU: max(0, w.last.cpu), MemoryBytes: max(0, w.last.programs), DiskBytes: max(0, w.disk.files-w.disk.filler)}
	if a.setup.Kernel != wire.Linux {
		usage.CPU = a.children.treeCPU(everyTree)
	}
	return wire.Reply{Usage: &usage}, nil
}

func (a *agent) setFrozen(_ *request, frozen wire.Switch) (none wire.Reply, err error) {
	if err := a.share(); err != nil {
		return none, err
	}
	if frozen.On {
		a.children.freeze()
	} else {
		a.children.thaw()
		a.monitor.wake()
	}
	return none, nil
}
