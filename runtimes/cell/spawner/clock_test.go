//go:build linux

package spawner

import (
	"math/rand/v2"
	"os/exec"
	"runtime"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// model is a program on a host, in steps of a millisecond. It works and sleeps by turns.
type model struct {
	cpus float64
	// threads share its work evenly. helpers are runnable beside them, and use next to nothing.
	threads, helpers int
	workMS, sleepMS  int
	// upkeep is the share of a CPU that gVisor takes, however little the program runs.
	upkeep float64
}

// run gives the wall time of ten seconds of the program's life, on a host that lets it run for so much of the time.
func (m model) run(share float64, random *rand.Rand) (wall, starved time.Duration) {
	const ms, life, every = time.Millisecond, 10_000, 20
	clock, quota := stepClock{cpus: m.cpus}, 0.0
	var s span
	for done, nextLook := 0, every; done < life; wall += ms {
		if wall%cpuPeriod == 0 {
			quota = m.cpus * float64(cpuPeriod/ms)
		}
		s.length, s.width = s.length+ms, m.threads+m.helpers
		upkeep := time.Duration(m.upkeep * float64(ms))
		quota, s.used, s.upkeep = quota-m.upkeep, s.used+upkeep, s.upkeep+upkeep
		switch {
		case done%(m.workMS+m.sleepMS) >= m.workMS:
			done, s.width = done+1, 0
		case quota >= float64(m.threads) && random.Float64() < share:
			done, quota, s.used, s.busiest = done+1, quota-float64(m.threads), s.used+time.Duration(m.threads)*ms, s.busiest+ms
		default:
			s.waited += ms
		}
		if nextLook--; nextLook == 0 {
			s.busiest += clock.own
			clock.advance(s)
			s, nextLook = span{}, every/2+random.IntN(every)
		}
	}
	return wall, clock.starved()
}

func TestTheClockShowsWhatAStepTakesOnAnIdleHost(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for name, m := range map[string]model{
		"at work":                 {cpus: 1, threads: 1, workMS: 1},
		"throttled":               {cpus: 0.5, threads: 1, workMS: 1},
		"throttled hard":          {cpus: 0.1, threads: 1, workMS: 1},
		"more threads than CPUs":  {cpus: 2, threads: 8, workMS: 1},
		"fewer threads than CPUs": {cpus: 4, threads: 2, workMS: 1},
		"idle helpers":            {cpus: 4, threads: 1, helpers: 3, workMS: 1},
		"on gVisor":               {cpus: 0.5, threads: 1, workMS: 1, upkeep: 0.02},
		"on a costly gVisor":      {cpus: 0.5, threads: 1, workMS: 1, upkeep: 0.09},
		"asleep":                  {cpus: 0.5, threads: 1, sleepMS: 1},
		"in bursts":               {cpus: 0.5, threads: 1, workMS: 3, sleepMS: 14},
		"in long bursts":          {cpus: 0.5, threads: 1, workMS: 1000, sleepMS: 1500},
	} {
		alone, starved := m.run(1, random)
		if starved > cpuPeriod+alone/100 {
			t.Errorf("%s: starved for %v of %v on an idle host", name, starved, alone)
		}
		for _, share := range []float64{0.6, 0.2, 0.05} {
			if wall, starved := m.run(share, random); (wall - starved - alone).Abs() > alone/10 {
				t.Errorf("%s: it takes %v alone, but %v less %v with %v of the host", name, alone, wall, starved, share)
			}
		}
	}
}

func TestThreadsOnOneCPUCountOnce(t *testing.T) {
	start := func(script string) *thread {
		command := exec.CommandContext(t.Context(), "sh", "-c", script)
		if err := command.Start(); err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = command.Wait() })
		return &thread{id: command.Process.Pid}
	}
	const spin = `echo -n "a) S (b" >/proc/self/comm; while :; do :; done`
	threads := []*thread{start(spin), start(spin), start("exec sleep 600"), {id: 1 << 30}}
	await := func(want int) {
		t.Helper()
		for deadline := time.Now().Add(time.Minute); len(findRunnable(threads, 4)) != want; time.Sleep(time.Millisecond) {
			if time.Now().After(deadline) {
				t.Fatalf("found %d, want %d", len(findRunnable(threads, 4)), want)
			}
		}
	}
	await(min(2, runtime.NumCPU()))
	var one unix.CPUSet
	threads[0].takeCPU(&one)
	for _, spinner := range threads[:2] {
		if err := unix.SchedSetaffinity(spinner.id, &one); err != nil {
			t.Fatal(err)
		}
	}
	await(1)
}
