package docker

import (
	"fmt"
	"time"
)

// ParallelPulls is how many images an engine pulls at once.
const ParallelPulls = parallelPulls

// RecheckOften has the engine look at a job's image again at nearly every use. Call it before the engine is used.
func (e *Engine) RecheckOften() { e.recheck = time.Millisecond }

// SeeManyImages does to the engine what as many new images as it remembers would do.
func (e *Engine) SeeManyImages() {
	for i := range maxJobImages {
		e.makeRoomFor(fmt.Sprint("image", i))
	}
}

// Remembered counts what the engine holds about images.
func (e *Engine) Remembered() (count int) {
	for range e.cellsWork.Range {
		count++
	}
	return count + len(e.images.entries) + len(e.guestMounts.entries) + len(e.volumes.entries) + len(e.vetted.entries)
}
