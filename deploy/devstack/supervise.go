package devstack

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"
)

const (
	superviseInterval = time.Second
	// spaceToRestart is enough for the servers to recover: Postgres may need a new 16 MB segment of its log.
	spaceToRestart = 32 << 20
)

// Run restarts a server that a full disk has stopped, once the disk has room again. It blocks until ctx ends, which
// gives nil, or until a server fails for another cause, which it gives. It stops nothing when it returns, as the
// servers must outlast a worker that is draining.
func (s *Stack) Run(ctx context.Context) error {
	ticker := time.NewTicker(superviseInterval)
	defer ticker.Stop()
	for {
		var err error
		select {
		case <-ctx.Done():
		case <-s.Postgres.process.exited:
			err = s.restartPostgres(ctx)
		case <-ticker.C:
			if cause := s.NATS.failure(); cause != nil {
				err = s.restartNATS(ctx, cause)
			}
		}
		if ctx.Err() != nil {
			return nil
		}
		if err != nil {
			return err
		}
	}
}

func (s *Stack) restartNATS(ctx context.Context, cause error) error {
	// It keeps running meanwhile, as it can still tell its clients what is wrong.
	if err := s.awaitDiskSpace(ctx, fmt.Errorf("embedded NATS: %w", cause)); err != nil {
		return err
	}
	s.NATS.Close()
	restarted, err := StartNATS(ctx, s.config)
	if err != nil {
		return err
	}
	s.NATS.server = restarted.server
	return sameAddress(s.NATS.URL, restarted.URL)
}

func (s *Stack) restartPostgres(ctx context.Context) error {
	cause := fmt.Errorf("embedded Postgres: %w", s.Postgres.process.failure())
	if !strings.Contains(s.Postgres.process.logTail(), "No space left on device") && s.hasDiskSpace() {
		return cause
	}
	if err := s.awaitDiskSpace(ctx, cause); err != nil {
		return err
	}
	restarted, err := StartPostgres(ctx, s.config)
	if err != nil {
		return err
	}
	s.Postgres.process = restarted.process
	return sameAddress(s.Postgres.URL, restarted.URL)
}

func sameAddress(before, after string) error {
	if before != after {
		return errors.New("another program took an embedded server's port while it restarted")
	}
	return nil
}

func (s *Stack) awaitDiskSpace(ctx context.Context, cause error) error {
	s.config.log().Error("restarting a server as soon as its disk has room", "dir", s.config.Dir, "error", cause)
	for !s.hasDiskSpace() {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(superviseInterval):
		}
	}
	return nil
}

// hasDiskSpace tries a write, as a quota or a read-only disk does not show in the free space.
func (s *Stack) hasDiskSpace() bool {
	file, err := os.CreateTemp(s.config.Dir, "space-")
	if err != nil {
		return false
	}
	defer file.Close()
	if os.Remove(file.Name()) != nil {
		return false
	}
	_, err = file.Write(make([]byte, spaceToRestart))
	return err == nil
}
