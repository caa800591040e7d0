package worker

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/egress"
	"github.com/sandpit-run/sandpit/worker/internal/builds"
	"github.com/sandpit-run/sandpit/worker/internal/capacity"
	"github.com/sandpit-run/sandpit/worker/internal/health"
	"github.com/sandpit-run/sandpit/worker/internal/spool"
	"github.com/sandpit-run/sandpit/worker/ledger"
	"github.com/sandpit-run/sandpit/worker/live"
	"github.com/sandpit-run/sandpit/worker/plan"
	"github.com/sandpit-run/sandpit/worker/queues"
	"github.com/sandpit-run/sandpit/worker/quotas"
	"github.com/sandpit-run/sandpit/worker/sandboxes"
	"github.com/sandpit-run/sandpit/worker/secrets"
)

// What a zero field of Config means.
const (
	DefaultGrace             = 30 * time.Second
	DefaultWorkspaceLifetime = 24 * time.Hour
	DefaultWorkspaceMB       = 16384
	DefaultLayerCacheMB      = 4096
	DefaultArtifactsMB       = 256
	DefaultMaxSandboxes      = 256
)

// Config sets up a worker. Broker, Store, Runtimes, Offer and Log are required.
type Config struct {
	Broker Broker
	Store  Store
	// Runtimes are those offered; the first is the default.
	Runtimes []runtimes.Runtime
	// Offer comes from the config file. The worker fills in runtimes and capacity.
	Offer  plan.Offer
	Proxy  *egress.Proxy
	Caches Caches
	Images Images
	Log    *slog.Logger

	// Vault is nil for a worker that has no key, and so runs no job with secrets.
	Vault *secrets.Vault
	// ProbeImage is the image with which the runtimes are asked for layered storage; by default the smallest.
	ProbeImage string
	// ID defaults to the host's name and a random suffix.
	ID      string
	Version string
	// Queues defaults to the one named "default".
	Queues QueueList
	// EgressAllow is the allowlist of the queues that Offer.Egress does not have. A queue's own replaces either.
	EgressAllow []string
	Topology    broker.Topology
	// Slots, if set, is how many jobs run at once. By default there are two for each of the host's CPUs, as a job's
	// default is half of one, and a job that leaves the CPUs idle gives its slot back.
	Slots int
	// MemoryMB is what running jobs may reserve. By default the replicas on a host share 80% of it.
	MemoryMB int
	// PoolMemoryMB is what idle sandboxes may hold.
	PoolMemoryMB int
	// Warm lists the languages that are kept warm even when no job asks for them.
	Warm []string
	// Grace is how long running jobs get to finish in a drain.
	Grace             time.Duration
	WorkspaceLifetime time.Duration
	WorkspaceMB       int
	ArtifactsMB       int
	// LayerDir holds up to LayerCacheMB of copies of layers, and those on their way. It defaults to TMPDIR, or else /var/tmp.
	LayerDir     string
	LayerCacheMB int
	// SandboxMemoryMB is the allowance of live sandboxes, by default half of what jobs may reserve. Their limits may come to
	// SandboxOvercommit times as much, and MaxSandboxes bounds their number.
	SandboxMemoryMB   int
	SandboxOvercommit float64
	MaxSandboxes      int

	Hooks Hooks

	readCPU func() (capacity.CPUTime, error)
}

// Broker is the sum of what the worker's parts need of NATS. Each part declares, and is given, only its own share.
type Broker interface {
	quotas.Buckets
	jobSource
	queueReader
	queueKeeper
	jobChannels
	health.Broker
	ledger.Broker
	sandboxes.Broker
	live.Broker
	OnCancel(queue string, cancelled func(id string)) (stop func(), err error)
	PublishResting(queue, id string) error
	Flush(ctx context.Context) error
}

// Store is the same for Postgres.
type Store interface {
	quotas.Records
	quotas.Counter
	quotas.TallyStore
	claimStore
	recordReader
	workerLister
	ledger.Store
	builds.Store
	sandboxes.Store
	live.Store
	queues.Source
	RegisterQueues(ctx context.Context, queues []string) error
	Migrate(ctx context.Context) (version int64, err error)
	CheckIn(ctx context.Context, worker store.Worker) (store.Neighbours, error)
	Borrow(ctx context.Context, worker, host string, memoryMB int) (bool, error)
}

// Caches finds package caches by name; an unknown one is a *jobs.InvalidError. The env that sets
// the tools up depends on the hosts that a step may reach.
type Caches interface {
	Resolve(ctx context.Context, names []string) (mounts []runtimes.Cache, env func(allow, own []string) []string, err error)
}

// Hooks tell of what the worker does. Each is optional, is called concurrently, and must be quick.
type Hooks struct {
	// Started is called once, when the worker has begun to pull.
	Started func()
	// Finished is given each result that this worker records.
	Finished func(Report)
	// Retried is told of each try that a fault of ours ended.
	Retried        func(queue, reason string)
	SandboxStarted func(runtime string, took time.Duration, err error)
	// SandboxChanged is given each change in a live sandbox's state that this worker makes.
	SandboxChanged func(jobs.SandboxState)
	// Refused is told of all work that this worker refuses for a queue's budget.
	Refused func(queue, quota string)
	// QueuesChanged is told of the queues that the worker has begun and ceased to serve.
	QueuesChanged func(added, removed []string)
}

// Report is a recorded result with its timing. Of a job that did not run, only Result is set.
type Report struct {
	Result      jobs.Result
	TraceParent string
	// Stages are in order, and run from the job's submission to its result's publication.
	Stages []Stage
}

// NewID gives a name that tells this process from the others in the records.
func NewID() string {
	host, _ := os.Hostname()
	return cmp.Or(host, "sandpit") + "-" + strings.ToLower(rand.Text()[:6])
}

// complete fills in the defaults, and what depends on the default runtime's host.
func (c Config) complete(ctx context.Context) (_ Config, host runtimes.Host, err error) {
	if len(c.Runtimes) == 0 {
		return c, host, errors.New("a worker needs a runtime")
	}
	if c.LayerDir, err = chooseLayerDir(c.LayerDir); err != nil {
		return c, host, err
	}
	c.Offer.Runtimes, c.Offer.JobFormat, c.Offer.Secrets = nil, plan.JobFormat, c.Vault != nil
	for i, runtime := range c.Runtimes {
		found, err := runtime.Check(ctx)
		if err != nil {
			return c, host, fmt.Errorf("runtime %s: %w", runtime.Name(), err)
		}
		if i == 0 {
			host, c.Offer.DefaultRuntime = found, runtime.Name()
		}
		c.Offer.Runtimes = append(c.Offer.Runtimes, runtime.Name())
	}
	if c.Offer.Storage, err = findStorage(ctx, c.Runtimes, c.ProbeImage); err != nil {
		return c, host, err
	}
	c.Offer.CPUs, c.Offer.CapacityMB = host.CPUs, cmp.Or(c.MemoryMB, host.MemoryMB*8/10)
	c.Offer.SandboxMB = min(cmp.Or(c.SandboxMemoryMB, c.Offer.CapacityMB/2), c.Offer.CapacityMB)
	c.SandboxOvercommit, c.MaxSandboxes = max(c.SandboxOvercommit, 1), cmp.Or(c.MaxSandboxes, DefaultMaxSandboxes)
	c.Slots = cmp.Or(c.Slots, 2*host.CPUs)
	c.Offer.Slots = c.Slots
	c.ID = cmp.Or(c.ID, NewID())
	if len(c.Queues) == 0 {
		c.Queues = []Queue{{Name: jobs.DefaultQueue, Weight: 1}}
	}
	c.Offer.QueueList = nil
	for _, queue := range c.Queues {
		c.Offer.QueueList = append(c.Offer.QueueList, queue.Name)
	}
	c.Topology.Lease = cmp.Or(c.Topology.Lease, broker.DefaultLease)
	c.Grace = cmp.Or(c.Grace, DefaultGrace)
	c.WorkspaceLifetime = cmp.Or(c.WorkspaceLifetime, DefaultWorkspaceLifetime)
	c.WorkspaceMB = cmp.Or(c.WorkspaceMB, DefaultWorkspaceMB)
	c.LayerCacheMB = cmp.Or(c.LayerCacheMB, DefaultLayerCacheMB)
	c.ArtifactsMB = cmp.Or(c.ArtifactsMB, DefaultArtifactsMB)
	if c.readCPU == nil {
		c.readCPU = capacity.ReadCPU
	}
	if c.Hooks.Started == nil {
		c.Hooks.Started = func() {}
	}
	if c.Hooks.Finished == nil {
		c.Hooks.Finished = func(Report) {}
	}
	if c.Hooks.Retried == nil {
		c.Hooks.Retried = func(string, string) {}
	}
	if c.Hooks.QueuesChanged == nil {
		c.Hooks.QueuesChanged = func(_, _ []string) {}
	}
	if c.Proxy == nil {
		c.Proxy, err = egress.New(egress.Config{})
	}
	return c, host, err
}

// chooseLayerDir prefers /var/tmp to /tmp, which is often in memory. It refuses only a folder that was asked for.
func chooseLayerDir(asked string) (string, error) {
	dir := cmp.Or(asked, os.Getenv("TMPDIR"), "/var/tmp")
	file, err := spool.Unnamed(dir)
	switch {
	case err == nil:
		return dir, file.Close()
	case asked == "":
		return os.TempDir(), nil
	}
	return "", fmt.Errorf("SANDPIT_LAYER_DIR: %w", err)
}

// archiveMB is the largest archive that a worker of the first release opens, if it has the same settings. Its default was lower.
func (c Config) archiveMB() int {
	if c.WorkspaceMB == DefaultWorkspaceMB {
		return 1024
	}
	return c.WorkspaceMB
}
