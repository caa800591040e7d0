package store

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/jsonstream"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sender"
)

// These errors say why a claim is refused, or no longer holds.
var (
	ErrFinished = errors.New("the job has finished")
	ErrHeld     = errors.New("the job is held by another claim")
	// ErrConflict reports that another job has finished under the id. Until it has, the error is ErrHeld.
	ErrConflict = errors.New("another job has this id")
	ErrFenced   = errors.New("the claim has been lost")
)

// ClaimRequest asks for the sole right to decide a job.
type ClaimRequest struct {
	Queue, ID   string
	Fingerprint []byte
	Seq         uint64
	Submitted   time.Time
	// Body is the job's message, kept so that the job can be shown and run again.
	Body              []byte
	Language, Runtime string
	Labels            map[string]string
	// Sandbox is the live one that the job is for, or empty.
	Sandbox string
	// Sender gives the job its token's name, if it holds.
	Sender sender.Proof

	Worker string
	// Token is random. Repeating a request whose reply was lost gives the same claim.
	Token int64
	Lease time.Duration
	// Attempt is set to run the job, and unset to settle it without running it.
	Attempt bool
	// SpareHolders leaves lapsed leases alone, while their holders may be recovering from an outage.
	SpareHolders bool
	// MaxRunning, unless 0, gives ErrNoPlace while the queue runs that many other jobs, commands in live sandboxes aside.
	MaxRunning int
}

// Claim is the right to decide a job, for as long as no later epoch exists.
type Claim struct {
	Queue, ID string
	Epoch     int64
	// Attempts includes this claim, if it is an attempt.
	Attempts int
	// Tried is set if an earlier claim started the job.
	Tried bool
	// LastFault says why the try before this one gave no result.
	LastFault Fault
}

// Fault is why a try gave no result.
type Fault struct {
	Reason  string `json:"reason"`
	Message string `json:"message"`
}

const claimColumns = `epoch, attempts, past_attempts <> '[]', coalesce(past_attempts -> -1, '{}')`

// A message is the row's own if it has the same content, or is the very one that made the row.
const claimSQL = `
WITH claimed AS (
    INSERT INTO sandpit_jobs AS j (queue, id, fingerprint, message_seq, submitted_at, language, runtime, labels,
                                   worker, claim_token, lease_until, epoch, attempts, status, started_at, sandbox, token)
    SELECT $1::text, $2::text, $3, $4, $5, $6, $7, $8, $9, $10, now() + $11::interval, 1, $12::boolean::integer,
           CASE WHEN $12 THEN 'running' ELSE 'queued' END, CASE WHEN $12 THEN now() END, nullif($15, ''), sandpit_signer($16, $17, $18)
    WHERE CASE WHEN $19::integer = 0 THEN true ELSE sandpit_take_job_place($1, $2, $19, $11, $13) END
    ON CONFLICT (queue, id) DO UPDATE SET
        epoch = j.epoch + 1, attempts = j.attempts + excluded.attempts, status = excluded.status,
        worker = excluded.worker, claim_token = excluded.claim_token, lease_until = excluded.lease_until,
        message_seq = excluded.message_seq, started_at = coalesce(excluded.started_at, j.started_at),
        past_attempts = CASE WHEN j.status <> 'running' THEN j.past_attempts ELSE j.past_attempts || jsonb_build_object(
            'attempt', j.attempts, 'worker', j.worker, 'started_at', j.started_at, 'ended_at', now(), 'counted', true,
            'reason', 'worker_lost', 'message', 'worker ' || j.worker || ' stopped answering') END
    WHERE j.finished_at IS NULL AND j.claim_token <> excluded.claim_token
      AND (j.fingerprint = excluded.fingerprint OR (j.message_seq, j.submitted_at) = (excluded.message_seq, excluded.submitted_at))
      AND (j.lease_until IS NULL
           OR (NOT $13 AND greatest(j.lease_until, pg_postmaster_start_time() + $11::interval) < now()))
    RETURNING ` + claimColumns + `
), body AS (
    INSERT INTO sandpit_job_bodies (queue, id, job) SELECT $1, $2, $14 FROM claimed ON CONFLICT DO NOTHING
)
SELECT * FROM claimed`

// Claim takes a job that is new, handed back, or whose lease has lapsed. Leases use the database's
// clock, and none lapses within a lease of the database's start.
func (s *Store) Claim(ctx context.Context, request ClaimRequest) (Claim, error) {
	labels, err := cleanLabels(request.Labels)
	if err != nil {
		return Claim{}, err
	}
	body := request.Body
	if body == nil {
		body = []byte{}
	}
	claim := Claim{Queue: request.Queue, ID: cleanText(request.ID)}
	err = s.pool.QueryRow(ctx, claimSQL,
		claim.Queue, claim.ID, request.Fingerprint, int64(request.Seq), request.Submitted,
		cleanText(request.Language), cleanText(request.Runtime), labels,
		request.Worker, request.Token, request.Lease, request.Attempt, request.SpareHolders, body, cleanText(request.Sandbox),
		cleanText(request.Sender.TokenID), request.Sender.Scope, request.Sender.Sum, request.MaxRunning,
	).Scan(&claim.Epoch, &claim.Attempts, &claim.Tried, &claim.LastFault)
	if !errors.Is(err, pgx.ErrNoRows) {
		return claim, refused(err)
	}

	var finished, same, ours, held bool
	err = s.pool.QueryRow(ctx, `
		SELECT finished_at IS NOT NULL, fingerprint = $3 OR (message_seq = $4 AND submitted_at = $5),
		       claim_token = $6 AND lease_until IS NOT NULL, coalesce(lease_until >= now(), false), `+claimColumns+`
		FROM sandpit_jobs WHERE queue = $1 AND id = $2`,
		claim.Queue, claim.ID, request.Fingerprint, int64(request.Seq), request.Submitted, request.Token,
	).Scan(&finished, &same, &ours, &held, &claim.Epoch, &claim.Attempts, &claim.Tried, &claim.LastFault)
	switch {
	case request.MaxRunning > 0 && errors.Is(err, pgx.ErrNoRows):
		return Claim{}, ErrNoPlace
	case err != nil:
		return Claim{}, err
	case finished && same:
		return Claim{}, ErrFinished
	case finished:
		return Claim{}, ErrConflict
	case ours:
		return claim, nil
	case request.MaxRunning > 0 && same && !held:
		return Claim{}, ErrNoPlace
	}
	return Claim{}, ErrHeld
}

// Renew extends a claim's lease, or returns ErrFenced.
func (s *Store) Renew(ctx context.Context, claim Claim, lease time.Duration) error {
	tag, err := s.pool.Exec(ctx, `
		UPDATE sandpit_jobs SET lease_until = CASE WHEN lease_until IS NOT NULL THEN now() + $4::interval END
		WHERE queue = $1 AND id = $2 AND epoch = $3`, claim.Queue, claim.ID, claim.Epoch, lease)
	if err == nil && tag.RowsAffected() == 0 {
		return ErrFenced
	}
	return err
}

// Release puts a claimed job back in the queue. A fault with no reason leaves no trace of the try.
// With refund, the try does not count as an attempt. Releasing twice, or a lost claim, does nothing.
func (s *Store) Release(ctx context.Context, claim Claim, fault Fault, refund bool) error {
	_, err := s.pool.Exec(ctx, `
		UPDATE sandpit_jobs SET status = 'queued', lease_until = NULL,
		    attempts = attempts - ($6 AND status = 'running')::integer,
		    started_at = CASE WHEN $4 <> '' OR past_attempts <> '[]' THEN started_at END,
		    past_attempts = CASE WHEN $4 = '' THEN past_attempts ELSE past_attempts || jsonb_build_object(
		        'attempt', attempts, 'worker', worker, 'started_at', started_at, 'ended_at', now(),
		        'counted', NOT $6, 'reason', $4::text, 'message', $5::text) END
		WHERE queue = $1 AND id = $2 AND epoch = $3 AND lease_until IS NOT NULL`,
		claim.Queue, claim.ID, claim.Epoch, cleanText(fault.Reason), cleanText(fault.Message), refund)
	return err
}

const commitSQL = `
WITH committed AS (
    UPDATE sandpit_jobs SET status = $4, reason = $5, message = $6, language = $7, runtime = $8, attempts = $9,
        exit_code = $10, queue_ms = $11, run_ms = $12, cpu_ms = $13, peak_memory_mb = $14, summary = $15,
        workspace_object = nullif($16, ''), workspace_expires_at = $17, tests = nullif($19::integer, 0), tests_passed = $20,
        template = nullif($21, ''), lease_until = NULL, finished_at = coalesce(finished_at, now())
    WHERE queue = $1 AND id = $2 AND epoch = $3
    RETURNING finished_at
), body AS (
    UPDATE sandpit_job_bodies SET result = $18, finished_at = committed.finished_at
    FROM committed WHERE queue = $1 AND id = $2
)
SELECT count(*) FROM committed`

// Commit records the job's one result, or returns ErrFenced. It checks only the epoch, so a result
// survives an outage of any length unless the job was taken over. It is safe to repeat.
func (s *Store) Commit(ctx context.Context, claim Claim, result jobs.Result, workspaceObject string) error {
	whole, size, err := jsonstream.Measure(result, largeBytes)
	if err != nil {
		return errors.Join(ErrRefused, err)
	}
	if size <= largeBytes {
		return refused(commit(ctx, s.pool, claim, result, workspaceObject, whole))
	}
	return refused(pgx.BeginFunc(ctx, s.pool, func(tx pgx.Tx) error {
		if err := commit(ctx, tx, claim, result, workspaceObject, nil); err != nil {
			return err
		}
		return streamResult(ctx, tx, claim, result, size)
	}))
}

// querier is a pool or a transaction.
type querier interface {
	QueryRow(ctx context.Context, sql string, arguments ...any) pgx.Row
}

func commit(ctx context.Context, db querier, claim Claim, result jobs.Result, workspaceObject string, whole []byte) error {
	summary, err := cleanJSON(summarize(result))
	if err != nil {
		return err
	}
	var workspaceExpires *time.Time
	if workspaceObject != "" {
		workspaceExpires = result.Workspace.ExpiresAt
	}
	var committed int
	err = db.QueryRow(ctx, commitSQL, claim.Queue, claim.ID, claim.Epoch,
		string(result.Status), cleanText(result.Reason), cleanText(result.Message), cleanText(result.Language), cleanText(result.Runtime),
		result.Attempts, result.ExitCode, result.QueueMS, result.RunMS, result.CPUMS, result.PeakMemoryMB, summary,
		workspaceObject, workspaceExpires, whole, len(result.Tests), result.TestsPassed, cleanText(result.Template)).Scan(&committed)
	if err == nil && committed == 0 {
		return ErrFenced
	}
	return err
}

func summarize(result jobs.Result) jobs.Result {
	result.Output, result.Artifacts, result.Displays, result.Cell = onlyDropped(result.Output), []jobs.Artifact{}, nil, nil
	result.Steps = slices.Clone(result.Steps)
	for i := range result.Steps {
		result.Steps[i].Output = onlyDropped(result.Steps[i].Output)
	}
	result.Tests = slices.Clone(result.Tests)
	for i := range result.Tests {
		result.Tests[i].Output = onlyDropped(result.Tests[i].Output)
	}
	return result
}

// onlyDropped keeps what shows that the output limit was hit.
func onlyDropped(output jobs.Output) jobs.Output {
	return jobs.Output{StdoutDropped: output.StdoutDropped, StderrDropped: output.StderrDropped}
}
