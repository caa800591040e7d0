package testenv

import (
	"fmt"
	"net"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
)

// The pool is small, so that clients change sessions all the time.
const pgBouncerConfig = `[databases]
* = host=%s port=%s
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = %d
unix_socket_dir =
auth_type = scram-sha-256
auth_file = users
pool_mode = transaction
default_pool_size = 4
server_round_robin = 1
log_connections = 0
log_disconnections = 0
`

// PgBouncer starts one in transaction mode before a database from Postgres, and gives the URL that leads through it.
func PgBouncer(t testing.TB, database string) (pooled string) {
	t.Helper()
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatalf("testenv: PgBouncer: %v", err)
		}
	}
	address, err := url.Parse(database)
	check(err)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(err)
	free := listener.Addr().(*net.TCPAddr)
	check(listener.Close())

	// The parent of t.TempDir is closed to the user that it may have to run as.
	dir, err := os.MkdirTemp("", "sandpit-pgbouncer-") //nolint:usetesting // See above.
	check(err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	password, _ := address.User.Password()
	config, users := filepath.Join(dir, "pgbouncer.ini"), filepath.Join(dir, "users")
	check(os.WriteFile(config, fmt.Appendf(nil, pgBouncerConfig, address.Hostname(), address.Port(), free.Port), 0o600))
	check(os.WriteFile(users, fmt.Appendf(nil, "%q %q\n", address.User.Username(), password), 0o600))

	program, err := exec.LookPath("pgbouncer")
	if err != nil {
		program = "/usr/sbin/pgbouncer"
	}
	cmd := exec.Command(program, config)
	cmd.Dir, cmd.Stderr, cmd.SysProcAttr = dir, t.Output(), &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if os.Geteuid() == 0 {
		// It refuses to run as root.
		const nobody = 65534
		for _, path := range []string{dir, config, users} {
			check(os.Chown(path, nobody, nobody))
		}
		cmd.SysProcAttr.Credential = &syscall.Credential{Uid: nobody, Gid: nobody}
	}
	check(cmd.Start())
	exited := make(chan struct{})
	go func() {
		defer close(exited)
		_ = cmd.Wait() // Its log says why.
	}()
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		<-exited
	})

	address.Host = free.String()
	Eventually(t, "PgBouncer answers", func() bool {
		select {
		case <-exited:
			t.Fatal("testenv: PgBouncer exited")
		default:
		}
		conn, err := pgconn.Connect(t.Context(), address.String())
		return err == nil && conn.Close(t.Context()) == nil
	})
	return address.String()
}
