package live

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/worker/internal/runner"
)

// watch follows the jobs of a queue that has a sandbox here, as they are published. So they wait for no slot, and behind no backlog.
// A job that it misses is pulled by some worker in its turn, who reminds the holder.
type watch struct {
	queue string
	stop  func()
	// users needs the holder's mutex.
	users int

	// mutex keeps the jobs in order.
	mutex      sync.Mutex
	reconnects uint64
	// missed is set once a job could not be looked up.
	missed bool
	// All jobs before seen had been seen when the connection was last known to be whole. next becomes seen one check later.
	seen, next uint64
}

func (h *Holder) watch(ctx context.Context, queue string) (unwatch func(), err error) {
	reconnects := h.config.Broker.Reconnects()
	next, err := h.config.Broker.NextSeq(ctx, queue)
	if err != nil {
		return func() {}, fmt.Errorf("%w: %w", runner.ErrOutage, err)
	}
	h.mutex.Lock()
	defer h.mutex.Unlock()
	w := h.watches[queue]
	if w == nil {
		w = &watch{queue: queue, reconnects: reconnects, seen: next, next: next}
		if w.stop, err = h.config.Broker.OnSandboxJob(queue, "", func(seen broker.Message) { h.saw(w, seen) }); err != nil {
			return func() {}, err
		}
		h.watches[queue] = w
	}
	w.users++
	return func() {
		h.mutex.Lock()
		defer h.mutex.Unlock()
		if w.users--; w.users == 0 {
			w.stop()
			delete(h.watches, queue)
		}
	}, nil
}

func (h *Holder) saw(w *watch, seen broker.Message) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	w.mutex.Lock()
	defer w.mutex.Unlock()
	// No job may pass one that was missed.
	err := h.mend(ctx, w)
	if err == nil {
		err = h.offer(ctx, seen)
	}
	if w.missed = err != nil; w.missed {
		h.config.Log.Debug("a sandbox's job will be looked for again", "error", err)
	}
}

// mend looks for the jobs that were missed, or published while the connection was down. It needs the watch's mutex.
func (h *Holder) mend(ctx context.Context, w *watch) error {
	reconnects := h.config.Broker.Reconnects()
	if reconnects == w.reconnects && !w.missed {
		return nil
	}
	err := h.catchUp(ctx, w.queue, &w.seen)
	w.reconnects, w.missed = reconnects, err != nil
	return err
}

func (h *Holder) checkWatches(ctx context.Context) (err error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	h.mutex.Lock()
	watches := slices.Collect(maps.Values(h.watches))
	h.mutex.Unlock()
	for _, w := range watches {
		next, nextErr := h.config.Broker.NextSeq(ctx, w.queue)
		w.mutex.Lock()
		if nextErr == nil {
			nextErr = h.mend(ctx, w)
		}
		if nextErr == nil {
			w.seen, w.next = w.next, next
		}
		w.mutex.Unlock()
		err = errors.Join(err, nextErr)
	}
	return err
}

// catchUp offers the stored jobs from a sequence on, which it moves along.
func (h *Holder) catchUp(ctx context.Context, queue string, from *uint64) (err error) {
	scanErr := h.config.Broker.Scan(ctx, queue, *from, func(message broker.Message) bool {
		if message.MayNameSandbox() {
			err = h.offer(ctx, message)
		}
		if err == nil {
			*from = message.Seq + 1
		}
		return err == nil
	})
	return cmp.Or(scanErr, err)
}

// remind offers a job that another process has come across.
func (h *Holder) remind(s *Sandbox, id string) {
	ctx, cancel := context.WithTimeout(s.life, queryTimeout)
	defer cancel()
	// It comes again if this fails.
	if message, err := h.config.Broker.Queued(ctx, s.claim.Queue, id); err == nil {
		_ = h.offer(ctx, message)
	}
}

// offer gives a job to its sandbox, if that is here. One with no Seq has only been seen, and is first looked up.
func (h *Holder) offer(ctx context.Context, message broker.Message) error {
	job, err := h.config.Control.Ledger.Read(ctx, message)
	if err != nil || job.Invalid != nil {
		return err
	}
	sandbox := cmp.Or(h.find(message.Queue, job.Job.Sandbox))
	if sandbox == nil {
		return nil
	}
	if message.Seq == 0 {
		stored, err := h.config.Broker.AwaitStored(ctx, message)
		switch {
		case errors.Is(err, broker.ErrNotFound):
			return nil
		case err != nil:
			return err
		case !bytes.Equal(stored.Body, message.Body):
			return h.offer(ctx, stored)
		}
		message = stored
	}
	sandbox.offer(ctx, message, job.Job)
	return nil
}
