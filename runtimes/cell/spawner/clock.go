//go:build linux

package spawner

import "time"

const (
	cpuPeriod = cpuPeriodUS * time.Microsecond
	// mostLead keeps errors that make a step's clock fast from hiding later starvation.
	mostLead = 2 * cpuPeriod
	// upkeepShare of a CPU is the most that gVisor's timers may take. They run on while a step is starved, and then are a large part of its use.
	upkeepShare = 0.1
)

// stepClock works out how long a step would have taken on an idle host: the time that it slept, and the time that its
// CPU use takes at the pace that its threads and its quota allow. The rest of its wall time is starved.
//
// CPU use is the cgroup's, so threads that have ended count. And all of it moves the clock, so a program that contends
// with itself, or is throttled, gains nothing.
type stepClock struct {
	cpus float64
	// own is the time on this clock, and wall that on the host's.
	own, wall time.Duration
	// spent is the CPU time that has been used ahead of the quota's even pace.
	spent time.Duration
	// waited and waiting are the most that the kernel's own records allow for waits that have ended, and for one that has not.
	waited, waiting time.Duration
	// excused is the part of gVisor's upkeep that has been put down to the starved time. It grows only with mostStarved.
	upkeep, excused, mostStarved time.Duration
}

// span is the time between two looks at a cell.
type span struct {
	// upkeep is the part of used that gVisor's own processes took.
	length, used, upkeep time.Duration
	// width is how many CPUs the step could have used at the span's end. That stands for all of it, which is right on
	// average, as looks come at random.
	width int
	// busiest is the least that the clock can now show, as no thread runs on two CPUs at once.
	busiest         time.Duration
	waited, waiting time.Duration
}

func (c *stepClock) advance(s span) {
	// Upkeep is taken to be spread evenly over the wall time. With a small quota, a larger share would let a step's own throttling earn it time.
	c.upkeep += s.upkeep
	share := min(float64(c.upkeep)/float64(max(c.wall+s.length, 1)), upkeepShare, c.cpus/5)
	excused := max(0, min(s.upkeep, s.used, time.Duration(share*float64(c.mostStarved))-c.excused))
	c.excused, s.used = c.excused+excused, s.used-excused
	took := s.used / time.Duration(max(s.width, 1))
	if s.width == 0 {
		took += s.length
	}
	took = max(took, s.busiest-c.own)
	// Even at the worst moment, a step with part of a CPU can use one period's quota at full speed.
	burst := time.Duration(max(0, c.cpus*(1-c.cpus)) * float64(cpuPeriod))
	c.spent = max(0, c.spent+s.used-time.Duration(c.cpus*float64(took)))
	if c.spent > burst {
		took, c.spent = took+time.Duration(float64(c.spent-burst)/c.cpus), burst
	}
	c.wall, c.waited, c.waiting = c.wall+s.length, c.waited+s.waited, s.waiting
	c.own = min(c.own+took, c.wall+mostLead)
	c.mostStarved = max(c.mostStarved, c.starved())
}

// starved is also held to the kernel's records, which takes away what chance adds on an idle host.
func (c *stepClock) starved() time.Duration { return max(0, min(c.wall-c.own, c.waited+c.waiting)) }
