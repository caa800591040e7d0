//go:build linux

package spawner

import (
	"time"

	"golang.org/x/sys/unix"
)

// child is a process of the spawner's: a cell's first, or a fork server.
type child struct {
	pid    int
	onExit func() *time.Timer
	exited chan struct{}
	// These are set once exited is closed. afterExit is what onExit gave.
	status    unix.WaitStatus
	afterExit *time.Timer
}

// adopt starts a child. onExit, if set, is called with the spawner's mutex held.
func (s *spawner) adopt(start func() (pid int, err error), onExit func() *time.Timer) (*child, error) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	pid, err := start()
	if err != nil {
		return nil, err
	}
	s.children[pid] = &child{pid: pid, onExit: onExit, exited: make(chan struct{})}
	return s.children[pid], nil
}

// reap also collects orphans, such as the interpreters of a fork server that has died.
func (s *spawner) reap() {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	for {
		var status unix.WaitStatus
		pid, _ := unix.Wait4(-1, &status, unix.WNOHANG|unix.WALL, nil)
		if pid <= 0 {
			return
		}
		if c := s.children[pid]; c != nil && !status.Stopped() {
			delete(s.children, pid)
			if c.status = status; c.onExit != nil {
				c.afterExit = c.onExit()
			}
			close(c.exited)
		}
	}
}

// withPid acts on a child's id only while that cannot be another's.
func (s *spawner) withPid(c *child, act func(pid int) error) error {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.children[c.pid] != c {
		return unix.ESRCH
	}
	return act(c.pid)
}

func (s *spawner) kill(c *child) {
	_ = s.withPid(c, func(pid int) error { return unix.Kill(pid, unix.SIGKILL) }) // It fails only for one that has ended.
}

func (c *child) hasExited() bool {
	select {
	case <-c.exited:
		return true
	default:
		return false
	}
}

func (c *child) awaitExit() bool {
	select {
	case <-c.exited:
		return true
	case <-time.After(exitWait):
		return false
	}
}

func (c *child) exitCode() int {
	if c.status.Signaled() {
		return 128 + int(c.status.Signal())
	}
	return c.status.ExitStatus()
}
