package store

import (
	"context"

	"github.com/jackc/pgx/v5"
)

// QueueRecords counts what Postgres has of a queue.
type QueueRecords struct {
	RunningJobs   int64 `json:"running_jobs"`
	LiveSandboxes int64 `json:"live_sandboxes" doc:"Queued, running or paused."`
	FinishedJobs  int64 `json:"finished_jobs" doc:"Its history."`
	Snapshots     int64 `json:"snapshots"`
	Templates     int64 `json:"templates"`
	Secrets       int64 `json:"secrets"`
	Tokens        int64 `json:"tokens" doc:"Those that name it, and are still good."`
}

// QueueRecords counts what DeleteQueue would take away.
func (s *Store) QueueRecords(ctx context.Context, queue string) (QueueRecords, error) {
	return oneRow[QueueRecords](ctx, s, `
		SELECT (SELECT count(*) FROM sandpit_jobs WHERE queue = $1 AND finished_at IS NULL AND status = 'running'),
		       (SELECT count(*) FROM sandpit_sandboxes WHERE queue = $1 AND ended_at IS NULL),
		       (SELECT count(*) FROM sandpit_jobs WHERE queue = $1 AND finished_at IS NOT NULL),
		       (SELECT count(*) FROM sandpit_snapshots WHERE queue = $1),
		       (SELECT count(DISTINCT name) FROM sandpit_templates WHERE queue = $1),
		       (SELECT count(*) FROM sandpit_secrets WHERE queue = $1),
		       (SELECT count(*) FROM sandpit_tokens WHERE $1 = ANY (queues) AND revoked_at IS NULL AND coalesce(expires_at > now(), true))`, queue)
}

// closeTokensSQL takes a queue from the tokens that have others, and revokes those that have no other.
const closeTokensSQL = `
UPDATE sandpit_tokens SET revoked_at = CASE WHEN cardinality(queues) = 1 THEN now() END,
    queues = CASE WHEN cardinality(queues) = 1 THEN queues ELSE array_remove(queues, $1) END
WHERE $1 = ANY (queues) AND revoked_at IS NULL`

// BeginRemoval marks a queue as being removed, and closes it to its tokens. It is safe to repeat.
func (s *Store) BeginRemoval(ctx context.Context, queue string) error {
	var batch pgx.Batch // One transaction.
	batch.Queue(`INSERT INTO sandpit_queue_settings (queue, removing) VALUES ($1, true) ON CONFLICT (queue) DO UPDATE SET removing = true`, queue)
	batch.Queue(closeTokensSQL, queue)
	return s.pool.SendBatch(ctx, &batch).Close()
}

// QueueWork is a job that a worker holds, or a live sandbox that has not ended.
type QueueWork struct {
	ID        string
	IsSandbox bool
}

// QueueWork lists all that goes on in a queue.
func (s *Store) QueueWork(ctx context.Context, queue string) ([]QueueWork, error) {
	return allRows[QueueWork](ctx, s, `
		SELECT id, false FROM sandpit_jobs WHERE queue = $1 AND finished_at IS NULL AND lease_until > now()
		UNION ALL SELECT id, true FROM sandpit_sandboxes WHERE queue = $1 AND ended_at IS NULL`, queue)
}

// queueTables have a queue's rows, which others follow by their keys. What holds layers comes before the layers.
var queueTables = []string{
	"sandpit_secrets", "sandpit_sandboxes", "sandpit_snapshots", "sandpit_templates", "sandpit_template_steps", "sandpit_template_names",
	"sandpit_jobs", "sandpit_builds", "sandpit_layer_holders", "sandpit_layers", "sandpit_deadlines", "sandpit_queues",
}

// DeleteQueue deletes the rows of a queue that is being removed, but for its usage, from which operators bill.
// The mark goes last, so that a removal which is cut short can be taken up again.
func (s *Store) DeleteQueue(ctx context.Context, queue string) error {
	// Another removal may have finished first, and a new queue have taken the name.
	const marked = `EXISTS (SELECT FROM sandpit_queue_settings WHERE queue = $1 AND removing)`
	// Batches keep each transaction short, beside the commits of other queues' jobs.
	const batchSize = 2000
	for _, table := range queueTables {
		for more := true; more; {
			tag, err := s.pool.Exec(ctx, `DELETE FROM `+table+` WHERE `+marked+`
				AND ctid = ANY (ARRAY(SELECT ctid FROM `+table+` WHERE queue = $1 LIMIT $2 FOR UPDATE))`, queue, batchSize)
			if err != nil {
				return err
			}
			more = tag.RowsAffected() > 0
		}
	}
	var batch pgx.Batch
	batch.Queue(closeTokensSQL+` AND `+marked, queue)
	batch.Queue(`DELETE FROM sandpit_queue_settings WHERE queue = $1 AND removing`, queue)
	return s.pool.SendBatch(ctx, &batch).Close()
}
