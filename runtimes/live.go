package runtimes

import (
	"context"
	"errors"
	"io"
	"net"
	"time"
)

// Live is a Sandbox whose Spec is Live. It keeps its processes' state inside itself, so any worker can take it on from a checkpoint.
// After Resize and Load it runs no step. All its methods are safe for concurrent use beside running programs, and so
// are Collect, Export and Changes, whose errors then leave it usable unless Done is closed.
type Live interface {
	Sandbox
	Background
	// FilesAs acts with a user's rights, and gives that user what it makes. An empty name is Spec.User.
	// Another needs Storage.WritableRoot; an unknown one makes each call fail with a *UserError.
	FilesAs(user string) LiveFiles
	// SetLimits changes memory, CPUs and processes while programs run. A lowered limit follows the use down for 30 s,
	// and then the heaviest trees are killed until the rest fit. It gives ErrFixedSize if the sandbox cannot grow that far.
	SetLimits(ctx context.Context, size Size) error
	// SetProxy has serve take each connection that any program makes to ProxyAddress from now on. Nil ends that.
	SetProxy(ctx context.Context, serve func(net.Conn)) error
	Usage(ctx context.Context) (Usage, error)
	// Freeze stops all programs in a way that they do not notice, so that Changes and Export see one moment. Both are idempotent.
	// Start and Launch wait for the thaw, and SIGCONT is refused.
	Freeze(ctx context.Context) error
	Thaw(ctx context.Context) error
	// Fatal, once Done is closed, is LimitMemory if there is evidence that this limit ended the sandbox.
	Fatal() Limit
}

// Background runs commands that belong to the sandbox, and not to a caller. The guest keeps their recent output.
type Background interface {
	// Launch returns once the command runs. Of the Command, Stdin, OutputBytes, OnOutput, Proxy and Uncapped are not used.
	// A tag that a running command has is refused with fs.ErrExist.
	Launch(ctx context.Context, command Command, tag string) (Launched, error)
	// Launched lists those that run, and some that have ended lately, oldest first.
	Launched(ctx context.Context) ([]Launched, error)
	// Attach calls each with the output from an offset on, or from the oldest that is kept, until the command has ended.
	// A reader that keeps reading loses nothing, as the command waits for it. If ctx ends, the command goes on.
	// One that takes nothing for 30 s is not waited for, and may then find a gap between two offsets.
	// An unknown id is refused with fs.ErrNotExist.
	Attach(ctx context.Context, id uint32, from int64, each func(Chunk) error) (Outcome, error)
	// Process gives the handle of a launched command, without looking whether there is one.
	Process(id uint32) Process
}

// Launched describes a command from Launch.
type Launched struct {
	// ID is the Process's, and PID the kernel's inside the sandbox.
	ID        uint32
	PID       int
	Tag       string
	Argv      []string
	Dir, User string
	Terminal  bool
	Started   time.Time
	// Written counts its output so far, both streams together. It is the offset of what comes next.
	Written int64
	Ended   bool
}

// Chunk is a piece of a launched command's output. Data is valid only during the call.
type Chunk struct {
	Offset int64
	Stderr bool
	Data   []byte
}

// LiveFiles is Files with whole trees and watching. A path may start with ~, the user's home.
type LiveFiles interface {
	Files
	// Pack writes a folder's content, or one file under its name, as a tar stream. It follows no link inside the tree.
	Pack(ctx context.Context, path string, to io.Writer) error
	// Unpack lays a hostile tar stream over a folder, which it makes if need be. Nothing lands outside that.
	Unpack(ctx context.Context, path string, archive io.Reader) error
	// Watch calls ready once it is watching a folder, and then each for every change, until ctx ends or each fails.
	// It ends with fs.ErrNotExist if the folder goes, and with ErrTooLarge rather than miss a change.
	Watch(ctx context.Context, path string, recursive bool, ready func(), each func(FileEvent) error) error
	// Attributes reads a file's extended attributes of the user namespace. SetAttributes replaces those with the prefix.
	// A prefix gets "user." before it unless it begins so, and keys lack the prefix. Where files keep none, as gVisor's
	// may not, there are none to read, and setting any is refused with errors.ErrUnsupported.
	Attributes(ctx context.Context, path, prefix string) (map[string]string, error)
	SetAttributes(ctx context.Context, path, prefix string, values map[string]string) error
}

// FileEvent is one change below a watched folder.
type FileEvent struct {
	// Name is relative to that folder.
	Name string
	// Op is create, write, remove, rename or chmod.
	Op string
}

// Usage is what a live sandbox takes. CPU counts from its start on this host.
type Usage struct {
	CPU                    time.Duration
	MemoryBytes, DiskBytes int64
}

// Checkpointing is a Live sandbox whose memory may be saved.
type Checkpointing interface {
	// CanCheckpoint reports whether this sandbox's can.
	CanCheckpoint() bool
	// Checkpoint writes a tar stream of regular files, for the Memory of a Spec that is otherwise this sandbox's. It holds the changes to its files too.
	// The sandbox, and all calls that are open on it, go on. In a copy, only launched commands and what others have left in the background do.
	Checkpoint(ctx context.Context, to io.Writer) error
}

// ErrStaleMemory is the cause of a failed Start whose Spec.Memory this host cannot restore, as the guest, the image, runsc or the processor differs.
var ErrStaleMemory = errors.New("the saved memory does not fit this host")
