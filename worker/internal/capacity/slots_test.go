package capacity

import (
	"context"
	"errors"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
)

func asleep(context.Context) (time.Duration, error) { return 0, nil }

// machine is a host of two CPUs whose worker has an endless backlog of like jobs, none of which ends.
type machine struct {
	// others is how many CPUs are busy besides, and each is what one job uses.
	others, each float64
	// stuck jobs never get as far as their programs.
	stuck, unreadable bool
	meter             runtimes.Meter

	mutex  sync.Mutex
	jobs   []*Slot
	rested int
	time   CPUTime
}

func (m *machine) read() (CPUTime, error) {
	if m.unreadable {
		return CPUTime{}, errors.New("no /proc")
	}
	m.mutex.Lock()
	defer m.mutex.Unlock()
	m.time.CPUs, m.time.Total = 2, m.time.Total+200
	m.time.Idle += int64(100 * max(2-m.others-m.each*float64(len(m.jobs)), 0))
	return m.time, nil
}

func (m *machine) fill(slots *Slots) {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	for free, _ := slots.Load(); free > 0; free-- {
		slot := slots.Take(func() { m.rested++ })
		if m.jobs = append(m.jobs, slot); !m.stuck {
			// A job of two steps is still one job.
			slot.Begin(m.meter)
			slot.Begin(m.meter)
		}
	}
}

func TestJobsAreTakenWhileCPUsAreIdle(t *testing.T) {
	for name, c := range map[string]struct {
		*machine
		want int
	}{
		"sleepers, up to the bound":           {&machine{meter: asleep}, 4 * jobsPerSlot},
		"sleepers that are not measured":      {&machine{}, 4},
		"sleepers beside one busy CPU":        {&machine{meter: asleep, others: 1}, 4 * jobsPerSlot},
		"sleepers on a host that others fill": {&machine{meter: asleep, others: 2}, 4},
		"jobs of the default size":            {&machine{meter: asleep, each: 0.5}, 4},
		"jobs of a whole CPU":                 {&machine{meter: asleep, each: 1}, 4},
		"jobs that mostly wait":               {&machine{meter: asleep, each: 0.1}, 16},
		"jobs that wait for a sandbox":        {&machine{meter: asleep, stuck: true}, 4},
		"a host that tells nothing":           {&machine{meter: asleep, unreadable: true}, 4},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var slots *Slots
				slots = NewSlots(SlotsConfig{Count: 4, CPUs: 2, ReadCPU: c.read, Freed: func() { c.fill(slots) }})
				c.fill(slots)
				ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
				defer cancel()
				slots.Run(ctx)
				if free, jobs := slots.Load(); free != 0 || jobs != c.want || c.rested != c.want-4 {
					t.Errorf("%d jobs, of which %d rest, and %d free slots; want %d jobs", jobs, c.rested, free, c.want)
				}
				for _, slot := range c.jobs {
					slot.Release()
				}
				if free, jobs := slots.Load(); free != 4 || jobs != 0 {
					t.Errorf("at the end there are %d jobs and %d free slots", jobs, free)
				}
			})
		})
	}
}

func TestAnOldBusyJobKeepsItsSlotAndANewOneIsNotJudged(t *testing.T) {
	slots, rested := NewSlots(SlotsConfig{Count: 4, CPUs: 2}), ""
	begin := func(name string) { slots.Take(func() { rested += name }).Begin(asleep) }
	synctest.Test(t, func(*testing.T) {
		begin("old ")
		begin("sleeper ")
		since := time.Now()
		time.Sleep(time.Millisecond)
		begin("new ")
		for _, slot := range slots.rest(0.5, since) {
			slot.onRest()
		}
	})
	if rested != "sleeper " {
		t.Errorf("these rest: %s", rested)
	}
}

func TestOnlyRestingJobsThatWakeUpFillSlots(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var m machine
		var woke time.Time
		meter := func(context.Context) (time.Duration, error) {
			m.mutex.Lock()
			defer m.mutex.Unlock()
			return time.Duration(m.each * float64(time.Since(woke))), nil
		}
		slots := NewSlots(SlotsConfig{Count: 4, CPUs: 2, ReadCPU: m.read, Freed: func() {}})
		for range 2 {
			m.jobs = append(m.jobs, slots.Take(func() {}))
			m.jobs[len(m.jobs)-1].Begin(meter)
		}
		go slots.Run(t.Context())
		after := func(what string, others, each float64, want int) {
			m.mutex.Lock()
			m.others, m.each, woke = others, each, time.Now()
			m.mutex.Unlock()
			time.Sleep(4 * meterInterval)
			if free, jobs := slots.Load(); free != want || jobs != 2 {
				t.Errorf("%s: %d jobs and %d free slots, want %d free", what, jobs, free, want)
			}
		}
		after("asleep", 0, 0, 4)
		after("asleep on a busy host", 2, 0, 4)
		after("awake", 0, 1, 0)
		after("asleep again", 0, 0, 4)
		after("on a busy host again", 2, 0, 4)
		m.jobs[0].Begin(meter)
		after("one starts its next test", 2, 0, 3)
		m.jobs[1].Begin(nil)
		after("the other moves to a sandbox that is not measured", 0, 0, 3)
		// The watch ends by itself once no job is left.
		m.jobs[0].Release()
		m.jobs[1].Release()
		time.Sleep(window)
	})
}

func TestTheKernelsCountersAreRead(t *testing.T) {
	const stat = "cpu  100 10 50 800 20 5 5 10 99 99\ncpu0 1 1 1 1\ncpu1 1 1 1 1\nintr 1 2 3\n"
	got, err := parseCPU(strings.NewReader(stat))
	if err != nil || got != (CPUTime{Idle: 800, Total: 1000, CPUs: 2}) {
		t.Errorf("got %+v, %v", got, err)
	}
	if used := got.usedSince(got); used < 2 {
		t.Errorf("counters that stand still show %v CPUs in use", used)
	}
	for _, bad := range []string{"", "cpu  0 0 0 0\ncpu0 0 0 0 0\n", "cpu  a b\ncpu0 1\n"} {
		if _, err := parseCPU(strings.NewReader(bad)); err == nil {
			t.Errorf("%q was accepted", bad)
		}
	}
	if here, err := ReadCPU(); err != nil || here.Idle > here.Total {
		t.Errorf("this machine gives %+v, %v", here, err)
	}
}
