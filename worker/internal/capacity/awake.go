package capacity

import (
	"context"
	"sync"
	"time"
)

// meterInterval is the pause between readings of the resting jobs' meters, which are read only while the CPUs are full.
const meterInterval = 500 * time.Millisecond

type meterReading struct {
	used time.Duration
	at   time.Time
}

// restingCPUs is how many CPUs the resting jobs have used since their meters were last read. The host's own
// counters cannot tell that from the work of other programs, for which sleepers must not lose their rest.
func (s *Slots) restingCPUs(ctx context.Context) (cpus float64) {
	ctx, cancel := context.WithTimeout(ctx, 4*meterInterval)
	defer cancel()
	var group sync.WaitGroup
	s.mutex.Lock()
	for _, slot := range s.resting {
		meter := slot.meter
		group.Go(func() {
			used, err := meter(ctx)
			s.mutex.Lock()
			defer s.mutex.Unlock()
			if err != nil || !slot.resting {
				return
			}
			if last := slot.metered; !last.at.IsZero() {
				cpus += float64(max(used-last.used, 0)) / float64(time.Since(last.at))
			}
			slot.metered = meterReading{used, time.Now()}
		})
	}
	s.mutex.Unlock()
	group.Wait()
	return cpus
}

func (s *Slots) setAwake(slots int) {
	s.mutex.Lock()
	if len(s.resting) == 0 {
		slots = 0
	}
	freed := slots < s.awake
	s.awake = slots
	s.mutex.Unlock()
	if freed {
		s.config.Freed()
	}
}
