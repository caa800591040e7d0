package wire

import (
	"errors"
	"io/fs"
	"os"
	"syscall"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
)

// Version changes whenever a worker and a guest of different builds would misunderstand each other.
const Version = 7

// ServeArg is the argument that has sandpit-guest serve its standard streams.
const ServeArg = "serve"

// Kernel is what a guest runs on, and so how it measures and limits programs.
type Kernel string

// The kernels.
const (
	// Linux gives the guest a PID namespace and a limited cgroup, v1 or v2, at /sys/fs/cgroup.
	Linux Kernel = "linux"
	// GVisor gives it a PID namespace, but no cgroup that it can see.
	GVisor Kernel = "gvisor"
	// Unconfined is the host itself. Only time and output are limited.
	Unconfined Kernel = "unconfined"
)

// GuestThreads is how many threads a guest holds from its start, so that it never competes for one.
const GuestThreads = 12

// What one sandbox may have at a time.
const (
	// MaxCommands counts running commands, and MaxDialled connections from Dial. More are refused.
	MaxCommands = 64
	MaxDialled  = 128
	// Commands fall into InputLanes by their numbers. Each lane takes InputsPerLane, so a command that does not read cannot take all. More wait.
	InputLanes, InputsPerLane = 64, 4
	// MaxTransfers counts files on their way, and MaxRequests other requests about files, and again all the rest. More wait.
	MaxTransfers = 64
	MaxRequests  = 32
	// MaxProxied counts connections to the proxy. More wait in the backlog of the guest's listener.
	MaxProxied = 128
)

// The limits of file operations.
const (
	MaxPathBytes = 4096
	MaxNameBytes = 255
	MaxEntries   = 65536
)

// Setup is the first request.
type Setup struct {
	Version int
	Kernel  Kernel
	Size    runtimes.Size
	// Root is put before the sandbox's paths by an unconfined guest.
	Root string
	// MemoryCap is the highest cgroup limit that the guest accepts.
	MemoryCap int64
	// Expect lists paths whose absence means that a mount is incomplete.
	Expect []string
	// Ahead has its whole environment. AheadWait is how long it may take to start.
	Ahead     *runtimes.Ahead
	AheadWait time.Duration
	// Cell is set if the guest is a cell's, and Forks if its descriptor 3 leads to a fork server.
	Cell, Forks bool

	// User is the spec's. If the guest cannot give it, it replies with a refusal.
	User string `json:",omitempty"`
	// These describe the spec's Storage. With Layered, all that programs write goes to the file system of /tmp.
	Layered, WritableRoot, RootTmp, OnDisk bool `json:",omitempty"`
	Live                                   bool `json:",omitempty"`
}

// SetSize tells the guest of a cell the limits that the spawner has set.
type SetSize struct {
	Size      runtimes.Size
	MemoryCap int64
}

// Load is followed by two bodies: a tar stream, which may be empty, and the files' contents end to end.
type Load struct {
	Remove []string
	Files  []File
}

// File announces a part of Load's second body.
type File struct {
	Path       string
	Size       int64
	Executable bool
}

// Copy is a runtimes.Copy, whose archive follows as a body.
type Copy struct {
	To    []byte
	File  bool
	Owner string
}

// Start runs a command. With HasStdin, a body follows, which is its whole input.
type Start struct {
	// ID is the worker's number for the command, from 1 on.
	ID uint32
	// Step marks a job's step. It gets no KindStarted, and what it leaves is killed before the reply.
	Step            bool
	Argv, Env       []string
	Timeout         time.Duration
	OutputBytes     int
	HasStdin, Proxy bool

	// Grace, unless 0, has the worker hold a step's clock. The guest then ends the step by itself only so long after Timeout.
	Grace time.Duration `json:",omitempty"`
	// CPULimit is left to the worker on gVisor, whose own count of CPU time includes waiting.
	CPULimit time.Duration `json:",omitempty"`

	Dir                 string                 `json:",omitempty"`
	OpenStdin, Uncapped bool                   `json:",omitempty"`
	Terminal            *runtimes.TerminalSize `json:",omitempty"`
	User                string                 `json:",omitempty"`
	// Tag is for KindLaunch, which carries a Start too.
	Tag []byte `json:",omitempty"`
}

// HasTimeout is false for a command that may run for ever.
func (s Start) HasTimeout() bool { return s.Step || s.Timeout > 0 }

// Control is a request about a command: KindInput, KindCloseInput, KindSignal, KindResize, KindKill or KindProxy.
type Control struct {
	ID     uint32
	Signal int
	Size   runtimes.TerminalSize
}

// Unwatched is how long a step may last before anything is spent on measuring its starved time.
func (s Start) Unwatched() time.Duration { return min(s.Timeout/20, 50*time.Millisecond) }

// Progress is sent once a step with a Grace has lasted for Unwatched. On gVisor it is sent again when the step falls asleep or wakes.
type Progress struct {
	Elapsed time.Duration
	Asleep  bool
}

// Pace tells how many times longer a step now takes than it would on an idle host. The guest spaces its looks
// at the step out by as much, or they would take a growing part of the little CPU that the sandbox gets.
type Pace struct {
	ID      uint32
	Stretch float64
}

// Stop ends a step at a limit that the worker has found it to have reached.
type Stop struct {
	ID    uint32
	Limit runtimes.Limit
}

// FileRequest is a file operation. Paths are bytes, as JSON would change those that are not UTF-8.
type FileRequest struct {
	Path, To []byte
	Mode     fs.FileMode
	MaxBytes int64
	User     string `json:",omitempty"`
	// Recursive is for KindWatch.
	Recursive bool `json:",omitempty"`
	// Prefix is how the names of the extended attributes begin.
	Prefix     []byte      `json:",omitempty"`
	Attributes []Attribute `json:",omitempty"`
}

// Entry describes a file. KindEntries carries a list of them.
type Entry struct {
	Name, Target []byte
	Size         int64
	Mode         fs.FileMode
	// Modified counts milliseconds since 1970.
	Modified     int64
	Owner, Group string
	// Path is set only for KindStat.
	Path []byte `json:",omitempty"`
}

// Dial connects to a loopback port.
type Dial struct{ Port uint16 }

// The first byte of KindOutput and KindTail.
const (
	Stdout = iota
	Stderr
)

// TailBytes is how much of a capped stream's end is kept.
func TailBytes(outputBytes int) int { return outputBytes / 2 }

// Export is answered by a body, a tar stream, before the reply. So is a runtimes.Collect.
type Export struct{ MaxBytes int64 }

// Reply answers every request of the worker's.
type Reply struct {
	// Fault is the guest's own failure. Refusal blames the request, and leaves the sandbox usable.
	Fault   string `json:",omitempty"`
	Refusal string `json:",omitempty"`
	// RefusalKind is a key of RefusalKinds, UnknownUser or empty.
	RefusalKind string `json:",omitempty"`
	// Incomplete is set if a path in Setup.Expect is absent.
	Incomplete bool `json:",omitempty"`
	// OldGVisor is set by a guest whose kernel refuses the way in which ls and stat look at a file.
	OldGVisor bool `json:",omitempty"`
	// Root is set in the reply to Setup if programs are root, or can become it.
	Root bool `json:",omitempty"`
	// Omitted counts the matching files that Collect left out.
	Omitted int      `json:",omitempty"`
	Outcome *Outcome `json:",omitempty"`
	Entry   *Entry   `json:",omitempty"`

	Adopted    *Adopted    `json:",omitempty"`
	Launched   *Launched   `json:",omitempty"`
	Usage      *Usage      `json:",omitempty"`
	Attributes []Attribute `json:",omitempty"`
}

// RefusalKinds are the errors that keep their identity on the way to the worker.
var RefusalKinds = map[string]error{
	"absent": fs.ErrNotExist, "exists": fs.ErrExist, "denied": fs.ErrPermission, "large": runtimes.ErrTooLarge, "ended": os.ErrProcessDone,
	"full": syscall.ENOSPC, "many": syscall.EAGAIN, "closed": syscall.ECONNREFUSED, "folder": syscall.EISDIR, "no folder": syscall.ENOTDIR,
	"unsupported": errors.ErrUnsupported,
}

// UnknownUser is the kind of a refusal that is a *runtimes.UserError.
const UnknownUser = "user"

// Outcome is how a command ended.
type Outcome struct {
	ExitCode int
	// Signal is a Linux signal's number, or 0.
	Signal int
	Limit  runtimes.Limit
	// Written counts all that went to each stream.
	Written                         [2]int64
	Wall, CPU, Throttled            time.Duration
	PeakMemoryBytes, WorkspaceBytes int64
	WorkspaceEntries                int
}
