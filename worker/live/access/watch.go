package access

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"net/http"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sandboxio"
	"github.com/sandpit-run/sandpit/runtimes"
)

const (
	maxWatchers = 16
	// A watcher is dropped if it is not polled for watcherIdle, and fails if more than maxWatcherBytes of events wait.
	watcherIdle     = 10 * time.Minute
	maxWatcherBytes = 512 << 10
)

var errWatchEnded = errors.New("the watch has ended")

// toWatch reads a request to watch.
func (c fileCall) toWatch() (folder jobs.FileInfo, recursive bool, err error) {
	if recursive, err = c.flag("recursive"); err != nil {
		return folder, false, err
	}
	info, err := resolve(c.ctx, c.files, c.path)
	return fileInfo(info), recursive, err
}

func watchFolder(c fileCall) error {
	folder, recursive, err := c.toWatch()
	if err != nil {
		return err
	}
	// If the first frame cannot be sent, the call's context ends.
	ready := func() { _ = c.frame(sandboxio.Frame{Watching: &folder}) }
	return cmp.Or(c.files.Watch(c.ctx, c.path, recursive, ready, func(event runtimes.FileEvent) error {
		return c.frame(sandboxio.Frame{Event: &jobs.FileEvent{Name: event.Name, Op: event.Op}})
	}), errWatchEnded)
}

// watcher keeps events for a caller that polls, which may come through any gateway.
type watcher struct {
	folder jobs.FileInfo
	stop   func()
	idle   *time.Timer

	mu     sync.Mutex
	events []jobs.FileEvent
	bytes  int
	err    error
}

func (w *watcher) add(event runtimes.FileEvent) error {
	const eventBytes = 48
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.bytes += eventBytes + len(event.Name); w.bytes > maxWatcherBytes {
		return refuse(sandboxio.KindTooLarge, "more than %d KiB of events came between two polls", maxWatcherBytes>>10)
	}
	w.events = append(w.events, jobs.FileEvent{Name: event.Name, Op: event.Op})
	return nil
}

func (s *server) openWatcher(c fileCall) error {
	folder, recursive, err := c.toWatch()
	if err != nil {
		return err
	}
	id := rand.Text()
	ctx, cancel := context.WithCancel(s.ctx)
	w := &watcher{folder: folder, stop: func() {
		cancel()
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.watchers, id)
	}}
	w.idle = time.AfterFunc(watcherIdle, w.stop)
	context.AfterFunc(ctx, func() { w.idle.Stop() })
	s.mu.Lock()
	s.watchers[id] = w
	full := len(s.watchers) > maxWatchers
	s.mu.Unlock()
	if full {
		w.stop()
		return refuse(sandboxio.KindTooMany, "a sandbox has at most %d watchers that are polled", maxWatchers)
	}

	ready, failed := make(chan struct{}), make(chan error, 1)
	files, path := c.files, c.path
	s.tasks.Go(func() {
		err := cmp.Or(files.Watch(ctx, path, recursive, sync.OnceFunc(func() { close(ready) }), w.add), errWatchEnded)
		w.mu.Lock()
		defer w.mu.Unlock()
		w.err = err
		failed <- err
	})
	select {
	case <-ready:
		return c.json(http.StatusCreated, sandboxio.Polled{ID: id, Folder: folder, Events: []jobs.FileEvent{}})
	case err = <-failed:
	case <-c.ctx.Done():
		err = c.ctx.Err()
	}
	w.stop()
	return err
}

func (s *server) findWatcher(c *call) (*watcher, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if w := s.watchers[c.request.PathValue("watcher")]; w != nil {
		return w, nil
	}
	return nil, refuse(sandboxio.KindNotFound, "there is no watcher %.64q; none outlasts a pause", c.request.PathValue("watcher"))
}

// pollWatcher gives a watcher's failure only after the events that came before it.
func (s *server) pollWatcher(c *call) error {
	w, err := s.findWatcher(c)
	if err != nil {
		return err
	}
	w.idle.Reset(watcherIdle)
	w.mu.Lock()
	events, err := append([]jobs.FileEvent{}, w.events...), w.err
	w.events, w.bytes = nil, 0
	w.mu.Unlock()
	if len(events) == 0 && err != nil {
		return err
	}
	return c.json(http.StatusOK, sandboxio.Polled{ID: c.request.PathValue("watcher"), Folder: w.folder, Events: events})
}

func (s *server) closeWatcher(c *call) error {
	w, err := s.findWatcher(c)
	if err == nil {
		w.stop()
	}
	return c.done(err)
}
