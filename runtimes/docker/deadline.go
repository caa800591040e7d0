package docker

import (
	"context"
	"sync"
	"time"
)

const (
	// showAfter spares the shortest jobs the call. If a worker freezes before it, the guest
	// still ends the step on time, and janitors go by the sandbox's maximum age.
	showAfter = 40 * time.Millisecond
	showRetry = time.Second
)

// deadlineNotice keeps a job's deadline where any janitor can read it.
type deadlineNotice struct {
	mutex         sync.Mutex
	wanted, shown time.Time
	// timer is set while a call is due or under way.
	timer   *time.Timer
	stopped bool
}

func (s *sandbox) SetDeadline(deadline time.Time) {
	d := &s.deadline
	d.mutex.Lock()
	defer d.mutex.Unlock()
	d.wanted = deadline
	if d.timer != nil && d.timer.Stop() {
		d.timer = nil
	}
	delay := showAfter
	if !d.shown.IsZero() {
		delay = 0 // Janitors would act on the old one.
	}
	s.scheduleNotice(delay)
}

// scheduleNotice is called with the mutex held.
func (s *sandbox) scheduleNotice(delay time.Duration) {
	if d := &s.deadline; d.timer == nil && !d.wanted.Equal(d.shown) && !d.stopped {
		d.timer = time.AfterFunc(delay, s.showDeadline)
	}
}

func (s *sandbox) showDeadline() {
	d := &s.deadline
	d.mutex.Lock()
	wanted, needed := d.wanted, !d.wanted.Equal(d.shown)
	d.mutex.Unlock()
	var err error
	if needed {
		ctx, cancel := context.WithTimeout(context.Background(), cleanUpTimeout)
		defer cancel()
		err = s.enclosure.showDeadline(ctx, wanted)
	}
	d.mutex.Lock()
	defer d.mutex.Unlock()
	d.timer = nil
	if err != nil {
		s.scheduleNotice(showRetry)
		return
	}
	d.shown = wanted
	s.scheduleNotice(0)
}

func (d *deadlineNotice) stop() {
	d.mutex.Lock()
	defer d.mutex.Unlock()
	d.stopped = true
	if d.timer != nil {
		d.timer.Stop()
	}
}
