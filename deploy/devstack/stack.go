// Package devstack runs a private NATS server and a private Postgres for one process, with their data in one
// directory. Both listen on loopback, ask for a password that only the directory's owner can read, and end with
// the process.
//
// In the directory, lock admits one process at a time, and nats/ and postgres/ hold each server's data, password and last port.
// Both servers sync each write. Live output is the one exception, so that it never holds up a result. If the disk fills,
// they are restarted once there is room. As root, Postgres runs as the user postgres or nobody, even in a directory that this user cannot reach.
package devstack

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sync/errgroup"

	"github.com/sandpit-run/sandpit/runtimes/poll"
)

// ErrInUse means that another process has the data directory open.
var ErrInUse = errors.New("another sandpit process is using it")

// Config says where the servers keep their data and how they run.
type Config struct {
	// Dir is made if it is missing. Only its entries lock, nats and postgres are used.
	Dir string
	// NoSync turns fsync off, so that a power cut may lose or corrupt data. It is for data that is thrown away.
	NoSync bool
	// PostgresImage runs Postgres in a container of this image, which must have initdb and postgres on its PATH.
	// If it is empty the system's binaries are used, or the stock image where there are none.
	PostgresImage string
	// PostgresSettings are more server settings, each name=value.
	PostgresSettings []string
	// Log receives the servers' warnings. It may be nil.
	Log *slog.Logger
}

func (c Config) log() *slog.Logger {
	if c.Log == nil {
		return slog.New(slog.DiscardHandler)
	}
	return c.Log
}

// Stack is a running pair of servers.
type Stack struct {
	NATS     *NATS
	Postgres *Postgres
	config   Config
	lock     *os.File
}

// Start returns once both servers accept connections. ctx bounds only the start; Close stops them.
func Start(ctx context.Context, cfg Config) (*Stack, error) {
	lock, err := lockDataDir(cfg.Dir)
	if err != nil {
		return nil, fmt.Errorf("data directory %s: %w", cfg.Dir, err)
	}
	s := &Stack{config: cfg, lock: lock}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() (err error) { s.NATS, err = StartNATS(ctx, cfg); return err })
	group.Go(func() (err error) { s.Postgres, err = StartPostgres(ctx, cfg); return err })
	if err := group.Wait(); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// Close stops both servers and frees the directory. The data stays.
func (s *Stack) Close() error {
	var err error
	if s.NATS != nil {
		s.NATS.Close()
	}
	if s.Postgres != nil {
		err = s.Postgres.Close()
	}
	// Closing alone is not enough: a child that is just being started has the file open too.
	_ = syscall.Flock(int(s.lock.Fd()), syscall.LOCK_UN)
	return errors.Join(err, s.lock.Close())
}

func lockDataDir(dir string) (*os.File, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	lock, err := os.OpenFile(filepath.Join(dir, "lock"), os.O_CREATE|os.O_RDWR, 0o600)
	if err != nil {
		return nil, err
	}
	held, err := poll.TryLock(lock, syscall.LOCK_EX)
	if err == nil && !held {
		err = fmt.Errorf("%w; stop that one, or choose another directory", ErrInUse)
	}
	if err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	return lock, nil
}
