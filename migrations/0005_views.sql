-- +goose Up

-- Finds the rare bad ends in a long history. A job that succeeds is never in it, and pays nothing.
CREATE INDEX sandpit_jobs_unsuccessful ON sandpit_jobs (status, submitted_at)
    WHERE status NOT IN ('queued', 'running', 'succeeded');

CREATE VIEW job_steps AS
SELECT j.queue, j.id, j.language, j.runtime, j.labels, j.submitted_at, j.finished_at,
       s.number::integer AS step,
       s.step ->> 'name' AS name,
       s.step ->> 'kind' AS kind,
       s.step ->> 'status' AS status,
       coalesce(s.step ->> 'reason', '') AS reason,
       (s.step ->> 'exit_code')::integer AS exit_code,
       s.step ->> 'signal' AS signal,
       (s.step ->> 'wall_ms')::double precision AS wall_ms,
       (s.step ->> 'cpu_ms')::double precision AS cpu_ms,
       (s.step ->> 'throttled_ms')::double precision AS throttled_ms,
       (s.step ->> 'peak_memory_mb')::double precision AS peak_memory_mb,
       -- The last step's output is the job's own.
       CASE WHEN s.number = jsonb_array_length(j.summary -> 'steps')
            THEN (j.summary ->> 'stdout_dropped')::bigint + (j.summary ->> 'stderr_dropped')::bigint
            ELSE (s.step ->> 'stdout_dropped')::bigint + (s.step ->> 'stderr_dropped')::bigint END AS dropped_bytes,
       (s.step #>> '{limits,timeout_s}')::double precision AS timeout_s,
       (s.step #>> '{limits,memory_mb}')::integer AS memory_mb,
       (s.step #>> '{limits,cpus}')::double precision AS cpus,
       (s.step #>> '{limits,pids}')::integer AS pids,
       (s.step #>> '{limits,disk_mb}')::integer AS disk_mb,
       (s.step #>> '{limits,output_bytes}')::integer AS output_bytes
FROM sandpit_jobs j,
     jsonb_array_elements(nullif(j.summary -> 'steps', 'null')) WITH ORDINALITY AS s (step, number);

CREATE VIEW job_limit_hits AS
SELECT s.queue, s.id, s.language, s.runtime, s.labels, s.submitted_at, s.finished_at, s.step, s.kind,
       l.limit_name, l.limit_value
FROM job_steps s,
LATERAL (VALUES ('timeout_s', s.timeout_s, s.reason = 'time_limit'),
                ('memory_mb', s.memory_mb, s.reason = 'memory_limit'),
                ('disk_mb', s.disk_mb, s.reason = 'disk_full'),
                ('pids', s.pids, s.reason = 'process_limit'),
                ('output_bytes', s.output_bytes, s.dropped_bytes > 0),
                ('cpus', s.cpus, s.throttled_ms > 1000)) AS l (limit_name, limit_value, hit)
WHERE l.hit;

CREATE VIEW job_attempts AS
SELECT j.queue, j.id, j.submitted_at, j.finished_at,
       a.attempt, a.worker, a.started_at, a.ended_at, 'interrupted' AS status, a.reason, a.message, a.counted
FROM sandpit_jobs j,
     jsonb_to_recordset(j.past_attempts) AS a (attempt integer, worker text, started_at timestamptz, ended_at timestamptz,
                                               reason text, message text, counted boolean)
UNION ALL
-- The try that runs, or that gave the result. A job settled between tries has none: all its attempts are past.
SELECT queue, id, submitted_at, finished_at, attempts, worker, started_at, finished_at, status, reason, message, true
FROM sandpit_jobs
WHERE attempts > jsonb_array_length(jsonb_path_query_array(past_attempts, '$[*] ? (@.counted == true)'));

CREATE VIEW job_egress AS
SELECT j.queue, j.id, j.labels, j.submitted_at, j.finished_at,
       e.host, e.port, e.allowed, e.reason, e.count, e.bytes_sent, e.bytes_received
FROM sandpit_jobs j,
     jsonb_to_recordset(nullif(j.summary -> 'egress', 'null'))
         AS e (host text, port integer, allowed boolean, reason text, count integer, bytes_sent bigint, bytes_received bigint);

CREATE VIEW worker_status AS
SELECT id AS worker, host, version, queues,
       CASE WHEN state <> 'stopped' AND seen_at <= now() - interval '30 seconds' THEN 'lost' ELSE state END AS state,
       problem, slots, busy, memory_mb, started_at, seen_at
FROM sandpit_workers;

CREATE VIEW worker_pools AS
SELECT w.id AS worker, p."Runtime" AS runtime, p."Image" AS image,
       (p."Size" ->> 'MemoryMB')::integer AS memory_mb, (p."Size" ->> 'CPUs')::double precision AS cpus,
       p."Idle" AS idle, p."Reusable" AS reusable, p."Starting" AS starting, p."Target" AS target
FROM sandpit_workers w,
     jsonb_to_recordset(w.pools)
         AS p ("Runtime" text, "Image" text, "Size" jsonb, "Idle" integer, "Reusable" integer, "Starting" integer, "Target" integer)
WHERE w.state <> 'stopped' AND w.seen_at > now() - interval '30 seconds';

-- +goose StatementBegin
-- It runs with its caller's rights, so only the views' owner can grant anything through it.
CREATE PROCEDURE sandpit_grant_views(reader name) LANGUAGE plpgsql AS $$
BEGIN
    IF NOT has_schema_privilege(reader, current_schema(), 'USAGE') THEN
        EXECUTE format('GRANT USAGE ON SCHEMA %I TO %I', current_schema(), reader);
    END IF;
    EXECUTE format('GRANT SELECT ON job_history, job_steps, job_limit_hits, job_attempts, job_egress, queue_status,
                    worker_status, worker_pools, janitor_actions, janitor_sweeps TO %I', reader);
END $$;
-- +goose StatementEnd

-- +goose StatementBegin
DO $$
BEGIN
    BEGIN
        CREATE ROLE sandpit_reader NOLOGIN;
    EXCEPTION
        -- Roles belong to the cluster: another database may have made this one, or be making it now.
        WHEN duplicate_object OR unique_violation THEN NULL;
        -- An administrator can make it later, and call sandpit_grant_views.
        WHEN insufficient_privilege THEN NULL;
    END;
    IF EXISTS (SELECT FROM pg_roles WHERE rolname = 'sandpit_reader') THEN
        CALL sandpit_grant_views('sandpit_reader');
    END IF;
END $$;
-- +goose StatementEnd
