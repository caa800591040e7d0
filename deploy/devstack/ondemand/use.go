package ondemand

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"time"

	"github.com/sandpit-run/sandpit/runtimes/poll"
)

// ErrStartFailed means that the service's process gave up before it was ready. Its log says why.
var ErrStartFailed = errors.New("it did not start")

// Use is one command's hold on a service.
type Use struct {
	service Service
	users   *os.File
	log     *os.File
	logTo   io.Writer
	gone    chan struct{}
	stop    context.CancelFunc
	watcher sync.WaitGroup
}

// Use returns once the service is ready. If no process serves, it starts command, which must call
// Register(WhileUsed). What such a process prints is copied to log until Close.
func (s Service) Use(ctx context.Context, command *exec.Cmd, log io.Writer) (*Use, error) {
	users, err := s.lock(ctx, usersFile, syscall.LOCK_SH)
	if err != nil {
		return nil, err
	}
	u := &Use{service: s, users: users, logTo: log, gone: make(chan struct{}), stop: func() {}}
	if err := u.join(ctx, command); err != nil {
		u.Close()
		return nil, err
	}
	ctx, u.stop = context.WithCancel(context.WithoutCancel(ctx))
	u.watcher.Go(func() { u.watch(ctx) })
	return u, nil
}

func (u *Use) join(ctx context.Context, command *exec.Cmd) (err error) {
	if u.log, err = u.service.open(logFile, 0); err != nil {
		return err
	}
	if _, err := u.log.Seek(0, io.SeekEnd); err != nil {
		return err
	}
	starting, err := u.service.lock(ctx, startFile, syscall.LOCK_EX)
	if err != nil {
		return err
	}
	defer starting.Close()
	var exited <-chan struct{}
	return poll.Until(ctx, func() (bool, error) {
		seen, err := u.service.status()
		select {
		case <-exited:
			if !seen.running && command.ProcessState.ExitCode() > 0 {
				return false, ErrStartFailed
			}
			if !seen.running {
				return false, fmt.Errorf("it ended before it was ready (%s)", command.ProcessState)
			}
		default:
		}
		if err == nil && !seen.running && exited == nil {
			exited, err = u.start(command)
		}
		u.copyLog()
		return seen.pid != 0, err
	})
}

func (u *Use) start(command *exec.Cmd) (exited <-chan struct{}, err error) {
	log, err := u.service.open(logFile, os.O_TRUNC|os.O_APPEND)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	if _, err := u.log.Seek(0, io.SeekStart); err != nil {
		return nil, err
	}
	// In a session of its own, a Ctrl-C that is meant for one user does not reach it.
	command.Stdout, command.Stderr, command.SysProcAttr = log, log, &syscall.SysProcAttr{Setsid: true}
	if err := command.Start(); err != nil {
		return nil, fmt.Errorf("start %s: %w", command.Path, err)
	}
	done := make(chan struct{})
	go func() {
		_ = command.Wait() // the log says more than the exit code
		close(done)
	}()
	return done, nil
}

func (u *Use) copyLog() {
	if u.log != nil {
		_, _ = io.Copy(u.logTo, u.log) // The service can be used without its log.
	}
}

func (u *Use) watch(ctx context.Context) {
	for ticks := time.Tick(100 * time.Millisecond); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
		}
		u.copyLog()
		if seen, err := u.service.status(); err == nil && !seen.running {
			close(u.gone)
			return
		}
	}
}

// Gone is closed if the service ends while it is in use.
func (u *Use) Gone() <-chan struct{} { return u.gone }

// Close ends this use. If it was the last, and the service's lifetime is WhileUsed, Close stops the
// service and waits for it to end.
func (u *Use) Close() {
	u.stop()
	u.watcher.Wait()
	defer u.users.Close()
	// Of two that leave together, the one that lets go later gets the lock.
	_ = syscall.Flock(int(u.users.Fd()), syscall.LOCK_UN)
	last, _ := poll.TryLock(u.users, syscall.LOCK_EX)
	seen, _ := u.service.status()
	switch {
	case last && seen.lifetime == WhileUsed && syscall.Kill(seen.pid, syscall.SIGTERM) == nil:
		_ = poll.Until(context.Background(), func() (bool, error) {
			seen, err := u.service.status()
			return !seen.running, err
		})
	case !last:
		// This waits only if the service itself saw first that it has no user, and is stopping.
		_ = syscall.Flock(int(u.users.Fd()), syscall.LOCK_SH)
	}
	u.copyLog()
	if u.log != nil {
		_ = u.log.Close()
	}
}
