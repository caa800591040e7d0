package devstack_test

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandpit-run/sandpit/deploy/devstack"
	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
)

func TestMain(m *testing.M) {
	if dir := os.Getenv("HOLD_DIR"); dir != "" {
		hold(devstack.Config{Dir: dir, PostgresImage: os.Getenv("HOLD_IMAGE")})
	}
	testenv.Main(m)
}

// hold is the whole life of a process that owns a stack: it prints the URLs, and waits to be killed.
func hold(cfg devstack.Config) {
	stack, err := devstack.Start(context.Background(), cfg)
	if err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
	fmt.Println(stack.NATS.URL, stack.Postgres.URL)
	_, _ = io.Copy(io.Discard, os.Stdin)
	_ = stack.Close()
	os.Exit(0)
}

type urls struct{ nats, postgres string }

func urlsOf(stack *devstack.Stack) urls { return urls{stack.NATS.URL, stack.Postgres.URL} }

func valueOf[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		must.Succeed(t, err)
		return value
	}
}

func start(t *testing.T, cfg devstack.Config) *devstack.Stack {
	t.Helper()
	stack := valueOf(devstack.Start(t.Context(), cfg))(t)
	t.Cleanup(func() { _ = stack.Close() }) // the test may have closed it
	return stack
}

// startOwner runs hold in another process.
func startOwner(t *testing.T, cmd *exec.Cmd, cfg devstack.Config) urls {
	t.Helper()
	cmd.Env = append(os.Environ(), "HOLD_DIR="+cfg.Dir, "HOLD_IMAGE="+cfg.PostgresImage)
	stdin, stdout := valueOf(cmd.StdinPipe())(t), valueOf(cmd.StdoutPipe())(t)
	must.Succeed(t, cmd.Start())
	t.Cleanup(func() { _ = stdin.Close(); _ = cmd.Wait() })
	line := valueOf(bufio.NewReader(stdout).ReadString('\n'))(t)
	if !strings.HasPrefix(line, "nats://") {
		t.Fatal(line)
	}
	fields := strings.Fields(line)
	return urls{fields[0], fields[1]}
}

func (u urls) jetStream(t *testing.T) jetstream.JetStream {
	t.Helper()
	conn := valueOf(nats.Connect(u.nats, nats.NoReconnect(), nats.Timeout(testenv.Patience)))(t)
	t.Cleanup(conn.Close)
	return valueOf(jetstream.New(conn, jetstream.WithDefaultTimeout(testenv.Patience)))(t)
}

func (u urls) query(t *testing.T, sql string) (answer string) {
	t.Helper()
	db := valueOf(pgx.Connect(t.Context(), u.postgres))(t)
	defer db.Close(t.Context())
	rows := valueOf(db.Query(t.Context(), sql))(t)
	return strings.Join(valueOf(pgx.CollectRows(rows, pgx.RowTo[string]))(t), " ")
}

func (u urls) store(t *testing.T, text string) {
	t.Helper()
	js := u.jetStream(t)
	valueOf(js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "kept"}))(t)
	valueOf(js.Publish(t.Context(), "kept", []byte(text)))(t)
	u.query(t, "CREATE TABLE kept AS SELECT '"+text+"' AS text")
}

func (u urls) wantStored(t *testing.T, text string) {
	t.Helper()
	stream := valueOf(u.jetStream(t).Stream(t.Context(), "kept"))(t)
	if got := valueOf(stream.GetMsg(t.Context(), 1))(t); string(got.Data) != text {
		t.Errorf("NATS has %q, want %q", got.Data, text)
	}
	if got := u.query(t, "SELECT text FROM kept"); got != text {
		t.Errorf("Postgres has %q, want %q", got, text)
	}
}

func addressOf(t *testing.T, rawURL string) string { return valueOf(url.Parse(rawURL))(t).Host }

func listens(address string) bool {
	conn, err := net.Dial("tcp", address)
	return err == nil && conn.Close() == nil
}

func pidFile(dir string) string { return filepath.Join(dir, "postgres/data/postmaster.pid") }

func postmaster(t *testing.T, dir string) *os.Process {
	t.Helper()
	pid, _, _ := strings.Cut(string(valueOf(os.ReadFile(pidFile(dir)))(t)), "\n")
	return valueOf(os.FindProcess(valueOf(strconv.Atoi(pid))(t)))(t)
}
