// Package sandboxes leads live sandboxes through their lives, as far as that needs no sandbox. Workers, gateways and janitors each hold a Control.
//
// A sandbox's row in Postgres is the truth. A request to create or resume one marks the row as wanted, and a worker with room claims it: see package live.
// What only that holder can do, it is asked for over NATS.
package sandboxes

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sender"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/ledger"
	"github.com/sandpit-run/sandpit/worker/plan"
	"github.com/sandpit-run/sandpit/worker/quotas"
)

// DefaultTTLS is the life of a sandbox that asks for none.
const DefaultTTLS = 900

// Broker is what a Control needs of NATS.
type Broker interface {
	PublishState(ctx context.Context, state jobs.SandboxState) error
	AwaitSandbox(ctx context.Context, queue, id string, look func() (bool, error)) error
	PublishWanted(queue, id string)
	Tell(queue, id string, order broker.Order)
	Ask(ctx context.Context, queue, id string, order broker.Order) error
	DialRunning(ctx context.Context, control broker.SandboxControl, queue, id string) (net.Conn, error)
	ServeSandboxes(ctx context.Context, control broker.SandboxControl, subscribed func()) error
	PullSandboxRequest(queue string, wait time.Duration) (*broker.SandboxRequest, error)
	QueuedSandbox(ctx context.Context, queue, id string) (broker.Message, error)
	OnSandboxJob(queue, group string, seen func(broker.Message)) (stop func(), err error)
	AwaitStored(ctx context.Context, seen broker.Message) (broker.Message, error)
	Queued(ctx context.Context, queue, id string) (broker.Message, error)
	NextSeq(ctx context.Context, queue string) (uint64, error)
}

// Store is what a Control needs of Postgres.
type Store interface {
	CreateSandbox(ctx context.Context, sandbox store.NewSandbox) (row store.Sandbox, created bool, err error)
	Sandbox(ctx context.Context, queue, id string) (store.Sandbox, error)
	SandboxSecret(ctx context.Context, queue, id string) ([]byte, error)
	Sandboxes(ctx context.Context, queue string, states []string, labels map[string]string, before time.Time, beforeID string, limit int) ([]store.Sandbox, error)
	QueuesWithSandboxes(ctx context.Context) ([]string, error)
	WantSandbox(ctx context.Context, queue, id string, seq uint64) (store.Sandbox, error)
	ExtendSandbox(ctx context.Context, queue, id string, ttlS float64) (store.Sandbox, error)
	PauseAgain(ctx context.Context, queue, id string, filesOnly bool) (store.Sandbox, error)
	EndSandbox(ctx context.Context, queue, id string, epoch int64, reason, message string) (row store.Sandbox, changed bool, err error)
	SweepSandboxes(ctx context.Context, sweep store.SandboxSweep) ([]store.Sandbox, error)
	StrandedCommands(ctx context.Context, limit int) ([]store.JobAddress, error)
	Snapshot(ctx context.Context, queue, id string) (store.Snapshot, error)
	SnapshotPaused(ctx context.Context, queue, sandbox, id string) (jobs.Snapshot, error)
	Snapshots(ctx context.Context, queue, sandbox string, limit int) ([]jobs.Snapshot, error)
	RemoveSnapshot(ctx context.Context, queue, id string) error
	Summary(ctx context.Context, queue, id string) (store.Record, error)
	WorkersSeen(ctx context.Context, within time.Duration) ([]store.Worker, error)
}

// Control is a broker.SandboxControl. It is safe for concurrent use.
type Control struct {
	Broker Broker
	Store  Store
	Ledger *ledger.Ledger
	Log    *slog.Logger
	// Budgets refuses what a queue cannot afford. Only a Control that just sweeps can do without.
	Budgets *quotas.Budgets
	// OnChange, if set, is given each change of state that this process makes.
	OnChange func(jobs.SandboxState)

	fleet fleet
}

// Changed tells of a row that this process has just changed. Those who wait also look by themselves, so a failure is only logged.
func (c *Control) Changed(ctx context.Context, row store.Sandbox) {
	c.Log.Info("sandbox "+row.State, "queue", row.Queue, "sandbox", row.ID, "reason", row.Reason)
	if c.OnChange != nil {
		c.OnChange(row.SandboxState)
	}
	// One that has stopped running may have left its place to another.
	if row.Wanted && !row.Held || row.State != jobs.SandboxRunning && c.Budgets.Of(row.Queue).MaxSandboxes > 0 {
		c.Broker.PublishWanted(row.Queue, row.ID)
	}
	if err := c.Broker.PublishState(context.WithoutCancel(ctx), row.SandboxState); err != nil {
		c.Log.Warn("cannot publish a sandbox's state", "queue", row.Queue, "sandbox", row.ID, "error", err)
	}
}

// Create is part of broker.SandboxControl, as are the methods below.
func (c *Control) Create(ctx context.Context, sandbox jobs.Sandbox) (jobs.SandboxState, error) {
	sandbox.ID, sandbox.Queue = cmp.Or(sandbox.ID, jobs.NewID()), cmp.Or(sandbox.Queue, jobs.DefaultQueue)
	if err := sandbox.Validate(); err != nil {
		return jobs.SandboxState{}, err
	}
	row, err := c.create(ctx, sandbox, 0)
	return row.SandboxState, err
}

// create records a valid request. Up to jobsAhead jobs may have been published since it was.
func (c *Control) create(ctx context.Context, sandbox jobs.Sandbox, jobsAhead uint64) (store.Sandbox, error) {
	text, err := json.Marshal(sandbox)
	if err != nil {
		return store.Sandbox{}, err
	}
	fingerprint := sha256.Sum256(text)
	next, err := c.Broker.NextSeq(ctx, sandbox.Queue)
	if err != nil {
		return store.Sandbox{}, err
	}
	sandbox.TTLS, sandbox.OnTTL = cmp.Or(sandbox.TTLS, DefaultTTLS), cmp.Or(sandbox.OnTTL, jobs.OnTTLEnd)
	request := store.NewSandbox{Request: sandbox, Fingerprint: fingerprint[:], FirstSeq: next - min(jobsAhead, next-1)}
	scope := sender.Creation(sandbox.Queue, sandbox.ID)
	request.Sender = sender.Read(sender.Sign(ctx, scope), scope)
	var row store.Sandbox
	var created bool
	if err = cmp.Or(c.Budgets.CheckOpen(sandbox.Queue), c.fleet.check(ctx, c.Store, sandbox.Queue), c.inherit(ctx, &request), c.Budgets.CheckSandbox(ctx, sandbox)); err == nil {
		row, created, err = c.Store.CreateSandbox(ctx, request)
	} else if earlier, lookErr := c.Store.Sandbox(ctx, sandbox.Queue, sandbox.ID); lookErr == nil {
		// A repeat is answered even if its snapshot has gone since, or its queue's budget.
		row, err = earlier, nil
	}
	switch {
	case errors.Is(err, store.ErrTooMany):
		return row, fmt.Errorf("%w: %q has %d sandboxes that have not ended", broker.ErrQueueFull, sandbox.Queue, store.MaxOpenSandboxes)
	case errors.Is(err, store.ErrLayerGone):
		return row, &jobs.InvalidError{Field: "from", Problem: fmt.Sprintf("the snapshot %q has been removed", sandbox.From)}
	case err != nil:
		return row, err
	case created:
		c.Changed(ctx, row)
	case !slices.Equal(row.Fingerprint, request.Fingerprint):
		return store.Sandbox{}, fmt.Errorf("%w: %q", broker.ErrSandboxID, sandbox.ID)
	}
	return row, nil
}

// inherit fills a request in from the snapshot or the job that it names. A snapshot comes first.
func (c *Control) inherit(ctx context.Context, request *store.NewSandbox) error {
	own := &request.Request
	if own.From == "" {
		return nil
	}
	snapshot, err := c.Store.Snapshot(ctx, own.Queue, own.From)
	if errors.Is(err, store.ErrNotFound) {
		record, err := c.Store.Summary(ctx, own.Queue, own.From)
		if errors.Is(err, store.ErrNotFound) {
			return &jobs.InvalidError{Field: "from", Problem: fmt.Sprintf("queue %q has neither a snapshot nor a finished job named %q", own.Queue, own.From)}
		}
		own.Language = cmp.Or(own.Language, record.Result.Language)
		return err
	} else if err != nil {
		return err
	}
	if own.Template != "" || own.Image != "" {
		return &jobs.InvalidError{Field: "from", Problem: "names a snapshot, which has its own template or image"}
	}
	source := snapshot.Request
	own.Language, own.Runtime, own.User = cmp.Or(own.Language, source.Language), cmp.Or(own.Runtime, source.Runtime), cmp.Or(own.User, source.User)
	own.Template, own.Image = source.Template, source.Image
	// Secrets open their hosts, so a fork that asks for no network gets none.
	if offline := own.Network != nil && len(own.Network.Allow) == 0; own.Secrets == nil && !offline {
		own.Secrets = source.Secrets
	}
	own.WritableRoot, own.Network = cmp.Or(own.WritableRoot, source.WritableRoot), cmp.Or(own.Network, source.Network)
	own.Limits, own.Env = plan.Overlay(source.Limits, own.Limits), plan.OverlayEnv(source.Env, own.Env)
	request.Saved = &snapshot.Saved
	alike := own.Runtime == source.Runtime && own.User == source.User && *own.WritableRoot == *source.WritableRoot &&
		own.Limits.DiskMB == source.Limits.DiskMB && own.Language == source.Language
	if request.Saved.Memory != nil && !alike {
		request.Saved = &store.SavedSandbox{Files: snapshot.Saved.Files}
		request.Message = "It has the snapshot's files but not its memory, as its language, runtime, user, writable_root or disk_mb differs."
	}
	return own.Validate()
}

// row reads a sandbox's row. One whose request still lies in the stream gets it now.
func (c *Control) row(ctx context.Context, queue, id string) (store.Sandbox, error) {
	row, err := c.Store.Sandbox(ctx, queue, id)
	if !errors.Is(err, store.ErrNotFound) {
		return row, err
	}
	message, err := c.Broker.QueuedSandbox(ctx, queue, id)
	if err == nil {
		err = c.applyRequest(ctx, message)
	}
	if err != nil && !errors.Is(err, broker.ErrNotFound) {
		return row, err
	}
	// Its request may have left the stream between the two looks.
	if row, err = c.Store.Sandbox(ctx, queue, id); errors.Is(err, store.ErrNotFound) {
		err = fmt.Errorf("sandbox %.200q of queue %.200q: %w", id, queue, broker.ErrNotFound)
	}
	return row, err
}

// open is row for a sandbox that must not have ended.
func (c *Control) open(ctx context.Context, queue, id string) (store.Sandbox, error) {
	return notEnded(c.row(ctx, queue, id))
}

func notEnded(row store.Sandbox, err error) (store.Sandbox, error) {
	if err == nil && row.State == jobs.SandboxEnded {
		err = broker.SandboxEnded(row.SandboxState)
	}
	return row, err
}

// Get gives a sandbox's state.
func (c *Control) Get(ctx context.Context, queue, id string) (jobs.SandboxState, error) {
	row, err := c.row(ctx, queue, id)
	return row.SandboxState, err
}

// Secret gives the random bytes that a sandbox's links and access tokens are made from.
func (c *Control) Secret(ctx context.Context, queue, id string) ([]byte, error) {
	secret, err := c.Store.SandboxSecret(ctx, queue, id)
	if errors.Is(err, store.ErrNotFound) {
		err = fmt.Errorf("sandbox %.200q of queue %.200q: %w", id, queue, broker.ErrNotFound)
	}
	return secret, err
}

// List gives a queue's sandboxes.
func (c *Control) List(ctx context.Context, queue string, filter broker.SandboxFilter) ([]jobs.SandboxState, error) {
	if filter.Limit < 0 || filter.Limit > broker.MaxListed {
		return nil, &jobs.InvalidError{Field: "limit", Problem: fmt.Sprintf("must be from 1 to %d", broker.MaxListed)}
	}
	for _, state := range filter.States {
		if !slices.Contains([]string{jobs.SandboxQueued, jobs.SandboxRunning, jobs.SandboxPaused, jobs.SandboxEnded}, state) {
			return nil, &jobs.InvalidError{Field: "state", Problem: fmt.Sprintf("must be queued, running, paused or ended, not %.32q", state)}
		}
	}
	rows, err := c.Store.Sandboxes(ctx, queue, filter.States, filter.Labels, filter.Before, filter.BeforeID, cmp.Or(filter.Limit, 100))
	states := make([]jobs.SandboxState, len(rows))
	for i, row := range rows {
		states[i] = row.SandboxState
	}
	return states, err
}

// Extend sets a sandbox's life from now.
func (c *Control) Extend(ctx context.Context, queue, id string, ttlS float64) (jobs.SandboxState, error) {
	if !(ttlS >= 0.001 && ttlS <= jobs.MaxTTLS) {
		return jobs.SandboxState{}, &jobs.InvalidError{Field: "ttl_s", Problem: fmt.Sprintf("must be from 0.001 to %d", jobs.MaxTTLS)}
	}
	row, err := c.open(ctx, queue, id)
	if err == nil {
		row, err = notEnded(c.Store.ExtendSandbox(ctx, queue, id, ttlS))
	}
	if err == nil && row.Held {
		c.Broker.Tell(queue, id, broker.Order{Do: broker.OrderLook})
	}
	return row.SandboxState, err
}

// End ends a sandbox.
func (c *Control) End(ctx context.Context, queue, id string) (jobs.SandboxState, error) {
	before, err := c.row(ctx, queue, id)
	if err != nil {
		return jobs.SandboxState{}, err
	}
	row, changed, err := c.Store.EndSandbox(ctx, queue, id, -1, jobs.ReasonEnded, "")
	if changed {
		c.Changed(ctx, row)
		// The caller's next request should find it gone. A holder that misses this learns of it with its next heartbeat.
		askCtx, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		if askErr := c.Broker.Ask(askCtx, queue, id, broker.Order{Do: broker.OrderLook}); askErr != nil && before.Held {
			c.Log.Debug("a holder was not told of its sandbox's end", "error", askErr)
		}
	}
	return row.SandboxState, err
}

// Pause has a sandbox stored, and stops its clock.
func (c *Control) Pause(ctx context.Context, queue, id string, filesOnly bool) (state jobs.SandboxState, err error) {
	err = c.withHolder(ctx, queue, id, broker.Order{Do: broker.OrderPause, FilesOnly: filesOnly}, func(row store.Sandbox) (done bool, err error) {
		if done = row.State == jobs.SandboxPaused && (!row.Held || !filesOnly && !row.Wanted); done {
			row, err = c.Store.PauseAgain(ctx, queue, id, filesOnly)
		}
		state = row.SandboxState
		return done, err
	})
	return state, err
}

// Snapshot has a sandbox stored under a name.
func (c *Control) Snapshot(ctx context.Context, queue, id, name string) (snapshot jobs.Snapshot, err error) {
	name = cmp.Or(name, jobs.NewID())
	if invalid, ok := errors.AsType[*jobs.InvalidError](jobs.CheckID(name)); ok {
		return snapshot, &jobs.InvalidError{Field: "name", Problem: invalid.Problem}
	}
	err = c.withHolder(ctx, queue, id, broker.Order{Do: broker.OrderSnapshot, Name: name}, func(row store.Sandbox) (bool, error) {
		found, err := c.Store.Snapshot(ctx, queue, name)
		if snapshot = found.Snapshot; errors.Is(err, store.ErrNotFound) && row.State == jobs.SandboxPaused {
			snapshot, err = c.Store.SnapshotPaused(ctx, queue, id, name)
		}
		switch {
		case errors.Is(err, store.ErrNotFound), errors.Is(err, store.ErrLayerGone):
			return false, nil
		case errors.Is(err, store.ErrTooMany):
			return false, TooManySnapshots(queue)
		case err == nil && snapshot.Sandbox != id:
			return false, &jobs.InvalidError{Field: "name", Problem: fmt.Sprintf("%q is a snapshot of another sandbox", name)}
		}
		return true, err
	})
	return snapshot, err
}

// TooManySnapshots is the refusal of a snapshot beyond the queue's limit.
func TooManySnapshots(queue string) error {
	return fmt.Errorf("%w: %q has %d snapshots", broker.ErrQueueFull, queue, store.MaxSnapshots)
}

// withHolder has an order carried out, until look finds it done. It follows a sandbox that moves, and gives up on one that ends.
func (c *Control) withHolder(ctx context.Context, queue, id string, order broker.Order, look func(store.Sandbox) (done bool, err error)) error {
	ctx, cancel := context.WithTimeout(ctx, broker.SaveTimeout)
	defer cancel()
	var answered chan error
	for {
		row, err := c.open(ctx, queue, id)
		if err != nil {
			return err
		}
		if row.State == jobs.SandboxQueued {
			return fmt.Errorf("%w: it is still queued", broker.ErrSandboxState)
		}
		if done, err := look(row); done || err != nil {
			return err
		}
		if answered == nil {
			// Either order stores a sandbox that runs.
			if row.State == jobs.SandboxRunning {
				if err := c.Budgets.CheckStorage(ctx, queue); err != nil {
					return err
				}
			}
			answered = make(chan error, 1)
			go func(answered chan<- error) { answered <- c.Broker.Ask(ctx, queue, id, order) }(answered)
		}
		select {
		case err := <-answered:
			if answered = nil; errors.Is(err, broker.ErrNoHolder) {
				sleep(ctx, 100*time.Millisecond)
			} else if err != nil {
				return err
			} else if order.Do == broker.OrderPause {
				// A job that waited may have resumed it already.
				row, err = c.open(ctx, queue, id)
				if err == nil {
					_, err = look(row)
				}
				return err
			}
		case <-time.After(time.Second):
		}
	}
}

func sleep(ctx context.Context, length time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(length):
	}
}

// Resume waits until a sandbox runs.
func (c *Control) Resume(ctx context.Context, queue, id string) (state jobs.SandboxState, err error) {
	err = c.Broker.AwaitSandbox(ctx, queue, id, func() (bool, error) {
		row, err := c.open(ctx, queue, id)
		if err == nil && row.State == jobs.SandboxPaused {
			err = c.Budgets.CheckCPU(ctx, queue)
		}
		if err == nil && row.State == jobs.SandboxPaused && !row.Wanted {
			row, err = notEnded(c.Want(ctx, queue, id, 0))
		}
		if row.ID != "" {
			state = row.SandboxState
		}
		return row.State == jobs.SandboxRunning, err
	})
	return state, err
}

// Want asks for a sandbox to run, and waits for nothing. A seq other than 0 is of a job that waits for it.
func (c *Control) Want(ctx context.Context, queue, id string, seq uint64) (store.Sandbox, error) {
	row, err := c.Store.WantSandbox(ctx, queue, id, seq)
	if row.Wanted {
		c.Broker.PublishWanted(queue, id)
	}
	return row, err
}

// Dial connects to a sandbox's holder, for package sandboxio. It resumes a paused sandbox, and waits for one that is queued or moving.
func (c *Control) Dial(ctx context.Context, queue, id string) (net.Conn, error) {
	return c.Broker.DialRunning(ctx, c, queue, id)
}

// Snapshots lists a sandbox's snapshots, or the queue's.
func (c *Control) Snapshots(ctx context.Context, queue, id string) ([]jobs.Snapshot, error) {
	return c.Store.Snapshots(ctx, queue, id, broker.MaxListed)
}

// RemoveSnapshot removes one.
func (c *Control) RemoveSnapshot(ctx context.Context, queue, name string) error {
	err := c.Store.RemoveSnapshot(ctx, queue, name)
	if errors.Is(err, store.ErrNotFound) {
		err = fmt.Errorf("snapshot %.200q of queue %.200q: %w", name, queue, broker.ErrNotFound)
	}
	return err
}
