package runtimes

import (
	"context"
	"errors"
	"io"
	"net"
	"time"
)

// Sandbox is one isolated place to run programs. Its methods are called one at a time, except for
// Done, SetDeadline and Destroy. An error is a fault of ours, and leaves it fit only for Destroy,
// unless the method says otherwise. What a program does is never an error.
type Sandbox interface {
	ID() string
	// ImageDigest identifies the root file system.
	ImageDigest() string
	// Load fills the workspace, once, before a job's first Exec here. A *LoadError blames the input.
	Load(ctx context.Context, load Load) error
	// Exec runs a command to its end, gives the processes that it left a moment to finish, and kills them.
	// If ctx ends first, it returns ctx's error along with the output so far.
	Exec(ctx context.Context, exec Exec) (Outcome, error)
	// Collect hands over the regular files that match, in path order. It follows no link out of
	// the workspace. If a limit leaves files out, omitted says so in a sentence.
	Collect(ctx context.Context, collect Collect, each func(path string, size int64, content io.Reader) error) (omitted string, err error)
	// Export writes the workspace as a tar stream, with modes, links and modification times.
	// Past maxBytes it stops with ErrTooLarge, and the sandbox stays usable.
	Export(ctx context.Context, to io.Writer, maxBytes int64) error
	// Scrub removes every trace of the last job, checks that, and starts Spec.Ahead again.
	Scrub(ctx context.Context) error
	// SetDeadline tells janitors when to kill the sandbox; the zero time takes that back.
	// It returns at once, and does its work off the job's path.
	SetDeadline(deadline time.Time)
	// Done is closed once the sandbox has died or been destroyed.
	Done() <-chan struct{}
	// Destroy is idempotent.
	Destroy(ctx context.Context) error
}

// ErrTooLarge reports a workspace above the limit given to Export.
var ErrTooLarge = errors.New("the workspace is too large")

// Load is the workspace's first content, applied in the order of the fields.
type Load struct {
	// Archive is a tar stream from Export, or nil. It is hostile.
	Archive io.Reader
	Remove  []string
	Files   []File
}

// LoadError reports input that cannot be laid out, such as a file below another file.
type LoadError struct{ Problem string }

func (e *LoadError) Error() string { return e.Problem }

// File is written into the workspace, and belongs to the program's user.
type File struct {
	Path       string
	Content    []byte
	Executable bool
}

// Exec is one command, run in the workspace as UID.
type Exec struct {
	// Argv[0] is looked up in PATH. If it cannot be run, the outcome is exit code 127 or 126, as from a shell.
	Argv []string
	// Env holds KEY=value entries, laid over the image's environment and the guest's PATH, HOME, USER and LANG.
	Env []string
	// Stdin is given as a read-only file. Past SmallStdinMB, the sandbox needs Size.StdinMB for it.
	Stdin       []byte
	Timeout     time.Duration
	OutputBytes int
	// OnOutput, if set, gets the first OutputBytes of each stream as they are written.
	// It must not block, nor keep data.
	OnOutput func(stderr bool, data []byte)
	// Proxy, if set, serves each connection made to ProxyAddress, in a goroutine of its own.
	// The connections are closed when the command ends.
	Proxy func(conn net.Conn)
}

// Limit names a limit that a command ran into.
type Limit string

// The limits.
const (
	LimitTime      Limit = "time"
	LimitMemory    Limit = "memory"
	LimitDisk      Limit = "disk"
	LimitProcesses Limit = "processes"
)

// Outcome is how a command ended.
type Outcome struct {
	// ExitCode counts only if Signal is empty.
	ExitCode int
	// Signal is a name such as SIGSEGV.
	Signal string
	// Limit is the limit that there is evidence of, if any. Time and memory decide the verdict.
	// A program may cope with a full disk or a refused fork, so those only explain a failure.
	Limit Limit
	// SandboxEnded is set when the limit took the whole sandbox, and the workspace, with it.
	SandboxEnded   bool
	Stdout, Stderr Captured

	Wall, CPU, Throttled time.Duration
	PeakMemoryBytes      int64
	// WorkspaceBytes is the room that the workspace now takes, and would need elsewhere.
	WorkspaceBytes int64
}

// Captured is a stream's output: all of it, or its first and last halves.
type Captured struct {
	Data    []byte
	Dropped int64
}

// Collect selects artifacts.
type Collect struct {
	Globs    []string
	MaxFiles int
	MaxBytes int64
}
