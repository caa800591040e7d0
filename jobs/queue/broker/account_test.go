package broker_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

func TestAnAccountThatRequiresCapsGetsThem(t *testing.T) {
	t.Parallel()
	for limits, want := range map[string]int64{
		"":                             4 << 30,
		"max_file: 8GB":                1 << 30,
		"disk_max_stream_bytes: 600MB": 600 << 20,
	} {
		dir := t.TempDir()
		must.Succeed(t, os.WriteFile(filepath.Join(dir, "nats.conf"), fmt.Appendf(nil, `
			listen: "127.0.0.1:-1"
			jetstream { store_dir: %q, max_file_store: 1TB }
			accounts { A { users: [{user: a, password: a}], jetstream { max_bytes_required: true
				%s } } }`, dir, limits), 0o600))
		options, err := server.ProcessConfigFile(filepath.Join(dir, "nats.conf"))
		must.Succeed(t, err)
		options.NoSigs = true
		running, err := server.NewServer(options)
		must.Succeed(t, err)
		running.Start()
		t.Cleanup(running.Shutdown)
		if !running.ReadyForConnections(testenv.Patience) {
			t.Fatal("the server did not start")
		}
		conn, err := broker.Dial(running.ClientURL(), nats.UserInfo("a", "a"))
		must.Succeed(t, err)
		t.Cleanup(conn.Close)
		b, err := broker.New(conn)
		must.Succeed(t, err)

		for range 2 {
			must.Succeed(t, b.Ensure(t.Context(), "q", broker.Topology{}))
		}
		must.Succeed(t, b.CheckQueue(t.Context(), "q"))
		must.Succeed(t, b.PutObject(t.Context(), "q", "name", strings.NewReader("content")))
		bucket, err := b.JetStream().Stream(t.Context(), "OBJ_sandpit-q")
		must.Succeed(t, err)
		if got := bucket.CachedInfo().Config.MaxBytes; got != want {
			t.Errorf("with %q the bucket's cap is %d, want %d", limits, got, want)
		}
	}
}
