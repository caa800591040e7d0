package gateway

import (
	"context"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
)

// smallAnswerBytes of a result are read in one query and sent with no reservation.
const smallAnswerBytes = 256 << 10

// hold is one token's reservation of memory for a large answer.
type hold struct {
	gateway *Gateway
	token   string
	// giveBack is nil while nothing is held.
	giveBack func()
}

// reserve takes memory until release, unless some is held already.
func (h *hold) reserve(ctx context.Context, size int64) (err error) {
	if size > smallAnswerBytes && h.giveBack == nil {
		h.giveBack, err = h.gateway.answers.Reserve(ctx, h.token, size)
	}
	return err
}

func (h *hold) release() {
	if h.giveBack != nil {
		h.giveBack()
		h.giveBack = nil
	}
}

// load is a broker.Lookup that loads a large result only once there is room for it.
func (h *hold) load(ctx context.Context, queue, id string) (jobs.Result, error) {
	brief, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	result, leftOut, err := h.gateway.ledger.GetWithin(brief, queue, id, smallAnswerBytes)
	if err != nil || leftOut == 0 {
		return result, err
	}
	if err := h.reserve(ctx, leftOut); err != nil {
		return jobs.Result{}, err
	}
	// The result is decoded as it arrives, which takes a busy machine a while.
	const slowestBytesPerSecond = 4 << 20
	whole, cancelWhole := context.WithTimeout(ctx, lookupTimeout+time.Duration(leftOut/slowestBytesPerSecond)*time.Second)
	defer cancelWhole()
	return h.gateway.ledger.Get(whole, queue, id)
}

// state is Ledger.State with a deadline.
func (g *Gateway) state(ctx context.Context, queue, id string) (jobs.Result, error) {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	return g.ledger.State(ctx, queue, id)
}

// weigh gives the bytes of output and inline artifacts in a result.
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
