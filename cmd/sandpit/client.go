package main

import (
	"context"
	"errors"
	"os"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

// clientSettings are those of a command that uses a deployment: the one named, or else the embedded one.
type clientSettings struct {
	serverSettings
	dirSettings
}

// needs says what a command cannot do without.
type needs struct {
	nats, database bool
	// migrated is for what may be wanted before any worker has started.
	migrated bool
	// worker and the settings in workerEnv count only for the embedded stack.
	worker    bool
	workerEnv []string
}

func (s clientSettings) embedded() bool { return s.NATSURL == "" && s.DatabaseURL == "" }

// open connects to what is needed. The returned context also ends if the embedded stack does.
func (s clientSettings) open(ctx context.Context, console *console, need needs) (_ context.Context, _ *servers, err error) {
	opened := &servers{}
	defer func() {
		if err != nil {
			opened.Close()
		}
	}()
	if s.embedded() {
		if os.Getenv("SANDPIT_URL") != "" {
			return nil, nil, errors.New("SANDPIT_URL is set, but this command does not use the HTTP gateway: set SANDPIT_NATS_URL too")
		}
		stack := &embeddedUse{console: console}
		opened.release = stack.Close
		if ctx, s.serverSettings, err = stack.join(ctx, s.dirSettings, need); err != nil {
			return nil, nil, err
		}
	}
	if need.nats {
		if opened.broker, err = s.openBroker(console.log); err != nil {
			return nil, nil, err
		}
	}
	opened.get = s.lookup(opened)
	if need.database {
		if opened.store, err = s.openStore(ctx); err != nil {
			return nil, nil, err
		}
	}
	if need.migrated {
		if _, err = opened.store.Migrate(ctx); err != nil {
			return nil, nil, err
		}
	}
	return ctx, opened, nil
}

// lookup asks over NATS. While nobody answers there, only the database knows of the older jobs.
func (s clientSettings) lookup(opened *servers) broker.Lookup {
	return func(ctx context.Context, queue, id string) (jobs.Result, error) {
		result, missing := opened.broker.Get(ctx, queue, id)
		if !errors.Is(missing, broker.ErrNotFound) || s.DatabaseURL == "" {
			return result, missing
		}
		if opened.store == nil {
			var err error
			if opened.store, err = s.openStore(ctx); err != nil {
				return result, err
			}
		}
		return opened.records().Get(ctx, queue, id)
	}
}
