// Package live holds a worker's live sandboxes.
//
// A Holder claims wanted sandboxes while it has room, and keeps their leases. Each Sandbox then has one goroutine, which starts,
// pauses and ends it (sandbox.go, pause.go). Its jobs are taken from the queue's stream as they are published (jobs.go).
// Package access serves its files, processes and ports, and package kernels its contexts.
package live

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"math"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/internal/capacity"
	"github.com/sandpit-run/sandpit/worker/internal/runner"
	"github.com/sandpit-run/sandpit/worker/plan"
	"github.com/sandpit-run/sandpit/worker/sandboxes"
)

const (
	// lookInterval is how often the wanted sandboxes are listed without word of one.
	lookInterval = 2 * time.Second
	queryTimeout = 10 * time.Second
	// listed is how many wanted sandboxes one look considers.
	listed = 64
	// maxSaves bounds the sandboxes that are being stored at once, each of which takes a CPU.
	maxSaves = 4
	// shortShare is the share of the allowance in real use above which idle sandboxes are paused.
	shortShare = 0.9
)

// Broker is what a holder needs of NATS.
type Broker interface {
	OnWanted(wanted func(queue string)) (stop func(), err error)
	OnOrder(queue, id string, carryOut func(order broker.Order, reply func(error))) (stop func(), err error)
	ListenSandbox(queue, id string, serving func() bool) (net.Listener, error)
	OnSandboxJob(queue, group string, seen func(broker.Message)) (stop func(), err error)
	AwaitStored(ctx context.Context, seen broker.Message) (broker.Message, error)
	Queued(ctx context.Context, queue, id string) (broker.Message, error)
	QueuedAt(ctx context.Context, queue string, seq uint64) (broker.Message, error)
	Scan(ctx context.Context, queue string, from uint64, each func(broker.Message) bool) error
	NextSeq(ctx context.Context, queue string) (uint64, error)
	Reconnects() uint64
}

// Store is what a holder needs of Postgres.
type Store interface {
	Sandbox(ctx context.Context, queue, id string) (store.Sandbox, error)
	WantedSandboxes(ctx context.Context, queues []string, worker string, skip []string, limit int) ([]store.Sandbox, error)
	ClaimSandbox(ctx context.Context, listed store.Sandbox, worker string, lease time.Duration) (store.ClaimedSandbox, error)
	TakeSandboxPlace(ctx context.Context, claim store.SandboxClaim) (bool, error)
	SandboxRuns(ctx context.Context, claim store.SandboxClaim, started store.StartedSandbox) (row store.Sandbox, waitingSeq uint64, err error)
	PauseSandbox(ctx context.Context, claim store.SandboxClaim, paused store.PausedSandbox) (store.Sandbox, error)
	ReleaseSandbox(ctx context.Context, claim store.SandboxClaim, refund bool) (store.Sandbox, error)
	EndSandbox(ctx context.Context, queue, id string, epoch int64, reason, message string) (row store.Sandbox, changed bool, err error)
	RenewSandboxes(ctx context.Context, uses []store.SandboxUse, lease time.Duration) ([]store.Sandbox, error)
	HoldLayers(ctx context.Context, holder store.Holder, layers []store.Layer) error
	PruneSandboxHolders(ctx context.Context, claim store.SandboxClaim, keep ...string) error
	AddSnapshot(ctx context.Context, id string, request jobs.Sandbox, saved store.SavedSandbox, life time.Duration) (jobs.Snapshot, error)
}

// Worker is what a holder needs of the replica that it is part of.
type Worker interface {
	// Accepts reports whether the queue's work may be taken just now.
	Accepts(queue string) bool
	// SharesAllowlist reports whether the queue has an allowlist of its own, so that no replica offers it other hosts.
	SharesAllowlist(queue string) bool
	// Elsewhere reports whether another replica may take a sandbox that this one does not offer.
	Elsewhere(ctx context.Context, sandbox jobs.Sandbox) bool
	// Open looks up what a settled request refers to, and starts it. It calls hold with the layers that it lies on, before it uses them.
	Open(ctx context.Context, sandbox jobs.Sandbox, saved *store.SavedSandbox, resumes bool, hold func([]store.Layer) error) (*runner.Live, error)
	// RunJob takes a stored job to its result, or reports that it is to be tried again. The cause of ctx's end is a *Stopped.
	RunJob(ctx context.Context, sandbox *Sandbox, message broker.Message) (again bool)
}

// Config sets up a Holder. All of it is required.
type Config struct {
	ID string
	// Queues and Offer give what the worker serves just now.
	Queues  func() []string
	Offer   func() plan.Offer
	Broker  Broker
	Store   Store
	Control *sandboxes.Control
	Budget  *capacity.Budget
	Log     *slog.Logger
	Lease   time.Duration
	// PausedLife is how long a paused sandbox and a snapshot last.
	PausedLife time.Duration
	// MemoryMB is the allowance, or 0 for half of the budget. The sandboxes' limits may come to Overcommit times as much.
	MemoryMB     int
	Overcommit   float64
	MaxSandboxes int
	// MaxFileBytes bounds a file that is read out.
	MaxFileBytes int64
}

// Holder is one worker's live sandboxes.
type Holder struct {
	config Config
	worker Worker
	woken  chan struct{}
	saves  chan struct{}
	tasks  sync.WaitGroup

	mutex sync.Mutex
	// held has those that take room. left has those that were paused a moment ago, whose jobs may still come here.
	held, left map[address]*Sandbox
	watches    map[string]*watch
	// notBefore keeps this worker from a sandbox that it does not offer, or has just failed to start.
	notBefore map[address]time.Time
}

type address struct{ queue, id string }

// New starts nothing.
func New(config Config) *Holder {
	return &Holder{
		config: config, woken: make(chan struct{}, 1), saves: make(chan struct{}, maxSaves),
		held: map[address]*Sandbox{}, left: map[address]*Sandbox{}, watches: map[string]*watch{}, notBefore: map[address]time.Time{},
	}
}

// Run takes sandboxes until ctx ends. Then it pauses each, once its jobs have ended, for another replica to resume.
func (h *Holder) Run(ctx context.Context, worker Worker) error {
	h.worker = worker
	stop, err := h.config.Broker.OnWanted(func(queue string) {
		if slices.Contains(h.config.Queues(), queue) {
			h.wake()
		}
	})
	if err != nil {
		return err
	}
	defer stop()
	beating, stopBeating := context.WithCancel(context.WithoutCancel(ctx))
	var beats sync.WaitGroup
	beats.Go(func() {
		h.config.Control.Ledger.Repeat(beating, "renew the leases of sandboxes", h.config.Lease/3, func() error { return h.renew(beating) })
	})
	beats.Go(func() {
		h.config.Control.Ledger.Repeat(beating, "follow the jobs of sandboxes", h.config.Lease/3, func() error { return h.checkWatches(beating) })
	})
	beats.Go(func() {
		h.config.Control.Ledger.Repeat(ctx, "check the budgets of sandboxes", lookInterval, func() error { return h.checkBudgets(ctx) })
	})
	for ctx.Err() == nil {
		if err := h.takeWanted(ctx); err != nil && ctx.Err() == nil {
			h.config.Log.Debug("cannot look for wanted sandboxes", "error", err)
		}
		h.relieve()
		select {
		case <-ctx.Done():
		case <-h.woken:
		case <-time.After(lookInterval):
		}
	}
	h.tasks.Wait()
	stopBeating()
	beats.Wait()
	return nil
}

func (h *Holder) wake() {
	select {
	case h.woken <- struct{}{}:
	default:
	}
}

func (h *Holder) sandboxes() []*Sandbox {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	return slices.Collect(maps.Values(h.held))
}

func (h *Holder) find(queue, id string) (held, left *Sandbox) {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	return h.held[address{queue, id}], h.left[address{queue, id}]
}

// Runs reports whether the sandbox runs here, and so has its jobs seen to.
func (h *Holder) Runs(queue, id string) bool {
	held, _ := h.find(queue, id)
	return held != nil && held.serving()
}

// takeWanted claims sandboxes in their order, up to the first that finds no room, which no smaller one may pass.
func (h *Holder) takeWanted(draining context.Context) error {
	ctx, cancel := context.WithTimeout(draining, queryTimeout)
	defer cancel()
	config := h.config
	queues := slices.DeleteFunc(slices.Clone(config.Queues()), func(queue string) bool { return !h.worker.Accepts(queue) })
	rows, err := config.Store.WantedSandboxes(ctx, queues, config.ID, h.skipped(), listed)
	if err != nil {
		return err
	}
	var full, moved bool
	for _, row := range rows {
		if held, _ := h.find(row.Queue, row.ID); held != nil {
			held.observe(row)
			continue
		}
		if row.Held {
			continue
		}
		offer := config.Offer()
		if row.State != jobs.SandboxQueued && h.worker.SharesAllowlist(row.Queue) {
			offer = offer.Granting(row.Asked)
		}
		if err := plan.CheckSandbox(row.Asked, offer); err != nil {
			h.refuse(ctx, row, err)
			moved = true
			continue
		}
		if full {
			continue
		}
		if !h.affords(ctx, row) {
			moved = true
			continue
		}
		settled, _ := plan.SettleSandbox(row.Asked, offer) // The check has done this too.
		needMB := int(math.Ceil(float64(offer.SandboxMemoryMB(settled)) / config.Overcommit))
		load := h.Load()
		if count := len(h.sandboxes()); count >= config.MaxSandboxes || count > 0 && load.ReservedMB+needMB > load.AllowanceMB {
			h.evictOne((*Sandbox).isFrozen)
			full = true
			continue
		}
		// The fuller a replica is, the later it comes, which spreads the sandboxes.
		time.Sleep(time.Duration(min(load.ReservedMB, load.AllowanceMB)) * 3 * time.Millisecond / time.Duration(max(load.AllowanceMB, 1)))
		asked := time.Now()
		claimed, err := config.Store.ClaimSandbox(context.WithoutCancel(ctx), row, config.ID, config.Lease)
		if errors.Is(err, store.ErrHeld) {
			continue
		} else if err != nil {
			return err
		}
		sandbox := h.newSandbox(draining, claimed, needMB, asked)
		h.change(func() { h.held[sandbox.address()] = sandbox })
		h.tasks.Go(func() { sandbox.run(claimed) })
		moved = true
	}
	if len(rows) == listed && moved {
		h.wake()
	}
	return nil
}

// skip keeps this worker from a sandbox for a while.
func (h *Holder) skip(sandbox address, length time.Duration) {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	h.notBefore[sandbox] = time.Now().Add(length)
}

func (h *Holder) skipped() (names []string) {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	maps.DeleteFunc(h.notBefore, func(_ address, at time.Time) bool { return time.Now().After(at) })
	for sandbox := range h.notBefore {
		names = append(names, sandbox.queue+"/"+sandbox.id)
	}
	return names
}

// refuse ends a new sandbox that no replica would take. One that has run has files to lose, and waits for a replica that would.
func (h *Holder) refuse(ctx context.Context, row store.Sandbox, cause error) {
	h.skip(address{row.Queue, row.ID}, 5*lookInterval)
	if _, notOffered := errors.AsType[*plan.NotOfferedError](cause); row.State != jobs.SandboxQueued || notOffered && h.worker.Elsewhere(ctx, row.Asked) {
		return
	}
	// After an error it is listed again.
	if row, changed, _ := h.config.Store.EndSandbox(ctx, row.Queue, row.ID, row.Epoch, jobs.ReasonInvalidSandbox, cause.Error()); changed {
		h.config.Control.Changed(ctx, row)
	}
}

// change alters what is held, and takes the sandboxes' memory out of the jobs' budget.
func (h *Holder) change(alter func()) {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	alter()
	reserved := 0
	for _, sandbox := range h.held {
		reserved += sandbox.reservedMB
	}
	h.config.Budget.SetAside(reserved)
}

// renew extends all leases in one statement, and learns what has become of the rows.
func (h *Holder) renew(ctx context.Context) error {
	held := h.sandboxes()
	if len(held) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, h.config.Lease)
	defer cancel()
	uses := make([]store.SandboxUse, len(held))
	for i, sandbox := range held {
		uses[i] = sandbox.report()
	}
	asked := time.Now()
	rows, err := h.config.Store.RenewSandboxes(ctx, uses, h.config.Lease)
	if err != nil {
		return err
	}
	found := map[address]store.Sandbox{}
	for _, row := range rows {
		found[address{row.Queue, row.ID}] = row
	}
	for _, sandbox := range held {
		if sandbox.observe(found[sandbox.address()]) {
			sandbox.renewed(asked)
		}
	}
	return nil
}

// relieve pauses the longest idle sandbox while they really use nearly all of the allowance, which only overcommitting lets them.
func (h *Holder) relieve() {
	if load := h.Load(); h.config.Overcommit > 1 && load.Running+load.Paused > 1 && float64(load.UsedMB) > shortShare*float64(load.AllowanceMB) {
		h.evictOne(func(*Sandbox) bool { return true })
	}
}

// evictOne has the longest idle of those that may go paused and removed from this host, unless one is on its way out already.
func (h *Holder) evictOne(may func(*Sandbox) bool) {
	var oldest *Sandbox
	var oldestSince time.Time
	for _, sandbox := range h.sandboxes() {
		if sandbox.evicting.Load() {
			return
		}
		if since, idle := sandbox.idleSince(); idle && may(sandbox) && (oldest == nil || since.Before(oldestSince)) {
			oldest, oldestSince = sandbox, since
		}
	}
	if oldest != nil {
		oldest.evicting.Store(true)
		oldest.signal()
	}
}

// Load is a holder at one moment.
type Load struct {
	// Running includes those that are starting. Paused counts those that lie frozen here.
	Running, Paused int
	// ReservedMB is the sum of their limits over the overcommit factor, and UsedMB what they really take.
	ReservedMB, UsedMB, AllowanceMB int
}

// Load reports the holder's load.
func (h *Holder) Load() Load {
	load := Load{AllowanceMB: cmp.Or(h.config.MemoryMB, h.config.Budget.Usage().LimitMB/2)}
	var usedMB float64
	for _, sandbox := range h.sandboxes() {
		if load.ReservedMB += sandbox.reservedMB; sandbox.isFrozen() {
			load.Paused++
		} else {
			load.Running++
		}
		usedMB += sandbox.usedMB()
	}
	load.UsedMB = int(usedMB)
	return load
}
