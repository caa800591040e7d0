package main

import (
	"fmt"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/worker/egress"
)

// replicaSettings are those of a worker, alone or in dev.
type replicaSettings struct {
	Queues   queueSettings      `embed:"" group:"Queues"`
	Work     workSettings       `embed:"" group:"Worker"`
	Offered  offerSettings      `embed:"" group:"Sandboxes"`
	Backends deploymentSettings `embed:"" group:"Sandboxes"`
	Egress   egressSettings     `embed:"" group:"Network"`
	Janitor  janitorSettings    `embed:"" group:"Janitor"`
	Tracing  tracingSettings    `embed:"" group:"Traces"`
}

type workSettings struct {
	WorkerID          string        `name:"worker-id" env:"SANDPIT_WORKER_ID" placeholder:"NAME" help:"This replica's name, which no other may have; by default the host's and a random suffix."`
	Slots             int           `env:"SANDPIT_SLOTS" min:"1" max:"10000" placeholder:"N" help:"How many jobs run at once; by default twice the host's CPUs."`
	MemoryMB          int           `name:"memory-budget-mb" env:"SANDPIT_MEMORY_BUDGET_MB" min:"64" placeholder:"MB" help:"The memory and disk that running jobs may reserve; by default the replicas on a host share 80% of its memory."`
	PoolMemoryMB      int           `name:"pool-memory-mb" env:"SANDPIT_POOL_MEMORY_MB" min:"1" default:"512" help:"The memory that idle sandboxes may hold."`
	Warm              list          `env:"SANDPIT_WARM" placeholder:"LANGUAGES" help:"The languages that are kept warm even while no job uses them, or none; by default python."`
	Drain             time.Duration `env:"SANDPIT_DRAIN" default:"30s" help:"How long running jobs get to finish after SIGTERM, before they are handed back."`
	WorkspaceLifetime time.Duration `env:"SANDPIT_WORKSPACE_LIFETIME" min:"1s" default:"24h" help:"How long a kept workspace lasts."`
	WorkspaceMB       int           `name:"workspace-max-mb" env:"SANDPIT_WORKSPACE_MAX_MB" min:"1" max:"1048576" default:"1024" help:"The largest workspace that is kept."`
	ArtifactsMB       int           `name:"artifacts-max-mb" env:"SANDPIT_ARTIFACTS_MAX_MB" min:"1" max:"1048576" default:"256" help:"The most that a job's artifacts may take together."`
}

type egressSettings struct {
	Allow            list          `name:"egress-allow" env:"SANDPIT_EGRESS_ALLOW" placeholder:"HOSTS" help:"The hosts that jobs may ask for, such as example.org,*.example.com,example.net:8443; by default none."`
	Private          list          `name:"egress-private" env:"SANDPIT_EGRESS_PRIVATE" placeholder:"CIDRS" help:"The non-public ranges that the proxy may dial; by default none."`
	Upstream         string        `name:"egress-upstream" env:"SANDPIT_EGRESS_UPSTREAM" placeholder:"URL" help:"An HTTP or HTTPS proxy to go through. The usual proxy variables are never used."`
	UpstreamResolves bool          `name:"egress-upstream-resolves" env:"SANDPIT_EGRESS_UPSTREAM_RESOLVES" help:"Leave resolving names, and so checking their addresses, to the upstream proxy."`
	Connections      int           `name:"egress-connections" env:"SANDPIT_EGRESS_CONNECTIONS" min:"1" default:"10000" help:"How many connections a job may make."`
	Open             int           `name:"egress-open" env:"SANDPIT_EGRESS_OPEN" min:"1" default:"128" help:"How many of them may be open at once."`
	MB               int64         `name:"egress-mb" env:"SANDPIT_EGRESS_MB" min:"1" max:"1073741824" default:"2048" help:"How much a job may send and receive."`
	Idle             time.Duration `name:"egress-idle" env:"SANDPIT_EGRESS_IDLE" min:"1ms" default:"2m" help:"How long a connection may carry nothing."`
}

// proxy checks the settings. observe may be nil.
func (s egressSettings) proxy(observe func(jobs.Egress)) (*egress.Proxy, error) {
	for _, entry := range s.Allow {
		if err := egress.CheckEntry(entry); err != nil {
			return nil, fmt.Errorf("SANDPIT_EGRESS_ALLOW: %w", err)
		}
	}
	private, err := egress.ParsePrivate(s.Private)
	if err != nil {
		return nil, fmt.Errorf("SANDPIT_EGRESS_PRIVATE: %w", err)
	}
	proxy, err := egress.New(egress.Config{
		Private: private, Upstream: s.Upstream, UpstreamResolves: s.UpstreamResolves, Observe: observe,
		Limits: egress.Limits{Connections: s.Connections, Open: s.Open, Bytes: s.MB << 20, Idle: s.Idle},
	})
	if err != nil {
		return nil, fmt.Errorf("SANDPIT_EGRESS_UPSTREAM: %w", err)
	}
	return proxy, nil
}
