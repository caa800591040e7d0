package store

import (
	"context"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
)

// WholeSpan is the Interval of the Trend that sums up the others.
const WholeSpan = -1

// Trend is what finished in one interval.
type Trend struct {
	// Interval counts from 0.
	Interval int
	// Each job is in one of these. Limited ones timed out or ran out of memory; Unrun ones were rejected, cancelled or expired.
	Succeeded, Failed, Limited, Unrun, Errors int64
	// RunMS and QueueMS are the median and the 95th percentile of the jobs that ran to a verdict, or nil.
	RunMS, QueueMS []float64
}

// Jobs is how many finished.
func (t Trend) Jobs() int64 { return t.Succeeded + t.Failed + t.Limited + t.Unrun + t.Errors }

// Trends cuts the time since from into intervals. Those in which nothing finished are left out.
func (s *Store) Trends(ctx context.Context, from time.Time, interval time.Duration) ([]Trend, error) {
	return summary[Trend](ctx, s, `
		SELECT coalesce(number, -1),
		       count(*) FILTER (WHERE status = 'succeeded'), count(*) FILTER (WHERE status = 'failed'),
		       count(*) FILTER (WHERE status IN ('timeout', 'out_of_memory')),
		       count(*) FILTER (WHERE status IN ('rejected', 'cancelled', 'expired')), count(*) FILTER (WHERE status = 'error'),
		       percentile_cont(ARRAY[0.5, 0.95]) WITHIN GROUP (ORDER BY run_ms) FILTER (WHERE ran),
		       percentile_cont(ARRAY[0.5, 0.95]) WITHIN GROUP (ORDER BY queue_ms) FILTER (WHERE ran)
		FROM (SELECT floor(date_part('epoch', finished_at - $1) / $2)::integer AS number, status, run_ms, queue_ms,
		             status IN ('succeeded', 'failed', 'timeout', 'out_of_memory') AS ran
		      FROM job_history WHERE finished_at >= $1) finished
		GROUP BY ROLLUP (number)`, from, interval.Seconds())
}

// LimitHits counts the jobs of a queue and language that hit one limit at one value.
type LimitHits struct {
	Queue, Language string
	Kind            jobs.Kind
	Limit           string
	Value           float64
	// Jobs counts those that hit the limit, and Of all jobs of the queue and language.
	Jobs, Of int64
	// Latest is the id of the last job that hit it.
	Latest string
}

// LimitsHit lists the limits that jobs finished since from have hit, the most often hit first.
func (s *Store) LimitsHit(ctx context.Context, from time.Time, most int) ([]LimitHits, error) {
	return summary[LimitHits](ctx, s, `
		WITH hits AS MATERIALIZED (
		    SELECT queue, language, kind, limit_name, coalesce(limit_value, 0) AS limit_value,
		           count(DISTINCT id) AS jobs, (array_agg(id ORDER BY finished_at DESC))[1] AS latest
		    FROM job_limit_hits WHERE finished_at >= $1 GROUP BY 1, 2, 3, 4, 5
		), totals AS MATERIALIZED (
		    SELECT queue, language, count(*) AS total FROM job_history WHERE finished_at >= $1 GROUP BY 1, 2
		)
		SELECT queue, language, kind, limit_name, limit_value, jobs, total, latest
		FROM hits JOIN totals USING (queue, language) ORDER BY jobs DESC, 1, 2, 3, 4, 5 LIMIT $2`, from, most)
}

// Attempt is a row of the view job_attempts.
type Attempt struct {
	Number                  int
	Worker                  string
	StartedAt, EndedAt      *time.Time
	Status, Reason, Message string
	Counted                 bool
}

// Attempts lists a job's tries in order.
func (s *Store) Attempts(ctx context.Context, queue, id string) ([]Attempt, error) {
	return allRows[Attempt](ctx, s, `
		SELECT attempt, worker, started_at, ended_at, status, reason, message, counted
		FROM job_attempts WHERE queue = $1 AND id = $2 ORDER BY attempt, ended_at`, cleanText(queue), cleanText(id))
}

// Pool sums up the live workers' sandboxes of one kind.
type Pool struct {
	Runtime, Image                   string
	MemoryMB                         int
	CPUs                             float64
	Idle, Reusable, Starting, Target int64
}

// Pools reads the view worker_pools.
func (s *Store) Pools(ctx context.Context) ([]Pool, error) {
	return allRows[Pool](ctx, s, `
		SELECT runtime, image, memory_mb, cpus, sum(idle), sum(reusable), sum(starting), sum(target)
		FROM worker_pools GROUP BY 1, 2, 3, 4 ORDER BY 1, 2, 3, 4`)
}
