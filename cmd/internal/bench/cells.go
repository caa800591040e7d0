package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
)

// idleCells measures what each further sandbox in a pool adds, so that the spawner and the fork server count against none.
func idleCells(ctx context.Context, s *stack) (err error) {
	made, err := s.plan(pythonPrint(0))
	if err != nil {
		return err
	}
	runtime, err := s.Open(ctx, s.Runtime)
	if err != nil {
		return err
	}
	b := runtimeBench{stack: s, runtime: runtime, step: made.Steps[0], spec: made.Spec(made.Steps[0], 0)}
	b.spec.Queue, b.spec.Spare = "default", true
	var sandboxes []runtimes.Sandbox
	defer func() {
		for _, sandbox := range sandboxes {
			err = errors.Join(err, destroy(ctx, sandbox))
		}
	}()
	start := func(count int) error {
		for range count {
			sandbox, err := b.start(ctx)
			if err != nil {
				return err
			}
			sandboxes = append(sandboxes, sandbox)
		}
		pause(ctx, max(s.window(3*time.Second), time.Second))
		return nil
	}

	if err := start(1); err != nil {
		return err
	}
	further, others, kernelBefore := s.count(16), processIDs(), kernelMB()
	first, whyNot := s.spawnerProcesses(ctx)
	before := totalMB(first.all, "Pss:")
	if err := start(further); err != nil {
		return err
	}
	var most []target
	if s.Runtime == runtimes.Docker {
		most = append(most, atMost(4))
	}
	switch {
	case errors.Is(whyNot, errNoSpawner):
		s.record("a warm Python sandbox, with no cells", newProcessesMB(others)/float64(further), "MB", most...)
	case whyNot != nil:
		s.omit("a warm Python cell", whyNot)
	default:
		now, err := s.spawnerProcesses(ctx)
		if err != nil {
			return err
		}
		s.record("a warm Python cell", (totalMB(now.all, "Pss:")-before)/float64(further), "MB", most...)
		s.record("the spawner, resident", totalMB(now.spawners, "Rss:"), "MB")
		s.record("the fork server, resident", totalMB(now.forkServers, "Rss:"), "MB")
	}
	s.record("the kernel's memory for each, besides", (kernelMB()-kernelBefore)/float64(further), "MB")

	// A sandbox that cannot run its job would look small.
	for number, sandbox := range sandboxes {
		program := pythonPrint(number)
		stdout, err := b.python(ctx, sandbox, program.Job.Code)
		if err := cmp.Or(err, program.check(stdout)); err != nil {
			return err
		}
	}
	return nil
}

// gauge is one thing that a soak watches. A flat one may not grow.
type gauge struct {
	name, unit string
	value      float64
	flat       bool
}

// soak compares the memory in use after a tenth of many fresh jobs with that at their end.
func soak(ctx context.Context, s *stack) error {
	worker, err := s.warmWorker(ctx, pythonPrint, fourSlots)
	if err != nil {
		return err
	}
	total := max(cmp.Or(s.Samples, s.count(100000)), 2)
	tenth, done := max(total/10, 1), 0
	var readings [2][]gauge
	for i, count := range []int{tenth, total - tenth} {
		work := workload(func(number int) Program { return pythonPrint(done + number) })
		seconds, err := elapsed(ctx, count, inFlight, s.sandpit(work, nil))
		if err != nil {
			return err
		}
		done += count
		s.record(fmt.Sprintf("the rate up to %d jobs", done), float64(count)/seconds, "jobs/s")
		// Removals end, and the pool fills.
		pause(ctx, s.window(5*time.Second))
		processes, err := s.spawnerProcesses(ctx)
		if err != nil {
			s.omit(fmt.Sprintf("spawner and fork server after %d jobs", done), err)
		}
		readings[i] = gauges(worker, processes)
	}
	for i, early := range readings[0] {
		late := readings[1][i]
		s.record(fmt.Sprintf("%s after %d jobs", early.name, tenth), early.value, early.unit)
		s.record(fmt.Sprintf("%s after %d jobs", late.name, total), late.value, late.unit)
		var flat []target
		if early.flat {
			flat = append(flat, atMost(1.1))
		}
		s.record(early.name+": end / tenth", late.value/early.value, "x", flat...)
	}
	return nil
}

// gauges takes resident memory, as the proportional would change with the number of cells that share it.
func gauges(worker *process, processes spawnerProcesses) []gauge {
	return []gauge{
		{"spawner", "MB", totalMB(processes.spawners, "Rss:"), true},
		{"fork server", "MB", totalMB(processes.forkServers, "Rss:"), true},
		{"worker", "MB", worker.residentMB(), true},
		{"kernel", "MB", kernelMB(), true},
		{"kernel's Slab", "MB", meminfoMB("Slab:"), false},
		{"kernel's Slab, unreclaimable", "MB", meminfoMB("SUnreclaim:"), false},
		{"kernel's Percpu", "MB", meminfoMB("Percpu:"), false},
		{"kernel's KernelStack", "MB", meminfoMB("KernelStack:"), false},
		{"cgroups", "cgroups", liveCgroups(), false},
		{"memory cgroups, dying ones too", "cgroups", heldCgroups(), false},
	}
}

func meminfoMB(label string) float64 {
	text, _ := os.ReadFile("/proc/meminfo")
	return numberAfter(text, label) / 1024
}

func kernelMB() float64 { return meminfoMB("Slab:") + meminfoMB("Percpu:") + meminfoMB("KernelStack:") }

const cgroupRoot = "/sys/fs/cgroup"

// liveCgroups counts those of every hierarchy.
func liveCgroups() (count float64) {
	// One that is removed meanwhile is no reason to stop.
	_ = filepath.WalkDir(cgroupRoot, func(_ string, entry fs.DirEntry, _ error) error {
		if entry != nil && entry.IsDir() {
			count++
		}
		return nil
	})
	return count
}

// heldCgroups also counts those that were removed, but that the kernel keeps while any page is charged to them.
func heldCgroups() float64 {
	unified, _ := os.ReadFile(cgroupRoot + "/cgroup.stat")
	if count := numberAfter(unified, "nr_descendants") + numberAfter(unified, "nr_dying_descendants"); !math.IsNaN(count) {
		return count
	}
	controllers, _ := os.ReadFile("/proc/cgroups")
	return numberAfter(controllers, `memory\s+\d+`)
}
