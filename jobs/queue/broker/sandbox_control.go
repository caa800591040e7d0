package broker

import (
	"context"
	"errors"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
)

// These are the refusals of a SandboxControl, beside ErrNotFound, ErrQueueFull, ErrOverQuota, ErrUnknownQueue and *jobs.InvalidError.
var (
	ErrSandboxEnded = errors.New("the sandbox has ended")
	// ErrSandboxState reports a sandbox that cannot do that just now, such as one that is still queued.
	ErrSandboxState = errors.New("the sandbox cannot do that now")
	ErrSandboxID    = errors.New("another sandbox has this id")
	// ErrNoHolder reports that no worker answers for a sandbox, which may be queued, paused or ended.
	ErrNoHolder = errors.New("no worker holds the sandbox")
)

// MaxListed is the most sandboxes or snapshots in one listing.
const MaxListed = 200

// SandboxControl leads live sandboxes through their lives. Those with Postgres have their own, and Broker.Sandboxes asks one of them.
type SandboxControl interface {
	// Create returns once the request is recorded. The same request again gives the same sandbox.
	Create(ctx context.Context, sandbox jobs.Sandbox) (jobs.SandboxState, error)
	Get(ctx context.Context, queue, id string) (jobs.SandboxState, error)
	// List gives the newest first.
	List(ctx context.Context, queue string, filter SandboxFilter) ([]jobs.SandboxState, error)
	// Extend sets its life from now, which may also shorten it.
	Extend(ctx context.Context, queue, id string, ttlS float64) (jobs.SandboxState, error)
	// End is no error for one that has ended.
	End(ctx context.Context, queue, id string) (jobs.SandboxState, error)
	// Pause is no error for one that is paused. With filesOnly, no process survives it.
	Pause(ctx context.Context, queue, id string, filesOnly bool) (jobs.SandboxState, error)
	// Resume waits until the sandbox runs, also one that is still queued. One that ends first gives its state and ErrSandboxEnded.
	Resume(ctx context.Context, queue, id string) (jobs.SandboxState, error)
	// Snapshot takes a new id for an empty name. A name that this sandbox has used gives that snapshot.
	Snapshot(ctx context.Context, queue, id, name string) (jobs.Snapshot, error)
	// Snapshots lists a sandbox's, or with an empty id the queue's, newest first.
	Snapshots(ctx context.Context, queue, id string) ([]jobs.Snapshot, error)
	RemoveSnapshot(ctx context.Context, queue, name string) error
}

// SandboxFilter narrows a listing. A zero field allows all.
type SandboxFilter struct {
	States []string          `json:"states,omitempty"`
	Labels map[string]string `json:"labels,omitempty"`
	// Before and BeforeID are the CreatedAt and the ID of the last one of the page before.
	Before   time.Time `json:"before,omitzero"`
	BeforeID string    `json:"before_id,omitempty"`
	// Limit defaults to 100.
	Limit int `json:"limit,omitempty"`
}
