// Package poll waits for what gives no signal: a server's start, or a file lock under a context.
package poll

import (
	"context"
	"errors"
	"os"
	"syscall"
	"time"

	"github.com/cenkalti/backoff/v7"
)

var errNotYet = errors.New("not done yet")

// Until calls check until it is done or fails, or ctx ends. The longer it has waited, the less often it asks.
func Until(ctx context.Context, check func() (done bool, err error)) error {
	return repeat(ctx, &backoff.ExponentialBackOff{InitialInterval: 5 * time.Millisecond, Multiplier: 1.02, MaxInterval: 100 * time.Millisecond}, check)
}

// Every is Until with a fixed pause between the calls.
func Every(ctx context.Context, pause time.Duration, check func() (done bool, err error)) error {
	return repeat(ctx, backoff.NewConstantBackOff(pause), check)
}

// repeat returns check's own error or the cause of ctx, without the library's wrapping, as users read these errors.
func repeat(ctx context.Context, pauses backoff.BackOff, check func() (done bool, err error)) error {
	var failure error
	_, err := backoff.Retry(ctx, func() (done bool, _ error) {
		if done, failure = check(); !done && failure == nil {
			return false, errNotYet
		}
		return true, nil
	}, backoff.WithBackOff(pauses), backoff.WithMaxElapsedTime(0))
	if err != nil {
		return context.Cause(ctx)
	}
	return failure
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
