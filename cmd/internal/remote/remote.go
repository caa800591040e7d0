// Package remote works inside a live sandbox on behalf of someone at a command line: it opens a shell, copies files and forwards ports.
package remote

import (
	"context"
	"errors"
	"net"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/terminal"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sandboxio"
)

// retryPause is the time between two looks for a sandbox that is on the move.
const retryPause = 250 * time.Millisecond

// Sandbox is one live sandbox, and the console of its user.
type Sandbox struct {
	Broker    *broker.Broker
	Queue, ID string
	Console   terminal.Console
}

// waking gives a client whose calls resume a paused sandbox, and wait for a queued one.
func (s Sandbox) waking() sandboxio.Client { return s.Broker.SandboxIO(s.Queue, s.ID) }

// running gives a client whose calls fail unless the sandbox runs.
func (s Sandbox) running() sandboxio.Client {
	return sandboxio.Client{Dial: func(ctx context.Context) (net.Conn, error) { return s.Broker.DialSandbox(ctx, s.Queue, s.ID) }}
}

// state fails for a sandbox that has ended.
func (s Sandbox) state(ctx context.Context) (jobs.SandboxState, error) {
	state, err := s.Broker.Sandboxes().Get(ctx, s.Queue, s.ID)
	if err == nil && state.State == jobs.SandboxEnded {
		err = broker.SandboxEnded(state)
	}
	return state, err
}

// gone tells an error after which there is no use in trying again.
func gone(err error) bool {
	return errors.Is(err, broker.ErrSandboxEnded) || errors.Is(err, broker.ErrNotFound) || errors.Is(err, broker.ErrUnknownQueue)
}
