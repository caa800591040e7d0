package capacity

import (
	"context"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
)

const (
	// window is the span over which the use of CPU is judged. A program that is held to a fraction of a CPU
	// runs and stops in periods of this length, and over a shorter span could pass for a sleeper.
	window   = 100 * time.Millisecond
	readings = 4
	// minIdleCPUs is room for one job of the default size.
	minIdleCPUs = 0.5
	// jobsPerSlot bounds the crowd that could wake up together.
	jobsPerSlot = 16
	// maxResting leaves half of the cells that a spawner can hold to the other jobs and the pool.
	maxResting = 1024
)

// Slots says how many jobs a worker may take. A job holds a slot from its pull to its end, unless it is found to rest:
// its program runs, and the host's CPUs are idle all the same. So a busy host still fills every slot, whoever
// keeps it busy, and an idle one takes job after job. While the CPUs are full, what resting jobs use of them fills slots too.
type Slots struct {
	config SlotsConfig
	begun  chan struct{}

	mutex sync.Mutex
	// taken counts the jobs that hold a slot, and awake the slots that resting jobs fill by their use of CPU.
	taken, awake int
	// running holds the taken slots whose programs may come to rest, oldest first.
	running, resting []*Slot
}

// SlotsConfig sets Slots up. With only Count, no job ever rests.
type SlotsConfig struct {
	Count int
	// CPUs is how many the host has, and ReadCPU tells how much they have been used.
	CPUs    int
	ReadCPU func() (CPUTime, error)
	// Freed is called when slots have come free, other than by Release.
	Freed func()
}

// Slot is one job's place on the worker.
type Slot struct {
	slots   *Slots
	onRest  func()
	begunAt time.Time
	resting bool
	// meter is that of its latest program, and metered its reading since the job came to rest, if there is one.
	meter   runtimes.Meter
	metered meterReading
}

// NewSlots starts nothing: no job rests until Run is called.
func NewSlots(config SlotsConfig) *Slots {
	return &Slots{config: config, begun: make(chan struct{}, 1)}
}

// Most is how many jobs can ever be in hand at once.
func (s *Slots) Most() int { return min(s.config.Count*jobsPerSlot, s.config.Count+maxResting) }

// Load counts the slots that are free, and the jobs in hand.
func (s *Slots) Load() (free, jobs int) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	return max(s.config.Count-s.taken-s.awake, 0), s.taken + len(s.resting)
}

// Take gives a job a slot that Load has shown to be free. onRest is called if the job comes to rest.
func (s *Slots) Take(onRest func()) *Slot {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.taken++
	return &Slot{slots: s, onRest: onRest}
}

// Begin says that a program of the job starts, for which a resting job takes a slot again, free or not. Before the first,
// the job never rests: one that waits for an image or for Postgres uses no CPU either, and would let the worker empty the queue.
// Nor does it with no meter: if a crowd woke up together, the time that they starved each other would count against them.
func (slot *Slot) Begin(meter runtimes.Meter) {
	s := slot.slots
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if slot.resting || slot.meter == nil {
		slot.begunAt = time.Now()
	} else if meter != nil {
		slot.meter = meter
		return
	}
	slot.leave()
	s.taken, slot.meter = s.taken+1, meter
	if meter == nil {
		return
	}
	s.running = append(s.running, slot)
	select {
	case s.begun <- struct{}{}:
	default:
	}
}

// Release is called once, when the job has ended.
func (slot *Slot) Release() {
	slot.slots.mutex.Lock()
	defer slot.slots.mutex.Unlock()
	slot.leave()
}

// leave needs the lock.
func (slot *Slot) leave() {
	s, isThis := slot.slots, func(other *Slot) bool { return other == slot }
	if !slot.resting {
		s.taken, s.running = s.taken-1, slices.DeleteFunc(s.running, isThis)
		return
	}
	slot.resting, slot.metered, s.resting = false, meterReading{}, slices.DeleteFunc(s.resting, isThis)
	if len(s.resting) == 0 {
		s.awake = 0
	}
}

// Run watches the CPUs while a program holds a slot or rests, until ctx ends.
func (s *Slots) Run(ctx context.Context) {
	for s.config.ReadCPU != nil {
		select {
		case <-ctx.Done():
			return
		case <-s.begun:
			s.watch(ctx)
		}
	}
}

func (s *Slots) watch(ctx context.Context) {
	type reading struct {
		CPUTime
		at time.Time
	}
	var recent []reading
	var metered time.Time
	for ctx.Err() == nil {
		// Most programs have ended by the first look, and cost no reading.
		time.Sleep(window / readings)
		if !s.anyRunning() {
			return
		}
		now, err := s.config.ReadCPU()
		if err != nil {
			// With no sign of idle CPUs, every job keeps its slot.
			recent = nil
			continue
		}
		if recent = append(recent, reading{now, time.Now()}); len(recent) <= readings {
			continue
		}
		used, since := now.usedSince(recent[0].CPUTime), recent[0].at
		recent = slices.Delete(recent, 0, 1)
		if float64(s.config.CPUs)-used < minIdleCPUs {
			if time.Since(metered) >= meterInterval {
				s.setAwake(s.slotsFor(s.restingCPUs(ctx)))
				metered = time.Now()
			}
			continue
		}
		s.setAwake(0)
		rested := s.rest(used, since)
		for _, slot := range rested {
			slot.onRest()
		}
		if len(rested) > 0 {
			s.config.Freed()
		}
	}
}

func (s *Slots) anyRunning() bool {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	return len(s.running)+len(s.resting) > 0
}

// slotsFor is how many slots this use of CPU fills.
func (s *Slots) slotsFor(cpus float64) int {
	return int(math.Round(cpus / float64(s.config.CPUs) * float64(s.config.Count)))
}

// rest frees the slots that the CPUs used since a time do not account for. Only a program that ran for all of
// that span is judged. The youngest go first, as an older one that still has its slot was busy at an earlier look.
func (s *Slots) rest(usedCPUs float64, since time.Time) (rested []*Slot) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	judged := 0
	for judged < len(s.running) && !s.running[judged].begunAt.After(since) {
		judged++
	}
	first := max(s.slotsFor(usedCPUs), judged-(s.Most()-s.config.Count-len(s.resting)))
	if first >= judged {
		return nil
	}
	rested = slices.Clone(s.running[first:judged])
	s.running = slices.Delete(s.running, first, judged)
	for _, slot := range rested {
		slot.resting = true
	}
	s.taken, s.resting = s.taken-len(rested), append(s.resting, rested...)
	return rested
}
