package kernels

import (
	"slices"
	"time"
)

func init() { answerLimit, interruptLimit = time.Minute, 5*time.Minute }

// BePatient keeps a slow machine from costing a cell its interpreter. Only one that ignores SIGINT is killed as soon as usual.
func (k *Kernels) BePatient(ignoresInterrupts bool) {
	last := len(escalation) - 1
	steps, kill := slices.Clone(escalation[:last]), escalation[last]
	if !ignoresInterrupts {
		// The signal is repeated, as one that comes before the cell has begun is lost.
		steps = append(steps, slices.Repeat(steps[last-1:], 40)...)
	}
	kill.wait = time.Minute
	k.escalation = append(steps, kill)
}
