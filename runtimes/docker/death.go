package docker

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/docker/docker/api/types/container"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/client"
)

const inquestTimeout = 20 * time.Second

// Exec also recognises a command that took its guest down with it, as happens under gVisor.
// Without evidence of that, a lost sandbox is an error.
func (s *sandbox) Exec(ctx context.Context, exec runtimes.Exec) (runtimes.Outcome, error) {
	outcome, err := s.Client.Exec(ctx, exec)
	select {
	case <-s.Done():
	default: // The command has ended, or was only cancelled.
		return outcome, err
	}
	if err == nil {
		return outcome, nil
	}
	s.Close()
	var state *container.State
	switch {
	case errors.Is(err, client.ErrLost):
		state = s.finalState(ctx)
		outcome.Limit = s.causeOfDeath(state, s.NearLimit)
	case errors.Is(err, client.ErrSilent) && s.gvisor && s.keptBusy(ctx, outcome.Wall):
		outcome.Limit = runtimes.LimitTime
	}
	if outcome.Limit == "" {
		return outcome, s.explain(err, state)
	}
	outcome.Signal, outcome.SandboxEnded = "SIGKILL", true
	return outcome, nil
}

func (s *sandbox) causeOfDeath(state *container.State, nearLimit func(runtimes.Limit) bool) runtimes.Limit {
	if state == nil {
		return ""
	}
	const killed, terminated = 128 + 9, 128 + 15
	// The guest exits with 0 when it is cut off from us.
	crashed := state.ExitCode != 0 && state.ExitCode != killed && state.ExitCode != terminated
	// Under cgroup v2 Docker's flag is also set by the host's OOM killer, so it is not evidence alone.
	ownMemory := state.OOMKilled && (!s.unifiedCgroup || nearLimit(runtimes.LimitMemory))
	switch {
	case s.gvisor && nearLimit(runtimes.LimitProcesses) && !nearLimit(runtimes.LimitMemory) && (crashed || state.OOMKilled):
		return runtimes.LimitProcesses // gVisor's own threads and memory grow with the processes.
	case ownMemory:
		return runtimes.LimitMemory
	}
	return ""
}

// finalState is nil if Docker cannot tell.
func (s *sandbox) finalState(ctx context.Context) *container.State {
	ctx, cancel := context.WithTimeout(ctx, inquestTimeout)
	defer cancel()
	if s.awaitExit(ctx) != nil {
		return nil
	}
	// The news of an OOM can reach Docker just after the news of the exit.
	const looks, between = 3, 100 * time.Millisecond
	for look := 1; ; look++ {
		found, err := s.engine.client.ContainerInspect(ctx, s.id)
		if err != nil {
			return nil
		}
		if found.State.OOMKilled || look == looks {
			return found.State
		}
		time.Sleep(between)
	}
}

// keptBusy reports whether the sandbox has been competing for CPU all along. gVisor has no
// priorities, so many busy processes can keep the guest from ever reporting their timeout.
func (s *sandbox) keptBusy(ctx context.Context, wall time.Duration) bool {
	ctx, cancel := context.WithTimeout(ctx, inquestTimeout)
	defer cancel()
	response, err := s.engine.client.ContainerStatsOneShot(ctx, s.id)
	if err != nil {
		return false
	}
	defer func() { _ = response.Body.Close() }()
	var stats container.StatsResponse
	if json.NewDecoder(response.Body).Decode(&stats) != nil {
		return false
	}
	// A sandbox that is frozen or cut off uses next to none. One on a crowded host gets only part of its quota.
	const leastShare = 0.2
	return float64(stats.CPUStats.CPUUsage.TotalUsage) >= leastShare*min(s.cpus, 1)*float64(wall)
}
