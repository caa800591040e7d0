package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"

	"github.com/sandpit-run/sandpit/deploy/devstack/ondemand"
	"github.com/sandpit-run/sandpit/runtimes"
)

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
		if err == nil {
			err = checkIsolation(dir, strings.ToLower(strings.TrimSpace(os.Getenv("SANDPIT_RUNTIME"))))
		}
	}
	return ctx, servers, err
}

// checkIsolation refuses a worker that another call has started with a default that may be weaker than this call's.
func checkIsolation(dir dataDir, asked string) error {
	if asked == "" || asked == runtimes.Native {
		return nil
	}
	actual, err := dir.workerRuntime()
	if err != nil || actual == asked || (asked == runtimes.Docker && actual != runtimes.Native) {
		return err
	}
	return fmt.Errorf("SANDPIT_RUNTIME is %s, but the worker that is already running on %s uses %s: stop it, or choose another --dir", asked, dir, actual)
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
