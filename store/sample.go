package store

import (
	"context"
	"fmt"
	"time"
)

// sampleSQL makes job n finish about n gaps before $3, in waves. All else about a job follows from hashes of n.
const sampleSQL = `
INSERT INTO sandpit_jobs (queue, id, fingerprint, message_seq, epoch, claim_token, attempts, worker, past_attempts, status, reason, message,
                          language, runtime, labels, exit_code, submitted_at, started_at, finished_at, queue_ms, run_ms, cpu_ms, peak_memory_mb, token, summary)
SELECT queue, id, '', n, attempts, n, attempts, worker,
       CASE WHEN attempts = 1 THEN '[]' ELSE jsonb_build_array(jsonb_build_object('attempt', 1, 'worker', 'worker-0', 'counted', true,
           'started_at', started - interval '20 s', 'ended_at', started, 'reason', 'worker_lost', 'message', 'worker worker-0 stopped answering')) END,
       status, reason, message, language, 'docker', labels, exit_code,
       started - wait * interval '1 ms', started, finished, wait, run, run * 0.4, memory, (ARRAY['agent', 'agent', 'agent', 'judge', 'ci', NULL])[size % 6 + 1],
       jsonb_build_object('queue', queue, 'id', id, 'status', status, 'reason', reason, 'message', message, 'labels', labels,
           'language', language, 'runtime', 'docker', 'worker', worker, 'attempts', attempts, 'exit_code', exit_code, 'queue_ms', wait,
           'run_ms', run, 'cpu_ms', run * 0.4, 'peak_memory_mb', memory, 'stdout_dropped', 0, 'stderr_dropped', 0,
           'egress', CASE WHEN n % 50 = 7 THEN '[{"host": "example.com", "port": 443, "allowed": false, "reason": "not_in_job_list",
               "count": 2, "bytes_sent": 0, "bytes_received": 0}]' ELSE '[]' END::jsonb,
           'steps', jsonb_build_array(jsonb_build_object('name', 'run', 'kind', 'run', 'status', status, 'reason', reason, 'exit_code', exit_code,
               'wall_ms', run, 'cpu_ms', run * 0.4, 'throttled_ms', 0, 'peak_memory_mb', memory,
               'limits', '{"timeout_s": 15, "memory_mb": 256, "cpus": 0.5, "pids": 128, "disk_mb": 128, "output_bytes": 1048576}'::jsonb)))
FROM generate_series($1::integer, $2::integer - 1) n,
LATERAL (SELECT hashint4(n) & 1023 AS luck, hashint4(-n) & 1023 AS size) dice,
LATERAL (SELECT CASE WHEN luck < 900 THEN 1 WHEN luck < 990 THEN 2 WHEN luck < 1012 THEN 3 ELSE 4 END AS ending) ending,
LATERAL (SELECT CASE WHEN n % 4 = 3 THEN 'batch' ELSE 'default' END AS queue, 'sample-' || n AS id, 'worker-' || n % 3 AS worker,
                (ARRAY['succeeded', 'failed', 'timeout', 'out_of_memory'])[ending] AS status,
                (ARRAY['', 'exit', 'time_limit', 'memory_limit'])[ending] AS reason,
                (ARRAY['', 'The program exited with code 1.', 'The program ran past its time limit, timeout_s, of 15 s.',
                       'The program needed more than its memory limit, memory_mb, of 256 MB.'])[ending] AS message,
                (ARRAY[0, 1, NULL, NULL])[ending] AS exit_code, (ARRAY['python', 'python', 'python', 'node', 'bash'])[n % 5 + 1] AS language,
                jsonb_build_object('team', 'team-' || n % 7, 'run', 'run-' || n / 500) AS labels, 1 + (n % 200 = 9)::integer AS attempts,
                CASE WHEN ending = 3 THEN 15000 ELSE 20 + 20000 / (size + 8) END AS run,
                CASE WHEN ending = 4 THEN 256 ELSE 9 + size % 60 END AS memory, 2 + 900 / (luck % 256 + 4) AS wait,
                $3::timestamptz - (n + 45 * sin(n / 90.0) + 4 * sin(n / 17.0)) * $4::interval AS finished) job,
LATERAL (SELECT finished - run * interval '1 ms' AS started) start`

// AddSampleHistory makes up the finished jobs sample-<first> to sample-<end - 1>, for the benchmark and
// for tests. Job n finished about n gaps before newest, so more jobs make history longer and no day busier.
// It fails unless history then holds exactly end sample jobs.
func (s *Store) AddSampleHistory(ctx context.Context, first, end int, newest time.Time, gap time.Duration) error {
	if _, err := s.pool.Exec(ctx, sampleSQL, first, end, newest, gap); err != nil {
		return err
	}
	// Autovacuum would have kept up with a history that grew day by day.
	if _, err := s.pool.Exec(ctx, `VACUUM ANALYZE sandpit_jobs`); err != nil {
		return err
	}
	var held int
	if err := s.pool.QueryRow(ctx, `SELECT count(*) FROM sandpit_jobs WHERE id LIKE 'sample-%'`).Scan(&held); err != nil || held == end {
		return err
	}
	return fmt.Errorf("history holds %d sample jobs, not %d; is its retention shorter than %v?", held, end, time.Duration(end)*gap)
}
