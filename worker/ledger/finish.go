package ledger

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sender"
	"github.com/sandpit-run/sandpit/store"
)

// ErrTried reports a job that cannot expire, because it started in time.
var ErrTried = errors.New("the job has been started before")

type claimStore interface {
	Claim(ctx context.Context, request store.ClaimRequest) (store.Claim, error)
	Release(ctx context.Context, claim store.Claim, fault store.Fault, refund bool) error
	Commit(ctx context.Context, claim store.Claim, result jobs.Result, workspaceObject string) error
}

type publisher interface {
	PublishResult(ctx context.Context, result jobs.Result, answers uint64) error
	PublishFrame(queue, id string, frame jobs.Frame) error
	Check() error
}

// Outcome is a claimed job's result, on its way to Postgres and then to NATS.
type Outcome struct {
	Claim  store.Claim
	Result jobs.Result
	// Seq is the message that the result answers.
	Seq uint64
	// WorkspaceObject names the kept workspace, if there is one.
	WorkspaceObject string
	// Committed is when Postgres took the result, or zero.
	Committed time.Time
}

// Finish commits a result and then publishes it, so nobody ever sees one that could still be lost.
// After an error it may be called again, and goes on from where it stopped.
func (l *Ledger) Finish(ctx context.Context, outcome *Outcome) error {
	if outcome.Committed.IsZero() {
		// The time grows with the result, or a busy host would try a large one for ever.
		const slowestBytesPerSecond = 128 << 10
		commitCtx, cancel := context.WithTimeout(ctx, time.Duration(30+ResultBytes(outcome.Result)/slowestBytesPerSecond)*time.Second)
		defer cancel()
		if err := l.Store.Commit(commitCtx, outcome.Claim, outcome.Result, outcome.WorkspaceObject); err != nil {
			return err
		}
		outcome.Committed = time.Now()
	}
	// A result's subject is a little longer than its job's, and one past the server's limit closes the connection.
	const longestAnswered = 1024
	if len(outcome.Result.ID) > longestAnswered {
		return nil
	}
	return l.Broker.PublishResult(ctx, outcome.Result, outcome.Seq)
}

// ResultBytes returns the bytes of output, displays and inline artifacts in a result.
func ResultBytes(result jobs.Result) int64 {
	outputSize := func(output jobs.Output) int {
		return len(output.Stdout) + len(output.Stderr) + len(output.StdoutBase64) + len(output.StderrBase64)
	}
	size := outputSize(result.Output)
	for _, step := range result.Steps {
		size += outputSize(step.Output)
	}
	for _, test := range result.Tests {
		size += outputSize(test.Output)
	}
	for _, artifact := range result.Artifacts {
		size += len(artifact.Base64)
	}
	for _, display := range result.Displays {
		for _, content := range display {
			size += len(content)
		}
	}
	return int64(size)
}

// EndFrame is the last frame of a job's live output.
func EndFrame(result jobs.Result, epoch int64) jobs.Frame {
	return jobs.Frame{
		Type: jobs.FrameEnd, Epoch: epoch, Attempt: result.Attempts, Step: max(len(result.Steps)-1, 0), Status: result.Status,
	}
}

// ClaimRequest prepares a claim. It costs the job no attempt unless the caller sets Attempt.
func (l *Ledger) ClaimRequest(submission Submission) store.ClaimRequest {
	return store.ClaimRequest{
		Queue: submission.Queue, ID: submission.ID, Fingerprint: submission.Fingerprint,
		Seq: submission.Seq, Submitted: submission.Submitted, Body: submission.Body,
		Language: submission.Job.Language, Runtime: submission.Job.Runtime, Labels: submission.Job.Labels, Sandbox: submission.Job.Sandbox,
		Sender: sender.Read(submission.Signature, sender.Job(submission.Queue, submission.ID)),
		Worker: l.Name, Token: rand.Int64(), Lease: l.lease(),
	}
}

// Settle ends a job without running it, and answers its message, which may then be acked.
// A job that has finished keeps its result. One that somebody holds gives store.ErrHeld.
func (l *Ledger) Settle(ctx context.Context, submission Submission, verdict Verdict) error {
	if jobs.CheckID(submission.ID) != nil {
		return l.settleInvalidID(ctx, submission, verdict)
	}
	// This comes before the claim, which would fence a holder whose lease has lapsed in an outage.
	if verdict.Status == jobs.StatusExpired {
		record, err := l.Store.Summary(ctx, submission.Queue, submission.ID)
		if err != nil && !errors.Is(err, store.ErrNotFound) {
			return err
		}
		if record.UnderWay {
			return ErrTried
		}
	}
	outcome, err := l.claimAndFinish(ctx, submission, verdict)
	if errors.Is(err, store.ErrFinished) || errors.Is(err, store.ErrConflict) {
		return l.AnswerDuplicate(ctx, submission, err)
	}
	if err != nil {
		return err
	}
	return l.Broker.PublishFrame(submission.Queue, submission.ID, EndFrame(outcome.Result, outcome.Claim.Epoch))
}

func (l *Ledger) claimAndFinish(ctx context.Context, submission Submission, verdict Verdict) (Outcome, error) {
	outcome := Outcome{Result: submission.Result(verdict), Seq: submission.Seq}
	claim, err := l.Store.Claim(ctx, l.ClaimRequest(submission))
	if err != nil {
		return outcome, err
	}
	if verdict.Status == jobs.StatusExpired && claim.Tried {
		return outcome, cmp.Or(l.Store.Release(ctx, claim, store.Fault{}, false), ErrTried)
	}
	outcome.Claim, outcome.Result.Worker, outcome.Result.Attempts = claim, l.Name, claim.Attempts
	if err = l.Finish(ctx, &outcome); !outcome.Committed.IsZero() {
		l.Log.Info("job settled", "queue", claim.Queue, "job", claim.ID, "status", verdict.Status, "reason", verdict.Reason)
		if l.OnSettled != nil {
			l.OnSettled(outcome.Result)
		}
	}
	return outcome, err
}

// Record enters the result of a live sandbox's process, which ran without a message. The same again gives store.ErrFinished.
func (l *Ledger) Record(ctx context.Context, submission Submission, result jobs.Result) error {
	request := l.ClaimRequest(submission)
	request.Attempt, result.Worker = true, l.Name
	request.Sender = sender.Read(submission.Signature, sender.Processes(submission.Queue, submission.Job.Sandbox))
	claim, err := l.Store.Claim(ctx, request)
	if err != nil {
		return err
	}
	return l.Finish(ctx, &Outcome{Claim: claim, Result: result})
}

// settleInvalidID records and answers a job as far as that can be done: its id may hold a wildcard, or be too long for an index.
func (l *Ledger) settleInvalidID(ctx context.Context, submission Submission, verdict Verdict) error {
	outcome, err := l.claimAndFinish(ctx, submission, verdict)
	if errors.Is(err, store.ErrRefused) || errors.Is(err, store.ErrFinished) || errors.Is(err, store.ErrConflict) {
		// There is nothing to commit, so only the answer is left.
		outcome.Committed = time.Now()
		err = l.Finish(ctx, &outcome)
	}
	if err != nil && !outcome.Committed.IsZero() {
		// While NATS is up, it is the subject that cannot be published to, and a retry would not help.
		return l.Broker.Check()
	}
	return err
}

// AnswerDuplicate answers a message whose id has a result already. The refusal, of its claim, is
// store.ErrFinished for the same job and store.ErrConflict for another.
func (l *Ledger) AnswerDuplicate(ctx context.Context, submission Submission, refusal error) error {
	record, err := l.Store.RecordWithin(ctx, submission.Queue, submission.ID, math.MaxInt64)
	if err != nil {
		return err
	}
	if errors.Is(refusal, store.ErrFinished) {
		if err := l.Broker.PublishResult(ctx, record.Result, submission.Seq); err != nil {
			return err
		}
		return l.Broker.PublishFrame(submission.Queue, submission.ID, EndFrame(record.Result, record.Epoch))
	}
	conflict := Verdict{jobs.StatusRejected, jobs.ReasonIDConflict, fmt.Sprintf("id: %q belongs to another job, whose result stands", submission.ID)}
	if err := l.Broker.PublishResult(ctx, submission.Result(conflict), submission.Seq); err != nil {
		return err
	}
	// A late reader takes the subject's last message, which must be the result that stands.
	return l.Broker.PublishResult(ctx, record.Result, 0)
}

// SettleQueued ends a job that still lies in its queue, and takes it out.
func (l *Ledger) SettleQueued(ctx context.Context, submission Submission, verdict Verdict) error {
	if err := l.Settle(ctx, submission, verdict); err != nil {
		return err
	}
	return l.Broker.Remove(ctx, submission.Message)
}
