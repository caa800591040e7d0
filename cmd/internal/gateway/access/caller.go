package access

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
)

// ErrForbidden reports a good token that does not reach what it asked for.
var ErrForbidden = errors.New("forbidden")

// Caller is the holder of a live token. The zero value reaches nothing.
type Caller struct{ store.Token }

// Queue settles which queue a request is for: the one named, or the token's only one, or else the default.
func (c Caller) Queue(named string) (string, error) {
	if named == "" {
		if named = jobs.DefaultQueue; len(c.Queues) == 1 {
			named = c.Queues[0]
		}
	}
	if err := jobs.CheckQueue(named); err != nil {
		return "", err
	}
	if !c.Operator && !slices.Contains(c.Queues, named) {
		return "", fmt.Errorf("%w: the token does not reach the queue %q, only %s", ErrForbidden, named, strings.Join(c.Queues, ", "))
	}
	return named, nil
}

// ReuseKey is the key for those of the caller's jobs that have none, or "".
func (c Caller) ReuseKey() string {
	if !c.Reuse {
		return ""
	}
	return "token-" + c.ID
}
