package gateway

import (
	"context"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

// smallAnswerBytes of a result are read in one query and sent with no reservation.
const smallAnswerBytes = 256 << 10

// reserveAnswer takes memory for a large answer until the call ends, unless the call has some already.
func (g *Gateway) reserveAnswer(ctx context.Context, c *call, size int64) (err error) {
	if size > smallAnswerBytes && c.held == nil {
		c.held, err = g.answers.Reserve(ctx, c.caller.ID, size)
	}
	return err
}

func (c *call) releaseAnswer() {
	if c.held != nil {
		c.held()
		c.held = nil
	}
}

// lookupFor gives a lookup that loads a large result only once there is room for it.
func (g *Gateway) lookupFor(c *call) broker.Lookup {
	return func(ctx context.Context, queue, id string) (jobs.Result, error) {
		brief, cancel := context.WithTimeout(ctx, lookupTimeout)
		defer cancel()
		result, leftOut, err := g.ledger.GetWithin(brief, queue, id, smallAnswerBytes)
		if err != nil || leftOut == 0 {
			return result, err
		}
		if err := g.reserveAnswer(ctx, c, leftOut); err != nil {
			return jobs.Result{}, err
		}
		whole, cancelWhole := context.WithTimeout(ctx, lookupTimeout)
		defer cancelWhole()
		return g.ledger.Get(whole, queue, id)
	}
}

// weigh gives the bytes of output and inline artifacts in a result that came straight from a worker.
func weigh(result jobs.Result) int64 {
	outputSize := func(output jobs.Output) int {
		return len(output.Stdout) + len(output.Stderr) + len(output.StdoutBase64) + len(output.StderrBase64)
	}
	size := outputSize(result.Output)
	for _, step := range result.Steps {
		size += outputSize(step.Output)
	}
	for _, artifact := range result.Artifacts {
		size += len(artifact.Base64)
	}
	return int64(size)
}
