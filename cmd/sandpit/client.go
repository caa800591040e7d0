package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"

	"github.com/sandpit-run/sandpit/deploy/ondemand"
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

// embeddedUse is a command's hold on the embedded stack. The servers and the worker are processes
// of their own, so that any number of commands can come and go, and only those that run jobs need Docker.
type embeddedUse struct {
	console *console
	uses    []*ondemand.Use
	stop    context.CancelCauseFunc
}

func (e *embeddedUse) join(ctx context.Context, settings dirSettings, need needs) (context.Context, serverSettings, error) {
	ctx, e.stop = context.WithCancelCause(ctx)
	dir, err := settings.dataDir()
	if err != nil {
		return nil, serverSettings{}, err
	}
	err = e.use(ctx, "the embedded stack", dir.servers(), nil, "dev", "--for-callers", "--no-worker", "--listen=127.0.0.1:0", "--dir="+string(dir))
	if err != nil {
		return nil, serverSettings{}, err
	}
	env, err := dir.readEnv()
	if err != nil {
		return nil, serverSettings{}, err
	}
	servers := serverSettings{NATSURL: env["SANDPIT_NATS_URL"], DatabaseURL: env["SANDPIT_DATABASE_URL"]}
	if need.worker {
		workerEnv := append([]string{
			"SANDPIT_NATS_URL=" + servers.NATSURL, "SANDPIT_DATABASE_URL=" + servers.DatabaseURL, "SANDPIT_DEPLOYMENT=" + env["SANDPIT_DEPLOYMENT"],
			"SANDPIT_NATS_CREDS=", "SANDPIT_NATS_CA=", "SANDPIT_NATS_CERT=", "SANDPIT_NATS_KEY=", "SANDPIT_LISTEN=", "SANDPIT_WARM=none",
		}, need.workerEnv...)
		err = e.use(ctx, "the embedded worker", dir.worker(), workerEnv, "worker", "--drain=0s", "--for-callers="+string(dir))
	}
	return ctx, servers, err
}

func (e *embeddedUse) use(ctx context.Context, name string, service ondemand.Service, env []string, args ...string) error {
	program, err := os.Executable()
	if err != nil {
		return err
	}
	command := exec.Command(program, args...)
	command.Env = append(append([]string{"SANDPIT_LOG_LEVEL=warn"}, os.Environ()...), env...)
	command.Args = append(command.Args, "--log-format=text")
	use, err := service.Use(ctx, command, e.console.stderr)
	if errors.Is(err, ondemand.ErrRefused) {
		return errReported
	}
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	e.uses = append(e.uses, use)
	go func() {
		select {
		case <-use.Gone():
			e.stop(fmt.Errorf("%s has stopped", name))
		case <-ctx.Done():
		}
	}()
	return nil
}

// Close leaves the worker before the servers that it needs.
func (e *embeddedUse) Close() {
	e.stop(nil)
	for i := len(e.uses) - 1; i >= 0; i-- {
		e.uses[i].Close()
	}
}
