package queue

import (
	"context"
	"net"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sandboxio"
)

// Errors of live sandboxes, to test for with errors.Is. Files and processes also give fs.ErrNotExist, fs.ErrExist,
// fs.ErrPermission, fs.ErrInvalid and os.ErrProcessDone.
var (
	ErrSandboxEnded = broker.ErrSandboxEnded
	// ErrSandboxState reports a sandbox that cannot do that just now, such as pause while a job runs.
	ErrSandboxState = broker.ErrSandboxState
	// ErrSandboxID reports an id that a different sandbox has.
	ErrSandboxID  = broker.ErrSandboxID
	ErrTooLarge   = sandboxio.ErrTooLarge
	ErrTooMany    = sandboxio.ErrTooMany
	ErrPortClosed = sandboxio.ErrPortClosed
)

type (
	// SandboxFilter narrows a listing by States and Labels, and pages it by Before, BeforeID and Limit.
	SandboxFilter = broker.SandboxFilter
	// Files has Read, Write, Stat, Resolve, List, MakeFolder, Move, Remove, Watch, Attributes and SetAttributes, and Pack and Unpack for trees as tar.
	Files = sandboxio.Files
	// Watcher gives a folder's changes with Next, until Close.
	Watcher = sandboxio.Watcher
)

type sandboxBroker interface {
	Sandboxes() broker.SandboxControl
	SandboxIO(queue, id string) sandboxio.Client
}

// Sandbox is the handle of a live sandbox, and holds nothing open. It is safe for concurrent use.
// Jobs, files, processes and ports resume a sandbox that is paused.
type Sandbox struct {
	client    *Client
	control   broker.SandboxControl
	io        sandboxio.Client
	queue, id string
}

// CreateSandbox returns once the sandbox runs. If ctx ends first the request stands; give it an ID to be able to find it again.
func (c *Client) CreateSandbox(ctx context.Context, sandbox jobs.Sandbox) (*Sandbox, error) {
	state, err := c.live.Sandboxes().Create(ctx, sandbox)
	if err != nil {
		return nil, err
	}
	created := c.Sandbox(state.Queue, state.ID)
	if _, err := created.Resume(ctx); err != nil {
		return nil, err
	}
	return created, nil
}

// Sandbox gives the handle of a sandbox, without looking whether there is one.
func (c *Client) Sandbox(queue, id string) *Sandbox {
	queue = orDefault(queue)
	return &Sandbox{client: c, control: c.live.Sandboxes(), io: c.live.SandboxIO(queue, id), queue: queue, id: id}
}

// Sandboxes lists a queue's, newest first.
func (c *Client) Sandboxes(ctx context.Context, queue string, filter SandboxFilter) ([]jobs.SandboxState, error) {
	return c.live.Sandboxes().List(ctx, orDefault(queue), filter)
}

// Snapshots lists a queue's, newest first.
func (c *Client) Snapshots(ctx context.Context, queue string) ([]jobs.Snapshot, error) {
	return c.live.Sandboxes().Snapshots(ctx, orDefault(queue), "")
}

// RemoveSnapshot gives up a snapshot before it expires.
func (c *Client) RemoveSnapshot(ctx context.Context, queue, id string) error {
	return c.live.Sandboxes().RemoveSnapshot(ctx, orDefault(queue), id)
}

// ID is what a job gives as its Sandbox.
func (s *Sandbox) ID() string { return s.id }

// State looks at the sandbox, and does not resume it.
func (s *Sandbox) State(ctx context.Context) (jobs.SandboxState, error) {
	return s.control.Get(ctx, s.queue, s.id)
}

// Run is Client.Run in this sandbox. It sets the job's Queue and Sandbox.
func (s *Sandbox) Run(ctx context.Context, job jobs.Job) (jobs.Result, error) {
	job.Queue, job.Sandbox = s.queue, s.id
	return s.client.Run(ctx, job)
}

// Extend sets its life from now, which may also shorten it.
func (s *Sandbox) Extend(ctx context.Context, ttl time.Duration) (jobs.SandboxState, error) {
	return s.control.Extend(ctx, s.queue, s.id, ttl.Seconds())
}

// Pause stops its programs and its clock. The state's Kept says what would survive a move to another worker.
func (s *Sandbox) Pause(ctx context.Context) (jobs.SandboxState, error) {
	return s.control.Pause(ctx, s.queue, s.id, false)
}

// Resume returns once it runs.
func (s *Sandbox) Resume(ctx context.Context) (jobs.SandboxState, error) {
	return s.control.Resume(ctx, s.queue, s.id)
}

// Snapshot saves it, and it runs on. To fork it, create sandboxes From the snapshot's ID. An empty id takes a new one.
func (s *Sandbox) Snapshot(ctx context.Context, id string) (jobs.Snapshot, error) {
	return s.control.Snapshot(ctx, s.queue, s.id, id)
}

// End is no error for one that has ended.
func (s *Sandbox) End(ctx context.Context) error {
	_, err := s.control.End(ctx, s.queue, s.id)
	return err
}

// Files acts as the sandbox's user. A relative path starts at the workspace.
func (s *Sandbox) Files() Files { return s.io.Files("") }

// FilesAs acts as another user of the image, such as root.
func (s *Sandbox) FilesAs(user string) Files { return s.io.Files(user) }

// Dial connects to a TCP port on the sandbox's loopback address. The connection outlives ctx, has CloseWrite, and breaks at a pause.
func (s *Sandbox) Dial(ctx context.Context, port uint16) (net.Conn, error) {
	return s.io.Port(ctx, port)
}
