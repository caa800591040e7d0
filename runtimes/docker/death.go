package docker

import (
	"context"
	"errors"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/client"
)

const (
	inquestTimeout             = 20 * time.Second
	exitKilled, exitTerminated = 128 + 9, 128 + 15
)

// ending is how a sandbox's first process ended.
type ending struct {
	exitCode int
	// oomKilled is set if a process was killed for memory, and maybeHosts if the host's lack of it could be the cause.
	oomKilled, maybeHosts bool
	lastWords             []byte
}

// maybeSignalled is false of a guest that was cut off from us, which exits with 0, and of one that lacked memory.
// Linux lets SIGKILL reach a first process only from outside.
func (e *ending) maybeSignalled(gvisor bool) bool {
	return e != nil && e.exitCode != 0 && !e.oomKilled && (gvisor || e.exitCode != exitKilled)
}

const endedByRoot = "sandpit: the sandbox's first process was killed or stopped, which ends the sandbox\n"

// Exec also recognises a command that took its guest down with it, as happens under gVisor.
// Without evidence of that, a lost sandbox is an error. Root can signal the guest and leave
// no evidence, so it gets the blame if all else is well, or it could have its job run again.
func (s *sandbox) Exec(ctx context.Context, exec runtimes.Exec) (runtimes.Outcome, error) {
	outcome, err := s.Client.Exec(ctx, exec)
	// The command has ended, or was only cancelled.
	if err == nil || !s.hasEnded() {
		return outcome, err
	}
	s.Close()
	var end *ending
	var byRoot bool
	reached := outcome.Limit
	outcome.Limit = ""
	switch {
	case errors.Is(err, client.ErrLost):
		end = s.inquest(ctx)
		outcome.Limit = s.causeOfDeath(end, s.NearLimit)
		byRoot = outcome.Limit == "" && s.HasRoot && end.maybeSignalled(s.gvisor)
	case errors.Is(err, client.ErrSilent) && s.gvisor && reached == runtimes.LimitCPU:
		outcome.Limit = reached
	case errors.Is(err, client.ErrSilent) && s.gvisor && s.keptBusy(ctx, outcome.Wall-outcome.Starved):
		outcome.Limit = runtimes.LimitTime
	case errors.Is(err, client.ErrSilent) && s.gvisor && s.HasRoot && s.canBeInspected(ctx):
		if byRoot = true; outcome.Wall-outcome.Starved >= exec.Timeout {
			outcome.Limit = runtimes.LimitTime
		}
	}
	if byRoot {
		outcome.Stderr.Data = append(outcome.Stderr.Data, endedByRoot...)
	} else if outcome.Limit == "" {
		return outcome, explain(err, end)
	}
	outcome.Signal, outcome.SandboxEnded = "SIGKILL", true
	return outcome, nil
}

func (s *sandbox) hasEnded() bool {
	select {
	case <-s.Done():
		return true
	default:
		return false
	}
}

func (s *sandbox) inquest(ctx context.Context) *ending {
	ctx, cancel := context.WithTimeout(ctx, inquestTimeout)
	defer cancel()
	return s.enclosure.ending(ctx)
}

func (s *sandbox) causeOfDeath(end *ending, nearLimit func(runtimes.Limit) bool) runtimes.Limit {
	if end == nil {
		return ""
	}
	// The guest exits with 0 when it is cut off from us.
	crashed := end.exitCode != 0 && end.exitCode != exitKilled && end.exitCode != exitTerminated
	switch {
	case s.gvisor && nearLimit(runtimes.LimitProcesses) && !nearLimit(runtimes.LimitMemory) && (crashed || end.oomKilled):
		return runtimes.LimitProcesses // gVisor's own threads and memory grow with the processes.
	case end.oomKilled && (!end.maybeHosts || nearLimit(runtimes.LimitMemory)):
		return runtimes.LimitMemory
	}
	return ""
}

// canBeInspected is false if the way to the sandbox may be what has stalled.
func (s *sandbox) canBeInspected(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, inquestTimeout)
	defer cancel()
	_, err := s.enclosure.cpuUsed(ctx)
	return err == nil
}

// keptBusy reports whether the sandbox has been competing for CPU all along. gVisor has no
// priorities, so many busy processes can keep the guest from ever reporting their timeout.
func (s *sandbox) keptBusy(ctx context.Context, wall time.Duration) bool {
	ctx, cancel := context.WithTimeout(ctx, inquestTimeout)
	defer cancel()
	used, err := s.enclosure.cpuUsed(ctx)
	// A sandbox that is frozen or cut off uses next to none. One on a crowded host gets only part of its quota.
	const leastShare = 0.2
	return err == nil && float64(used) >= leastShare*min(s.size.CPUs, 1)*float64(wall)
}
