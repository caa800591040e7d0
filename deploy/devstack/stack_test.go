package devstack_test

import (
	"context"
	"errors"
	"net"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go"

	"github.com/sandpit-run/sandpit/deploy/devstack"
	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
)

// awkwardDir is too long for a Unix socket, needs quoting everywhere, and lies where only its owner may go.
func awkwardDir(t *testing.T) string {
	parent := t.TempDir()
	must.Succeed(t, os.Chmod(parent, 0o700))
	return filepath.Join(parent, strings.Repeat("long", 50), `a "b", 'c' $d é`)
}

func TestDataOutlivesARestart(t *testing.T) {
	t.Parallel()
	cfg := devstack.Config{Dir: awkwardDir(t)}
	first := start(t, cfg)
	urlsOf(first).store(t, "before")
	const durability = "SELECT setting FROM pg_settings WHERE name IN ('fsync', 'full_page_writes', 'synchronous_commit')"
	if got := urlsOf(first).query(t, durability); got != "on on on" {
		t.Errorf("durability settings are %q", got)
	}
	if !first.NATS.SyncsAlways() {
		t.Error("NATS does not sync on every write")
	}
	if _, err := devstack.Start(t.Context(), cfg); !errors.Is(err, devstack.ErrInUse) || !strings.Contains(err.Error(), cfg.Dir) {
		t.Errorf("a second start on the directory gave %v", err)
	}
	must.Succeed(t, first.Close())

	// Something else has since taken the ports.
	for _, old := range []string{first.NATS.URL, first.Postgres.URL} {
		if squatter, err := net.Listen("tcp", addressOf(t, old)); err == nil {
			defer squatter.Close()
		}
	}
	urlsOf(start(t, cfg)).wantStored(t, "before")
}

func TestClosedToOtherUsers(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	must.Succeed(t, os.Mkdir(filepath.Join(dir, "nats"), 0o755))
	own := urlsOf(start(t, devstack.Config{Dir: dir, NoSync: true}))
	for _, user := range []*url.Userinfo{nil, url.User("sandpit"), url.UserPassword("sandpit", "wrong"), url.User("postgres")} {
		natsURL, postgresURL := valueOf(url.Parse(own.nats))(t), valueOf(url.Parse(own.postgres))(t)
		natsURL.User, postgresURL.User = user, user
		if _, err := nats.Connect(natsURL.String(), nats.Timeout(testenv.Patience)); !errors.Is(err, nats.ErrAuthorization) {
			t.Errorf("NATS as %q: %v", user, err)
		}
		if _, err := pgx.Connect(t.Context(), postgresURL.String()); err == nil || !strings.Contains(err.Error(), "password") {
			t.Errorf("Postgres as %q: %v", user, err)
		}
	}
	const listeners = "SELECT setting FROM pg_settings WHERE name IN ('listen_addresses', 'unix_socket_directories') ORDER BY name"
	if got := own.query(t, listeners); got != "127.0.0.1 " {
		t.Errorf("Postgres listens on %q", got)
	}
	for _, entry := range valueOf(os.ReadDir(dir))(t) {
		if mode := valueOf(entry.Info())(t).Mode(); mode.Perm()&0o077 != 0 {
			t.Errorf("%s has mode %s", entry.Name(), mode)
		}
	}
}

func TestServersEndWithTheirOwnerAndRecover(t *testing.T) {
	t.Parallel()
	for name, image := range map[string]string{"host": "", "container": testenv.StandIns(t)["SANDPIT_POSTGRES_IMAGE"]} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cfg := devstack.Config{Dir: awkwardDir(t), PostgresImage: image}
			owner := exec.Command(os.Args[0])
			killed := startOwner(t, owner, cfg)
			killed.store(t, "acknowledged")
			must.Succeed(t, owner.Process.Kill())
			testenv.Eventually(t, "Postgres stops", func() bool { return !listens(addressOf(t, killed.postgres)) })

			next := start(t, cfg)
			urlsOf(next).wantStored(t, "acknowledged")
			must.Succeed(t, next.Close())
			if listens(addressOf(t, next.Postgres.URL)) {
				t.Error("Postgres outlived Close")
			}
		})
	}
}

func TestRecoversFromAKilledPostgres(t *testing.T) {
	t.Parallel()
	cfg := devstack.Config{Dir: t.TempDir(), NoSync: true}
	stack := start(t, cfg)
	urlsOf(stack).store(t, "committed")
	must.Succeed(t, postmaster(t, cfg.Dir).Kill())
	if err := stack.Run(t.Context()); err == nil || !strings.Contains(err.Error(), "killed") {
		t.Errorf("Run gave %v", err)
	}
	must.Succeed(t, stack.Close())
	// A power cut can leave the pid file empty, and Postgres then refuses to start.
	must.Succeed(t, os.Truncate(pidFile(cfg.Dir), 0))
	urlsOf(start(t, cfg)).wantStored(t, "committed")
}

func TestWorksForAnOrdinaryUser(t *testing.T) {
	t.Parallel()
	dir := valueOf(os.MkdirTemp("", "sandpit-user-"))(t)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	owner := exec.Command("/proc/self/exe")
	if os.Geteuid() == 0 {
		const nobody = 65534
		must.Succeed(t, os.Chown(dir, nobody, nobody))
		owner.Dir, owner.SysProcAttr = dir, &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
	}
	own := startOwner(t, owner, devstack.Config{Dir: dir})
	own.store(t, "mine")
	own.wantStored(t, "mine")
}

func TestAFailedStartNamesItsCauseAndFreesTheDirectory(t *testing.T) {
	t.Parallel()
	cfg := devstack.Config{Dir: t.TempDir(), NoSync: true}
	wantFailure := func(ctx context.Context, cfg devstack.Config, cause string) {
		t.Helper()
		if _, err := devstack.Start(ctx, cfg); err == nil || !strings.Contains(err.Error(), cause) || strings.Contains(err.Error(), "\n") {
			t.Errorf("got %v, want one line with %q", err, cause)
		}
	}
	interrupted, cancel := context.WithCancel(t.Context())
	cancel()
	wantFailure(interrupted, cfg, "canceled")
	// Before there is a cluster, a lost password is simply made anew.
	password := filepath.Join(cfg.Dir, "postgres/password")
	must.Succeed(t, os.Remove(password))
	wantFailure(t.Context(), devstack.Config{Dir: cfg.Dir, NoSync: true, PostgresSettings: []string{"no_such=1"}}, `parameter "no_such"`)
	wantFailure(t.Context(), devstack.Config{Dir: filepath.Join(cfg.Dir, "lock")}, "not a directory")

	saved := valueOf(os.ReadFile(password))(t)
	must.Succeed(t, os.Remove(password))
	wantFailure(t.Context(), cfg, "postgres/password")
	must.Succeed(t, os.WriteFile(password, saved, 0o600))
	stack := valueOf(devstack.Start(t.Context(), cfg))(t)

	// A child has a copy of every descriptor until its exec.
	for _, link := range valueOf(filepath.Glob("/proc/self/fd/*"))(t) {
		if target, _ := os.Readlink(link); target == filepath.Join(cfg.Dir, "lock") {
			copied := valueOf(syscall.Dup(valueOf(strconv.Atoi(filepath.Base(link)))(t)))(t)
			defer syscall.Close(copied)
		}
	}
	must.Succeed(t, stack.Close())
	start(t, cfg)
}
