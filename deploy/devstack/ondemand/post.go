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

// ErrOccupied means that another process is the service.
var ErrOccupied = errors.New("another process is running it")

// Stay says how long a process serves.
type Stay string

// The stays.
const (
	WhileUsed    Stay = "while-used"
	UntilStopped Stay = "until-stopped"
)

// Post is the serving process's side. It is held until the process ends, so that to a user a
// free post means that the process is gone.
type Post struct {
	service Service
	stay    Stay
	// A bare descriptor, as the collector would close a file that is no longer referred to.
	descriptor int
}

// Occupy makes this process the service.
func (s Service) Occupy(stay Stay) (*Post, error) {
	// A user's look at the post locks it for a moment.
	ctx, cancel := context.WithTimeoutCause(context.Background(), time.Second, ErrOccupied)
	defer cancel()
	file, err := s.lock(ctx, postFile, syscall.LOCK_EX)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if err := file.Truncate(0); err != nil {
		return nil, err
	}
	descriptor, err := keep(file)
	return &Post{service: s, stay: stay, descriptor: descriptor}, err
}

// keep holds a file's lock for the life of this process, and not for that of its children.
func keep(file *os.File) (descriptor int, err error) {
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	if descriptor, err = syscall.Dup(int(file.Fd())); err == nil {
		syscall.CloseOnExec(descriptor)
	}
	return descriptor, err
}

// Ready lets the users in.
func (p *Post) Ready() {
	// A process that has come this far can write a line; its users can be interrupted if not.
	_, _ = syscall.Write(p.descriptor, fmt.Appendln(nil, os.Getpid(), p.stay))
}

// Context ends with ctx. If the stay is WhileUsed it also ends once there is no user, as happens
// when the last one is killed. New users then wait until this process has gone.
func (p *Post) Context(ctx context.Context) context.Context {
	if p.stay != WhileUsed {
		return ctx
	}
	ctx, stop := context.WithCancel(ctx)
	go func() {
		defer stop()
		users, err := p.service.open(usersFile, 0)
		if err != nil {
			return
		}
		defer users.Close()
		for ticks := time.Tick(200 * time.Millisecond); ctx.Err() == nil; <-ticks {
			if alone, _ := poll.TryLock(users, syscall.LOCK_EX); alone {
				_, _ = keep(users) // without it a new user meets a service that is stopping, and says so
				return
			}
		}
	}()
	return ctx
}

// occupant is what a user sees of the post.
type occupant struct {
	present bool
	// pid is 0 until the service is ready.
	pid  int
	stay Stay
}

func (s Service) occupant() (occupant, error) {
	file, err := s.open(postFile, 0)
	if err != nil {
		return occupant{}, err
	}
	defer file.Close()
	if free, err := poll.TryLock(file, syscall.LOCK_SH); free || err != nil {
		// The next occupant must not be seen with this one's line.
		return occupant{}, errors.Join(err, file.Truncate(0))
	}
	line, err := io.ReadAll(file)
	seen := occupant{present: true}
	_, _ = fmt.Sscanln(string(line), &seen.pid, &seen.stay) // it is empty during the start
	return seen, err
}
