package store

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
)

// janitorLock is "janitor" in ASCII.
const janitorLock = 0x6a616e69746f72

// JanitorAction is something that a janitor removed or settled, and why.
type JanitorAction struct {
	At      time.Time `json:"at"`
	Janitor string    `json:"janitor"`
	// Kind and Reason come from short, fixed lists, and so suit a metric's labels.
	Kind string `json:"kind"`
	// Name is empty where one action stands for a batch of Count rows.
	Name   string `json:"name"`
	Reason string `json:"reason"`
	Detail string `json:"detail"`
	Count  int64  `json:"count"`
}

// JanitorSweep is the last time that a janitor swept one part.
type JanitorSweep struct {
	Janitor string    `json:"janitor"`
	Part    string    `json:"part"`
	SweptAt time.Time `json:"swept_at"`
	Problem string    `json:"problem"`
}

// SaveSweep records that a part has just been swept, along with actions not yet recorded.
// What several janitors removed at the same moment is recorded once.
func (s *Store) SaveSweep(ctx context.Context, sweep JanitorSweep, actions []JanitorAction) error {
	var batch pgx.Batch // One transaction.
	if len(actions) > 0 {
		batch.Queue(`SELECT pg_advisory_xact_lock($1)`, int64(janitorLock))
	}
	for _, a := range actions {
		batch.Queue(`
			INSERT INTO sandpit_janitor_actions (at, janitor, kind, name, reason, detail, count)
			SELECT $1::timestamptz, $2, $3::text, $4::text, $5, $6, $7
			WHERE NOT EXISTS (
			    SELECT FROM sandpit_janitor_actions
			    WHERE name = $4 AND name <> '' AND kind = $3 AND at BETWEEN $1 - interval '1 minute' AND $1 + interval '1 minute')`,
			a.At, cleanText(a.Janitor), a.Kind, cleanText(a.Name), a.Reason, cleanText(a.Detail), a.Count)
	}
	batch.Queue(`
		INSERT INTO sandpit_janitor_sweeps (janitor, part, swept_at, problem) VALUES ($1, $2, now(), $3)
		ON CONFLICT (janitor, part) DO UPDATE SET swept_at = now(), problem = $3`,
		cleanText(sweep.Janitor), sweep.Part, cleanText(sweep.Problem))
	return s.pool.SendBatch(ctx, &batch).Close()
}

// JanitorSweeps lists each janitor's last sweep of each part, newest first.
func (s *Store) JanitorSweeps(ctx context.Context) ([]JanitorSweep, error) {
	return allRows[JanitorSweep](ctx, s, `SELECT janitor, part, swept_at, problem FROM janitor_sweeps ORDER BY swept_at DESC`)
}

// TakeTurn reports true to one caller in each interval.
func (s *Store) TakeTurn(ctx context.Context, part string, interval time.Duration) (bool, error) {
	tag, err := s.pool.Exec(ctx, `
		INSERT INTO sandpit_janitor_turns AS t (part, taken_at) VALUES ($1, now())
		ON CONFLICT (part) DO UPDATE SET taken_at = now() WHERE t.taken_at NOT BETWEEN now() - $2::interval AND now() + $2::interval`, part, interval)
	return tag.RowsAffected() == 1, err
}
