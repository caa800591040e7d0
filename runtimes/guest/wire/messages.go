package wire

import (
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
)

// Version changes whenever a worker and a guest of different builds would misunderstand each other.
const Version = 2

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

// Exec runs a command. With HasStdin, a body follows, which is its input.
type Exec struct {
	Argv, Env       []string
	Timeout         time.Duration
	OutputBytes     int
	HasStdin, Proxy bool
}

// The streams' numbers in KindOutput and KindTail.
const (
	Stdout = iota
	Stderr
)

// TailBytes is how much of a capped stream's end is kept.
func TailBytes(outputBytes int) int { return outputBytes / 2 }

// Export is answered by a body, a tar stream, before the reply. So is a runtimes.Collect.
type Export struct{ MaxBytes int64 }

// Reply ends every request.
type Reply struct {
	// Fault is the guest's own failure. Refusal blames the input: a bad Load, or too large an Export.
	Fault   string `json:",omitempty"`
	Refusal string `json:",omitempty"`
	// Incomplete is set if a path in Setup.Expect is absent.
	Incomplete bool `json:",omitempty"`
	// OldGVisor is set by a guest whose kernel refuses the way in which ls and stat look at a file.
	OldGVisor bool `json:",omitempty"`
	// Omitted counts the matching files that Collect left out.
	Omitted int      `json:",omitempty"`
	Outcome *Outcome `json:",omitempty"`
}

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
}
