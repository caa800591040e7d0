package store

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sender"
)

// MaxOpenSandboxes bounds a queue's sandboxes that have not ended.
const MaxOpenSandboxes = 10_000

// ErrTooMany reports a queue that has MaxOpenSandboxes, or MaxSnapshots.
var ErrTooMany = errors.New("the queue has too many")

// Sandbox is a live sandbox's row.
type Sandbox struct {
	jobs.SandboxState
	// Asked is its request without env, files, labels and times.
	Asked       jobs.Sandbox
	Fingerprint []byte
	Epoch       int64
	// Held is set while a worker has it, and Wanted while it waits to run.
	Held, Wanted bool
	// Left is the time until ExpiresAt, by the database's clock.
	Left time.Duration
}

// SavedSandbox is what a sandbox goes on from. Files is all of it on any host.
type SavedSandbox struct {
	Files Workspace `json:"files"`
	// Memory is a checkpoint, which lies on Base in a sandbox of that Layout.
	Memory *Layer          `json:"memory,omitempty"`
	Base   Workspace       `json:"base,omitzero"`
	Layout json.RawMessage `json:"layout,omitempty"`
	// Lacks says why there is no checkpoint, if one was tried.
	Lacks string `json:"lacks,omitempty"`
}

// All lists its layers.
func (s SavedSandbox) All() []Layer {
	all := s.Files.All()
	if s.Memory != nil {
		all = append(append(all, s.Base.All()...), *s.Memory)
	}
	return all
}

// Kept is jobs.KeptMemory or jobs.KeptFiles.
func (s SavedSandbox) Kept() string {
	if s.Memory != nil {
		return jobs.KeptMemory
	}
	return jobs.KeptFiles
}

// SandboxHolder gives a new holder of layers, which lapses when the sandbox ends or is pruned.
func SandboxHolder(queue, id string) Holder {
	return Holder{Queue: queue, Name: "sandbox/" + id + "/" + rand.Text()}
}

// These are the janitor's sets for live sandboxes.
var (
	AgingSandboxes      = Aging{"sandpit_sandboxes", "ended_at", "true"}
	AgingSnapshots      = Aging{"sandpit_snapshots", "expires_at", "true"}
	AgingSandboxHolders = Aging{"sandpit_layer_holders", "created_at", `name LIKE 'sandbox/%' AND NOT EXISTS (
		SELECT FROM sandpit_sandboxes s WHERE s.queue = sandpit_layer_holders.queue AND s.id = split_part(name, '/', 2) AND s.ended_at IS NULL)`}
)

const sandboxColumns = `description, description, queue, id, labels, state, reason, ` + sandboxMessageSQL + `, kept,
	CASE WHEN lease_until IS NOT NULL OR ended_at IS NOT NULL THEN worker ELSE '' END,
	extract(epoch FROM ttl)::double precision, on_ttl, created_at, expires_at, ended_at, cpu_ms, memory_mb, peak_memory_mb, disk_mb,
	fingerprint, epoch, lease_until IS NOT NULL, wanted, expires_at - now()`

// scanSandbox reads sandboxColumns, and then more.
func scanSandbox(row pgx.Row, more ...any) (s Sandbox, err error) {
	err = row.Scan(append([]any{&s.Asked, &s.SandboxState, &s.Queue, &s.ID, &s.Labels, &s.State, &s.Reason, &s.Message, &s.Kept, &s.Worker,
		&s.TTLS, &s.OnTTL, &s.CreatedAt, &s.ExpiresAt, &s.EndedAt, &s.CPUMS, &s.MemoryMB, &s.PeakMemoryMB, &s.DiskMB,
		&s.Fingerprint, &s.Epoch, &s.Held, &s.Wanted, &s.Left}, more...)...)
	if s.CreatedAt, s.ExpiresAt = s.CreatedAt.UTC(), s.ExpiresAt.UTC(); s.EndedAt != nil {
		s.EndedAt = new(s.EndedAt.UTC())
	}
	s.Asked.Queue = s.Queue
	return s, notFound(err)
}

func (s *Store) sandboxes(ctx context.Context, query string, arguments ...any) ([]Sandbox, error) {
	rows, err := s.pool.Query(ctx, query, arguments...)
	if err != nil {
		return nil, err
	}
	return pgx.CollectRows(rows, func(row pgx.CollectableRow) (Sandbox, error) { return scanSandbox(row) })
}

// describe encodes a request as the row keeps it, and the part of it that its state shows.
func describe(request jobs.Sandbox) (text, description []byte, err error) {
	if text, err = json.Marshal(request); err != nil {
		return nil, nil, err
	}
	description, err = cleanJSON(jobs.Sandbox{
		Language: request.Language, Template: request.Template, Image: request.Image, From: request.From, Runtime: request.Runtime,
		User: request.User, WritableRoot: request.WritableRoot, Network: request.Network, Secrets: request.Secrets, Limits: request.Limits,
	})
	return text, description, err
}

func seconds(count float64) time.Duration { return time.Duration(count * float64(time.Second)) }

// NewSandbox is a request that is to be recorded.
type NewSandbox struct {
	// Request has its id, queue, TTLS and OnTTL set.
	Request     jobs.Sandbox
	Fingerprint []byte
	// Saved, unless nil, is the snapshot that it starts from. The row holds its layers.
	Saved   *SavedSandbox
	Message string
	// FirstSeq is where in the queue's stream its first job could be.
	FirstSeq uint64
	// Refused, if set, records a request that cannot run as one that has ended for this reason.
	Refused string
	// Sender gives the sandbox its token's name, if it holds.
	Sender sender.Proof
}

// CreateSandbox records a queued sandbox. If the id is taken, it gives that row instead.
func (s *Store) CreateSandbox(ctx context.Context, sandbox NewSandbox) (row Sandbox, created bool, err error) {
	request := sandbox.Request
	text, description, err := describe(request)
	labels, labelsErr := cleanLabels(request.Labels)
	var saved []byte
	if err == nil && sandbox.Saved != nil {
		saved, err = cleanJSON(sandbox.Saved)
	}
	if err = errors.Join(err, labelsErr); err != nil {
		return row, false, err
	}
	secret := make([]byte, 32)
	_, _ = rand.Read(secret) // It never fails.
	insert := func(db querier) (err error) {
		row, err = scanSandbox(db.QueryRow(ctx, `
			INSERT INTO sandpit_sandboxes (queue, id, fingerprint, request, description, labels, secret, ttl, on_ttl, expires_at,
			                               saved, message, waiting_seq, state, reason, wanted, ended_at, token)
			SELECT $1::text, $2, $3, $4, $5, $6, $7, $8::interval, $9, now() + $8::interval, $10, $11, $12,
			       CASE WHEN $13::text <> '' THEN 'ended' ELSE 'queued' END, $13, $13 = '', CASE WHEN $13 <> '' THEN now() END,
			       sandpit_signer($15, $16, $17)
			WHERE $13 <> '' OR (SELECT count(*) FROM sandpit_sandboxes WHERE queue = $1 AND ended_at IS NULL) < $14
			ON CONFLICT DO NOTHING RETURNING `+sandboxColumns,
			request.Queue, request.ID, sandbox.Fingerprint, text, description, labels, secret, seconds(request.TTLS), request.OnTTL,
			saved, cleanText(sandbox.Message), int64(sandbox.FirstSeq), sandbox.Refused, MaxOpenSandboxes,
			cleanText(sandbox.Sender.TokenID), sandbox.Sender.Scope, sandbox.Sender.Sum))
		return err
	}
	if sandbox.Saved == nil {
		err = insert(s.pool)
	} else {
		err = pgx.BeginFunc(ctx, s.pool, func(tx pgx.Tx) error {
			if err := insert(tx); err != nil {
				return err
			}
			return holdLayers(ctx, tx, SandboxHolder(request.Queue, request.ID), sandbox.Saved.All())
		})
	}
	if !errors.Is(err, ErrNotFound) {
		return row, err == nil, err
	}
	if row, err = s.Sandbox(ctx, request.Queue, request.ID); errors.Is(err, ErrNotFound) {
		err = ErrTooMany
	}
	return row, false, err
}

// Sandbox reads one row, or returns ErrNotFound.
func (s *Store) Sandbox(ctx context.Context, queue, id string) (Sandbox, error) {
	return scanSandbox(s.pool.QueryRow(ctx, `SELECT `+sandboxColumns+` FROM sandpit_sandboxes WHERE queue = $1 AND id = $2`, cleanText(queue), cleanText(id)))
}

// SandboxSecret gives the random bytes that were made with a sandbox, or ErrNotFound.
func (s *Store) SandboxSecret(ctx context.Context, queue, id string) (secret []byte, err error) {
	err = s.pool.QueryRow(ctx, `SELECT secret FROM sandpit_sandboxes WHERE queue = $1 AND id = $2`, cleanText(queue), cleanText(id)).Scan(&secret)
	return secret, notFound(err)
}

// Sandboxes lists a queue's, newest first, from after the one with that time and id. Empty states and a zero time allow all.
func (s *Store) Sandboxes(ctx context.Context, queue string, states []string, labels map[string]string, before time.Time, beforeID string, limit int) ([]Sandbox, error) {
	wanted, err := cleanLabels(labels)
	if err != nil {
		return nil, err
	}
	if before.IsZero() {
		before = time.Now().AddDate(100, 0, 0)
	}
	// Most rows have ended, and this lets the index of the others serve.
	open := ""
	if len(states) > 0 && !slices.Contains(states, jobs.SandboxEnded) {
		open = " AND ended_at IS NULL"
	}
	return s.sandboxes(ctx, `SELECT `+sandboxColumns+` FROM sandpit_sandboxes
		WHERE queue = $1 AND (cardinality($2::text[]) = 0 OR state = ANY ($2)) AND labels @> $3 AND (created_at, id) < ($4, $5)`+open+`
		ORDER BY created_at DESC, id DESC LIMIT $6`, cleanText(queue), cleanAll(states), wanted, before, cleanText(beforeID), limit)
}

// QueuesWithSandboxes lists those with a sandbox that has not ended.
func (s *Store) QueuesWithSandboxes(ctx context.Context) ([]string, error) {
	rows, err := s.pool.Query(ctx, `SELECT DISTINCT queue FROM sandpit_sandboxes WHERE ended_at IS NULL`)
	if err != nil {
		return nil, err
	}
	return pgx.CollectRows(rows, pgx.RowTo[string])
}

// updateSandbox changes a row that has not ended, and gives it as it then is. Its own arguments start at $3.
func (s *Store) updateSandbox(ctx context.Context, queue, id, set, where string, arguments ...any) (row Sandbox, changed bool, err error) {
	row, err = scanSandbox(s.pool.QueryRow(ctx, `UPDATE sandpit_sandboxes SET `+set+`
		WHERE queue = $1 AND id = $2 AND ended_at IS NULL AND `+where+` RETURNING `+sandboxColumns, append([]any{cleanText(queue), cleanText(id)}, arguments...)...))
	if !errors.Is(err, ErrNotFound) {
		return row, err == nil, err
	}
	row, err = s.Sandbox(ctx, queue, id)
	return row, false, err
}

// WantSandbox asks for a queued or paused sandbox to run. A seq other than 0 is of a job that waits for it.
func (s *Store) WantSandbox(ctx context.Context, queue, id string, seq uint64) (Sandbox, error) {
	row, _, err := s.updateSandbox(ctx, queue, id, `wanted = true, waiting_seq = least(waiting_seq, nullif($3::bigint, 0))`,
		`state <> 'running' AND (NOT wanted OR $3 > 0 AND $3 < coalesce(waiting_seq, $3 + 1))`, int64(seq))
	return row, err
}

// ExtendSandbox sets a sandbox's life from now. One whose clock is stopped gets it when it is resumed.
func (s *Store) ExtendSandbox(ctx context.Context, queue, id string, ttlS float64) (Sandbox, error) {
	row, _, err := s.updateSandbox(ctx, queue, id,
		`ttl = $3, expires_at = CASE WHEN clock_stopped THEN greatest(expires_at, now() + $3::interval) ELSE now() + $3::interval END`, "true", seconds(ttlS))
	return row, err
}

// PauseAgain stops the clock of a sandbox that is paused already, perhaps for our own reasons. With filesOnly it drops its stored memory.
func (s *Store) PauseAgain(ctx context.Context, queue, id string, filesOnly bool) (Sandbox, error) {
	set, where := stopClock+`, reason = CASE WHEN clock_stopped THEN reason ELSE 'paused' END`, `NOT clock_stopped`
	if filesOnly {
		set, where = set+`, kept = 'files', saved = jsonb_build_object('files', saved -> 'files')`, `lease_until IS NULL`
	}
	row, _, err := s.updateSandbox(ctx, queue, id, set, `state = 'paused' AND `+where)
	return row, err
}

const (
	stopClock  = `clock_stopped = true, expires_at = now() + paused_life`
	endSandbox = `state = 'ended', ended_at = now(), wanted = false, lease_until = NULL, request = NULL, saved = NULL, memory_mb = 0`
)

// EndSandbox ends a sandbox, unless it has ended. An epoch other than -1 must be the row's.
func (s *Store) EndSandbox(ctx context.Context, queue, id string, epoch int64, reason, message string) (row Sandbox, changed bool, err error) {
	return s.updateSandbox(ctx, queue, id, endSandbox+`, reason = $4, message = $5`, `$3::bigint IN (-1, epoch)`, epoch, reason, cleanText(message))
}

// SandboxSweep says what SweepSandboxes may do.
type SandboxSweep struct {
	Lease time.Duration
	// SpareHolders leaves lapsed leases alone, while their holders may be recovering from an outage.
	SpareHolders bool
	DryRun       bool
}

// SweepSandboxes ends the sandboxes whose worker is lost, and ends or pauses those past their time. It gives the rows that it has changed.
// Only its holder can pause one that runs.
func (s *Store) SweepSandboxes(ctx context.Context, sweep SandboxSweep) (changed []Sandbox, err error) {
	const (
		lapsed  = `NOT $2 AND greatest(lease_until, pg_postmaster_start_time() + $1::interval) < now() AND lease_until IS NOT NULL`
		unheld  = `state = 'running' AND lease_until IS NULL`
		overdue = `expires_at < now() AND NOT (wanted AND lease_until IS NOT NULL)`
	)
	var due bool
	err = s.pool.QueryRow(ctx, `SELECT EXISTS (SELECT FROM sandpit_sandboxes WHERE ended_at IS NULL AND (`+lapsed+` OR `+unheld+` OR `+overdue+`))`,
		sweep.Lease, sweep.SpareHolders).Scan(&due)
	if err != nil || !due {
		return nil, err
	}
	tx, err := s.pool.Begin(ctx)
	if err != nil {
		return nil, err
	}
	defer tx.Rollback(ctx)
	for _, rule := range []struct {
		set, where string
		arguments  []any
	}{
		{endSandbox + `, reason = 'worker_lost', message = 'worker ' || worker || ' stopped answering'`, `state = 'running' AND (` + lapsed + ` OR ` + unheld + `)`, []any{sweep.Lease, sweep.SpareHolders}},
		// One that was starting, or frozen in place, goes on from what is stored.
		{`lease_until = NULL, epoch = epoch + 1`, lapsed, []any{sweep.Lease, sweep.SpareHolders}},
		{endSandbox + `, reason = 'expired', message = ''`, overdue + ` AND (on_ttl = 'end' OR clock_stopped OR state = 'queued')`, nil},
		{stopClock + `, reason = 'expired'`, overdue + ` AND state = 'paused'`, nil},
	} {
		rows, err := tx.Query(ctx, `UPDATE sandpit_sandboxes SET `+rule.set+` WHERE (queue, id) IN (
			SELECT queue, id FROM sandpit_sandboxes WHERE ended_at IS NULL AND `+rule.where+` FOR UPDATE SKIP LOCKED) RETURNING `+sandboxColumns, rule.arguments...)
		if err != nil {
			return nil, err
		}
		if changed, err = pgx.AppendRows(changed, rows, func(row pgx.CollectableRow) (Sandbox, error) { return scanSandbox(row) }); err != nil {
			return nil, err
		}
	}
	if sweep.DryRun {
		return changed, nil
	}
	return changed, tx.Commit(ctx)
}

// JobAddress names a job.
type JobAddress struct{ Queue, ID string }

// StrandedCommands lists unfinished jobs that nobody holds, and whose sandbox has ended.
func (s *Store) StrandedCommands(ctx context.Context, limit int) ([]JobAddress, error) {
	return allRows[JobAddress](ctx, s, `
		SELECT j.queue, j.id FROM sandpit_jobs j JOIN sandpit_sandboxes s ON (s.queue, s.id) = (j.queue, j.sandbox)
		WHERE j.finished_at IS NULL AND (j.lease_until IS NULL OR j.lease_until < now()) AND s.ended_at IS NOT NULL LIMIT $1`, limit)
}
