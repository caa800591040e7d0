package app

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sandpit-run/sandpit/cmd/internal/terminal"
	"github.com/sandpit-run/sandpit/deploy/devstack/ondemand"
	"github.com/sandpit-run/sandpit/runtimes"
)

// dataDir holds the embedded stack's data, and the files through which commands share it.
type dataDir string

func (s DirSettings) dataDir() (dataDir, error) {
	path := s.Dir
	if data := os.Getenv("XDG_DATA_HOME"); path == "" && filepath.IsAbs(data) {
		path = filepath.Join(data, "sandpit")
	}
	if path == "" {
		home := os.Getenv("HOME")
		if account, err := user.Current(); home == "" && err == nil {
			home = account.HomeDir
		}
		if home == "" {
			return "", errors.New("there is no home folder to keep the data in: set SANDPIT_DIR")
		}
		path = filepath.Join(home, ".local", "share", "sandpit")
	}
	path, err := filepath.Abs(path)
	if err == nil {
		err = os.MkdirAll(path, 0o700)
	}
	if err != nil {
		return "", fmt.Errorf("the data directory: %w; choose another with --dir or SANDPIT_DIR", err)
	}
	return dataDir(path), nil
}

func (d dataDir) path(name string) string { return filepath.Join(string(d), name) }

func (d dataDir) servers() ondemand.Service { return ondemand.Service(d.path("run/servers")) }
func (d dataDir) worker() ondemand.Service  { return ondemand.Service(d.path("run/worker")) }

// runtimeFile holds the default runtime of the running worker, which writes it before it reports ready.
const runtimeFile = "run/worker.runtime"

// writeEnv writes the stack's addresses and credentials. The file appears whole, as other programs wait for it.
func (d dataDir) writeEnv(lines ...string) error {
	if err := os.WriteFile(d.path(".env-new"), []byte(strings.Join(lines, "\n")+"\n"), 0o600); err != nil {
		return err
	}
	return os.Rename(d.path(".env-new"), d.path("env"))
}

func (d dataDir) readEnv() (map[string]string, error) {
	text, err := os.ReadFile(d.path("env"))
	values := map[string]string{}
	for line := range strings.Lines(string(text)) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), "=")
		values[name] = value
	}
	return values, err
}

// useEmbedded starts the embedded stack or joins the running one, and returns its addresses. The servers
// and the worker are processes of their own, so that any number of commands can come and go, and only
// those that run jobs need Docker. The returned context ends if one of those processes stops.
func (s DirSettings) useEmbedded(ctx context.Context, p *Process, needs Needs) (_ context.Context, servers ServerSettings, err error) {
	if os.Getenv("SANDPIT_URL") != "" {
		return nil, servers, errors.New("SANDPIT_URL is set, but this command does not use the HTTP gateway: set SANDPIT_NATS_URL too")
	}
	dir, err := s.dataDir()
	if err != nil {
		return nil, servers, err
	}
	ctx, err = p.useService(ctx, "the embedded stack", dir.servers(), nil, "dev", "--for-callers", "--no-worker", "--listen=127.0.0.1:0", "--dir="+string(dir))
	if err != nil {
		return nil, servers, err
	}
	env, err := dir.readEnv()
	servers = ServerSettings{NATSURL: env["SANDPIT_NATS_URL"], DatabaseURL: env["SANDPIT_DATABASE_URL"]}
	if err != nil || !needs.Worker {
		return ctx, servers, err
	}
	workerEnv := append([]string{
		"SANDPIT_NATS_URL=" + servers.NATSURL, "SANDPIT_DATABASE_URL=" + servers.DatabaseURL, "SANDPIT_DEPLOYMENT=" + env["SANDPIT_DEPLOYMENT"],
		"SANDPIT_NATS_CREDS=", "SANDPIT_NATS_CA=", "SANDPIT_NATS_CERT=", "SANDPIT_NATS_KEY=", "SANDPIT_LISTEN=", "SANDPIT_WARM=none",
		"SANDPIT_QUEUES=" + cmp.Or(os.Getenv("SANDPIT_QUEUES"), "*"),
	}, needs.WorkerEnv...)
	if ctx, err = p.useService(ctx, "the embedded worker", dir.worker(), workerEnv, "worker", "--drain=0s", "--for-callers="+string(dir)); err != nil {
		return nil, servers, err
	}
	return ctx, servers, dir.checkWorkerRuntime()
}

// useService waits until a service is ready, and first starts this program with args if no process
// provides it. The returned context ends if the service stops.
func (p *Process) useService(ctx context.Context, name string, service ondemand.Service, env []string, args ...string) (context.Context, error) {
	program, err := os.Executable()
	if err != nil {
		return nil, err
	}
	command := exec.Command(program, append(args, "--log-format=text")...)
	command.Env = slices.Concat([]string{"SANDPIT_LOG_LEVEL=warn"}, os.Environ(), env)
	use, err := service.Use(ctx, command, p.Stderr)
	if errors.Is(err, ondemand.ErrStartFailed) {
		return nil, terminal.ErrReported
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	ctx, stop := context.WithCancelCause(ctx)
	p.onClose(func() { stop(nil); use.Close() })
	go func() {
		select {
		case <-use.Gone():
			stop(fmt.Errorf("%s has stopped", name))
		case <-ctx.Done():
		}
	}()
	return ctx, nil
}

// checkWorkerRuntime refuses a worker that another command has started, if its default runtime may
// isolate less than the one that this command asks for.
func (d dataDir) checkWorkerRuntime() error {
	asked := strings.ToLower(strings.TrimSpace(os.Getenv("SANDPIT_RUNTIME")))
	if asked == "" || asked == runtimes.Native {
		return nil
	}
	saved, err := os.ReadFile(d.path(runtimeFile))
	actual := string(saved)
	if err != nil || actual == asked || (asked == runtimes.Docker && actual != runtimes.Native) {
		return err
	}
	return fmt.Errorf("SANDPIT_RUNTIME is %s, but the worker that is already running on %s uses %s: stop it, or choose another --dir", asked, d, actual)
}

// RuntimeFromEnv returns native if this command's variables make that the default runtime, and otherwise "".
// Any other default reaches a job through its worker, but a job gets native only by naming it.
func RuntimeFromEnv() string {
	if strings.EqualFold(strings.TrimSpace(cmp.Or(os.Getenv("SANDPIT_RUNTIME"), os.Getenv("SANDPIT_RUNTIMES"))), runtimes.Native) {
		return runtimes.Native
	}
	return ""
}
