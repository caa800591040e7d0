// Package fleet runs a deployment as real processes, for tests that break it. Each worker reaches NATS, Postgres and
// Docker through links of its own. The test looks on as a user can: through plain NATS, job_history and the probes.
package fleet

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"net"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/runtimes"
)

// Lease is short, so that a takeover does not take long.
const Lease = 2 * time.Second

// Config describes a Fleet. The zero value has one NATS server, and a database in the test binary's shared cluster.
type Config struct {
	NATSNodes int
	// OwnPostgres gives the fleet a cluster that the test may crash.
	OwnPostgres bool
	// Disks puts each NATS node, and a Postgres of its own, on a Disk.
	Disks bool
	// Release, if set, is the sandpit of an earlier release. It makes the schema and the queue.
	Release string
	// Env holds settings for every sandpit process, which override the fleet's.
	Env []string
}

// Fleet starts with its servers up, the default queue made, and no worker.
type Fleet struct {
	NATS []*NATSNode
	// Postgres is nil unless Config.OwnPostgres or Config.Disks is set.
	Postgres   *Postgres
	Deployment string
	// Sandboxes lists the deployment's cells, and its containers that are in use.
	Sandboxes func() []runtimes.Resource
	// JS and DB reach the servers directly, whatever becomes of the workers' links.
	JS jetstream.JetStream
	DB *pgxpool.Pool
	// Control is answered by any worker or gateway that is up.
	Control broker.SandboxControl

	t         testing.TB
	env       []string
	natsLogin string
	// databaseURL leads through a link that is never cut, and so stays the same when Postgres restarts.
	databaseURL string
	workers     int
}

// New starts a fleet, all of which is removed when the test ends.
func New(t testing.TB, config Config) *Fleet {
	t.Helper()
	testenv.Image(t, "bash")
	password := rand.Text()
	f := &Fleet{t: t, Deployment: testenv.Deployment(t), natsLogin: "nats://sandpit:" + password + "@"}
	f.Sandboxes = testenv.Sandboxes(t, f.Deployment)
	f.NATS = startNATS(t, cmp.Or(config.NATSNodes, 1), config.Disks, func(net.IP) string {
		return fmt.Sprintf("authorization {user: sandpit, password: %q, timeout: 30}", password)
	})
	if config.Disks {
		disk := newDisk(t)
		f.Postgres = StartPostgres(t, disk.dir)
		f.Postgres.Disk = disk
	} else if config.OwnPostgres {
		f.Postgres = StartPostgres(t, t.TempDir())
	}
	if f.Postgres != nil {
		_, f.databaseURL = f.linkToDatabase(f.Postgres.URL)
	} else {
		f.databaseURL = testenv.Postgres(t)
	}

	var urls []string
	for _, node := range f.NATS {
		urls = append(urls, f.natsLogin+node.Address)
	}
	natsURL := strings.Join(urls, ",")
	f.env = append([]string{
		"SANDPIT_NATS_URL=" + natsURL, "SANDPIT_DATABASE_URL=" + f.databaseURL, "SANDPIT_DEPLOYMENT=" + f.Deployment,
		fmt.Sprint("SANDPIT_NATS_REPLICAS=", len(f.NATS)), "SANDPIT_LEASE=" + Lease.String(),
		"SANDPIT_RUNTIME=docker", "SANDPIT_RUNTIMES=docker", "SANDPIT_SLOTS=2", "SANDPIT_WARM=none",
	}, config.Env...)
	f.run(cmp.Or(config.Release, testenv.Sandpit(t)), "migrate")

	conn, err := nats.Connect(natsURL, nats.MaxReconnects(-1), nats.ReconnectWait(100*time.Millisecond), nats.PingInterval(time.Second),
		nats.MaxPingsOutstanding(3), nats.RetryOnFailedConnect(true))
	must.Succeed(t, err)
	t.Cleanup(conn.Close)
	f.JS, err = jetstream.New(conn, jetstream.WithDefaultTimeout(3*time.Second))
	must.Succeed(t, err)
	client, err := broker.New(conn)
	must.Succeed(t, err)
	f.Control = client.Sandboxes()
	f.DB, err = pgxpool.New(t.Context(), f.databaseURL)
	must.Succeed(t, err)
	t.Cleanup(f.DB.Close)
	return f
}

// Start starts a sandpit command with the fleet's settings, and env on top of them.
func (f *Fleet) Start(env []string, args ...string) *Process {
	f.t.Helper()
	return StartSandpit(f.t, slices.Concat(f.env, env), args...)
}

// StartSandpit starts a sandpit command with no settings but env.
func StartSandpit(t testing.TB, env []string, args ...string) *Process {
	t.Helper()
	return startProcess(t, "sandpit "+args[0], env, testenv.Sandpit(t), args...)
}

// Run runs a sandpit command that must succeed, and gives what it printed.
func (f *Fleet) Run(args ...string) string {
	f.t.Helper()
	return f.run(testenv.Sandpit(f.t), args...)
}

func (f *Fleet) run(program string, args ...string) string {
	f.t.Helper()
	process := startProcess(f.t, "sandpit "+args[0], f.env, program, args...)
	if code := process.Wait(); code != 0 {
		f.t.Fatalf("sandpit %s exited with %d", args, code)
	}
	return process.Log()
}

func (f *Fleet) linkToDatabase(target func() string) (link *Link, url string) {
	link = newLink(f.t, "tcp", ownLoopback()+":0", func() string { return parseURL(f.t, target()).Host })
	through := parseURL(f.t, target())
	through.Host = link.address()
	return link, through.String()
}

// Spawners lists the deployment's running spawners.
func (f *Fleet) Spawners() []string {
	f.t.Helper()
	ids, err := testenv.Spawners(f.Deployment)
	must.Succeed(f.t, err)
	return ids
}

// Remains lists the deployment's containers, spawners, volumes, cgroups and folders.
func (f *Fleet) Remains() []string {
	f.t.Helper()
	left, err := testenv.Remains(f.Deployment)
	must.Succeed(f.t, err)
	return left
}

// Sweep starts a janitor, and gives the Remains that it has not removed in good time. That can be a
// minute, for which a container that a dead worker never started looks like one that is slow to start.
func (f *Fleet) Sweep() (left []string) {
	f.t.Helper()
	f.Start(nil, "janitor", "--schedule", "@every 1s")
	for deadline := time.Now().Add(testenv.Patience); ; time.Sleep(500 * time.Millisecond) {
		if left = f.Remains(); len(left) == 0 || time.Now().After(deadline) {
			return left
		}
	}
}

// RestartDocker does to the workers what a restart of the daemon would, while the real one serves everyone else:
// the containers are killed, and the daemon is away until the returned function is called.
func (f *Fleet) RestartDocker(workers ...*Worker) (back func()) {
	running, err := testenv.Running(f.Deployment)
	must.Succeed(f.t, err)
	// Some may have gone since they were listed.
	_ = exec.Command("docker", append([]string{"kill"}, running...)...).Run()
	for _, w := range workers {
		w.Docker.Cut()
	}
	return func() {
		for _, w := range workers {
			w.Docker.Restore()
		}
	}
}
