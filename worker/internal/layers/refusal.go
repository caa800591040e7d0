package layers

import (
	"errors"

	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/runtimes"
)

// Refusals are the errors in storing files that another try would meet again.
func Refusals() []error { return []error{broker.ErrBucketFull, ErrLost, runtimes.ErrTooLarge} }

// WhyRefused gives the reason for a job's result, if err is a refusal.
func WhyRefused(err error) (reason string, refused bool) {
	if refusal, ok := errors.AsType[*runtimes.ExportError](err); ok {
		return refusal.Problem, true
	}
	for _, refusal := range Refusals() {
		if errors.Is(err, refusal) {
			return refusal.Error(), true
		}
	}
	return "", false
}
