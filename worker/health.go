package worker

import (
	"errors"
	"log/slog"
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

	mutex       sync.Mutex
	cause       error
	draining    bool
	recovered   time.Time
	pullsFailed bool
}

func newHealth(log *slog.Logger, changed func()) *health {
	return &health{log: log, changed: changed, doubted: make(chan struct{}, 1), cause: errStarting}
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

func (h *health) pullFailed(err error) {
	h.log.Debug("a pull failed", "error", err)
	h.mutex.Lock()
	defer h.mutex.Unlock()
	h.pullsFailed = true
	h.doubt()
}

// takePullFailure reports whether a pull has failed since the last call.
func (h *health) takePullFailure() bool {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	failed := h.pullsFailed
	h.pullsFailed = false
	return failed
}
