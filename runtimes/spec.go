package runtimes

import (
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"time"
)

// What a program finds in every sandbox.
const (
	UID          = 1000
	WorkspaceDir = "/workspace"
	HomeDir      = "/tmp/home"
	// CachesDir holds each mounted cache under its name.
	CachesDir = "/caches"
	// ProxyAddress is where the guest listens during a step that has network.
	ProxyAddress = "127.0.0.1:13128"
	// AuthorityVariable, in a command's Env, is a certificate in DER and base64 that its programs are to trust beside the usual roots.
	AuthorityVariable = "SANDPIT_PROXY_CA"
)

// UsualMemoryMB is the memory of a sandbox that is started before its size is known.
const UsualMemoryMB = 256

// MaxIdle is how long a sandbox may be kept before it is given its last job.
// A runtime adds the longest job to it for the sandbox's maximum age.
const MaxIdle = 30 * time.Minute

// Spec is all that is fixed when a sandbox starts. Sandboxes with the same Key are interchangeable.
type Spec struct {
	Image  string
	Size   Size
	Caches []Cache
	Mounts []Mount
	// Storage is what its files are made of.
	Storage Storage
	// User is whom programs run as, in place of UID: a name or a number of the image's, perhaps with a colon and a group.
	// Start fails with a *UserError if the sandbox cannot have that user.
	User string
	// Ahead, if set, is started before any job arrives.
	Ahead *Ahead
	// Live makes the sandbox a Live one. With Storage.RootTmp, HomeDir is then a part of the root too.
	Live bool
	// Memory is a checkpoint to go on from. Such a sandbox has its size and its files already, and is frozen if its source was.
	Memory *Layer

	// The rest are hints, and no part of the Key.

	// Queue is the job's, and Imports are the heavy modules that its source imports, in name order.
	// Where a fork server can use them, Generalize moves them into Ahead.
	Queue   string
	Imports []string
	// Spare is set if no job waits for the sandbox.
	Spare bool
	// ChosenImage is set if the job chose the image, and not its language.
	ChosenImage bool
}

// Custom reports whether a job chose more than a language and a size. There is no end to such specs.
func (s Spec) Custom() bool { return s.ChosenImage || s.Storage.Layered() || s.User != "" || s.Live }

// UserError blames a Spec.User that the image lacks, or that the runtime cannot give safely.
type UserError struct{ Problem string }

func (e *UserError) Error() string { return e.Problem }

// Reusable reports whether a scrub can find all that a job leaves. It knows neither layers nor other users.
func (s Spec) Reusable() bool { return !s.Storage.Layered() && s.User == "" && !s.Live }

// Size is what a sandbox's programs may use. Whatever the guest or a guest kernel needs comes on top.
type Size struct {
	MemoryMB int
	CPUs     float64
	Pids     int
	// DiskMB is what programs may add to /workspace, /tmp and a writable root together.
	DiskMB int
	// CarryMB is room for what Load brings in. Programs never get what is left of it.
	CarryMB int
	// CarryEntries is room for files, folders and links that Load brings in, beyond what comes with CarryMB.
	CarryEntries int
	// StdinMB is room for an input above SmallStdinMB.
	StdinMB int
}

const (
	// SmallStdinMB is the input that every sandbox has room for.
	SmallStdinMB = 8
	// EntriesPerMB is how many files, folders and links each megabyte of a folder's size allows.
	EntriesPerMB = 256
	// SpareEntries come on top of those. Load may take half of them.
	SpareEntries = 8192
	// EntryBytes is the kernel's memory that is allowed for each of Size.CarryEntries.
	EntryBytes = 2 << 10
)

// EntriesClass gives the Size.CarryEntries for loading so many entries: nearly always 0, and otherwise one of a few numbers.
func EntriesClass(entries, carryMB int) int {
	const step = 32768
	return (max(0, entries-carryMB*EntriesPerMB-SpareEntries/2) + step - 1) / step * step
}

// Footprint is the room that a file of this size takes in a workspace, which hands out whole pages.
func Footprint(size int64) int64 {
	page := int64(os.Getpagesize())
	return (size + page - 1) / page * page
}

// CarryClass rounds the footprint of what is to be loaded up to one of a few sizes, so that warm sandboxes fit many jobs.
func CarryClass(bytes int64) int {
	const largestStep = 64
	needed := int((bytes + 1<<20 - 1) >> 20)
	for _, class := range []int{1, 8, 32} {
		if needed <= class {
			return class
		}
	}
	return (needed + largestStep - 1) / largestStep * largestStep
}

// Cache is an immutable tree, mounted read-only under CachesDir.
type Cache struct {
	Name string
	// Version is a hash of the content.
	Version string
	// Open gives the tree as a tar stream. A runtime calls it only when it lacks this version.
	Open func(ctx context.Context) (io.ReadCloser, error)
}

// Mount is a host folder that the operator shares, read-only.
type Mount struct {
	Source string `json:"source" yaml:"source"`
	Target string `json:"target" yaml:"target"`
}

// Ahead is an interpreter that starts early and waits just before it reads its script.
// It serves a sandbox's next Exec if that has the same Argv and an Env that the interpreter can
// still take on; otherwise it is killed, and the command starts plainly.
type Ahead struct {
	// Interpreter is "python" or "node".
	Interpreter string
	Argv        []string
	Env         []string
	// Preload names Python modules for a fork server to import.
	Preload []string
	// Queue is the only one whose jobs that fork server serves.
	Queue string
}

// Key identifies the spec.
func (s Spec) Key() string {
	var key strings.Builder
	fmt.Fprintf(&key, "%q %v %q", s.Image, s.Size, s.Mounts)
	for _, cache := range s.Caches {
		fmt.Fprintf(&key, " %q@%q", cache.Name, cache.Version)
	}
	if s.Storage.Layered() || s.User != "" {
		fmt.Fprintf(&key, " %s %q", s.Storage.key(), s.User)
	}
	if s.Live {
		key.WriteString(" live")
	}
	if s.Memory != nil {
		key.WriteString(" " + s.Memory.Key)
	}
	if s.Ahead != nil {
		fmt.Fprintf(&key, " %q", *s.Ahead)
	}
	return key.String()
}
