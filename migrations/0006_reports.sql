-- +goose Up

-- The view gives the rows that it gave before. It comes first, so that no write waits while it waits for its readers.
CREATE OR REPLACE VIEW job_limit_hits AS
SELECT j.queue, j.id, j.language, j.runtime, j.labels, j.submitted_at, j.finished_at,
       s.number::integer AS step, s.step ->> 'kind' AS kind,
       l.limit_name, (s.step -> 'limits' ->> l.limit_name)::double precision AS limit_value
FROM sandpit_jobs j,
     jsonb_array_elements(nullif(j.summary -> 'steps', 'null')) WITH ORDINALITY AS s (step, number),
-- The last step's output is the job's own.
LATERAL (SELECT CASE WHEN s.number = jsonb_array_length(j.summary -> 'steps') THEN j.summary ELSE s.step END) AS o (output),
     unnest(ARRAY[
         CASE s.step ->> 'reason' WHEN 'time_limit' THEN 'timeout_s' WHEN 'memory_limit' THEN 'memory_mb'
                                  WHEN 'disk_full' THEN 'disk_mb' WHEN 'process_limit' THEN 'pids' END,
         CASE WHEN (o.output ->> 'stdout_dropped')::bigint + (o.output ->> 'stderr_dropped')::bigint > 0 THEN 'output_bytes' END,
         CASE WHEN (s.step ->> 'throttled_ms')::double precision > 1000 THEN 'cpus' END]) AS l (limit_name)
WHERE l.limit_name IS NOT NULL
  AND j.summary @? '$ ? (@.stdout_dropped > 0 || @.stderr_dropped > 0 || exists(@.steps[*] ? (
        @.stdout_dropped > 0 || @.stderr_dropped > 0 || @.throttled_ms > 1000 ||
        @.reason == "time_limit" || @.reason == "memory_limit" || @.reason == "disk_full" || @.reason == "process_limit")))';

-- The indexes hold finished jobs only, so a claim pays for none. Writes wait while they are built;
-- on a long history, an operator can make them beforehand with CREATE INDEX CONCURRENTLY.

-- Each queue, status and language in order of time. The time is an expression so that the planner
-- cannot take sandpit_jobs_submitted in its place, which is ruinous when few jobs match.
CREATE INDEX IF NOT EXISTS sandpit_jobs_groups
    ON sandpit_jobs (queue, status, language, (submitted_at AT TIME ZONE 'UTC'))
    WHERE finished_at IS NOT NULL;

-- Counts the jobs of each queue and language in a span without reading their rows.
CREATE INDEX IF NOT EXISTS sandpit_jobs_totals ON sandpit_jobs (finished_at) INCLUDE (queue, language)
    WHERE finished_at IS NOT NULL;

-- The jobs that hit a limit. The view above repeats this condition to the letter, so that the index serves it.
CREATE INDEX IF NOT EXISTS sandpit_jobs_limited ON sandpit_jobs (finished_at)
    WHERE summary @? '$ ? (@.stdout_dropped > 0 || @.stderr_dropped > 0 || exists(@.steps[*] ? (
        @.stdout_dropped > 0 || @.stderr_dropped > 0 || @.throttled_ms > 1000 ||
        @.reason == "time_limit" || @.reason == "memory_limit" || @.reason == "disk_full" || @.reason == "process_limit")))';
