package gateway

import (
	"context"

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
	whole, cancelWhole := context.WithTimeout(ctx, lookupTimeout)
	defer cancelWhole()
	return h.gateway.ledger.Get(whole, queue, id)
}

// state is a broker.Lookup that leaves out output and artifacts.
func (g *Gateway) state(ctx context.Context, queue, id string) (jobs.Result, error) {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	result, _, err := g.ledger.GetWithin(ctx, queue, id, 0)
	return result, err
}
