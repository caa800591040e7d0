package runtimes

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"net"
	"time"
)

// Sandbox is one isolated place to run programs. Callers take only the part that they need.
// What a program does is never an error. A *RefusedError, or the end of a call's context, leaves the
// sandbox usable, except where Steps says otherwise. After a fault of ours, Done is closed.
type Sandbox interface {
	Life
	Steps
	Processes
	Files
	Dialer
}

// Life identifies a sandbox and ends it.
type Life interface {
	ID() string
	// ImageDigest identifies the root file system.
	ImageDigest() string
	// SetDeadline tells janitors when to kill the sandbox; the zero time takes that back.
	// It returns at once, and does its work off the job's path.
	SetDeadline(deadline time.Time)
	// Resize gives the sandbox the size of the step that comes next, and a job's share of the CPU. No program may be running.
	// Once a step has run, it also removes all but the workspace and the changes to the root, which then count as carried in.
	// After ErrFixedSize the workspace is as it was, and can be exported.
	Resize(ctx context.Context, size Size) error
	// Done is closed once the sandbox has died or been destroyed.
	Done() <-chan struct{}
	// Destroy is idempotent.
	Destroy(ctx context.Context) error
}

// Steps is what a job needs. Its methods are called one at a time. An error leaves the sandbox fit
// only for Destroy, unless the method says otherwise.
type Steps interface {
	// Load fills the workspace, once, before a job's first Exec here. A *LoadError blames the input.
	Load(ctx context.Context, load Load) error
	// Exec starts a command, waits for it, gives the processes that it left a moment to finish, and kills them.
	// If ctx ends first, it kills them all and returns ctx's error with the output so far, and the sandbox stays usable.
	Exec(ctx context.Context, exec Exec) (Outcome, error)
	// Collect hands over the regular files that match, in path order. It follows no link out of
	// the workspace. If a limit leaves files out, omitted says so in a sentence.
	Collect(ctx context.Context, collect Collect, each func(path string, size int64, content io.Reader) error) (omitted string, err error)
	// Export writes the workspace as a tar stream, with modes, links and modification times.
	// Past maxBytes it stops with ErrTooLarge, and the sandbox stays usable.
	Export(ctx context.Context, to io.Writer, maxBytes int64) error
	// Scrub kills every process, removes every trace of the last job, checks that, and starts Spec.Ahead again.
	// It fails unless the spec is Reusable.
	Scrub(ctx context.Context) error
}

// Copying is a Sandbox that takes files into any of its folders. It needs Storage.WritableRoot.
type Copying interface {
	// Copy is called like a method of Steps. A *LoadError blames the input, and may leave a part of it behind.
	Copy(ctx context.Context, files Copy) error
}

// Copy is a Dockerfile's COPY. It follows the sandbox's links to folders, merges folders, and counts against Size.DiskMB.
type Copy struct {
	// Archive is a tar stream of folders, regular files and links, or nil. Their modes and times are kept.
	Archive io.Reader
	// To is the folder that gets them. It is made if it is absent, as are those above it.
	To string
	// File says that the archive holds one file, and that To is its new path unless To is a folder already.
	File bool
	// Owner gets all that is made: a user, perhaps with a colon and a group, or root if it is empty.
	// A user alone gives the group with the same number.
	Owner string
}

// Processes runs commands side by side. It is safe for concurrent use, as are Files and Dialer.
type Processes interface {
	// Start returns once the command runs. The command outlives ctx, and what it leaves in the
	// background outlives the command.
	Start(ctx context.Context, command Command) (Process, error)
	// Running lists the commands from Start that have not ended, oldest first.
	Running() []Process
}

// Process is a command from Start. Once it has ended, all but Wait and Kill fail with os.ErrProcessDone.
type Process interface {
	// ID is never used again in the same sandbox. It is not a process id of the kernel's.
	ID() uint32
	// Input copies to the command's stdin or terminal, as fast as the command reads.
	// If ctx ends, what was already taken from the reader may still arrive.
	Input(ctx context.Context, from io.Reader) error
	// CloseInput ends stdin. On a terminal it types Ctrl-D.
	CloseInput(ctx context.Context) error
	// Signal sends a signal, named as in SIGINT, to the command's process group.
	Signal(ctx context.Context, name string) error
	// Resize changes the size of the command's terminal.
	Resize(ctx context.Context, size TerminalSize) error
	// Kill returns once the command and all that it started are dead, also what it left in the background.
	Kill(ctx context.Context) error
	// Wait returns when the command's first process has ended. If ctx ends first, the command goes on.
	Wait(ctx context.Context) (Outcome, error)
}

// Files acts with the rights of the programs' user. A relative path starts at the workspace.
// A *RefusedError matches fs.ErrNotExist, fs.ErrExist, fs.ErrPermission or ErrTooLarge where one fits,
// or else syscall's ENOSPC, EISDIR or ENOTDIR. Here and elsewhere, EAGAIN is for too many at a time.
type Files interface {
	// ReadFile copies a regular file of at most maxBytes.
	ReadFile(ctx context.Context, path string, to io.Writer, maxBytes int64) error
	// WriteFile makes the folders above the file, and replaces it only once all of the content is there.
	// With a mode of 0, a file that exists keeps its mode, and a new one gets 0644.
	WriteFile(ctx context.Context, path string, mode fs.FileMode, content io.Reader) error
	// Stat describes a link itself, and not what it names.
	Stat(ctx context.Context, path string) (FileInfo, error)
	// List describes what is in a folder, in name order.
	List(ctx context.Context, path string) ([]FileInfo, error)
	// MakeFolder also makes the folders above it. It is no error if it exists.
	MakeFolder(ctx context.Context, path string) error
	// Move renames within one file system, and replaces a file that is in the way.
	Move(ctx context.Context, from, to string) error
	// Remove deletes a path and all below it.
	Remove(ctx context.Context, path string) error
}

// Dialer reaches servers inside a sandbox.
type Dialer interface {
	// Dial connects to a TCP port on the sandbox's loopback address. The connection outlives ctx, and has CloseWrite.
	Dial(ctx context.Context, port uint16) (net.Conn, error)
}

// ErrFixedSize reports a sandbox that cannot take the size that Resize asks for.
var ErrFixedSize = errors.New("the sandbox cannot take that size")

// ErrTooLarge reports a workspace above the limit given to Export, or a file above that given to ReadFile.
var ErrTooLarge = errors.New("the workspace is too large")

// RefusedError reports a request that a working sandbox could not carry out, such as reading a file that is absent.
type RefusedError struct {
	Problem string
	// Kind is what errors.Is finds, or nil.
	Kind error
}

func (e *RefusedError) Error() string { return e.Problem }
func (e *RefusedError) Unwrap() error { return e.Kind }

// FileInfo describes a file, folder or link.
type FileInfo struct {
	Name     string
	Size     int64
	Mode     fs.FileMode
	Modified time.Time
	// Target is what a link names. Only Stat sets it.
	Target string
	// Owner and Group are names, or else numbers.
	Owner, Group string
	// Path is absolute. Only Stat sets it.
	Path string
}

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

// Exec is one command, run as Spec.User.
type Exec struct {
	// Dir is the working folder. A relative one starts at the workspace. If it cannot be entered, a step
	// has the exit code 126 and the reason on its stderr, and Start refuses.
	Dir string
	// Argv[0] is looked up in PATH. If it cannot be run, the outcome is exit code 127 or 126, as from a shell.
	Argv []string
	// Env holds KEY=value entries, laid over the image's environment and the guest's PATH, HOME, USER and LANG. With Dir, PWD is set too.
	Env []string
	// Stdin is given as a read-only file. Past SmallStdinMB, the sandbox needs Size.StdinMB for it.
	Stdin   []byte
	Timeout time.Duration
	// MostStarved is how much of a step's starved time is not counted against Timeout, in a sandbox that measures it.
	// A step that needs more ends with ErrStarved. With 0, none is measured.
	MostStarved time.Duration
	// CPULimit, unless 0, bounds the CPU time of all its processes. Only a step can have it, or a command in a Live sandbox.
	CPULimit    time.Duration
	OutputBytes int
	// OnOutput, if set, gets the first OutputBytes of each stream as they are written.
	// It must not block, nor keep data.
	OnOutput func(stderr bool, data []byte)
	// Proxy, if set, serves each connection made to ProxyAddress, in a goroutine of its own.
	// The connections are closed when the command ends.
	Proxy func(conn net.Conn)
}

// Command is what Start runs. A Timeout of 0 means none. Only one command at a time may have a Proxy.
type Command struct {
	Exec
	// User, in a Live sandbox with a writable root, replaces Spec.User. An unknown one is a *UserError.
	User string
	// OpenStdin makes stdin a pipe that Process.Input feeds, in place of Stdin.
	OpenStdin bool
	// Terminal, if set, puts all three streams on a new terminal. Its output counts as stdout.
	Terminal *TerminalSize
	// Uncapped gives OnOutput all the output, and keeps none for the outcome. OnOutput may then block,
	// which makes the program wait.
	Uncapped bool
}

// TerminalSize counts characters.
type TerminalSize struct{ Rows, Columns uint16 }

// Limit names a limit that a command ran into.
type Limit string

// The limits.
const (
	LimitTime      Limit = "time"
	LimitCPU       Limit = "cpu"
	LimitMemory    Limit = "memory"
	LimitDisk      Limit = "disk"
	LimitProcesses Limit = "processes"
)

// Outcome is how a command ended. Once a sandbox has served Start or changed a file for Files, CPU is that of the
// first process and the children that it waited for, and Throttled and PeakMemoryBytes are the whole sandbox's.
type Outcome struct {
	// ExitCode counts only if Signal is empty.
	ExitCode int
	// Signal is a name such as SIGSEGV.
	Signal string
	// Limit is the limit that there is evidence of, if any. Time, CPU and memory decide the verdict.
	// A program may cope with a full disk or a refused fork, so those only explain a failure.
	Limit Limit
	// SandboxEnded is set when the limit, or a program that was root, took the whole sandbox, and the workspace, with it.
	SandboxEnded   bool
	Stdout, Stderr Captured

	Wall, CPU, Throttled time.Duration
	// Starved is the part of Wall for which the host kept a step from CPU that it was owed.
	Starved         time.Duration
	PeakMemoryBytes int64
	// WorkspaceBytes is the room that the workspace now takes, and would need elsewhere. Only Exec sets it.
	// With layered storage, this and the next count only the private layers, of the workspace and of the root.
	WorkspaceBytes int64
	// WorkspaceEntries counts its files, folders and links, where the kernel does. Only Exec sets it.
	WorkspaceEntries int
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
