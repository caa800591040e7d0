-- How did the last day go?
SELECT queue, status, count(*) AS jobs
FROM job_history WHERE finished_at > now() - interval '1 day'
GROUP BY queue, status ORDER BY queue, jobs DESC, status;

-- Why do jobs not succeed?
SELECT language, status, reason, count(*) AS jobs, max(id) AS example
FROM job_history WHERE finished_at > now() - interval '1 day' AND status <> 'succeeded'
GROUP BY language, status, reason ORDER BY jobs DESC, language, status, reason LIMIT 20;

-- Which limits are too low?
SELECT queue, language, kind, limit_name, limit_value, count(DISTINCT id) AS jobs
FROM job_limit_hits WHERE finished_at > now() - interval '1 day'
GROUP BY queue, language, kind, limit_name, limit_value ORDER BY jobs DESC, limit_name LIMIT 20;

-- How much time and memory do the steps that succeed need?
SELECT language, kind, count(*) AS steps,
       percentile_disc(0.99) WITHIN GROUP (ORDER BY wall_ms) AS p99_ms,
       percentile_disc(0.99) WITHIN GROUP (ORDER BY peak_memory_mb) AS p99_mb
FROM job_steps WHERE finished_at > now() - interval '1 day' AND status = 'succeeded'
GROUP BY language, kind ORDER BY language, kind;

-- Should I add workers?
SELECT queue, workers, slots, running, backlog, round(backlog_age_s) AS oldest_s, p95_wait_ms
FROM queue_status LEFT JOIN (
    SELECT queue, percentile_disc(0.95) WITHIN GROUP (ORDER BY queue_ms) AS p95_wait_ms
    FROM job_history WHERE finished_at > now() - interval '1 day' AND attempts > 0 GROUP BY queue
) waits USING (queue)
ORDER BY backlog DESC, queue;

-- Which jobs ran longest?
SELECT queue, id, status, run_ms
FROM job_history WHERE finished_at > now() - interval '1 day' AND attempts > 0
ORDER BY run_ms DESC, id LIMIT 5;

-- Who uses the CPU, by the label `team`?
SELECT coalesce(labels ->> 'team', '(none)') AS team, count(*) AS jobs, round(sum(cpu_ms) / 1000) AS cpu_s
FROM job_history WHERE finished_at > now() - interval '1 day'
GROUP BY team ORDER BY cpu_s DESC, team;

-- Which hosts were denied?
SELECT host, port, reason, count(*) AS jobs, sum(count) AS connections
FROM job_egress WHERE finished_at > now() - interval '1 day' AND NOT allowed
GROUP BY host, port, reason ORDER BY jobs DESC, host LIMIT 20;

-- On which workers are tries lost?
SELECT worker, reason, count(*) AS tries
FROM job_attempts WHERE submitted_at > now() - interval '1 day' AND status IN ('interrupted', 'error')
GROUP BY worker, reason ORDER BY tries DESC, worker;

-- Which workers take no jobs, and why?
SELECT worker, host, state, problem
FROM worker_status WHERE seen_at > now() - interval '1 day' AND state NOT IN ('ready', 'stopped')
ORDER BY worker;

-- What has the janitor removed?
SELECT kind, reason, sum(count) AS removed
FROM janitor_actions WHERE at > now() - interval '1 day'
GROUP BY kind, reason ORDER BY removed DESC, kind;

-- How do live sandboxes end?
SELECT queue, reason, count(*) AS sandboxes, round(sum(cpu_ms) / 1000) AS cpu_s, max(peak_memory_mb) AS most_mb
FROM sandbox_history WHERE ended_at > now() - interval '1 day'
GROUP BY queue, reason ORDER BY sandboxes DESC, queue, reason;

-- Which live sandboxes have had no command for an hour?
SELECT queue, id, worker
FROM sandbox_history s WHERE ended_at IS NULL AND state = 'running' AND created_at < now() - interval '1 hour' AND NOT EXISTS (
    SELECT FROM job_history j WHERE j.queue = s.queue AND j.sandbox = s.id AND j.submitted_at > now() - interval '1 hour')
ORDER BY created_at, id LIMIT 20;
