package client

import (
	"sync"
	"time"
)

// clock measures the client's patience. It stands while the connection is suspended, as the guest cannot answer then.
type clock struct {
	mutex sync.Mutex
	// stoppedAt is zero while it runs. behind is how long it has stood before.
	stoppedAt time.Time
	behind    time.Duration
}

func (c *clock) now() time.Time {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.stoppedAt.IsZero() {
		return time.Now().Add(-c.behind)
	}
	return c.stoppedAt.Add(-c.behind)
}

// stand stops the clock until goOn.
func (c *clock) stand() (goOn func()) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	c.stoppedAt = time.Now()
	return func() {
		c.mutex.Lock()
		defer c.mutex.Unlock()
		c.behind, c.stoppedAt = c.behind+time.Since(c.stoppedAt), time.Time{}
	}
}

// afterFunc is time.AfterFunc by this clock.
func (c *clock) afterFunc(wait time.Duration, act func()) (stop func()) {
	const shortestPause = 100 * time.Millisecond
	var mutex sync.Mutex
	var timer *time.Timer
	stopped, due := false, c.now().Add(wait)
	mutex.Lock()
	defer mutex.Unlock()
	timer = time.AfterFunc(wait, func() {
		mutex.Lock()
		defer mutex.Unlock()
		switch left := due.Sub(c.now()); {
		case stopped:
		case left > 0:
			timer.Reset(max(left, shortestPause))
		default:
			go act()
		}
	})
	return func() {
		mutex.Lock()
		defer mutex.Unlock()
		stopped = true
		timer.Stop()
	}
}

// silentAfter ends the connection unless stop is called in time.
func (c *Client) silentAfter(wait time.Duration) (stop func()) {
	return c.clock.afterFunc(wait, func() { _ = c.fail(ErrSilent) })
}
