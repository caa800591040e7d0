package ledger

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
)

// ErrTried reports a job that cannot expire, because it started in time.
var ErrTried = errors.New("the job has been started before")

// ClaimRequest prepares a claim that is no attempt.
func (l *Ledger) ClaimRequest(submission Submission) store.ClaimRequest {
	return store.ClaimRequest{
		Queue: submission.Queue, ID: submission.ID, Fingerprint: submission.Fingerprint,
		Seq: submission.Seq, Submitted: submission.Submitted, Body: submission.Body,
		Language: submission.Job.Language, Runtime: submission.Job.Runtime, Labels: submission.Job.Labels,
		Worker: l.Name, Token: rand.Int64(), Lease: l.lease(),
	}
}

// Settle ends a job without running it, and answers its message, which may then be acked.
// A job that has finished keeps its result. One that somebody holds gives store.ErrHeld.
func (l *Ledger) Settle(ctx context.Context, submission Submission, verdict Verdict) error {
	// Such an id may hold a wildcard, or be too long for an index. It is answered and recorded where that can be done.
	if jobs.CheckID(submission.ID) != nil {
		return l.settleMisnamed(ctx, submission, verdict)
	}
	// Before any claim, which would fence a holder whose lease has lapsed in an outage.
	if verdict.Status == jobs.StatusExpired {
		record, err := l.Store.Summary(ctx, submission.Queue, submission.ID)
		if err != nil && !errors.Is(err, store.ErrNotFound) {
			return err
		}
		if record.Result.Status == jobs.StatusRunning {
			return ErrTried
		}
	}
	claim, err := l.Store.Claim(ctx, l.ClaimRequest(submission))
	if err != nil {
		return l.AnswerRefusal(ctx, submission, err)
	}
	if verdict.Status == jobs.StatusExpired && claim.Tried {
		if err := l.Store.Release(ctx, claim, store.Fault{}, false); err != nil {
			return err
		}
		return ErrTried
	}
	result, err := l.record(ctx, claim, submission, verdict)
	if err != nil {
		return err
	}
	return l.announce(ctx, result, claim.Epoch, submission.Seq)
}

func (l *Ledger) record(ctx context.Context, claim store.Claim, submission Submission, verdict Verdict) (jobs.Result, error) {
	result := submission.Result(verdict)
	result.Worker, result.Attempts = l.Name, claim.Attempts
	if err := l.Store.Commit(ctx, claim, result, ""); err != nil {
		return jobs.Result{}, err
	}
	l.Log.Info("job settled", "queue", result.Queue, "job", result.ID, "status", result.Status, "reason", result.Reason)
	if l.OnSettled != nil {
		l.OnSettled(result)
	}
	return result, nil
}

func (l *Ledger) settleMisnamed(ctx context.Context, submission Submission, verdict Verdict) error {
	claim, err := l.Store.Claim(ctx, l.ClaimRequest(submission))
	if err == nil {
		_, err = l.record(ctx, claim, submission, verdict)
	}
	if err != nil && !errors.Is(err, store.ErrRefused) && !errors.Is(err, store.ErrFinished) && !errors.Is(err, store.ErrConflict) {
		return err
	}
	// A result subject is a little longer than the job's, and one past the server's limit closes the connection.
	const longestAnswered = 1024
	if len(submission.ID) > longestAnswered {
		return nil
	}
	if err := l.Broker.PublishResult(ctx, submission.Result(verdict), submission.Seq); err != nil {
		return l.Broker.Check()
	}
	return nil
}

// AnswerRefusal answers a message whose claim was refused because its id has a result already.
// It returns any other refusal as it is.
func (l *Ledger) AnswerRefusal(ctx context.Context, submission Submission, refusal error) error {
	if !errors.Is(refusal, store.ErrFinished) && !errors.Is(refusal, store.ErrConflict) {
		return refusal
	}
	record, err := l.Store.Record(ctx, submission.Queue, submission.ID)
	if err != nil {
		return err
	}
	if errors.Is(refusal, store.ErrFinished) {
		return l.announce(ctx, record.Result, record.Epoch, submission.Seq)
	}
	if err := l.Broker.PublishResult(ctx, submission.Result(conflict(submission.ID)), submission.Seq); err != nil {
		return err
	}
	// A late reader takes the subject's last message, which must be the result that stands.
	return l.Broker.PublishResult(ctx, record.Result, 0)
}

// conflict is the unrecorded verdict on another job under a known id.
func conflict(id string) Verdict {
	return Verdict{jobs.StatusRejected, jobs.ReasonIDConflict, fmt.Sprintf("id: %q belongs to another job, whose result stands", id)}
}

// announce publishes a committed result in answer to the message seq, and ends the job's live output.
func (l *Ledger) announce(ctx context.Context, result jobs.Result, epoch int64, seq uint64) error {
	if err := l.Broker.PublishResult(ctx, result, seq); err != nil {
		return err
	}
	return l.Broker.PublishFrame(result.Queue, result.ID, EndFrame(result, epoch))
}

// EndFrame is the last frame of a job's live output.
func EndFrame(result jobs.Result, epoch int64) jobs.Frame {
	return jobs.Frame{
		Type: jobs.FrameEnd, Epoch: epoch, Attempt: result.Attempts, Step: max(len(result.Steps)-1, 0), Status: result.Status,
	}
}

// settleQueued ends a job that still lies in its queue, and takes it out.
func (l *Ledger) settleQueued(ctx context.Context, submission Submission, verdict Verdict) error {
	if err := l.Settle(ctx, submission, verdict); err != nil {
		return err
	}
	return l.Broker.Remove(ctx, submission.Message)
}
