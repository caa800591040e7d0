package store

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
)

// The states of a Worker.
const (
	WorkerReady    = "ready"
	WorkerWaiting  = "waiting"
	WorkerDraining = "draining"
	WorkerStopped  = "stopped"
)

// WorkerPresence is how long a silent replica still counts. The views have the same figure.
const WorkerPresence = 30 * time.Second

// Worker is what a replica says of itself.
type Worker struct {
	ID      string   `json:"id"`
	Host    string   `json:"host"`
	Version string   `json:"version"`
	Queues  []string `json:"queues"`
	Slots   int      `json:"slots"`
	Busy    int      `json:"busy"`
	State   string   `json:"state"`
	// Problem is what a waiting worker waits for.
	Problem    string `json:"problem"`
	MemoryMB   int    `json:"memory_mb"`
	BorrowedMB int    `json:"borrowed_mb"`
	// Offer is a plan.Offer, and Pools a list of pool.Stat.
	Offer     json.RawMessage `json:"-"`
	Pools     json.RawMessage `json:"pools"`
	StartedAt time.Time       `json:"started_at"`
	SeenAt    time.Time       `json:"seen_at"`
}

// Neighbours are the other live replicas on a host.
type Neighbours struct{ Count, BorrowedMB int }

// CheckIn records that a worker lives, and tells it who shares its host. It fails when Ready does,
// and then records a ready worker as waiting, if it can.
func (s *Store) CheckIn(ctx context.Context, worker Worker) (neighbours Neighbours, err error) {
	unready := s.Ready(ctx)
	if unready != nil && worker.State == WorkerReady {
		worker.State, worker.Problem = WorkerWaiting, "Postgres cannot record jobs: "+unready.Error()
	}
	err = s.pool.QueryRow(ctx, `
		WITH saved AS (
		    INSERT INTO sandpit_workers (id, host, version, queues, slots, busy, state, problem, memory_mb, offer, pools)
		    VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)
		    ON CONFLICT (id) DO UPDATE SET host = $2, version = $3, queues = $4, slots = $5, busy = $6, state = $7,
		        problem = $8, memory_mb = $9, offer = $10, pools = $11, seen_at = now(),
		        borrowed_mb = least(sandpit_workers.borrowed_mb, $12)
		)
		SELECT count(*), coalesce(sum(borrowed_mb), 0) FROM sandpit_workers
		WHERE host = $2 AND id <> $1 AND state <> 'stopped' AND seen_at > now() - $13::interval`,
		worker.ID, worker.Host, worker.Version, worker.Queues, worker.Slots, worker.Busy, worker.State,
		cleanText(worker.Problem), worker.MemoryMB, worker.Offer, worker.Pools, worker.BorrowedMB, WorkerPresence,
	).Scan(&neighbours.Count, &neighbours.BorrowedMB)
	return neighbours, cmp.Or(unready, err)
}

// Borrow lets one replica of a host at a time go beyond its share of memory. It reports whether
// this one now may. The loan ends at a CheckIn with no BorrowedMB, or when the replica goes silent.
func (s *Store) Borrow(ctx context.Context, worker, host string, memoryMB int) (bool, error) {
	_, err := s.pool.Exec(ctx, `
		UPDATE sandpit_workers SET borrowed_mb = 0
		WHERE host = $1 AND borrowed_mb > 0 AND seen_at < now() - $2::interval`, host, WorkerPresence)
	if err != nil {
		return false, err
	}
	tag, err := s.pool.Exec(ctx, `UPDATE sandpit_workers SET borrowed_mb = $2, seen_at = now() WHERE id = $1`, worker, memoryMB)
	if refusal := (*pgconn.PgError)(nil); errors.As(err, &refusal) && refusal.Code == uniqueViolation {
		return false, nil
	}
	return tag.RowsAffected() == 1, err
}

// Workers lists the replicas seen in the last 30 seconds. Those that stopped in that time are
// among them, so that a restart does not get the jobs that only they can run rejected.
func (s *Store) Workers(ctx context.Context) ([]Worker, error) {
	return s.WorkersSeen(ctx, WorkerPresence)
}

// WorkersSeen lists the replicas seen within the given time.
func (s *Store) WorkersSeen(ctx context.Context, within time.Duration) ([]Worker, error) {
	return allRows[Worker](ctx, s, `
		SELECT id, host, version, queues, slots, busy, state, problem, memory_mb, borrowed_mb, offer, pools, started_at, seen_at
		FROM sandpit_workers WHERE seen_at > now() - $1::interval ORDER BY id`, within)
}
