// Package ondemand lets commands share a service process: the first to need it starts it, and the
// last to leave stops it. File locks hold all the state, so a killed process leaves none behind.
package ondemand

import (
	"context"
	"errors"
	"os"
	"path/filepath"

	"github.com/sandpit-run/sandpit/runtimes/poll"
)

// Service is the path that one service's files start with.
type Service string

// These are the suffixes of a service's files.
const (
	// instanceFile is locked by the serving process, and holds its pid and lifetime once it is ready.
	// Other versions of the program look for this suffix.
	instanceFile = ".post"
	// usersFile has a shared lock for each user. The process that locks it exclusively may stop the service.
	usersFile = ".users"
	// startFile is locked by the user that looks for the service, and starts it if need be.
	startFile = ".start"
	logFile   = ".log"
)

func (s Service) open(suffix string, flags int) (*os.File, error) {
	if err := os.MkdirAll(filepath.Dir(string(s)), 0o700); err != nil {
		return nil, err
	}
	return os.OpenFile(string(s)+suffix, os.O_CREATE|os.O_RDWR|flags, 0o600)
}

// lock waits for a lock on one of the service's files. Closing the file frees it.
func (s Service) lock(ctx context.Context, suffix string, how int) (*os.File, error) {
	file, err := s.open(suffix, 0)
	if err != nil {
		return nil, err
	}
	if err := poll.Lock(ctx, file, how); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}
