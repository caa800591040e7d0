package store

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
)

// SandboxClaim is the right to run a sandbox, for as long as no later epoch exists and it has not ended.
type SandboxClaim struct {
	Queue, ID string
	Epoch     int64
}

// WantedSandboxes lists those of the queues that wait for any worker, or lie frozen at this one.
// Those that have run before come first, and then the queues take turns. It leaves out those that skip names, as queue/id,
// and the queues that have no place left.
func (s *Store) WantedSandboxes(ctx context.Context, queues []string, worker string, skip []string, limit int) ([]Sandbox, error) {
	return s.sandboxes(ctx, `SELECT `+sandboxColumns+` FROM sandpit_sandboxes
		WHERE ended_at IS NULL AND wanted AND queue = ANY ($1) AND (lease_until IS NULL OR worker = $2 AND state = 'paused')
		  AND queue || '/' || id NOT IN (SELECT unnest($4::text[])) AND queue NOT IN (`+fullQueuesSQL+`)
		ORDER BY lease_until IS NULL, state = 'queued', row_number() OVER (PARTITION BY queue ORDER BY created_at), created_at LIMIT $3`, queues, worker, limit, skip)
}

// ClaimedSandbox is all that a worker needs to start a sandbox.
type ClaimedSandbox struct {
	Sandbox
	Request jobs.Sandbox
	// Saved is nil unless it goes on from a pause or a snapshot.
	Saved *SavedSandbox
	// Starts counts this claim, and those before it that did not get it running.
	Starts int
}

// ClaimSandbox takes a wanted sandbox at the epoch that was listed, or returns ErrHeld, as it does if max_sandboxes leaves no place.
func (s *Store) ClaimSandbox(ctx context.Context, listed Sandbox, worker string, lease time.Duration) (claimed ClaimedSandbox, err error) {
	var request []byte
	claimed.Sandbox, err = scanSandbox(s.pool.QueryRow(ctx, `
		UPDATE sandpit_sandboxes SET epoch = epoch + 1, starts = starts + 1, worker = $4, lease_until = now() + $5::interval
		WHERE queue = $1 AND id = $2 AND epoch = $3 AND wanted AND lease_until IS NULL AND (SELECT sandpit_take_sandbox_place($1))
		RETURNING `+sandboxColumns+`, request, saved, starts`, listed.Queue, listed.ID, listed.Epoch, worker, lease), &request, &claimed.Saved, &claimed.Starts)
	if errors.Is(err, ErrNotFound) {
		return claimed, ErrHeld
	} else if err != nil {
		return claimed, err
	}
	return claimed, json.Unmarshal(request, &claimed.Request)
}

func (s *Store) updateClaimed(ctx context.Context, claim SandboxClaim, set string, arguments ...any) (Sandbox, error) {
	row, changed, err := s.updateSandbox(ctx, claim.Queue, claim.ID, set, `epoch = $3`, append([]any{claim.Epoch}, arguments...)...)
	if err == nil && !changed || errors.Is(err, ErrNotFound) {
		err = ErrFenced
	}
	return row, err
}

// StartedSandbox is what a worker has made of a request.
type StartedSandbox struct {
	// Request has every default filled in, and no files.
	Request       jobs.Sandbox
	Kept, Message string
	PausedLife    time.Duration
}

// SandboxRuns records that a claimed sandbox runs, or returns ErrFenced. It gives where in the queue's stream a job may wait for it, or 0.
// It is safe to repeat.
func (s *Store) SandboxRuns(ctx context.Context, claim SandboxClaim, started StartedSandbox) (row Sandbox, waitingSeq uint64, err error) {
	text, description, err := describe(started.Request)
	if err != nil {
		return row, 0, err
	}
	var seq int64
	row, err = scanSandbox(s.pool.QueryRow(ctx, `
		UPDATE sandpit_sandboxes SET state = 'running', reason = '', wanted = false, starts = 0, saved = NULL,
		    request = $4, description = $5, kept = $6, message = $7, paused_life = $8,
		    expires_at = CASE WHEN clock_stopped OR started_at IS NULL THEN now() + ttl ELSE expires_at END,
		    clock_stopped = false, started_at = coalesce(started_at, now())
		WHERE queue = $1 AND id = $2 AND epoch = $3 AND ended_at IS NULL
		RETURNING `+sandboxColumns+`, coalesce(waiting_seq, 0)`,
		claim.Queue, claim.ID, claim.Epoch, text, description, started.Kept, cleanText(started.Message), started.PausedLife), &seq)
	if errors.Is(err, ErrNotFound) {
		err = ErrFenced
	}
	return row, uint64(seq), err
}

// PausedSandbox is a pause that is to be recorded. Its layers must be held already.
type PausedSandbox struct {
	Saved           SavedSandbox
	Reason, Message string
	// StopClock is set unless the pause is for our own reasons. InPlace keeps the claim.
	StopClock, InPlace bool
	// WaitingSeq, unless 0, is of the first job that waits for it, and so makes it wanted.
	WaitingSeq uint64
}

// PauseSandbox records a pause, or returns ErrFenced. It is safe to repeat.
func (s *Store) PauseSandbox(ctx context.Context, claim SandboxClaim, paused PausedSandbox) (Sandbox, error) {
	saved, err := cleanJSON(paused.Saved)
	if err != nil {
		return Sandbox{}, err
	}
	set := `waiting_seq = least(CASE WHEN state = 'paused' THEN waiting_seq END, nullif($8::bigint, 0)), wanted = wanted OR $8 > 0,
		state = 'paused', saved = $4, kept = $5, reason = $6, message = $7`
	if paused.StopClock {
		set += ", " + stopClock
	}
	if !paused.InPlace {
		set += `, lease_until = NULL, memory_mb = 0`
	}
	return s.updateClaimed(ctx, claim, set, saved, paused.Saved.Kept(), paused.Reason, cleanText(paused.Message), int64(paused.WaitingSeq))
}

// ReleaseSandbox gives up the claim on a sandbox that does not run. With refund, the claim does not count as a start.
func (s *Store) ReleaseSandbox(ctx context.Context, claim SandboxClaim, refund bool) (Sandbox, error) {
	return s.updateClaimed(ctx, claim, `starts = greatest(starts - ($4 AND lease_until IS NOT NULL)::integer, 0), lease_until = NULL, memory_mb = 0`, refund)
}

// PruneSandboxHolders ends the holds of a claimed sandbox, except those of the named holders.
func (s *Store) PruneSandboxHolders(ctx context.Context, claim SandboxClaim, keep ...string) error {
	_, err := s.pool.Exec(ctx, `
		DELETE FROM sandpit_layer_holders WHERE queue = $1 AND starts_with(name, 'sandbox/' || $2 || '/') AND name <> ALL ($4)
		AND EXISTS (SELECT FROM sandpit_sandboxes WHERE queue = $1 AND id = $2 AND epoch = $3)`, claim.Queue, claim.ID, claim.Epoch, keep)
	return err
}

// SandboxUse is a holder's report on one sandbox.
type SandboxUse struct {
	SandboxClaim
	CPUMS, MemoryMB, PeakMemoryMB, DiskMB float64
}

// RenewSandboxes extends the leases, and records the use, also of sandboxes that have just ended. It gives the rows whose epoch is still the claim's.
func (s *Store) RenewSandboxes(ctx context.Context, uses []SandboxUse, lease time.Duration) ([]Sandbox, error) {
	list, err := json.Marshal(uses)
	if err != nil {
		return nil, err
	}
	return s.sandboxes(ctx, `
		UPDATE sandpit_sandboxes SET lease_until = CASE WHEN lease_until IS NOT NULL THEN now() + $2::interval END,
		    cpu_ms = greatest(cpu_ms, u."CPUMS"), peak_memory_mb = greatest(peak_memory_mb, u."PeakMemoryMB"), disk_mb = u."DiskMB",
		    memory_mb = CASE WHEN lease_until IS NOT NULL THEN u."MemoryMB" ELSE 0 END
		FROM jsonb_to_recordset($1) AS u("Queue" text, "ID" text, "Epoch" bigint, "CPUMS" float8, "MemoryMB" float8, "PeakMemoryMB" float8, "DiskMB" float8)
		WHERE (queue, id, epoch) = (u."Queue", u."ID", u."Epoch")
		RETURNING `+sandboxColumns, list, lease)
}
