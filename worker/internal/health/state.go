// Package health knows whether a worker may take jobs, and finds out when that changes.
package health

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

// failureMemory is longer than the delay of any hand-back, so a failure that lasts is never forgotten.
const failureMemory = 15 * time.Second

var (
	// ErrDraining is the problem of a worker that has been told to stop.
	ErrDraining = errors.New("the worker is draining")
	errStarting = errors.New("the worker is starting")
)

// State is what is known to be wrong with a worker, and with each of its queues. It is safe for concurrent use.
type State struct {
	log            *slog.Logger
	improved       func()
	checkRequested chan struct{}

	mutex sync.Mutex
	// outage keeps the jobs of all queues from running.
	outage    error
	draining  bool
	recovered time.Time
	queues    map[string]queueState
}

// queueState is what is known to be wrong with one queue, while the others may be well.
type queueState struct {
	// broken is what the last check of its streams found.
	broken error
	// failure is the last fault on a job's path that no check had foreseen.
	failure  error
	failedAt time.Time
	// retrying counts the jobs that hold a slot while they repeat a call.
	retrying int
}

// NewState is the state of a worker that is starting. It calls improved when Accepts may have become true.
func NewState(log *slog.Logger, improved func()) *State {
	return &State{log: log, improved: improved, checkRequested: make(chan struct{}, 1), outage: errStarting, queues: map[string]queueState{}}
}

// Start ends the worker's start.
func (s *State) Start() {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.outage = nil
}

// Drain stops the worker from taking jobs, for good.
func (s *State) Drain() {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.draining = true
	s.RequestCheck()
}

// RequestCheck has the Checker run before its next check is due.
func (s *State) RequestCheck() {
	select {
	case s.checkRequested <- struct{}{}:
	default:
	}
}

// Accepts reports whether the queue's jobs may be pulled.
func (s *State) Accepts(queue string) bool {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	state := s.queues[queue]
	return !s.draining && s.outage == nil && state.broken == nil && state.retrying == 0
}

// Problem says why no queue's jobs would run, or is nil.
func (s *State) Problem() error {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.draining {
		return ErrDraining
	}
	return s.outage
}

// QueueProblem names the first queue whose jobs would not run, or is nil.
func (s *State) QueueProblem() error {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	for _, queue := range slices.Sorted(maps.Keys(s.queues)) {
		state := s.queues[queue]
		if time.Since(state.failedAt) > failureMemory && state.retrying == 0 {
			state.failure = nil
		}
		if cause := cmp.Or(state.broken, state.failure); cause != nil {
			return fmt.Errorf("queue %s: %w", queue, cause)
		}
	}
	return nil
}

// Recovering reports an outage within the last period. Other replicas may still be coming back from it.
func (s *State) Recovering(period time.Duration) bool {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	return (s.outage != nil && !errors.Is(s.outage, errStarting)) || time.Since(s.recovered) < period
}

// SetFailure records how a job of the queue fared; nil is a job that was answered.
func (s *State) SetFailure(queue string, cause error) {
	s.updateQueue(queue, func(state *queueState) { state.failure, state.failedAt = cause, time.Now() })
	if cause != nil {
		s.RequestCheck()
	}
}

// Retrying records a failure, and keeps the queue from taking more slots until done is called.
func (s *State) Retrying(queue string, cause error) (done func()) {
	s.SetFailure(queue, cause)
	s.updateQueue(queue, func(state *queueState) { state.retrying++ })
	return func() {
		s.updateQueue(queue, func(state *queueState) { state.retrying-- })
		s.improved()
	}
}

func (s *State) setOutage(cause error) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if cause != nil && s.outage == nil {
		s.log.Error("not taking jobs until this is mended", "error", cause)
	}
	if cause == nil && s.outage != nil {
		s.log.Info("taking jobs again")
		s.recovered = time.Now()
		for queue, state := range s.queues {
			state.failure = nil
			s.queues[queue] = state
		}
		s.improved()
	}
	if s.outage = cause; cause != nil {
		s.RequestCheck()
	}
}

// keepQueues forgets what was wrong with all other queues, and gives those that are broken.
func (s *State) keepQueues(served []string) (broken []string) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	kept := map[string]queueState{}
	for _, queue := range served {
		if state, known := s.queues[queue]; known {
			if kept[queue] = state; state.broken != nil {
				broken = append(broken, queue)
			}
		}
	}
	for queue, state := range s.queues {
		// Those jobs have yet to lower the count.
		if _, isKept := kept[queue]; !isKept && state.retrying > 0 {
			kept[queue] = queueState{retrying: state.retrying}
		}
	}
	s.queues = kept
	return broken
}

// setBroken records a check of the queue's streams.
func (s *State) setBroken(queue string, cause error) {
	s.updateQueue(queue, func(state *queueState) {
		if cause != nil && state.broken == nil {
			s.log.Error("not taking this queue's jobs until this is mended", "queue", queue, "error", cause)
		}
		if cause == nil && state.broken != nil {
			state.failure = nil
			s.improved()
		}
		state.broken = cause
	})
}

func (s *State) updateQueue(queue string, change func(*queueState)) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	state := s.queues[queue]
	change(&state)
	s.queues[queue] = state
}
