package tools

import (
	"context"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

// Results reads the results of a client's jobs, within the memory that the client may use.
type Results interface {
	// State may leave out a job's output and artifacts.
	State(ctx context.Context, queue, id string) (jobs.Result, error)
	// Use lends out a whole result.
	Use(ctx context.Context, queue, id string, use func(jobs.Result)) error
	// Reserve takes memory for an answer, until that has been sent.
	Reserve(ctx context.Context, size int64) error
}

// unshared serves a client that has the process to itself, and may have no database.
type unshared struct{ broker *broker.Broker }

func (u unshared) State(ctx context.Context, queue, id string) (jobs.Result, error) {
	return u.broker.Get(ctx, queue, id)
}

func (u unshared) Use(ctx context.Context, queue, id string, use func(jobs.Result)) error {
	result, err := u.broker.Get(ctx, queue, id)
	if err == nil {
		use(result)
	}
	return err
}

func (unshared) Reserve(context.Context, int64) error { return nil }
