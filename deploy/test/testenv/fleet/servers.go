package fleet

import (
	"crypto/rand"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/devstack"
	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
)

// NATSNode is one nats-server process, whose address and data outlast it.
type NATSNode struct {
	*Process
	// Address is its host and port.
	Address string
	// Disk is nil unless Config.Disks is set.
	Disk *Disk

	t                     testing.TB
	name, config, monitor string
}

// StartNATS starts a server, or a cluster of them. settings gives more lines for the configuration of each.
func StartNATS(t testing.TB, count int, settings func(host net.IP) string) []*NATSNode {
	t.Helper()
	return startNATS(t, count, false, settings)
}

func startNATS(t testing.TB, count int, disks bool, settings func(host net.IP) string) []*NATSNode {
	nodes, routes, secret := make([]*NATSNode, count), make([]string, count), rand.Text()
	for i := range routes {
		routes[i] = freeAddress(t)
	}
	for i := range nodes {
		dir, sync := t.TempDir(), ""
		n := &NATSNode{t: t, name: fmt.Sprint("nats-", i+1), Address: freeAddress(t), monitor: freeAddress(t), config: filepath.Join(dir, "conf")}
		if disks {
			n.Disk = newDisk(t)
			// The manual requires this setting. Without it NATS 2.15 writes a replicated stream in the background, and reads the file anew
			// when that fails. A pull meanwhile finds no message, so the consumer skips all that wait, and every replica deletes them.
			dir, sync = n.Disk.dir, ", sync_interval: always"
		}
		config := fmt.Sprintf("server_name: %s\nlisten: %q\nhttp: %q\njetstream {store_dir: %q, max_file_store: 1T%s}\n%s\n",
			n.name, n.Address, n.monitor, dir, sync, settings(netip.MustParseAddrPort(n.Address).Addr().AsSlice()))
		if count > 1 {
			// Clients that learnt the nodes' own addresses would go round their links.
			route := `"nats://node:` + secret + "@"
			config += fmt.Sprintf("cluster {name: fleet, listen: %q, no_advertise: true, authorization {user: node, password: %q}, routes: [%s]}\n",
				routes[i], secret, route+strings.Join(routes, `", `+route)+`"`)
		}
		must.Succeed(t, os.WriteFile(n.config, []byte(config), 0o600))
		n.Start()
		nodes[i] = n
	}
	for _, n := range nodes {
		n.AwaitHealthy()
	}
	return nodes
}

// Start starts the node again after a Kill.
func (n *NATSNode) Start() {
	n.Process = startProcess(n.t, n.name, nil, testenv.NATSServer(n.t), "--config", n.config)
}

// AwaitHealthy returns once the node serves its streams, and has caught up with the others.
func (n *NATSNode) AwaitHealthy() {
	n.t.Helper()
	testenv.Eventually(n.t, n.name+" is healthy", func() bool {
		if n.Exited() {
			n.t.Fatalf("%s has exited", n.name)
		}
		return status("http://"+n.monitor+"/healthz") == http.StatusOK
	})
}

var probes = &http.Client{Timeout: 20 * time.Second, Transport: &http.Transport{DisableKeepAlives: true}}

// status gives 0 if there is no answer.
func status(url string) int {
	response, err := probes.Get(url)
	if err != nil {
		return 0
	}
	defer response.Body.Close()
	return response.StatusCode
}

// Postgres is a cluster for one test alone, which it may crash.
type Postgres struct {
	// Disk is nil unless Config.Disks is set.
	Disk *Disk

	t      testing.TB
	config devstack.Config
	server atomic.Pointer[devstack.Postgres]
}

// StartPostgres starts it in dir, which must be the test's own. Each setting is name=value.
func StartPostgres(t testing.TB, dir string, settings ...string) *Postgres {
	t.Helper()
	p := &Postgres{t: t, config: devstack.Config{Dir: dir, NoSync: true, PostgresSettings: settings}}
	p.Start()
	t.Cleanup(p.Stop)
	return p
}

// URL includes the credentials. Its port may change at a restart.
func (p *Postgres) URL() string { return p.server.Load().URL }

// Start starts it again after a Stop or a Crash.
func (p *Postgres) Start() {
	server, err := devstack.StartPostgres(p.t.Context(), p.config)
	must.Succeed(p.t, err)
	p.server.Store(server)
}

// Stop shuts it down in good order.
func (p *Postgres) Stop() { must.Succeed(p.t, p.server.Load().Close()) }

// Running is false once the server has given up, as it may on a full disk.
func (p *Postgres) Running() bool {
	_, err := os.Stat(p.pidFile())
	return err == nil
}

func (p *Postgres) pidFile() string {
	return filepath.Join(p.config.Dir, "postgres/data/postmaster.pid")
}

// Crash ends all its processes at once, so that the next start has to recover from the log.
func (p *Postgres) Crash() {
	pidFile, err := os.ReadFile(p.pidFile())
	must.Succeed(p.t, err)
	pid, err := strconv.Atoi(strings.Fields(string(pidFile))[0])
	must.Succeed(p.t, err)
	must.Succeed(p.t, syscall.Kill(pid, syscall.SIGQUIT))
	p.Stop()
}

func parseURL(t testing.TB, text string) *url.URL {
	parsed, err := url.Parse(text)
	must.Succeed(t, err)
	return parsed
}
