// Package faults lets tests kill a worker at an exact point, or break one of its rules to show that
// the chaos checker notices. Only a build with the tag "faults" reads SANDPIT_FAULT;
// in any other, all of this compiles to nothing.
//
// Internal to Sandpit: only jobs and jobs/queue are offered to users.
package faults

import (
	"os"
	"syscall"
)

// Fault is a value of SANDPIT_FAULT.
type Fault string

// The faults.
const (
	DiePulled    Fault = "die:pulled"
	DieClaimed   Fault = "die:claimed"
	DieCommitted Fault = "die:committed"
	DiePublished Fault = "die:published"
	// BreakFencing makes a worker that has lost its claim carry on, and overwrite the newer attempt.
	BreakFencing Fault = "break:fencing"
	// BreakAckOrder acks a job before it has run.
	BreakAckOrder Fault = "break:ack-order"
)

// Set reports whether the fault was asked for.
func (f Fault) Set() bool { return enabled && os.Getenv("SANDPIT_FAULT") == string(f) }

// Strike kills the process if the fault was asked for.
func (f Fault) Strike() {
	if f.Set() {
		_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
		select {}
	}
}
