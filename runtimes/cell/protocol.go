package cell

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"time"

	"github.com/hashicorp/yamux"

	"github.com/sandpit-run/sandpit/runtimes"
)

// The first arguments with which sandpit-guest is a spawner, followed by a Config in JSON, or a tunnel,
// or the spawner's confined process for a layer, followed by a Request in JSON.
const (
	SpawnerArg = "spawner"
	TunnelArg  = "tunnel"
	LayerArg   = "layer"
)

// The places in a spawner's container.
const (
	// PrivateDir is a tmpfs that no cell sees.
	PrivateDir = "/.spawner"
	// SocketDir is the worker's folder, if it has one mounted, and SocketName the socket in it.
	SocketDir  = PrivateDir + "/socket"
	SocketName = "spawner"
	// AbstractSocket is for tunnels. Only processes in the container's own network namespace can reach it.
	AbstractSocket = "@sandpit-spawner"
	// RunscDir holds gVisor's program.
	RunscDir = PrivateDir + "/runsc"
	// StoreDir is the volume in which the spawners of a host keep unpacked layers and the files of disks.
	StoreDir = PrivateDir + "/store"
)

// LongestIdle is how long a spawner lasts with no cell. Its worker stops it sooner, if it can.
const LongestIdle = 5 * time.Minute

// MemoryMargin is how many bytes a limit that is being lowered stays above the use.
const MemoryMargin = 64 << 20

// Config is fixed for a spawner's life.
type Config struct {
	// Runsc, if set, is the command that makes each cell a gVisor sandbox: the program and its flags.
	Runsc []string
	// AppArmor is the profile for cells, on a host that has AppArmor.
	AppArmor string
	// SharedUser keeps the programs' user id the same on the host, so that they can read files that belong to it.
	SharedUser bool
	// Store is set if StoreDir is mounted. Only such a spawner makes cells with a Storage.
	Store *StoreConfig `json:",omitempty"`
}

// StoreConfig is for a spawner of cells with a Storage.
type StoreConfig struct {
	// BudgetMB is the disk that the host's layers may take before those that are not in use are removed.
	BudgetMB int
	// Caches and Mounts are the paths of the container's mounts that a cell with a root of its own gets too.
	Caches, Mounts []string
}

// Storage is a runtimes.Storage by the keys of its layers, with the user.
type Storage struct {
	// Root starts with the image's own layer, except on gVisor, where it lies over the container's root.
	Root, Workspace []string
	// OwnRoot gives the cell an overlay as its root, in which files have their true owners.
	// Layered puts the workspace, /tmp and the root's changes on one file system.
	OwnRoot, Layered              bool
	WritableRoot, RootTmp, OnDisk bool
	User                          string
	// SharedUser takes the place of Config.SharedUser.
	SharedUser bool
}

// TreeMemory is the tree under which the host keeps a checkpoint, which is a layer of a few regular files.
const TreeMemory runtimes.Tree = "memory"

// Operation is what a Request asks for.
type Operation string

// The operations. All but List, Hold and Check name a cell.
const (
	// Create takes Size, Spare, Deadline, ForkServer, Storage, Live, Makings and Memory.
	// It fails with Missing if the host lacks a layer, and with Stale if Memory is from other makings.
	Create Operation = "create"
	// Resize takes Size and Used, and gives the cell a job's CPU weight.
	Resize Operation = "resize"
	// SetLimits takes the memory, CPUs and processes of Size, while programs run. It gives Unsettled.
	SetLimits Operation = "limits"
	// SetDeadline takes Deadline. The zero time leaves only that of Create. Only a live cell's can be later than that.
	SetDeadline Operation = "deadline"
	// Inspect gives State. With Wait, it does so once the cell has ended.
	Inspect Operation = "inspect"
	// WatchStep takes Watch, and gives Starved.
	WatchStep Operation = "watch"
	// Remove kills the cell, and answers once nothing of it is left. A cell that is gone is no error.
	Remove Operation = "remove"
	// List gives Cells.
	List Operation = "list"
	// Hold takes Tree, Layer and MaxBytes, and keeps that layer on the host until the connection closes.
	// If the reply says Missing, the worker sends the layer as a body, and a second reply follows.
	Hold Operation = "hold"
	// Changes takes Tree and MaxBytes. A body with the layer comes before the reply. The body and the reply are hostile.
	Changes Operation = "changes"
	// Checkpoint stops a live cell on gVisor, saves it, and replies once it runs again. The checkpoint follows as a body.
	// The body and the reply are hostile.
	Checkpoint Operation = "checkpoint"
	// CheckCell fails if the cell's disk has lost a write.
	CheckCell Operation = "check-cell"
	// Check takes Size and Storage, and mounts that with empty layers for a moment.
	Check Operation = "check"
)

// Request is the first message of a connection.
type Request struct {
	Operation Operation
	Cell      string        `json:",omitempty"`
	Size      runtimes.Size `json:",omitzero"`
	// Spare gives a low CPU weight. Used is set if the workspace may hold something.
	Spare, Used, Wait bool           `json:",omitempty"`
	Deadline          time.Time      `json:",omitzero"`
	Watch             runtimes.Watch `json:",omitzero"`
	// ForkServer, if set, is the Python to fork the cell's first interpreter from, with its whole environment.
	ForkServer *runtimes.Ahead `json:",omitempty"`
	Storage    *Storage        `json:",omitempty"`
	Tree       runtimes.Tree   `json:",omitempty"`
	Layer      string          `json:",omitempty"`
	MaxBytes   int64           `json:",omitempty"`
	Live       bool            `json:",omitempty"`
	// Makings names all that the worker has given the cell, and that a checkpoint of it relies on. Memory is the key of one to go on from.
	Makings, Memory string `json:",omitempty"`
}

// Reply answers a Request.
type Reply struct {
	Error string `json:",omitempty"`
	// NoRoom is set if what the cell holds does not fit in the size that Resize asks for.
	// After Changes, it means that they are above MaxBytes.
	NoRoom bool `json:",omitempty"`
	// Problem is that of a runtimes.ExportError.
	Problem string `json:",omitempty"`
	// Missing is set if the host lacks a layer.
	Missing bool `json:",omitempty"`
	// Stale is set if a checkpoint does not fit the cell or the host.
	Stale bool `json:",omitempty"`
	// Unsettled is set if the limit on memory stays higher than was asked, as more is in use.
	Unsettled bool `json:",omitempty"`
	// Forks is set if the new cell's guest has a socket to a fork server.
	Forks   bool          `json:",omitempty"`
	State   *State        `json:",omitempty"`
	Cells   []Entry       `json:",omitempty"`
	Starved time.Duration `json:",omitempty"`
}

// State is what the kernel tells of a cell.
type State struct {
	// ExitCode is that of its first process, or 128 plus its signal.
	ExitCode int
	// OutOfMemory is set if a process was killed at the cell's own limit.
	OutOfMemory bool
	CPU         time.Duration
	// LastWords are the first bytes of the guest's standard error. They are hostile.
	LastWords []byte
}

// Entry describes a cell to a janitor.
type Entry struct {
	Cell              string
	Created, Deadline time.Time
}

// maxMessageBytes has room for the list of the most cells that a spawner holds.
const maxMessageBytes = 1 << 20

// Send writes one message.
func Send(to io.Writer, message any) error {
	text, err := json.Marshal(message)
	if err == nil {
		_, err = to.Write(append(binary.BigEndian.AppendUint32(nil, uint32(len(text))), text...))
	}
	return err
}

// Receive reads one message, and no byte beyond it.
func Receive(from io.Reader, message any) error {
	var header [4]byte
	if _, err := io.ReadFull(from, header[:]); err != nil {
		return err
	}
	length := binary.BigEndian.Uint32(header[:])
	if length > maxMessageBytes {
		return fmt.Errorf("a message of %d bytes is above the limit of %d", length, maxMessageBytes)
	}
	text := make([]byte, length)
	if _, err := io.ReadFull(from, text); err != nil {
		return err
	}
	return json.Unmarshal(text, message)
}

// TunnelConfig is for both ends of a tunnel. Their users keep deadlines of their own, and a paused worker loses nothing.
func TunnelConfig() *yamux.Config {
	config := yamux.DefaultConfig()
	config.EnableKeepAlive, config.StreamOpenTimeout, config.ConnectionWriteTimeout, config.LogOutput = false, 0, math.MaxInt64, io.Discard
	return config
}
