// Package janitor removes what workers leave behind, with no help from them. Any number of
// janitors may sweep one deployment at once.
//
// Internal to Sandpit: only jobs and jobs/queue are offered to users.
package janitor

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
)

// DefaultGrace is how long a stopped sandbox or an unused volume is left to its worker.
const DefaultGrace = 5 * time.Second

// Config sets a janitor up. A part whose source is missing is not swept.
type Config struct {
	Inventories []runtimes.Inventory
	Grace       time.Duration
	// DryRun reports what a sweep would do, and changes nothing.
	DryRun bool
	// OnAction, if set, hears of each action as it is taken. It is called from several goroutines.
	OnAction func(Action)
	Log      *slog.Logger
}

// Action is something that a sweep did, or in a dry run would do.
type Action struct {
	// Kind and Reason come from short, fixed lists, and so suit a metric's labels.
	Kind   string `json:"kind"`
	Reason string `json:"reason"`
	Name   string `json:"name"`
	Detail string `json:"detail"`
	// Count is above 1 where one action stands for a batch.
	Count int `json:"count"`
}

// Janitor sweeps one deployment.
type Janitor struct {
	config Config
}

// New starts nothing.
func New(config Config) *Janitor {
	config.Grace = cmp.Or(config.Grace, DefaultGrace)
	config.Log = cmp.Or(config.Log, slog.New(slog.DiscardHandler))
	return &Janitor{config: config}
}

// Sweep makes one pass. A part that fails stops no other, so there may be actions beside an error.
func (j *Janitor) Sweep(ctx context.Context) ([]Action, error) {
	s := &sweep{Janitor: j}
	s.resources(ctx)
	return s.actions, errors.Join(s.errs...)
}

// sweep gathers what one pass did.
type sweep struct {
	*Janitor
	mu      sync.Mutex
	actions []Action
	errs    []error
}

func (s *sweep) did(action Action) {
	s.config.Log.Info("janitor", "kind", action.Kind, "name", action.Name, "reason", action.Reason,
		"detail", action.Detail, "count", action.Count, "dry_run", s.config.DryRun)
	if s.config.OnAction != nil {
		s.config.OnAction(action)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.actions = append(s.actions, action)
}

func (s *sweep) failed(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err != nil {
		s.errs = append(s.errs, err)
	}
}
