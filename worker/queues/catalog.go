// Package queues knows the deployment's queues and their settings, which operators change while it runs.
package queues

import (
	"context"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandpit-run/sandpit/store"
)

const (
	refreshInterval = time.Second
	refreshTimeout  = 10 * time.Second
)

// Source is what a Catalog needs of Postgres.
type Source interface {
	QueueSettings(ctx context.Context) ([]store.QueueSettings, error)
	QueueSettingsVersion(ctx context.Context) (int64, error)
}

// Catalog is a replica's copy of the queues' settings. It is safe for concurrent use, and reading it costs no query.
type Catalog struct {
	source     Source
	refreshing sync.Mutex
	current    atomic.Pointer[snapshot]
}

type snapshot struct {
	version  int64
	queues   []store.QueueSettings
	outdated chan struct{}
}

// NewCatalog gives a catalog that is empty until its first Refresh.
func NewCatalog(source Source) *Catalog {
	c := &Catalog{source: source}
	c.current.Store(&snapshot{outdated: make(chan struct{})})
	return c
}

// Refresh reads the settings again, if they have changed.
func (c *Catalog) Refresh(ctx context.Context) error {
	c.refreshing.Lock()
	defer c.refreshing.Unlock()
	ctx, cancel := context.WithTimeout(ctx, refreshTimeout)
	defer cancel()
	old := c.current.Load()
	// The version is read first, so a change between the two reads is read again next time.
	version, err := c.source.QueueSettingsVersion(ctx)
	if err != nil || version == old.version {
		return err
	}
	queues, err := c.source.QueueSettings(ctx)
	if err != nil {
		return err
	}
	c.current.Store(&snapshot{version: version, queues: queues, outdated: make(chan struct{})})
	close(old.outdated)
	return nil
}

// Run refreshes until ctx ends. Through an outage the last settings stand.
func (c *Catalog) Run(ctx context.Context, log *slog.Logger) {
	for ticks := time.Tick(refreshInterval); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
			if err := c.Refresh(ctx); err != nil {
				log.Debug("cannot read the queues' settings", "error", err)
			}
		}
	}
}

// All gives every queue, sorted, and a channel that is closed once that list is out of date. The caller must not change the list.
func (c *Catalog) All() (queues []store.QueueSettings, outdated <-chan struct{}) {
	current := c.current.Load()
	return current.queues, current.outdated
}

// Get gives a queue's settings. Those of an unknown queue are zero, and so set nothing.
func (c *Catalog) Get(queue string) (settings store.QueueSettings, known bool) {
	queues := c.current.Load().queues
	i, known := slices.BinarySearchFunc(queues, queue, func(other store.QueueSettings, name string) int { return strings.Compare(other.Queue, name) })
	if known {
		settings = queues[i]
	}
	return settings, known
}
