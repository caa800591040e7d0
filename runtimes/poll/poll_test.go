package poll

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

func TestPollingEndsWithTheCheckOrTheContext(t *testing.T) {
	errCheck, errLate := errors.New("the check failed"), errors.New("too late")
	for _, c := range []struct {
		name          string
		doneAfter     time.Duration
		failure, want error
	}{
		{name: "done at once"},
		{name: "done after the library's own time limit", doneAfter: 20 * time.Minute},
		{name: "a failed check", doneAfter: time.Hour, failure: errCheck, want: errCheck},
		{name: "an ended context", doneAfter: time.Hour, want: errLate},
	} {
		t.Run(c.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				ctx, cancel := context.WithTimeoutCause(t.Context(), 30*time.Minute, errLate)
				defer cancel()
				began := time.Now()
				err := Until(ctx, func() (bool, error) { return time.Since(began) >= c.doneAfter, c.failure })
				if !errors.Is(err, c.want) || err != nil && err.Error() != c.want.Error() {
					t.Errorf("got %v, want %v", err, c.want)
				}
				if late := time.Since(began) - c.doneAfter; err == nil && (late < 0 || late > 100*time.Millisecond) {
					t.Errorf("it returned %v after the check was done", late)
				}
			})
		})
	}
}
