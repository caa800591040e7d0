package store

import (
	"context"
	"time"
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

// SaveQueueSettings adds a queue, or replaces its settings.
func (s *Store) SaveQueueSettings(ctx context.Context, queue QueueSettings) (QueueSettings, error) {
	return oneRow[QueueSettings](ctx, s, `
		INSERT INTO sandpit_queue_settings (queue, weight, egress_allow, max_running, max_sandboxes, cpu_s_per_day, storage_mb)
		VALUES ($1, $2, $3, $4, $5, $6, $7)
		ON CONFLICT (queue) DO UPDATE SET weight = $2, egress_allow = $3, max_running = $4, max_sandboxes = $5, cpu_s_per_day = $6, storage_mb = $7
		RETURNING `+queueSettingsColumns,
		queue.Queue, queue.Weight, queue.EgressAllow, queue.MaxRunning, queue.MaxSandboxes, queue.CPUSPerDay, queue.StorageMB)
}
