// Package runtimes defines what every kind of sandbox offers. It knows nothing of queues or SQL.
package runtimes

import (
	"context"
	"errors"
	"time"
)

// The runtimes' names, as jobs and settings spell them.
const (
	GVisor  = "gvisor"
	Docker  = "docker"
	MicroVM = "microvm"
	Native  = "native"
)

// ErrNoImage is the cause of a failed Start whose image is absent, and could be neither built nor pulled.
var ErrNoImage = errors.New("the image is not available")

// ErrBadImage comes with ErrNoImage if another try would not help: the name is malformed, its registry lacks or denies the image, or no sandbox can be made of it.
var ErrBadImage = errors.New("it cannot be used")

// ErrInUse is the cause of a refused removal of something that has come into use since it was listed.
var ErrInUse = errors.New("it is in use")

// Runtime starts sandboxes of one isolation level. It is safe for concurrent use.
type Runtime interface {
	Name() string
	// Check fails while the back end is away, or if the host cannot enforce a limit.
	Check(ctx context.Context) (Host, error)
	// Start returns once the guest is ready. The sandbox outlives ctx.
	Start(ctx context.Context, spec Spec) (Sandbox, error)
}

// Resizing is a Runtime whose sandboxes may be able to change their size, and are cheap to make.
type Resizing interface {
	// Generalize gives the spec to start in place of this one, so that one pool serves many sizes.
	// Whoever takes such a sandbox calls Resize. It is quick, and changes nothing the second time.
	Generalize(spec Spec) Spec
	// Yields reports whether spare starts and removals give way to jobs by CPU weight, and so need not wait for them.
	Yields() bool
}

// Host is the machine that a runtime's sandboxes share.
type Host struct {
	// ID is the same for all replicas on the machine.
	ID       string
	MemoryMB int
	CPUs     int
	// Local is set if this process runs on that machine too.
	Local bool
}

// Inventory shows the janitor what a deployment holds in one back end, with no help from any worker.
type Inventory interface {
	Resources(ctx context.Context) ([]Resource, error)
	// Remove succeeds if the resource is already gone. It may fail with ErrInUse.
	Remove(ctx context.Context, resource Resource) error
}

// Pulling is an Inventory that pulls images for jobs.
type Pulling interface {
	// PulledImages leaves out all that the operator has pulled, built, tagged or named in a profile.
	PulledImages(ctx context.Context) ([]PulledImage, error)
	// RemovePulled succeeds if the image is already gone. It may fail with ErrInUse.
	RemovePulled(ctx context.Context, image PulledImage) error
}

// PulledImage is an image that can be pulled again.
type PulledImage struct {
	ID, Name string
	// Bytes counts all of its layers, also those that other images share.
	Bytes    int64
	LastUsed time.Time
	// InUse is true while any container is made of it.
	InUse bool
}

// ResourceKind is what a Resource is.
type ResourceKind string

// The kinds of resource.
const (
	KindSandbox ResourceKind = "sandbox"
	KindVolume  ResourceKind = "volume"
	KindImage   ResourceKind = "image"
)

// Resource is something of ours that could be left behind.
type Resource struct {
	Kind    ResourceKind
	ID      string
	Name    string
	Created time.Time
	// InUse is true of a running sandbox, of a volume that a sandbox mounts, and of an image that is current or used.
	InUse bool
	// Deadline is when a sandbox must be gone: its job's deadline if one was set, or else its maximum age.
	Deadline time.Time
}
