package conformance_test

import (
	"cmp"
	"encoding/json"
	"flag"
	"maps"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/rig"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/docker"
	"github.com/sandpit-run/sandpit/runtimes/microvm"
	"github.com/sandpit-run/sandpit/worker"
)

const (
	// coldQueue's worker keeps no spares, which for a language or size that one case uses would double the suite's cost.
	coldQueue = "cold"
	// patientS replaces the default time limit, so that no verdict depends on the machine's speed.
	patientS = 330.0
)

var (
	exact = flag.Bool("exact", false, "stretch no time limit, which needs a quiet machine")
	// In a machine the guest starts processes as it does on docker, and emulating those cases takes five minutes.
	// Each further language costs as much as a minute, for its image's disk and its compiler.
	allEmulated = flag.Bool("all-emulated", false, "also run processes.yaml, environments.jsonl and all languages under emulation")
)

// subject is a runtime under test, with its workers.
type subject struct {
	*rig.Rig
	runtime  runtimes.Runtime
	emulated bool
}

// emulated names the setup whose processor is emulated.
const emulated = "qemu"

// setups has no way to skip: a runtime that cannot run here fails. Only Firecracker is optional.
func setups() map[string]func(*testing.T) runtimes.Runtime {
	all := map[string]func(*testing.T) runtimes.Runtime{
		"docker": func(t *testing.T) runtimes.Runtime { return newCells(t, runtimes.Docker) },
		"gvisor": func(t *testing.T) runtimes.Runtime { return newCells(t, runtimes.GVisor) },
		emulated: func(t *testing.T) runtimes.Runtime { return newMachines(t, microvm.Emulation) },
	}
	if microvm.HasFirecracker() {
		all["firecracker"] = func(t *testing.T) runtimes.Runtime { return newMachines(t, microvm.Firecracker) }
	}
	return all
}

// newCells fails the test if the runtime falls back to containers, on which most cases would pass too.
func newCells(t *testing.T, name string) runtimes.Runtime {
	runtime := testenv.Engine(t).Runtime(name)
	t.Cleanup(func() {
		if !hasCells(runtime) {
			t.Error("this host has refused cells")
		}
	})
	return runtime
}

func hasCells(runtime runtimes.Runtime) bool {
	resizing, resizes := runtime.(runtimes.Resizing)
	return resizes && resizing.Yields()
}

func newContainers(t *testing.T, name string) runtimes.Runtime {
	engine, err := docker.New(docker.Config{Deployment: testenv.Deployment(t), GuestPath: testenv.Guest(t), LongestJob: time.Hour, NoCells: true})
	must.Succeed(t, err)
	t.Cleanup(func() { must.Succeed(t, engine.Close()) })
	return engine.Runtime(name)
}

func newMachines(t *testing.T, monitor string) runtimes.Runtime {
	machines, err := microvm.New(microvm.Config{
		Images: testenv.Engine(t), Deployment: testenv.Deployment(t), GuestPath: testenv.Guest(t), LongestJob: time.Hour, Monitor: monitor,
	})
	must.Succeed(t, err)
	return machines
}

func newSubject(t *testing.T, runtime runtimes.Runtime, emulated bool) subject {
	s := subject{Rig: rig.New(t, coldQueue), runtime: runtime, emulated: emulated}
	// Idle machines and gVisor kernels take CPU time, so the pool has room for only one or two of those.
	warmMB := 110
	if runtime.Name() == runtimes.MicroVM {
		warmMB = 220
	}
	for queue, poolMB := range map[string]int{jobs.DefaultQueue: warmMB, coldQueue: 1} {
		s.Worker(t, worker.Config{
			Runtimes: []runtimes.Runtime{runtime}, Queues: []worker.Queue{{Name: queue, Weight: 1}},
			Slots: 4, MemoryMB: 16 << 10, PoolMemoryMB: poolMB,
		})
	}
	return s
}

// run sends a job, and fails the test if the result is not as expected, or took a second attempt.
func (s subject) run(t *testing.T, job, expect object) (result object) {
	t.Helper()
	testenv.Image(t, as[string](job["language"]))
	job, limits, queue := s.fit(job)
	var found []string
	for {
		body, err := json.Marshal(job)
		must.Succeed(t, err)
		result = convert[object](t, s.StartMessage(t, broker.Message{Queue: queue, ID: cmp.Or(as[string](job["id"]), jobs.NewID()), Body: body})())
		found = append(mismatches(result, expect), mismatches(result, object{"attempts": 1.0, "runtime": s.runtime.Name()})...)
		// On a busy machine a short time limit can end a program before it has written all. That one gets longer.
		timeout := as[float64](limits["timeout_s"])
		if len(found) == 0 || result["status"] != "timeout" || timeout > 10 || *exact {
			break
		}
		limits["timeout_s"] = 3 * timeout
	}
	for _, mismatch := range found {
		t.Error(mismatch)
	}
	if len(found) > 0 {
		t.Logf("%s: %s\nstderr: %.2000s", result["status"], result["message"], result["stderr"])
	}
	return result
}

// fit adapts a copy of the job to this runtime, and picks its queue.
func (s subject) fit(original object) (job, limits object, queue string) {
	job, limits, queue = maps.Clone(original), object{"timeout_s": patientS}, jobs.DefaultQueue
	if job["language"] != "python" && job["language"] != "bash" {
		queue = coldQueue
	}
	if *exact {
		delete(limits, "timeout_s")
	}
	if s.emulated {
		limits["cpus"] = 1
	}
	for name, value := range as[object](job["limits"]) {
		limits[name] = value
		if name != "timeout_s" && name != "output_bytes" {
			queue = coldQueue
		}
	}
	// The cold worker keeps no used sandbox either.
	if job["reuse"] != nil {
		queue = jobs.DefaultQueue
	}
	// A job can continue only from its own queue.
	if job["keep_workspace"] != nil || job["from"] != nil {
		queue = coldQueue
	}
	job["limits"], job["runtime"] = limits, s.runtime.Name()
	return job, limits, queue
}
