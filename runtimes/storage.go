package runtimes

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
)

// Layer is an immutable set of changes to a tree of files, in the format of package layer. It is hostile.
type Layer struct {
	// Key is 64 hexadecimal digits that name the content together with its queue, so that no two queues share a copy.
	Key string
	// Open gives the tar stream, which fails before its end if it is not what was stored.
	// A runtime calls it only when its host lacks the layer.
	Open func(ctx context.Context) (io.ReadCloser, error)
}

// MaxLayers bounds the layers of one tree.
const MaxLayers = 64

// Storage says what a sandbox's files are made of. The zero value is the image, read-only, and an empty workspace in memory.
// Only a Layering runtime can give any other.
type Storage struct {
	// Root lies over the image, and Workspace is the workspace's first content. The lowest layer comes first.
	// They take nothing of Size.DiskMB or Size.CarryMB.
	Root, Workspace []Layer
	// WritableRoot sends changes to the image to a private layer, which counts against Size.DiskMB.
	// It also lets setuid programs work.
	WritableRoot bool
	// RootTmp makes /tmp a folder of a writable root, and so part of its layers and its changes, apart from HomeDir unless the Spec is Live.
	RootTmp bool
	// OnDisk keeps what programs write on the host's disk, and not in memory.
	OnDisk bool
}

// Layered reports whether the storage needs a Layering runtime.
func (s Storage) Layered() bool {
	return len(s.Root) > 0 || len(s.Workspace) > 0 || s.WritableRoot || s.OnDisk
}

func (s Storage) key() string {
	var key strings.Builder
	fmt.Fprintf(&key, "%t %t %t", s.WritableRoot, s.RootTmp, s.OnDisk)
	for _, layers := range [][]Layer{s.Root, s.Workspace} {
		key.WriteString(" |")
		for _, layer := range layers {
			key.WriteString(" " + layer.Key)
		}
	}
	return key.String()
}

// ErrNoStorage is the cause of a refusal of a Storage that this runtime, or this host, cannot give.
var ErrNoStorage = errors.New("the sandbox cannot have that storage")

// Layering is a Runtime that can mount layers and disks.
type Layering interface {
	// CheckStorage fails with ErrNoStorage and the reason, if Start would. It opens no layer, and remembers what it has found of the host.
	CheckStorage(ctx context.Context, spec Spec) error
	// Prepare unpacks the spec's layers that the host lacks, as Start would.
	Prepare(ctx context.Context, spec Spec) error
}

// Tree names one of a sandbox's two trees of files.
type Tree string

// The trees. The root leaves out all that is mounted on it, such as the workspace and /tmp.
const (
	TreeRoot      Tree = "root"
	TreeWorkspace Tree = "workspace"
)

// Changing is a Sandbox whose Storage is layered.
type Changing interface {
	// Changes writes a layer of all that differs from the tree's own layers, at a cost that goes by the changes alone.
	// No program may be running, unless the sandbox is Live. Past maxBytes it stops with ErrTooLarge, and the sandbox stays usable.
	Changes(ctx context.Context, tree Tree, to io.Writer, maxBytes int64) error
}

// ImageConfig is what an image says about the programs in it.
type ImageConfig struct {
	// Pinned is a name that gives the same content on every host, or else the name that was asked for.
	Pinned string
	// ID names its content on this host.
	ID  string
	Env []string
	// Dir is its WORKDIR, or empty.
	Dir string
}
