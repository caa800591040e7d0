package app

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/worker"
)

// The settings are declared here once, with the tags from which the command line makes their flags,
// their variables and their help. Each command embeds the groups that it uses.

// DevSettings are the settings of `sandpit dev`.
type DevSettings struct {
	DirSettings
	Listen          string `env:"SANDPIT_LISTEN" default:"127.0.0.1:8080" help:"The HTTP gateway's address. Port 0 picks a free one."`
	NoWorker        bool   `env:"SANDPIT_NO_WORKER" help:"Run no worker: jobs wait for one that is started apart."`
	PostgresImage   string `env:"SANDPIT_POSTGRES_IMAGE" placeholder:"IMAGE" help:"Run Postgres in a container of this image; by default the system's binaries are used where there are any."`
	ReplicaSettings `set:"queues=*"`
	Gateway         gatewaySettings `embed:"" group:"HTTP"`
	// ForCallers is set when another command starts this one for the length of a call.
	ForCallers bool `hidden:""`
}

// WorkerSettings are the settings of `sandpit worker`.
type WorkerSettings struct {
	Listen  string         `env:"SANDPIT_LISTEN" placeholder:"HOST:PORT" help:"Where to serve /healthz, /readyz and /metrics; by default nowhere."`
	Servers ServerSettings `embed:"" group:"Servers"`
	ReplicaSettings
	// ForCallers is set to the data directory when another command starts this one for the length of a call.
	ForCallers string `hidden:""`
}

// ServeSettings are the settings of `sandpit serve`.
type ServeSettings struct {
	Listen  string          `env:"SANDPIT_LISTEN" default:"127.0.0.1:8080" help:"The HTTP gateway's address. Port 0 picks a free one."`
	TLSCert string          `name:"tls-cert" env:"SANDPIT_TLS_CERT" placeholder:"FILE" help:"A certificate chain in PEM. With it the gateway speaks HTTPS."`
	TLSKey  string          `name:"tls-key" env:"SANDPIT_TLS_KEY" placeholder:"FILE" help:"The key of that certificate."`
	Servers ServerSettings  `embed:"" group:"Servers"`
	Gateway gatewaySettings `embed:"" group:"HTTP"`
}

// JanitorSettings are the settings of `sandpit janitor`.
type JanitorSettings struct {
	DryRun   bool               `help:"Say what would be removed, and change nothing."`
	Listen   string             `env:"SANDPIT_LISTEN" placeholder:"HOST:PORT" help:"Where to serve /healthz, /readyz and /metrics while on a schedule; by default nowhere."`
	Sweep    sweepSettings      `embed:"" group:"Janitor"`
	Servers  ClientSettings     `embed:"" group:"Servers"`
	Backends DeploymentSettings `embed:"" group:"Runtimes"`
}

// FillSettings are the settings of `sandpit cache fill`.
type FillSettings struct {
	Servers  ClientSettings     `embed:"" group:"Servers"`
	Egress   EgressSettings     `embed:"" group:"Network"`
	Offered  OfferSettings      `embed:"" group:"Sandboxes"`
	Backends DeploymentSettings `embed:"" group:"Sandboxes"`
}

// LogSettings say what is logged, and in which format.
type LogSettings struct {
	Level  string `name:"log-level" env:"SANDPIT_LOG_LEVEL" enum:"debug,info,warn,error" default:"info" help:"The least level that is logged: debug, info, warn or error."`
	Format string `name:"log-format" env:"SANDPIT_LOG_FORMAT" enum:"auto,text,json" default:"auto" help:"text, json, or auto: text at a terminal and JSON elsewhere."`
}

// ServerSettings say where NATS and Postgres are.
type ServerSettings struct {
	NATSURL     string `name:"nats-url" env:"SANDPIT_NATS_URL" placeholder:"URL" help:"NATS, as nats://user:password@host:4222. Commas separate the nodes of a cluster."`
	NATSCreds   string `name:"nats-creds" env:"SANDPIT_NATS_CREDS" placeholder:"FILE" help:"A NATS credentials file."`
	NATSCA      string `name:"nats-ca" env:"SANDPIT_NATS_CA" placeholder:"FILE" help:"The authority that signed the NATS server's certificate. It turns TLS on."`
	NATSCert    string `name:"nats-cert" env:"SANDPIT_NATS_CERT" placeholder:"FILE" help:"A client certificate for NATS."`
	NATSKey     string `name:"nats-key" env:"SANDPIT_NATS_KEY" placeholder:"FILE" help:"The key of that certificate."`
	DatabaseURL string `name:"database-url" env:"SANDPIT_DATABASE_URL" placeholder:"URL" help:"Postgres, as postgres://user:password@host:5432/database. TLS is set by sslmode and sslrootcert in it."`
}

// DirSettings say where the embedded stack lives.
type DirSettings struct {
	Dir string `env:"SANDPIT_DIR" placeholder:"FOLDER" help:"Where the embedded NATS and Postgres keep their data; by default sandpit in XDG_DATA_HOME, or in ~/.local/share."`
}

// ClientSettings name the servers that a client command uses. With none named, it uses the embedded stack.
type ClientSettings struct {
	ServerSettings
	DirSettings
}

// ReplicaSettings are shared by `sandpit worker` and the worker in `sandpit dev`.
type ReplicaSettings struct {
	Queues   QueueSettings       `embed:"" group:"Queues"`
	Work     workSettings        `embed:"" group:"Worker"`
	Allowed  environmentSettings `embed:"" group:"Environments"`
	Offered  OfferSettings       `embed:"" group:"Sandboxes"`
	Backends DeploymentSettings  `embed:"" group:"Sandboxes"`
	Egress   EgressSettings      `embed:"" group:"Network"`
	Secrets  KeySettings         `embed:"" group:"Secrets"`
	Janitor  sweepSettings       `embed:"" group:"Janitor"`
	Tracing  tracingSettings     `embed:"" group:"Traces"`
}

// QueueSettings name and size the queues. A size that is not set leaves an existing queue as it is.
type QueueSettings struct {
	Queues          worker.QueueList `env:"SANDPIT_QUEUES" default:"${queues=default}" help:"The queues to serve, as name[:weight[:cap]],... A name is created at start; a glob such as * or team-* serves the queues that match it, now or later. The cap is the most of a queue's jobs that run at once."`
	QueueMaxJobs    int64            `env:"SANDPIT_QUEUE_MAX_JOBS" min:"1" placeholder:"N" help:"The most unfinished jobs in a queue; 1000000 for a new one."`
	QueueMaxMB      int64            `name:"queue-max-mb" env:"SANDPIT_QUEUE_MAX_MB" min:"1" max:"1073741824" placeholder:"MB" help:"The most that a queue's unfinished jobs may take; 512 for a new one."`
	ObjectsMaxMB    int64            `name:"objects-max-mb" env:"SANDPIT_OBJECTS_MAX_MB" min:"1" max:"1073741824" placeholder:"MB" help:"The most that a queue's large jobs and artifacts may take, and as much again for its workspaces and templates; a new queue has only the server's limit."`
	ResultRetention time.Duration    `env:"SANDPIT_RESULT_RETENTION" min:"1s" placeholder:"TIME" help:"How long results stay in their NATS stream; 24h for a new queue."`
	Lease           time.Duration    `env:"SANDPIT_LEASE" min:"1s" placeholder:"TIME" help:"How long a job stays with a silent worker; 15s. Give every replica the same."`
	NATSReplicas    int              `name:"nats-replicas" env:"SANDPIT_NATS_REPLICAS" min:"1" max:"5" placeholder:"N" help:"How many nodes of a NATS cluster hold each stream; 1 for a new queue."`
}

type workSettings struct {
	WorkerID          string        `name:"worker-id" env:"SANDPIT_WORKER_ID" placeholder:"NAME" help:"This replica's name, which no other may have; by default the host's and a random suffix."`
	Slots             int           `env:"SANDPIT_SLOTS" min:"1" max:"10000" placeholder:"N" help:"How many jobs run at once. By default twice the host's CPUs, and more while those are idle."`
	MemoryMB          int           `name:"memory-budget-mb" env:"SANDPIT_MEMORY_BUDGET_MB" min:"64" placeholder:"MB" help:"The memory and disk that running jobs may reserve; by default the replicas on a host share 80% of its memory."`
	PoolMemoryMB      int           `name:"pool-memory-mb" env:"SANDPIT_POOL_MEMORY_MB" min:"1" default:"512" help:"The memory that idle sandboxes may hold."`
	Warm              List          `env:"SANDPIT_WARM" placeholder:"LANGUAGES" help:"The languages that are kept warm even while no job uses them, or none; by default python."`
	Drain             time.Duration `env:"SANDPIT_DRAIN" default:"30s" help:"How long running jobs get to finish after SIGTERM, before they are handed back."`
	WorkspaceLifetime time.Duration `env:"SANDPIT_WORKSPACE_LIFETIME" min:"1s" default:"24h" help:"How long a kept workspace, a snapshot and a paused sandbox last."`
	WorkspaceMB       int           `name:"workspace-max-mb" env:"SANDPIT_WORKSPACE_MAX_MB" min:"1" max:"1048576" default:"16384" help:"The largest workspace that is kept, and the most that the changes to the root that are kept with it may take."`
	LayerDir          string        `env:"SANDPIT_LAYER_DIR" placeholder:"FOLDER" help:"A folder on a disk, where the layers of workspaces and templates lie in nameless files; by default TMPDIR, or else /var/tmp."`
	LayerCacheMB      int           `name:"layer-cache-mb" env:"SANDPIT_LAYER_CACHE_MB" min:"1" max:"1073741824" default:"4096" help:"How much of those layers a worker keeps, compressed, so as not to fetch them again."`
	ArtifactsMB       int           `name:"artifacts-max-mb" env:"SANDPIT_ARTIFACTS_MAX_MB" min:"1" max:"1048576" default:"256" help:"The most that a job's artifacts may take together."`
	SandboxMemoryMB   int           `name:"sandbox-memory-mb" env:"SANDPIT_SANDBOX_MEMORY_MB" min:"64" placeholder:"MB" help:"The memory that live sandboxes may take out of the jobs' budget; by default half of it."`
	SandboxOvercommit int           `env:"SANDPIT_SANDBOX_OVERCOMMIT" min:"1" max:"1000" default:"1" help:"How many times that the live sandboxes' limits may come to. When they really use 90% of it, the longest idle is paused."`
	MaxSandboxes      int           `env:"SANDPIT_MAX_SANDBOXES" min:"1" max:"4096" default:"256" help:"The most live sandboxes on one worker."`
}

// environmentSettings say what a job may ask of its image.
type environmentSettings struct {
	ImageAllow         List `env:"SANDPIT_IMAGE_ALLOW" placeholder:"PATTERNS" help:"The images that jobs and templates may name, such as python:3.*,ghcr.io/acme/*; by default none."`
	ForbidWritableRoot bool `env:"SANDPIT_FORBID_WRITABLE_ROOT" help:"Refuse jobs that have writable_root, or go on from one that had."`
	ForbidUser         bool `env:"SANDPIT_FORBID_USER" help:"Refuse jobs that name a user other than sandpit. With writable_root a job can still become root, through sudo."`
}

// ConfigSettings name the config file. A client command reads it only for the operator's own languages,
// and passes it on to the embedded worker.
type ConfigSettings struct {
	Config string `env:"SANDPIT_CONFIG" placeholder:"FILE" help:"The YAML file of language profiles, limits and build rules."`
}

// ImageSettings are enough to build or pull the images.
type ImageSettings struct {
	ConfigSettings
	DockerHost       string        `env:"SANDPIT_DOCKER_HOST" placeholder:"ADDRESS" help:"The Docker daemon; by default DOCKER_HOST, or else Docker's current context."`
	DebianMirror     string        `env:"SANDPIT_DEBIAN_MIRROR" placeholder:"URL" help:"The Debian archive that default images are built from; by default the host's own, or else Debian's."`
	ImagePullTimeout time.Duration `env:"SANDPIT_IMAGE_PULL_TIMEOUT" min:"1s" default:"30m" help:"How long the pull of an image may take, with its wait for a turn."`
	LayersMaxMB      int           `name:"layers-max-mb" env:"SANDPIT_LAYERS_MAX_MB" min:"1" max:"1073741824" default:"20480" help:"What unpacked layers may take on a host, before the least recently used go."`
}

// BackendSettings configure Docker and the microVMs.
type BackendSettings struct {
	ImageSettings
	Guest string `env:"SANDPIT_GUEST" placeholder:"FILE" help:"The sandpit-guest program; by default the one beside sandpit."`

	Cells         string        `env:"SANDPIT_CELLS" enum:"on,off" default:"on" help:"on makes sandboxes as cells inside one container for each image. off gives each a container of its own, which is far slower."`
	Runsc         string        `env:"SANDPIT_RUNSC" placeholder:"FILE" help:"gVisor's program on this machine, for cells; by default the one registered with Docker, or else the one beside sandpit, on PATH or in /usr/local/bin."`
	RunscPlatform runscPlatform `env:"SANDPIT_RUNSC_PLATFORM" placeholder:"NAME" help:"gVisor's platform in cells: systrap, ptrace or kvm; by default the one registered with Docker, or else runsc's own."`

	MicroVMMonitor       string `name:"microvm-monitor" env:"SANDPIT_MICROVM_MONITOR" enum:"auto,firecracker,qemu,emulation" default:"auto" help:"What runs microVMs: firecracker, qemu, auto (the first of those that works), or emulation, which is for tests and no security boundary."`
	MicroVMDir           string `name:"microvm-dir" env:"SANDPIT_MICROVM_DIR" default:"/var/lib/sandpit-microvm" help:"Where microVM kernels, disks and machines are kept."`
	MicroVMKernel        string `name:"microvm-kernel" env:"SANDPIT_MICROVM_KERNEL" placeholder:"FILE" help:"A kernel image or a Debian kernel package; by default Debian's is downloaded."`
	MicroVMKernelModules string `name:"microvm-kernel-modules" env:"SANDPIT_MICROVM_KERNEL_MODULES" placeholder:"FOLDER" help:"The modules of that kernel image, unless its drivers are built in."`
}

// DeploymentSettings also name the deployment that the sandboxes belong to.
type DeploymentSettings struct {
	Deployment string `env:"SANDPIT_DEPLOYMENT" placeholder:"NAME" help:"The value of the label sandpit.deployment; by default an id that is kept in the database."`
	BackendSettings
}

// RuntimeSettings choose the default runtime.
type RuntimeSettings struct {
	Runtime      runtimeName `env:"SANDPIT_RUNTIME" placeholder:"NAME" help:"The default runtime: gvisor, docker, microvm or native. If it is not set, gvisor where there is a runsc, and otherwise docker. Even so, native runs only the jobs that name it."`
	UnsafeNative bool        `env:"SANDPIT_UNSAFE_NATIVE" help:"Allow the native runtime, which is no sandbox: jobs run as plain processes on this host."`
}

// OfferSettings also say which runtimes a worker has besides its default.
type OfferSettings struct {
	RuntimeSettings
	Runtimes List `env:"SANDPIT_RUNTIMES" placeholder:"NAMES" help:"The only runtimes that jobs may ask for. If it is not set: the default runtime, docker, and gvisor where there is a runsc."`
}

// EgressSettings configure the proxy through which jobs reach the network.
type EgressSettings struct {
	Allow            List          `name:"egress-allow" env:"SANDPIT_EGRESS_ALLOW" placeholder:"HOSTS" help:"The hosts that jobs may ask for, such as example.org,*.example.com,example.net:8443; by default none."`
	Private          List          `name:"egress-private" env:"SANDPIT_EGRESS_PRIVATE" placeholder:"CIDRS" help:"The non-public ranges that the proxy may dial; by default none."`
	Upstream         string        `name:"egress-upstream" env:"SANDPIT_EGRESS_UPSTREAM" placeholder:"URL" help:"An HTTP or HTTPS proxy to go through. The usual proxy variables are never used."`
	UpstreamResolves bool          `name:"egress-upstream-resolves" env:"SANDPIT_EGRESS_UPSTREAM_RESOLVES" help:"Leave resolving names, and so checking their addresses, to the upstream proxy."`
	CA               string        `name:"egress-ca" env:"SANDPIT_EGRESS_CA" placeholder:"FILE" help:"Authorities in PEM that may vouch for the hosts of secrets, beside the system's."`
	Connections      int           `name:"egress-connections" env:"SANDPIT_EGRESS_CONNECTIONS" min:"1" default:"10000" help:"How many connections a job may make."`
	Open             int           `name:"egress-open" env:"SANDPIT_EGRESS_OPEN" min:"1" default:"128" help:"How many of them may be open at once."`
	MB               int64         `name:"egress-mb" env:"SANDPIT_EGRESS_MB" min:"1" max:"1073741824" default:"2048" help:"How much a job may send and receive."`
	Idle             time.Duration `name:"egress-idle" env:"SANDPIT_EGRESS_IDLE" min:"1ms" default:"2m" help:"How long a connection may carry nothing."`
}

// sweepSettings are shared by `sandpit janitor` and the janitor in a worker.
type sweepSettings struct {
	Schedule         string        `name:"janitor-schedule" aliases:"schedule" env:"SANDPIT_JANITOR_SCHEDULE" placeholder:"CRON" help:"When to sweep: a cron line, @every 30s or just 30s. In a worker, every 10s by default. Also --schedule."`
	HistoryRetention time.Duration `env:"SANDPIT_HISTORY_RETENTION" min:"1s" default:"30d" help:"How long a finished job keeps its row, and so its id."`
	OutputRetention  time.Duration `env:"SANDPIT_OUTPUT_RETENTION" min:"1s" default:"7d" help:"How long it keeps its input, output and artifacts."`
	ImagesMaxMB      int64         `name:"images-max-mb" env:"SANDPIT_IMAGES_MAX_MB" min:"1" max:"1073741824" default:"51200" help:"What the images that were pulled for jobs may take on a host, before the least recently used go."`
}

type tracingSettings struct {
	OTLPEndpoint string `name:"otlp-endpoint" env:"SANDPIT_OTLP_ENDPOINT" placeholder:"URL" help:"An OTLP/HTTP collector for spans; by default OTEL_EXPORTER_OTLP_ENDPOINT, or else none."`
}

type gatewaySettings struct {
	BodiesMB int           `name:"http-bodies-mb" env:"SANDPIT_HTTP_BODIES_MB" default:"128" min:"1" max:"1048576" help:"How much of large request bodies may be decoded at once; the rest wait in TMPDIR."`
	Patience time.Duration `name:"http-patience" env:"SANDPIT_HTTP_PATIENCE" default:"10s" min:"100ms" help:"How long a client may stall while it sends or reads."`
	Grace    time.Duration `name:"http-grace" env:"SANDPIT_HTTP_GRACE" default:"5s" min:"1ms" help:"How long requests get to finish when the gateway stops. Their jobs run on."`

	E2BDomain      string `name:"e2b-domain" env:"SANDPIT_E2B_DOMAIN" placeholder:"NAME" help:"A domain whose wildcard leads to the gateway, so that E2B's PORT-ID.NAME reaches a sandbox's port. Use it for nothing else."`
	E2BPublicPorts bool   `name:"e2b-public-ports" env:"SANDPIT_E2B_PUBLIC_PORTS" help:"Let anyone who knows its id reach the ports of a sandbox that was made through E2B's API, unless its creator forbids that."`
}

// List is a setting with several entries, separated by commas or spaces. Its flag may be repeated.
type List []string

// UnmarshalText adds the entries of text.
func (l *List) UnmarshalText(text []byte) error {
	*l = append(*l, strings.Fields(strings.ReplaceAll(string(text), ",", " "))...)
	return nil
}

// runtimeNames lists the runtimes in the order of preference for the default.
var runtimeNames = []string{runtimes.GVisor, runtimes.MicroVM, runtimes.Docker, runtimes.Native}

type runtimeName string

// UnmarshalText takes a runtime's name in any letter case.
func (n *runtimeName) UnmarshalText(text []byte) error {
	*n = runtimeName(strings.ToLower(string(text)))
	if !slices.Contains(runtimeNames, string(*n)) {
		return fmt.Errorf("must be one of %s, not %q", strings.Join(runtimeNames, ", "), text)
	}
	return nil
}
