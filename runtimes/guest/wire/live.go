package wire

import (
	"encoding/binary"
	"math"
	"slices"
	"time"
)

// What one live sandbox may have at a time. More are refused.
const (
	// MaxLaunched counts the launched commands that run, and MaxEnded those that are remembered after their end.
	MaxLaunched = 128
	MaxEnded    = 32
	// MaxAttached counts those who read a launched command's output or wait for its end.
	MaxAttached = 256
	MaxWatches  = 32
)

// The limits of a live sandbox's requests.
const (
	MaxTagBytes  = 256
	MaxUserBytes = 256
	// MaxShownArgs and MaxShownArgvBytes bound what a Launched has of a command line.
	MaxShownArgs, MaxShownArgvBytes = 1024, 16 << 10
	// MaxOwnerBytes bounds the name of a file's owner or group. A longer one is shown as a number.
	MaxOwnerBytes = 32
	// MaxAttributes and MaxAttributesBytes bound the extended attributes in one request or reply.
	MaxAttributes, MaxAttributesBytes = 256, 32 << 10
)

// Adopt takes the place of Setup for a guest that was restored.
type Adopt struct{ Version int }

// Adopted is what a new worker must know of a guest.
type Adopted struct {
	// LastID is the highest number that a command has had.
	LastID uint32
	Frozen bool
}

// Launched describes a launched command. It is in the reply to KindLaunch, and in each KindEntries that answers KindLaunched.
type Launched struct {
	ID              uint32
	PID             int
	Tag, Dir, User  []byte
	Argv            [][]byte
	Terminal, Ended bool
	// Started counts milliseconds since 1970.
	Started, Written int64
}

// Attach is answered by KindChunk frames, and by a reply with the outcome.
type Attach struct {
	ID   uint32
	From int64
}

// NoOutput, as Attach.From, only waits for the end.
const NoOutput = math.MaxInt64

const chunkHeaderBytes = 9

// ChunkFrame carries a launched command's output, after its offset and Stdout or Stderr.
func ChunkFrame(offset int64, stream byte, data []byte) Frame {
	return Frame{KindChunk, slices.Concat(binary.BigEndian.AppendUint64(nil, uint64(offset)), []byte{stream}, data)}
}

// Chunk is the reverse of ChunkFrame.
func (f Frame) Chunk() (offset int64, stream byte, data []byte, err error) {
	if len(f.Payload) <= chunkHeaderBytes || f.Payload[chunkHeaderBytes-1] > Stderr {
		return 0, 0, nil, f.Unexpected()
	}
	return int64(binary.BigEndian.Uint64(f.Payload)), f.Payload[chunkHeaderBytes-1], f.Payload[chunkHeaderBytes:], nil
}

// Switch turns the proxy or the freeze on or off.
type Switch struct{ On bool }

// SandboxProxy is the Control.ID of a connection to the proxy that belongs to no command.
const SandboxProxy = 0

// Usage is a runtimes.Usage.
type Usage struct {
	CPU                    time.Duration
	MemoryBytes, DiskBytes int64
}

// Event is a change below a watched folder. KindEntries carries a list of them, after KindStarted.
type Event struct {
	Name []byte
	Op   string
}

// The values of Event.Op.
const (
	OpCreate = "create"
	OpWrite  = "write"
	OpRemove = "remove"
	OpRename = "rename"
	OpChmod  = "chmod"
)

// Attribute is an extended attribute, named without the request's prefix.
type Attribute struct{ Name, Value []byte }

// AttributesFit reports whether one request or reply may have them all.
func AttributesFit(attributes []Attribute) bool {
	total := 0
	for _, attribute := range attributes {
		total += len(attribute.Name) + len(attribute.Value)
	}
	return len(attributes) <= MaxAttributes && total <= MaxAttributesBytes
}
