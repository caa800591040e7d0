package docker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
)

// settleEvery is how often limits that could not be lowered all the way are tried again.
const settleEvery = 2 * time.Second

// liveSandbox is a runtimes.Live, and runtimes.Checkpointing.
type liveSandbox struct {
	*sandbox
	fatal func() runtimes.Limit

	// limiting is held to change the limits. It guards the size, and all below.
	limiting sync.Mutex
	// settled is set if the enclosure's limits are those of the size. If not, settling sees to it.
	settled  bool
	settling *time.Timer
}

// layeredLive is also runtimes.Changing.
type layeredLive struct {
	*liveSandbox
	layered layeredSandbox
}

func newLive(s *sandbox, spec runtimes.Spec) runtimes.Live {
	live := &liveSandbox{sandbox: s, settled: true}
	live.fatal = sync.OnceValue(live.findFatal)
	if spec.Memory != nil {
		// A restore is given room for all that its source had.
		live.limiting.Lock()
		live.settleLater()
		live.limiting.Unlock()
	}
	if spec.Storage.Layered() {
		return layeredLive{live, layeredSandbox{s, s.enclosure.(*cellEnclosure), spec.Storage}}
	}
	return live
}

func (s layeredLive) Changes(ctx context.Context, tree runtimes.Tree, to io.Writer, maxBytes int64) error {
	return s.layered.Changes(ctx, tree, to, maxBytes)
}

// SetLimits keeps the enclosure's limits at or above the guest's, which stops only the command that passes them.
// The enclosure's follow the use down, which the guest forces once its grace is over.
func (s *liveSandbox) SetLimits(ctx context.Context, asked runtimes.Size) error {
	if asked.MemoryMB <= 0 || asked.CPUs <= 0 || asked.Pids <= 0 {
		return errors.New("a sandbox's memory, CPUs and processes must be above 0")
	}
	s.limiting.Lock()
	defer s.limiting.Unlock()
	size, wide := s.size, s.size
	size.MemoryMB, size.CPUs, size.Pids = asked.MemoryMB, asked.CPUs, asked.Pids
	wide.MemoryMB, wide.CPUs, wide.Pids = max(wide.MemoryMB, size.MemoryMB), size.CPUs, max(wide.Pids, size.Pids)
	// A container of gVisor's may refuse any change, which must show before the guest is told.
	if size != s.size {
		if err := s.enclose(ctx, wide); err != nil {
			return err
		}
	}
	if err := s.Client.SetLimits(ctx, size); err != nil {
		s.settleLater()
		return err
	}
	if s.size = size; s.settled && size == wide {
		return nil
	}
	return s.enclose(ctx, size)
}

// enclose sets the enclosure's limits. It needs the mutex, as does settleLater.
func (s *liveSandbox) enclose(ctx context.Context, size runtimes.Size) error {
	unsettled, err := s.enclosure.setLimits(ctx, size)
	if errors.Is(err, runtimes.ErrFixedSize) {
		return err
	}
	if s.settled = true; unsettled || err != nil {
		s.settleLater()
	}
	if err != nil {
		return fmt.Errorf("change the sandbox's limits: %w", err)
	}
	return nil
}

func (s *liveSandbox) settleLater() {
	if s.settled = false; s.settling == nil {
		s.settling = time.AfterFunc(settleEvery, s.settle)
	}
}

func (s *liveSandbox) settle() {
	s.limiting.Lock()
	defer s.limiting.Unlock()
	if s.settling = nil; s.settled || s.hasEnded() {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), cleanUpTimeout)
	defer cancel()
	if s.enclose(ctx, s.size) != nil {
		s.settleLater() // No caller hears of this failure.
	}
}

// Usage has its CPU time from outside in a cell, and on gVisor. Docker takes too long over a container's.
func (s *liveSandbox) Usage(ctx context.Context) (runtimes.Usage, error) {
	usage, err := s.Client.Usage(ctx)
	// On gVisor the client has asked already.
	if meter := s.Meter(); err == nil && meter != nil && !s.gvisor {
		usage.CPU, err = meter(ctx)
	}
	return usage, err
}

// Fatal must first be called before Destroy, which takes the evidence away.
func (s *liveSandbox) Fatal() runtimes.Limit {
	if !s.hasEnded() {
		return ""
	}
	return s.fatal()
}

func (s *liveSandbox) findFatal() runtimes.Limit {
	s.Close()
	end := s.inquest(context.Background())
	// A guest that is cut off exits with 0, whatever has been killed before. On Linux the lack of memory can only kill it.
	if end == nil || end.exitCode == 0 || (!s.gvisor && end.exitCode != exitKilled) {
		return ""
	}
	return s.causeOfDeath(end, s.NearLimit)
}
