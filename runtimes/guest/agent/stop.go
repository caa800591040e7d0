//go:build linux

package agent

import (
	"time"

	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// stop takes the worker's word on a limit that only it can measure. Its first word stands.
func (a *agent) stop(_ *request, stop wire.Stop) (wire.Reply, error) {
	return wire.Reply{}, refused(a.commands.with(stop.ID, func(c *command) error {
		select {
		case c.stopped <- stop:
		default:
		}
		return nil
	}))
}

// cpuLeft is about how long a command needs to use up its CPU time. It is 0 once the command has.
func (a *agent) cpuLeft(c *command) time.Duration {
	if c.CPULimit == 0 {
		return time.Hour
	}
	used := c.watch.last.cpu - c.watch.first.cpu
	if a.setup.Kernel != wire.Linux || a.children.shared.Load() {
		used = a.children.treeCPU(c.tree)
	}
	if c.cpuUsed = max(c.cpuUsed, used); used > c.CPULimit {
		return 0
	}
	longest := longestInterval
	if !c.Step { // Each look goes through all processes.
		longest = time.Second
	}
	return min(max(time.Duration(float64(c.CPULimit-used)/max(1, a.size().CPUs)), shortestInterval), longest)
}

// treeCPU is for a tree with no cgroup to itself. It misses processes that nobody waited for.
func (c *children) treeCPU(tree treeID) (used time.Duration) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if !c.shared.Load() || tree == everyTree {
		used = c.reaped.cpu
	}
	for _, status := range c.descendants {
		if status.tree == tree || tree == everyTree {
			used += status.cpu + status.childrenCPU
		}
	}
	return used
}
