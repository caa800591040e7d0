// Package poll waits for what gives no signal: a server's start, or a file lock under a context.
package poll

import (
	"context"
	"errors"
	"os"
	"syscall"
	"time"
)

// Until calls check until it is done or fails, or ctx ends. The longer it has waited, the less often it asks.
func Until(ctx context.Context, check func() (done bool, err error)) error {
	for began := time.Now(); ; {
		if done, err := check(); done || err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(min(max(time.Since(began)/50, 5*time.Millisecond), 100*time.Millisecond)):
		}
	}
}

// TryLock takes a lock that the kernel drops when the last process with this file open ends.
// how is syscall.LOCK_EX or syscall.LOCK_SH.
func TryLock(file *os.File, how int) (held bool, err error) {
	err = syscall.Flock(int(file.Fd()), how|syscall.LOCK_NB)
	if errors.Is(err, syscall.EWOULDBLOCK) {
		return false, nil
	}
	return err == nil, err
}

// Lock waits until TryLock succeeds.
func Lock(ctx context.Context, file *os.File, how int) error {
	return Until(ctx, func() (bool, error) { return TryLock(file, how) })
}
