package ondemand

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"
	"time"

	"github.com/sandpit-run/sandpit/runtimes/poll"
)

// ErrAlreadyRunning means that another process is the service.
var ErrAlreadyRunning = errors.New("another process is running it")

// Lifetime says how long a process provides the service.
type Lifetime string

// A process stops when its last user leaves, or runs until it is told to stop.
const (
	WhileUsed    Lifetime = "while-used"
	UntilStopped Lifetime = "until-stopped"
)

// Instance is the service's process, as that process sees it. It holds the lock on the instance file until
// the process ends, so a user that finds the file unlocked knows that the process is gone.
type Instance struct {
	service  Service
	lifetime Lifetime
	// descriptor is no os.File, as the garbage collector would close a file that is no longer referred to.
	descriptor int
}

// Register makes this process the service.
func (s Service) Register(lifetime Lifetime) (*Instance, error) {
	// A user that reads the status locks the file for a moment.
	ctx, cancel := context.WithTimeoutCause(context.Background(), time.Second, ErrAlreadyRunning)
	defer cancel()
	file, err := s.lock(ctx, instanceFile, syscall.LOCK_EX)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if err := file.Truncate(0); err != nil {
		return nil, err
	}
	descriptor, err := holdLock(file)
	return &Instance{service: s, lifetime: lifetime, descriptor: descriptor}, err
}

// holdLock holds a file's lock for the life of this process, and not for that of its children.
func holdLock(file *os.File) (descriptor int, err error) {
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	if descriptor, err = syscall.Dup(int(file.Fd())); err == nil {
		syscall.CloseOnExec(descriptor)
	}
	return descriptor, err
}

// Ready tells the users that the service can be used.
func (i *Instance) Ready() {
	// A process that has come this far can write a line; its users can be interrupted if not.
	_, _ = syscall.Write(i.descriptor, fmt.Appendln(nil, os.Getpid(), i.lifetime))
}

// Context ends with ctx. If the lifetime is WhileUsed it also ends once there is no user, as happens
// when the last one is killed. New users then wait until this process has gone.
func (i *Instance) Context(ctx context.Context) context.Context {
	if i.lifetime != WhileUsed {
		return ctx
	}
	ctx, stop := context.WithCancel(ctx)
	go func() {
		defer stop()
		users, err := i.service.open(usersFile, 0)
		if err != nil {
			return
		}
		defer users.Close()
		for ticks := time.Tick(200 * time.Millisecond); ctx.Err() == nil; <-ticks {
			if alone, _ := poll.TryLock(users, syscall.LOCK_EX); alone {
				_, _ = holdLock(users) // without it a new user meets a service that is stopping, and says so
				return
			}
		}
	}()
	return ctx
}

// Lasting reports whether a process provides the service until it is told to stop. It waits for one that is starting.
func (s Service) Lasting(ctx context.Context) (lasting bool, err error) {
	err = poll.Until(ctx, func() (bool, error) {
		seen, err := s.status()
		lasting = seen.lifetime == UntilStopped
		return !seen.running || seen.pid != 0, err
	})
	return lasting, err
}

// status is the service's process, as a user sees it.
type status struct {
	running bool
	// pid is 0 until the service is ready.
	pid      int
	lifetime Lifetime
}

func (s Service) status() (status, error) {
	file, err := s.open(instanceFile, 0)
	if err != nil {
		return status{}, err
	}
	defer file.Close()
	if free, err := poll.TryLock(file, syscall.LOCK_SH); free || err != nil {
		// The line of a process that has ended must not be taken for that of the next one.
		return status{}, errors.Join(err, file.Truncate(0))
	}
	line, err := io.ReadAll(file)
	seen := status{running: true}
	_, _ = fmt.Sscanln(string(line), &seen.pid, &seen.lifetime) // it is empty during the start
	return seen, err
}
