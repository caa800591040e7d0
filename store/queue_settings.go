package store

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
)

// QueueSettings is a queue of the deployment. A zero field sets nothing.
type QueueSettings struct {
	Queue  string `json:"queue"`
	Weight int    `json:"weight"`
	// EgressAllow is nil to leave the allowlist to each worker's own settings. An empty list allows nothing.
	EgressAllow  []string `json:"egress_allow"`
	MaxRunning   int      `json:"max_running"`
	MaxSandboxes int      `json:"max_sandboxes"`
	CPUSPerDay   int64    `json:"cpu_s_per_day"`
	StorageMB    int64    `json:"storage_mb"`
	// Removing is set while the queue's streams and records are being deleted.
	Removing  bool      `json:"removing"`
	CreatedAt time.Time `json:"created_at"`
}

const queueSettingsColumns = `queue, weight, egress_allow, max_running, max_sandboxes, cpu_s_per_day, storage_mb, removing, created_at`

// QueueSettings lists every queue, sorted.
func (s *Store) QueueSettings(ctx context.Context) ([]QueueSettings, error) {
	return allRows[QueueSettings](ctx, s, `SELECT `+queueSettingsColumns+` FROM sandpit_queue_settings ORDER BY queue COLLATE "C"`)
}

// QueueSettingsVersion gives a number that changes whenever QueueSettings would.
func (s *Store) QueueSettingsVersion(ctx context.Context) (version int64, err error) {
	err = s.pool.QueryRow(ctx, `SELECT version FROM sandpit_queue_settings_version`).Scan(&version)
	return version, err
}

// RegisterQueues adds those of the queues that are not there yet, with no settings.
func (s *Store) RegisterQueues(ctx context.Context, queues []string) error {
	_, err := s.pool.Exec(ctx, `INSERT INTO sandpit_queue_settings (queue) SELECT unnest($1::text[]) ORDER BY 1 ON CONFLICT DO NOTHING`, cleanAll(queues))
	return err
}

const saveQueueSQL = `
INSERT INTO sandpit_queue_settings (queue, weight, egress_allow, max_running, max_sandboxes, cpu_s_per_day, storage_mb)
VALUES ($1, $2, $3, $4, $5, $6, $7)
ON CONFLICT (queue) DO UPDATE SET weight = $2, egress_allow = $3, max_running = $4, max_sandboxes = $5, cpu_s_per_day = $6, storage_mb = $7`

// SaveQueueSettings adds a queue, or replaces its settings.
func (s *Store) SaveQueueSettings(ctx context.Context, queue QueueSettings) (QueueSettings, error) {
	return oneRow[QueueSettings](ctx, s, saveQueueSQL+` RETURNING `+queueSettingsColumns,
		queue.Queue, queue.Weight, queue.EgressAllow, queue.MaxRunning, queue.MaxSandboxes, queue.CPUSPerDay, queue.StorageMB)
}

// QueueSettingsOf reads one queue, or returns ErrNotFound.
func (s *Store) QueueSettingsOf(ctx context.Context, queue string) (QueueSettings, error) {
	return oneRow[QueueSettings](ctx, s, `SELECT `+queueSettingsColumns+` FROM sandpit_queue_settings WHERE queue = $1`, queue)
}

// ChangeQueueSettings has change alter a queue's settings, while no one else can. A queue that is not there is added. An error of change's undoes all.
func (s *Store) ChangeQueueSettings(ctx context.Context, queue string, change func(*QueueSettings) error) error {
	return pgx.BeginFunc(ctx, s.pool, func(tx pgx.Tx) error {
		rows, err := collect[QueueSettings](tx.Query(ctx, `
			INSERT INTO sandpit_queue_settings (queue) VALUES ($1) ON CONFLICT (queue) DO UPDATE SET queue = $1 RETURNING `+queueSettingsColumns, queue))
		if err != nil {
			return err
		}
		q := &rows[0]
		if err := change(q); err != nil {
			return err
		}
		_, err = tx.Exec(ctx, saveQueueSQL, queue, q.Weight, q.EgressAllow, q.MaxRunning, q.MaxSandboxes, q.CPUSPerDay, q.StorageMB)
		return err
	})
}

// UnknownQueues gives those of the names that are no queue, or one that is being removed. A queue of the first release has only been observed.
func (s *Store) UnknownQueues(ctx context.Context, names []string) ([]string, error) {
	rows, err := s.pool.Query(ctx, `
		SELECT DISTINCT queue FROM unnest($1::text[]) AS queue
		LEFT JOIN sandpit_queue_settings s USING (queue) LEFT JOIN sandpit_queues q USING (queue)
		WHERE coalesce(s.removing, q.observed_at IS NULL) ORDER BY 1`, cleanAll(names))
	if err != nil {
		return nil, err
	}
	return pgx.CollectRows(rows, pgx.RowTo[string])
}
