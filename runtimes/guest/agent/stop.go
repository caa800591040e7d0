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

// cpuLeft is about how long a step needs to use up its CPU time. It is 0 once the step has.
func (a *agent) cpuLeft(c *command) time.Duration {
	if c.CPULimit == 0 {
		return time.Hour
	}
	used := c.watch.last.cpu - c.watch.first.cpu
	if a.setup.Kernel != wire.Linux || a.children.shared.Load() {
		used = a.children.stepCPU()
	}
	if used > c.CPULimit {
		return 0
	}
	return min(max(time.Duration(float64(c.CPULimit-used)/max(1, a.setup.Size.CPUs)), shortestInterval), longestInterval)
}

// stepCPU is for a step with no cgroup to itself. It misses processes that nobody waited for.
func (c *children) stepCPU() (used time.Duration) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if !c.shared.Load() {
		used = c.reaped.cpu
	}
	for _, status := range c.descendants {
		if status.tree == stepTree {
			used += status.cpu + status.childrenCPU
		}
	}
	return used
}
