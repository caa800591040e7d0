package app

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

// These are the requests that client commands make about live sandboxes. They need only NATS.

// tidyTimeout is how long a command that has failed or been stopped tries to undo its work.
const tidyTimeout = 5 * time.Second

// ConnectLive is Connect for a command that needs a live sandbox to run. It refuses an embedded stack that would stop with the command.
func (s ClientSettings) ConnectLive(ctx context.Context, p *Process) (context.Context, *Servers, error) {
	// With SANDPIT_URL, Connect has a better message.
	if s.Embedded() && os.Getenv("SANDPIT_URL") == "" {
		dir, err := s.dataDir()
		if err != nil {
			return nil, nil, err
		}
		lasting, err := dir.servers().Lasting(ctx)
		if err != nil {
			return nil, nil, err
		}
		if !lasting {
			return nil, nil, errors.New("a live sandbox needs a deployment that outlasts this command: start `sandpit dev` in another terminal, or set SANDPIT_NATS_URL")
		}
	}
	return s.Connect(ctx, p, Needs{NATS: true})
}

// CreateSandboxes asks for count sandboxes, and with wait returns once they all run. If it fails,
// it ends those whose ids it has made up, as nobody else knows of them.
func (s *Servers) CreateSandboxes(ctx context.Context, sandbox jobs.Sandbox, count int, wait bool) (states []jobs.SandboxState, err error) {
	control := s.Broker.Sandboxes()
	var unnamed []string
	defer func() {
		if err == nil {
			return
		}
		ctx, stop := context.WithTimeout(context.WithoutCancel(ctx), tidyTimeout)
		defer stop()
		for _, id := range unnamed {
			_, _ = control.End(ctx, sandbox.Queue, id) // Its ttl_s ends it otherwise.
		}
	}()
	for range count {
		request := sandbox
		if request.ID == "" {
			request.ID = jobs.NewID()
			unnamed = append(unnamed, request.ID)
		}
		state, err := control.Create(ctx, request)
		if err != nil {
			return nil, err
		}
		states = append(states, state)
	}
	for i := 0; wait && i < count; i++ {
		if states[i], err = s.AwaitSandbox(ctx, sandbox.Queue, states[i].ID); err != nil {
			return nil, err
		}
	}
	return states, nil
}

// AwaitSandbox returns once a sandbox runs, and resumes it if need be.
func (s *Servers) AwaitSandbox(ctx context.Context, queue, id string) (jobs.SandboxState, error) {
	defer time.AfterFunc(10*time.Second, func() {
		s.process.Note("still waiting for a worker of the queue %q to start the sandbox; see `sandpit status`", queue)
	}).Stop()
	return s.Broker.Sandboxes().Resume(ctx, queue, id)
}

// ForkSandbox starts count copies of a sandbox, through a snapshot that is named by fork.From and removed once they run.
func (s *Servers) ForkSandbox(ctx context.Context, id string, fork jobs.Sandbox, count int) (states []jobs.SandboxState, kept string, err error) {
	control := s.Broker.Sandboxes()
	snapshot, err := control.Snapshot(ctx, fork.Queue, id, fork.From)
	if err != nil {
		return nil, "", err
	}
	states, err = s.CreateSandboxes(ctx, fork, count, true)
	ctx, stop := context.WithTimeout(context.WithoutCancel(ctx), tidyTimeout)
	defer stop()
	_ = control.RemoveSnapshot(ctx, fork.Queue, snapshot.ID) // It expires otherwise.
	return states, snapshot.Kept, err
}

// ListSandboxes returns the newest sandboxes that match a filter, up to limit.
func (s *Servers) ListSandboxes(ctx context.Context, queue string, filter broker.SandboxFilter, limit int) ([]jobs.SandboxState, error) {
	listed := []jobs.SandboxState{}
	for len(listed) < limit {
		filter.Limit = min(limit-len(listed), broker.MaxListed)
		page, err := s.Broker.Sandboxes().List(ctx, queue, filter)
		if err != nil {
			return nil, fmt.Errorf("list the sandboxes: %w", err)
		}
		if listed = append(listed, page...); len(page) < filter.Limit {
			break
		}
		filter.Before, filter.BeforeID = page[len(page)-1].CreatedAt, page[len(page)-1].ID
	}
	return listed, nil
}
