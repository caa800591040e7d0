package worker

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/internal/builds"
	"github.com/sandpit-run/sandpit/worker/internal/capacity"
	"github.com/sandpit-run/sandpit/worker/internal/frames"
	"github.com/sandpit-run/sandpit/worker/internal/health"
	"github.com/sandpit-run/sandpit/worker/internal/runner"
	"github.com/sandpit-run/sandpit/worker/ledger"
	"github.com/sandpit-run/sandpit/worker/quotas"
	"github.com/sandpit-run/sandpit/worker/templates"
)

const (
	// queryTimeout bounds one try at a small write to Postgres.
	queryTimeout = 10 * time.Second
	// lookupTimeout leaves time to fetch the largest job or result.
	lookupTimeout = 2 * time.Minute
)

type claimStore interface {
	layerRecords
	templates.Store
	Claim(ctx context.Context, request store.ClaimRequest) (store.Claim, error)
	Renew(ctx context.Context, claim store.Claim, lease time.Duration) error
	Release(ctx context.Context, claim store.Claim, fault store.Fault, refund bool) error
	ChargeCPU(ctx context.Context, queue, id string, cpuMS float64) error
	Check(ctx context.Context) error
}

type jobChannels interface {
	objectStore
	DeleteObject(ctx context.Context, queue, name string) error
	Cancelled(ctx context.Context, queue, id string) (bool, error)
	PublishFrame(queue, id string, frame jobs.Frame) error
	Direct(message broker.Message) *broker.Delivery
}

// services are what all the attempts of one worker share.
type services struct {
	workerID          string
	lease             time.Duration
	workspaceLifetime time.Duration
	hooks             Hooks

	store    claimStore
	broker   jobChannels
	ledger   *ledger.Ledger
	admitter *admitter
	budget   *capacity.Budget
	runner   *runner.Runner
	builds   *builds.Shared
	health   *health.State
	active   *registry
}

// attempt takes one delivery of a job from its pull to its ack or hand-back.
type attempt struct {
	*services
	delivery *broker.Delivery
	// slot is nil for a job that a live sandbox has taken.
	slot *capacity.Slot
	// ticket is nil unless the job needs one of its queue's places.
	ticket  *quotas.Ticket
	cpu     cpuAccount
	log     *slog.Logger
	retrier retrier
	stages  timeline
	// stop ends the program, or the wait to start it. The heartbeat and cancels call it.
	stop context.CancelCauseFunc
	// claim is nil until the job is claimed.
	claim atomic.Pointer[store.Claim]

	job           admitted
	releaseMemory func()
	live          *frames.Writer
	run           *runner.Run
	outcome       ledger.Outcome
}

// shutdown holds three contexts that end one after the other when the worker drains.
type shutdown struct {
	// admitting ends the wait for memory, at once.
	admitting context.Context
	// running ends the program, after the grace period.
	running context.Context
	// writing ends the calls to NATS and Postgres, a little later.
	writing context.Context
}

func newAttempt(shared *services, log *slog.Logger, delivery *broker.Delivery, slot *capacity.Slot) *attempt {
	log = log.With("queue", delivery.Queue, "job", delivery.ID)
	return &attempt{
		services: shared, delivery: delivery, slot: slot, log: log, stages: newTimeline(delivery.Submitted),
		retrier: retrier{health: shared.health, log: log, queue: delivery.Queue}, releaseMemory: func() {},
	}
}

// handle does the work, decides the job's fate, records it, and only then answers NATS.
func (a *attempt) handle(phases shutdown) {
	phases.running, a.stop = context.WithCancelCause(phases.running)
	defer a.stop(nil)
	defer a.active.add(a)()
	stopHeartbeat := a.heartbeat(phases.writing)

	err := a.work(phases)
	happened := events{
		err: err, stopped: context.Cause(phases.running), worker: a.workerID, submission: a.job.Submission,
		deliveries: a.delivery.Count, claim: a.claim.Load(), started: a.run != nil && a.run.Started,
	}
	fate := decide(happened)
	if happened.recordErr = a.record(phases.writing, fate); happened.recordErr != nil {
		fate = decide(happened)
	}

	stopHeartbeat()
	// The sandbox is given back only now, so that removing it and refilling the pool never delay the result.
	a.run.Close()
	a.releaseMemory()
	a.ticket.Done()
	if !a.outcome.Committed.IsZero() {
		a.chargeCPU(phases.writing, a.outcome.Result.CPUMS)
	} else if fate.action != handBack { // A commit that was given up may have gone through.
		a.chargeCPU(phases.writing, 0)
	}

	switch fate.action {
	case finish, answerDuplicate:
		a.health.SetFailure(a.delivery.Queue, nil)
		a.delivery.Ack()
		a.dropContext(phases.writing)
	case retry, handBack:
		if fate.unexpected {
			a.log.Warn("job handed back", "error", fate.cause)
			a.health.SetFailure(a.delivery.Queue, fate.cause)
		}
		a.delivery.HandBack(fate.delay)
	case abandon:
		// Acks go by sequence, not by holder, so any answer from here would affect the new holder's delivery.
		a.log.Warn("another replica has taken the job over")
	}
}

// work admits, claims and runs the job. It returns nil if the program gave a verdict.
func (a *attempt) work(phases shutdown) (err error) {
	if err = a.admitter.admit(phases.writing, a.delivery, &a.job); err != nil {
		return err
	}
	// A pull that fails is a fault of this job's try, and not of the worker, so it counts once the job is claimed.
	imageErr := a.awaitImage(phases)
	if imageErr != nil && !errors.Is(imageErr, errNoImage) {
		return imageErr
	}
	if err := a.reserveMemory(phases); err != nil {
		return err
	}
	a.stages.lap("admit")

	claim, err := a.takeClaim(phases.writing)
	if err != nil {
		return err
	}
	a.stages.lap("claim")
	a.claim.Store(&claim)
	a.outcome = ledger.Outcome{Claim: claim, Seq: a.delivery.Seq, Result: a.blankResult(claim)}
	a.live = frames.NewWriter(jobs.Frame{Epoch: claim.Epoch, Attempt: claim.Attempts}, a.publishFrame)
	if claim.Attempts > maxAttempts(a.job.Job) {
		return errAttemptsUsedUp
	}
	if !claim.Tried && a.job.Overdue() {
		// The deadline passed while the job waited for memory or for Postgres.
		return errExpired
	}
	if imageErr != nil {
		return imageErr
	}
	if a.job.template != nil {
		return a.buildTemplate(phases.running, claim)
	}
	return a.execute(phases.running, claim)
}

// waiting gives the context of a wait before the claim, which a cancel or a drain ends.
func (phases shutdown) waiting() (ctx context.Context, done func()) {
	ctx, cancel := context.WithCancelCause(phases.running)
	stop := context.AfterFunc(phases.admitting, func() { cancel(health.ErrDraining) })
	return ctx, func() { stop(); cancel(nil) }
}

// awaitImage waits for an image that the job has chosen, which may have to be pulled. It holds no memory meanwhile.
func (a *attempt) awaitImage(phases shutdown) error {
	if a.job.request.Environment.Named == "" && a.job.template == nil || a.job.sandbox != nil {
		return nil
	}
	ctx, done := phases.waiting()
	defer done()
	err := a.admitter.planInImage(ctx, &a.job)
	if errors.Is(err, errNoImage) {
		return cmp.Or(a.runner.Health.FindOutage(ctx, a.job.request.Runtime, false), err)
	}
	return err
}

// reserveMemory waits for the most memory that the job can hold. A live sandbox has its own.
func (a *attempt) reserveMemory(phases shutdown) error {
	if a.job.sandbox != nil {
		return context.Cause(phases.running)
	}
	ctx, done := phases.waiting()
	defer done()
	release, err := a.budget.Reserve(ctx, a.job.request.PeakMB())
	if err == nil {
		a.releaseMemory = release
	}
	return err
}

// takeClaim waits out an outage. Every try has the same token, and so gets back a claim whose reply was lost.
func (a *attempt) takeClaim(ctx context.Context) (claim store.Claim, err error) {
	request := a.ledger.ClaimRequest(a.job.Submission)
	request.Attempt, request.Language, request.Runtime = true, a.job.request.Language, a.job.request.Runtime
	request.MaxRunning = a.ticket.MaxRunning()
	err = a.retrier.do(ctx, "claim the job", sqlPatience, func() (err error) {
		ctx, cancel := context.WithTimeout(ctx, queryTimeout)
		defer cancel()
		// After a pause, a worker can be handed the job that it is still running, before it has renewed the lease.
		request.SpareHolders = a.health.Recovering(a.lease) || a.active.claimed(request.Queue, request.ID)
		claim, err = a.store.Claim(ctx, request)
		return err
	}, store.ErrFinished, store.ErrConflict, store.ErrHeld, store.ErrNoPlace)
	a.ticket.Asked(errors.Is(err, store.ErrNoPlace))
	return claim, err
}

// execute fetches the workspace that the job starts from, runs its steps, and stores what they leave.
func (a *attempt) execute(ctx context.Context, claim store.Claim) (err error) {
	objects := objects{store: a.broker, records: a.store, retrier: a.retrier, claim: claim}
	request := a.job.request
	request.Builds = a.builds.For(claim)
	request.OnStart, request.OnOutput, request.OnStage = a.live.Start, a.live.Write, a.stages.lap
	if err := objects.holdBase(ctx, a.job); err != nil {
		return err
	}
	if a.job.origin != "" {
		origin, err := objects.fetchOrigin(ctx, a.job, a.runner.WorkspaceMB)
		a.stages.lap("load")
		if err != nil {
			return err
		}
		defer origin.Close()
		request.Origin, request.OnStart = origin.Section(0), func() { origin.Close(); a.live.Start() }
	}
	if a.job.sandbox != nil {
		a.run, err = a.job.sandbox.Run(ctx, a.job.command, request, &a.outcome.Result)
	} else {
		request.OnExec = a.slot.Begin
		a.meter(&request)
		a.run, err = a.runner.Run(ctx, request, &a.outcome.Result)
	}
	if err != nil {
		return err
	}
	defer a.run.DropFiles()
	if len(request.Artifacts) > 0 || request.KeepWorkspace {
		defer a.stages.lap("collect")
	}
	artifacts, err := a.affordableArtifacts(ctx, &a.outcome.Result)
	if err != nil {
		return err
	}
	if err := objects.storeArtifacts(ctx, artifacts, &a.outcome.Result); err != nil {
		return err
	}
	a.outcome.WorkspaceObject, err = objects.storeWorkspace(ctx, a.run, a.outcome.Result.Workspace, a.workspaceLifetime)
	return err
}

// record writes a fate to Postgres, and publishes the result if it has one.
func (a *attempt) record(ctx context.Context, fate fate) error {
	if fate.counted && fate.fault.Reason != "" {
		a.hooks.Retried(a.delivery.Queue, fate.fault.Reason)
	}
	claim := a.claim.Load()
	switch {
	case fate.action == finish && claim != nil:
		return a.finish(ctx, fate)
	case fate.action == retry:
		a.log.Warn("job handed back", "attempt", claim.Attempts, "counted", fate.counted, "cause", fate.cause)
		a.live.Close()
		return a.retrier.do(ctx, "release the claim", sqlPatience, func() error {
			ctx, cancel := context.WithTimeout(ctx, queryTimeout)
			defer cancel()
			return a.store.Release(ctx, *claim, fate.fault, !fate.counted)
		})
	}
	// The other fates have no claim and no result to lose, so they are tried once. After an error the job is delivered again.
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	switch fate.action {
	case finish:
		return a.ledger.Settle(ctx, a.job.Submission, fate.verdict)
	case answerDuplicate:
		return a.ledger.AnswerDuplicate(ctx, a.job.Submission, fate.cause)
	}
	return nil
}

// finish commits and publishes the result of a claimed job. It holds the result through an outage of any length.
func (a *attempt) finish(ctx context.Context, fate fate) error {
	outcome := &a.outcome
	a.completeResult(fate)
	// Whoever sees the result must find all of the try in the queue's usage.
	a.chargeCPU(ctx, outcome.Result.CPUMS)
	if a.job.Job.Reuse != "" {
		// The scrub can overlap the commit, so the next job finds the sandbox ready.
		a.run.Close()
	}
	patience := func(err error) time.Duration {
		if outcome.Committed.IsZero() {
			return sqlPatience(err)
		}
		// Giving up now costs nothing: whoever gets the job next finds the result, and publishes it.
		return health.CheckInterval
	}
	commitAndPublish := func() error { return a.ledger.Finish(ctx, outcome) }
	err := a.retrier.do(ctx, "record the result", patience, commitAndPublish, store.ErrFenced, store.ErrRefused)
	if outcome.Committed.IsZero() && (errors.Is(err, store.ErrRefused) || store.Permanent(err)) {
		outcome.Result, outcome.WorkspaceObject = a.job.Result(resultRefused(err)), ""
		outcome.Result.Worker, outcome.Result.Attempts = a.workerID, outcome.Claim.Attempts
		err = a.retrier.do(ctx, "record the result", patience, commitAndPublish, store.ErrFenced, store.ErrRefused)
	}
	if outcome.Committed.IsZero() {
		a.live.Discard()
		return err
	}
	a.stages.lapAt("commit", outcome.Committed)
	a.stages.lap("publish")
	result := outcome.Result
	a.live.Close(ledger.EndFrame(result, outcome.Claim.Epoch))
	a.log.Info("job finished", "status", result.Status, "reason", result.Reason, "language", result.Language,
		"attempts", result.Attempts, "warm", result.Warm, "run_ms", result.RunMS)
	a.hooks.Finished(Report{Result: result, TraceParent: a.delivery.TraceParent, Stages: a.stages})
	return err
}

// blankResult holds what is known of the job before anything has run.
func (a *attempt) blankResult(claim store.Claim) jobs.Result {
	request, result := a.job.request, a.job.Result(ledger.Verdict{})
	result.Language, result.Runtime = request.Language, request.Runtime
	result.Template = request.Environment.Template
	result.Worker, result.Attempts = a.workerID, claim.Attempts
	for _, cache := range request.CacheMounts {
		result.Caches[cache.Name] = cache.Version
	}
	if request.KeepWorkspace {
		result.Workspace = &jobs.Workspace{Reason: "the job's sandbox was stopped before the workspace could be saved"}
	}
	return result
}

// completeResult lays the fate over what the run has written.
func (a *attempt) completeResult(fate fate) {
	result := &a.outcome.Result
	if fate.verdict.Status == jobs.StatusError {
		// The output and measurements of a broken try are not the program's. Its connections did happen.
		broken := *result
		*result, a.outcome.WorkspaceObject = a.blankResult(a.outcome.Claim), ""
		result.QueueMS, result.Egress, result.EgressDropped = broken.QueueMS, broken.Egress, broken.EgressDropped
		a.stages = slices.DeleteFunc(a.stages, func(stage Stage) bool { return stage.Name == "exec" })
	}
	if fate.verdict.Status != "" {
		result.Status, result.Reason, result.Message = fate.verdict.Status, fate.verdict.Reason, fate.verdict.Message
	}
	if !fate.counted {
		result.Attempts--
	}
	result.StageMS = a.stages.totals()
}

func (a *attempt) publishFrame(frame jobs.Frame) {
	if err := a.broker.PublishFrame(a.delivery.Queue, a.delivery.ID, frame); err != nil {
		a.log.Debug("live output dropped", "error", err)
	}
}

// heartbeat keeps the delivery and the claim, and stops the job if it is cancelled or taken over.
// The two beats run apart, so that an outage of NATS does not cost the lease in Postgres.
func (a *attempt) heartbeat(ctx context.Context) (stop func()) {
	// A replica that is cut off from Postgres must not keep the job from those that are not.
	var cutOff atomic.Bool
	keepDelivery := func(ctx context.Context) {
		if !cutOff.Load() {
			a.delivery.Keep()
		}
		// The subscription misses a cancel that is sent while the connection is down.
		if cancelled, _ := a.broker.Cancelled(ctx, a.delivery.Queue, a.delivery.ID); cancelled {
			a.stop(errCancelled)
		}
	}
	keepClaim := func(ctx context.Context) {
		var err error
		if claim := a.claim.Load(); claim == nil {
			err = a.store.Check(ctx)
		} else if err = a.store.Renew(ctx, *claim, a.lease); errors.Is(err, store.ErrFenced) {
			a.stop(store.ErrFenced)
		}
		cutOff.Store(err != nil)
	}
	ctx, cancel := context.WithCancel(ctx)
	var group sync.WaitGroup
	group.Go(func() { every(ctx, a.lease/3, keepDelivery) })
	group.Go(func() { every(ctx, a.lease/3, keepClaim) })
	return func() {
		cancel()
		group.Wait()
	}
}

// every calls beat at each interval until ctx ends, and gives it one interval to return.
func every(ctx context.Context, interval time.Duration, beat func(context.Context)) {
	for ticks := time.Tick(interval); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
			beatCtx, cancel := context.WithTimeout(ctx, interval)
			beat(beatCtx)
			cancel()
		}
	}
}
