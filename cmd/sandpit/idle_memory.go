package main

import (
	"context"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"time"
)

// returnIdleMemory gives back what a burst or a large job has left, once idle has held for a while.
// Left to itself the runtime keeps it for minutes, and the sandboxes could use it.
func returnIdleMemory(ctx context.Context, interval time.Duration, idle func() bool) {
	const worthReturning = 12 << 20
	// allocated tells a lull between two jobs from a worker with nothing to do.
	const quietBytes = 2 << 20
	var floor, allocated uint64
	for ticks := time.Tick(interval); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
		}
		before := allocated
		var held uint64
		if held, allocated = memoryUse(); idle() && allocated-before < quietBytes && held > floor+worthReturning {
			// It takes two collections to empty the pools of buffers.
			runtime.GC()
			debug.FreeOSMemory()
			floor, _ = memoryUse()
		}
		floor = min(floor, held)
	}
}

// memoryUse is what the runtime holds of the system's memory, and all that it has ever allocated.
func memoryUse() (held, allocated uint64) {
	samples := []metrics.Sample{{Name: "/memory/classes/total:bytes"}, {Name: "/memory/classes/heap/released:bytes"}, {Name: "/gc/heap/allocs:bytes"}}
	metrics.Read(samples)
	return samples[0].Value.Uint64() - samples[1].Value.Uint64(), samples[2].Value.Uint64()
}
