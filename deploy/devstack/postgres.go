package devstack

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/sandpit-run/sandpit/runtimes/poll"
)

const (
	// startTimeout leaves room for crash recovery, and for pulling an image.
	startTimeout = 10 * time.Minute
	stopTimeout  = 2 * time.Minute
)

// Postgres is a private cluster, run as a child of this process.
type Postgres struct {
	// URL includes the credentials, which are a superuser's.
	URL     string
	process *process
}

// launcher runs Postgres's programs, on the host or in a container.
type launcher interface {
	// root is the state directory as those programs see it.
	root() string
	initdb(args []string) *exec.Cmd
	// server listens on this port of the host's loopback.
	server(port int, args []string) *exec.Cmd
}

// StartPostgres starts Postgres without the rest of a Stack. The caller ensures that no other process uses cfg.Dir.
func StartPostgres(ctx context.Context, cfg Config) (*Postgres, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, startTimeout, fmt.Errorf("not ready after %s", startTimeout))
	defer cancel()
	p := &Postgres{}
	if err := p.start(ctx, cfg); err != nil {
		return nil, fmt.Errorf("embedded Postgres: %w", err)
	}
	return p, nil
}

// Close ends every session, and returns once the server has stopped.
func (p *Postgres) Close() error { return p.process.stop() }

func (p *Postgres) start(ctx context.Context, cfg Config) error {
	dir, err := openStateDir(cfg.Dir, "postgres")
	if err != nil {
		return err
	}
	handle, err := awaitLastServer(ctx, dir)
	if err != nil {
		return err
	}
	defer handle.Close()
	password, err := dir.password()
	if err != nil {
		return err
	}
	launch, err := chooseLauncher(ctx, cfg, dir)
	if err != nil {
		return err
	}
	if err := createCluster(ctx, cfg, launch, dir, handle); err != nil {
		return err
	}
	return dir.listen(func(port int) error {
		p.URL = fmt.Sprintf("postgres://%s:%s@%s:%d/postgres?sslmode=disable", userName, password, loopback, port)
		p.process, err = startProcess(launch.server(port, serverArgs(cfg, launch)), handle, dir.path("log"))
		if err != nil {
			return err
		}
		if err = poll.Until(ctx, func() (bool, error) { return p.ready(ctx) }); err != nil {
			_ = p.process.stop() // err says more
		}
		return err
	})
}

// awaitLastServer opens and locks the directory. Every process of a server inherits that lock, so once we hold it
// the last server is gone, even if it was still shutting down after its parent was killed. That makes it safe to
// drop the pid file, which Postgres would trust if the pid had been reused.
func awaitLastServer(ctx context.Context, dir stateDir) (*os.File, error) {
	handle, err := os.Open(string(dir))
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, stopTimeout, fmt.Errorf("an earlier server still runs in %s", dir))
	defer cancel()
	if err = poll.Lock(ctx, handle, syscall.LOCK_EX); err == nil {
		err = os.RemoveAll(dir.path("data/postmaster.pid"))
	}
	if err != nil {
		return nil, errors.Join(err, handle.Close())
	}
	return handle, nil
}

// createCluster runs initdb aside and renames the outcome, so that a cluster is either whole or absent.
func createCluster(ctx context.Context, cfg Config, launch launcher, dir stateDir, handle *os.File) error {
	if _, err := os.Stat(dir.path("data")); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := os.RemoveAll(dir.path("data.new")); err != nil {
		return err
	}
	args := []string{
		"--pgdata", launch.root() + "/data.new", "--username", userName, "--pwfile", launch.root() + "/password",
		"--auth", "scram-sha-256", "--encoding", "UTF8", "--locale", "C",
	}
	if cfg.NoSync {
		args = append(args, "--no-sync")
	}
	initdb, err := startProcess(launch.initdb(args), handle, dir.path("log"))
	if err != nil {
		return err
	}
	select {
	case <-ctx.Done():
		_ = initdb.stop() // its work is thrown away
		return context.Cause(ctx)
	case <-initdb.exited:
	}
	if initdb.err != nil {
		return fmt.Errorf("initdb: %w", initdb.failure())
	}
	if err := os.Rename(dir.path("data.new"), dir.path("data")); err != nil {
		return err
	}
	return handle.Sync()
}

func serverArgs(cfg Config, launch launcher) []string {
	settings := []string{
		"unix_socket_directories=", "max_connections=300", "jit=off", "timezone=UTC", "log_checkpoints=off",
		// A failed statement's parameters could hold a job's secrets.
		"log_min_error_statement=panic", "log_error_verbosity=terse",
	}
	if cfg.NoSync {
		settings = append(settings, "fsync=off", "full_page_writes=off")
	}
	args := []string{"-D", launch.root() + "/data"}
	for _, setting := range append(settings, cfg.PostgresSettings...) {
		args = append(args, "-c", setting)
	}
	return args
}

func (p *Postgres) ready(ctx context.Context) (bool, error) {
	select {
	case <-p.process.exited:
		log := strings.ToLower(p.process.logTail())
		if strings.Contains(log, "address already in use") || strings.Contains(log, "port is already allocated") {
			return false, errPortTaken
		}
		return false, p.process.failure()
	default:
	}
	config, err := pgconn.ParseConfig(p.URL)
	if err != nil {
		return false, err
	}
	config.ConnectTimeout = 10 * time.Second
	conn, err := pgconn.ConnectConfig(ctx, config)
	if err == nil {
		return true, conn.Close(ctx)
	}
	const wrongPassword = "28P01"
	if refusal, ok := errors.AsType[*pgconn.PgError](err); ok && refusal.Code == wrongPassword {
		return false, errors.New("the file postgres/password does not hold this cluster's password; restore it")
	}
	return false, nil
}
