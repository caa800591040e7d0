package docker

import (
	"context"
	"strconv"
	"sync"
	"time"
)

const (
	// renameAfter spares the shortest jobs the Docker call. If a worker freezes before it, the guest
	// still ends the step on time, and janitors go by the container's maximum age.
	renameAfter = 40 * time.Millisecond
	renameRetry = time.Second
)

// deadlineNotice keeps a job's deadline in the container's name, where any janitor can read it.
type deadlineNotice struct {
	mutex sync.Mutex
	// wanted and shown are the suffix that the name should have, and the one that it has.
	wanted, shown string
	// timer is set while a rename is due or under way.
	timer   *time.Timer
	stopped bool
}

func (s *sandbox) SetDeadline(deadline time.Time) {
	d := &s.deadline
	d.mutex.Lock()
	defer d.mutex.Unlock()
	d.wanted = ""
	if !deadline.IsZero() {
		d.wanted = deadlineMark + strconv.FormatInt(deadline.Unix()+1, 10)
	}
	if d.timer != nil && d.timer.Stop() {
		d.timer = nil
	}
	delay := renameAfter
	if d.shown != "" {
		delay = 0 // Janitors would act on the old one.
	}
	s.scheduleRename(delay)
}

// scheduleRename is called with the mutex held.
func (s *sandbox) scheduleRename(delay time.Duration) {
	if d := &s.deadline; d.timer == nil && d.wanted != d.shown && !d.stopped {
		d.timer = time.AfterFunc(delay, s.rename)
	}
}

func (s *sandbox) rename() {
	d := &s.deadline
	d.mutex.Lock()
	wanted, needed := d.wanted, d.wanted != d.shown
	d.mutex.Unlock()
	var err error
	if needed {
		ctx, cancel := context.WithTimeout(context.Background(), cleanUpTimeout)
		defer cancel()
		err = s.engine.client.ContainerRename(ctx, s.id, s.name+wanted)
	}
	d.mutex.Lock()
	defer d.mutex.Unlock()
	d.timer = nil
	if err != nil {
		s.engine.config.Log.Debug("cannot show a sandbox's deadline to janitors", "sandbox", s.id, "error", err)
		s.scheduleRename(renameRetry)
		return
	}
	d.shown = wanted
	s.scheduleRename(0)
}

func (d *deadlineNotice) stop() {
	d.mutex.Lock()
	defer d.mutex.Unlock()
	d.stopped = true
	if d.timer != nil {
		d.timer.Stop()
	}
}
