package capacity

import (
	"context"
	"math"
	"slices"
	"sync"
	"time"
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
// keeps it busy, and an idle one takes job after job.
type Slots struct {
	config SlotsConfig
	begun  chan struct{}

	mutex sync.Mutex
	// taken and resting count jobs, and running holds the taken slots whose programs have begun, oldest first.
	taken, resting int
	running        []*Slot
}

// SlotsConfig sets Slots up. With only Count, no job ever rests.
type SlotsConfig struct {
	Count int
	// CPUs is how many the host has, and ReadCPU tells how much they have been used.
	CPUs    int
	ReadCPU func() (CPUTime, error)
	// Freed is called when jobs have begun to rest.
	Freed func()
}

// Slot is one job's place on the worker.
type Slot struct {
	slots   *Slots
	onRest  func()
	begunAt time.Time
	resting bool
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
	return s.config.Count - s.taken, s.taken + s.resting
}

// Take gives a job a slot that Load has shown to be free. onRest is called if the job comes to rest.
func (s *Slots) Take(onRest func()) *Slot {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.taken++
	return &Slot{slots: s, onRest: onRest}
}

// Begin says that a program of the job starts. Before the first does, the job never rests: one that waits for an image
// or for Postgres uses no CPU either, and would let the worker empty the queue.
func (slot *Slot) Begin() {
	s := slot.slots
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if !slot.begunAt.IsZero() {
		return
	}
	slot.begunAt, s.running = time.Now(), append(s.running, slot)
	select {
	case s.begun <- struct{}{}:
	default:
	}
}

// Release is called once, when the job has ended.
func (slot *Slot) Release() {
	s := slot.slots
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if slot.resting {
		s.resting--
		return
	}
	s.taken--
	s.running = slices.DeleteFunc(s.running, func(other *Slot) bool { return other == slot })
}

// Run watches the CPUs while a program holds a slot, until ctx ends.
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
		rested := s.rest(now.usedSince(recent[0].CPUTime), recent[0].at)
		recent = slices.Delete(recent, 0, 1)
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
	return len(s.running) > 0
}

// rest frees the slots that the CPUs used since a time do not account for. Only a program that ran for all of
// that span is judged. The youngest go first, as an older one that still has its slot was busy at an earlier look.
func (s *Slots) rest(usedCPUs float64, since time.Time) (rested []*Slot) {
	cpus := float64(s.config.CPUs)
	if cpus-usedCPUs < minIdleCPUs {
		return nil
	}
	s.mutex.Lock()
	defer s.mutex.Unlock()
	judged := 0
	for judged < len(s.running) && !s.running[judged].begunAt.After(since) {
		judged++
	}
	busy := int(math.Round(usedCPUs / cpus * float64(s.config.Count)))
	first := max(busy, judged-(s.Most()-s.config.Count-s.resting))
	if first >= judged {
		return nil
	}
	rested = slices.Clone(s.running[first:judged])
	s.running = slices.Delete(s.running, first, judged)
	for _, slot := range rested {
		slot.resting = true
	}
	s.taken, s.resting = s.taken-len(rested), s.resting+len(rested)
	return rested
}
