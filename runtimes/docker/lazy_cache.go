package docker

import (
	"context"
	"sync"
)

// lazyCache remembers values that are costly to make. Callers that miss together share one attempt.
type lazyCache[V any] struct {
	mutex   sync.Mutex
	entries map[string]*lazyEntry[V]
}

type lazyEntry[V any] struct {
	ready chan struct{}
	value V
	err   error
	// abandoned means that the context of the caller who was making the value ended, which says nothing about the value.
	abandoned bool
}

func (m *lazyCache[V]) get(ctx context.Context, key string, produce func() (V, error)) (V, error) {
	for {
		entry, isNew := m.entry(key)
		if isNew {
			entry.value, entry.err = produce()
			if entry.err != nil {
				entry.abandoned = ctx.Err() != nil
				m.forget(key)
			}
			close(entry.ready)
			return entry.value, entry.err
		}
		select {
		case <-entry.ready:
			if !entry.abandoned {
				return entry.value, entry.err
			}
		case <-ctx.Done():
			var none V
			return none, ctx.Err()
		}
	}
}

func (m *lazyCache[V]) entry(key string) (entry *lazyEntry[V], isNew bool) {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	if entry, found := m.entries[key]; found {
		return entry, false
	}
	if m.entries == nil {
		m.entries = map[string]*lazyEntry[V]{}
	}
	entry = &lazyEntry[V]{ready: make(chan struct{})}
	m.entries[key] = entry
	return entry, true
}

func (m *lazyCache[V]) forget(key string) {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	delete(m.entries, key)
}

// forgetIf forgets the values that have been made and match, and returns them.
func (m *lazyCache[V]) forgetIf(match func(key string, value V) bool) (forgotten []V) {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	for key, entry := range m.entries {
		select {
		case <-entry.ready:
			if match(key, entry.value) {
				delete(m.entries, key)
				forgotten = append(forgotten, entry.value)
			}
		default:
		}
	}
	return forgotten
}

func (m *lazyCache[V]) forgetAll() {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	clear(m.entries)
}
