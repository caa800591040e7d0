package worker

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"
)

var (
	errStarting = errors.New("the worker is starting")
	errDraining = errors.New("the worker is draining")
)

// health says whether the worker may take jobs.
type health struct {
	log     *slog.Logger
	changed func()
	// doubted asks for a check before the next is due.
	doubted chan struct{}

	mutex     sync.Mutex
	cause     error
	draining  bool
	recovered time.Time
	queues    map[string]queueHealth
}

func newHealth(log *slog.Logger, changed func()) *health {
	return &health{log: log, changed: changed, doubted: make(chan struct{}, 1), cause: errStarting, queues: map[string]queueHealth{}}
}

func (h *health) problem() error {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	if h.draining {
		return errDraining
	}
	return h.cause
}

func (h *health) start() {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	h.cause = nil
}

func (h *health) drain() {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	h.draining = true
	h.doubt()
}

func (h *health) set(cause error) {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	if cause != nil && h.cause == nil {
		h.log.Error("not taking jobs until this is mended", "error", cause)
	}
	if cause == nil && h.cause != nil {
		h.log.Info("taking jobs again")
		h.recovered = time.Now()
		for queue, state := range h.queues {
			state.failure = nil
			h.queues[queue] = state
		}
		h.changed()
	}
	h.cause = cause
	if cause != nil {
		h.doubt()
	}
}

func (h *health) doubt() {
	select {
	case h.doubted <- struct{}{}:
	default:
	}
}

// recovering reports an outage within the last period. Other replicas may still be coming back from it.
func (h *health) recovering(period time.Duration) bool {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	return (h.cause != nil && !errors.Is(h.cause, errStarting)) || time.Since(h.recovered) < period
}

// failureMemory is longer than the delay of any hand-back, so a failure that lasts is never forgotten.
const failureMemory = 15 * time.Second

// queueHealth is what is known to be wrong with one queue, while the others may be well.
type queueHealth struct {
	// broken is what the last check of its streams found.
	broken error
	// failure is the last fault on a job's path that no check had foreseen.
	failure  error
	failedAt time.Time
	// retrying counts the jobs that hold a slot while they repeat a call.
	retrying int
}

func (h *health) updateQueue(queue string, change func(*queueHealth)) {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	state := h.queues[queue]
	change(&state)
	h.queues[queue] = state
}

// setBroken records a check of the queue's streams.
func (h *health) setBroken(queue string, cause error) {
	h.updateQueue(queue, func(state *queueHealth) {
		if cause != nil && state.broken == nil {
			h.log.Error("not taking this queue's jobs until this is mended", "queue", queue, "error", cause)
		}
		if cause == nil && state.broken != nil {
			state.failure = nil
			h.changed()
		}
		state.broken = cause
	})
}

// setFailure records how a job of the queue fared; nil is a job that was answered.
func (h *health) setFailure(queue string, cause error) {
	h.updateQueue(queue, func(state *queueHealth) { state.failure, state.failedAt = cause, time.Now() })
	if cause != nil {
		h.doubt()
	}
}

// retrying keeps the queue from taking more slots until done is called.
func (h *health) retrying(queue string) (done func()) {
	h.updateQueue(queue, func(state *queueHealth) { state.retrying++ })
	return func() {
		h.updateQueue(queue, func(state *queueHealth) { state.retrying-- })
		h.changed()
	}
}

// accepts reports whether the queue's jobs may be pulled.
func (h *health) accepts(queue string) bool {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	state := h.queues[queue]
	return !h.draining && h.cause == nil && state.broken == nil && state.retrying == 0
}

// queueProblem names the first queue whose jobs would not run.
func (h *health) queueProblem() error {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	for _, queue := range slices.Sorted(maps.Keys(h.queues)) {
		state := h.queues[queue]
		if time.Since(state.failedAt) > failureMemory && state.retrying == 0 {
			state.failure = nil
		}
		if cause := cmp.Or(state.broken, state.failure); cause != nil {
			return fmt.Errorf("queue %s: %w", queue, cause)
		}
	}
	return nil
}
