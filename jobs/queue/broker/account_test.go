package broker_test

import (
	"bytes"
	"errors"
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
		b := brokerOn(t, fmt.Sprintf(`
			jetstream { store_dir: %q, max_file_store: 1TB }
			accounts { A { users: [{user: a, password: a}], jetstream { max_bytes_required: true
				%s } } }`, t.TempDir(), limits))
		for range 2 {
			must.Succeed(t, b.Ensure(t.Context(), "q", broker.Topology{}))
		}
		must.Succeed(t, b.CheckQueue(t.Context(), "q"))
		must.Succeed(t, b.PutObject(t.Context(), "q", "name", strings.NewReader("content")))
		for _, name := range []string{"OBJ_sandpit-q", "OBJ_sandpit_layers-q"} {
			bucket, err := b.JetStream().Stream(t.Context(), name)
			must.Succeed(t, err)
			if got := bucket.CachedInfo().Config.MaxBytes; got != want {
				t.Errorf("with %q the cap of %s is %d, want %d", limits, name, got, want)
			}
		}
	}
}

func TestAnOlderQueueGetsABucketOfLayersWithItsCap(t *testing.T) {
	t.Parallel()
	b := brokerOn(t, fmt.Sprintf("jetstream { store_dir: %q, max_file_store: 1TB }\nauthorization { user: a, password: a }", t.TempDir()))
	must.Succeed(t, b.Ensure(t.Context(), "q", broker.Topology{MaxObjectBytes: 1 << 20}))
	must.Succeed(t, b.JetStream().DeleteObjectStore(t.Context(), "sandpit_layers-q"))
	must.Succeed(t, b.Ensure(t.Context(), "q", broker.Topology{}))
	must.Succeed(t, b.Layers("q").Put(t.Context(), "small", strings.NewReader("content")))
	if err := b.Layers("q").Put(t.Context(), "large", bytes.NewReader(make([]byte, 2<<20))); !errors.Is(err, broker.ErrBucketFull) {
		t.Errorf("past the cap, got %v", err)
	}
}

func TestABucketOfLayersMakesDoWithTheStorageThatIsLeft(t *testing.T) {
	t.Parallel()
	for _, config := range []string{
		"jetstream { store_dir: %q, max_file_store: 12GB }\nauthorization { user: a, password: a }",
		"jetstream { store_dir: %q, max_file_store: 1TB }\naccounts { A { users: [{user: a, password: a}], jetstream { max_file: 12GB } } }",
	} {
		b := brokerOn(t, fmt.Sprintf(config, t.TempDir()))
		for _, capBytes := range []int64{8 << 30, 8 << 30, 0} {
			must.Succeed(t, b.Ensure(t.Context(), "q", broker.Topology{MaxObjectBytes: capBytes}))
			bucket, err := b.JetStream().Stream(t.Context(), "OBJ_sandpit_layers-q")
			must.Succeed(t, err)
			if got := bucket.CachedInfo().Config.MaxBytes; got != 2<<30 {
				t.Errorf("the cap is %d MB", got>>20)
			}
		}
	}
}

func TestAFailedSetUpGivesTheServersOwnError(t *testing.T) {
	t.Parallel()
	for want, config := range map[string]string{
		`set up queue "q": nats: no responders available for request`: "",
		"not enabled for account: start nats-server with -js":         fmt.Sprintf("jetstream { store_dir: %q }", t.TempDir()),
	} {
		b := brokerOn(t, config+"\naccounts { A { users: [{user: a, password: a}] }, B {} }")
		if err := b.Ensure(t.Context(), "q", broker.Topology{}); err == nil || !strings.HasSuffix(err.Error(), want) || strings.Contains(err.Error(), "backoff") {
			t.Errorf("got the error %v, want %s", err, want)
		}
	}
}

// brokerOn starts a server with this configuration, and connects as its user a.
func brokerOn(t *testing.T, config string) *broker.Broker {
	t.Helper()
	file := filepath.Join(t.TempDir(), "nats.conf")
	must.Succeed(t, os.WriteFile(file, []byte(`listen: "127.0.0.1:-1"`+"\n"+config), 0o600))
	options, err := server.ProcessConfigFile(file)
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
	return b
}
