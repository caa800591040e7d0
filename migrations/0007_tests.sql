-- +goose Up

-- This stops no read or write. It makes an autovacuum give way, which the short waits below would not.
LOCK TABLE sandpit_jobs IN SHARE UPDATE EXCLUSIVE MODE;

-- +goose StatementBegin
-- Readers lock the views in any order. So this takes all of them and their table, or lets go of all before a deadlock is declared.
DO $$
DECLARE
    usual text := current_setting('lock_timeout');
BEGIN
    PERFORM set_config('lock_timeout', '200ms', true);
    LOOP
        BEGIN
            LOCK TABLE job_history, job_steps, job_limit_hits;
            EXIT;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            PERFORM pg_sleep(0.2);
        END;
    END LOOP;
    PERFORM set_config('lock_timeout', usual, true);
END $$;
-- +goose StatementEnd

CREATE OR REPLACE VIEW job_steps AS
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
       (s.step #>> '{limits,output_bytes}')::integer AS output_bytes,
       (s.step #>> '{limits,cpu_s}')::double precision AS cpu_s,
       (s.step ->> 'starved_ms')::double precision AS starved_ms,
       coalesce((s.step ->> 'cached')::boolean, false) AS cached
FROM sandpit_jobs j,
     jsonb_array_elements(nullif(j.summary -> 'steps', 'null')) WITH ORDINALITY AS s (step, number);

CREATE OR REPLACE VIEW job_limit_hits AS
SELECT j.queue, j.id, j.language, j.runtime, j.labels, j.submitted_at, j.finished_at,
       s.number::integer AS step, s.step ->> 'kind' AS kind,
       l.limit_name, (s.step -> 'limits' ->> l.limit_name)::double precision AS limit_value
FROM sandpit_jobs j,
     jsonb_array_elements(nullif(j.summary -> 'steps', 'null')) WITH ORDINALITY AS s (step, number),
-- The last step's output is the job's own.
LATERAL (SELECT CASE WHEN s.number = jsonb_array_length(j.summary -> 'steps') THEN j.summary ELSE s.step END) AS o (output),
     unnest(ARRAY[
         CASE s.step ->> 'reason' WHEN 'time_limit' THEN 'timeout_s' WHEN 'cpu_limit' THEN 'cpu_s' WHEN 'memory_limit' THEN 'memory_mb'
                                  WHEN 'disk_full' THEN 'disk_mb' WHEN 'process_limit' THEN 'pids' END,
         CASE WHEN (o.output ->> 'stdout_dropped')::bigint + (o.output ->> 'stderr_dropped')::bigint > 0 THEN 'output_bytes' END,
         CASE WHEN (s.step ->> 'throttled_ms')::double precision > 1000 THEN 'cpus' END]) AS l (limit_name)
WHERE l.limit_name IS NOT NULL
  AND (j.summary @? '$ ? (@.stdout_dropped > 0 || @.stderr_dropped > 0 || exists(@.steps[*] ? (
        @.stdout_dropped > 0 || @.stderr_dropped > 0 || @.throttled_ms > 1000 ||
        @.reason == "time_limit" || @.reason == "memory_limit" || @.reason == "disk_full" || @.reason == "process_limit")))'
       OR j.summary @? '$.steps[*] ? (@.reason == "cpu_limit")');

-- The counts have columns, so that a page of history unpacks no summary.
ALTER TABLE sandpit_jobs ADD COLUMN tests integer, ADD COLUMN tests_passed integer;

CREATE OR REPLACE VIEW job_history AS
SELECT queue, id, status, reason, language, runtime, worker, attempts, exit_code, message, labels,
       submitted_at, started_at, finished_at, queue_ms, run_ms, cpu_ms, peak_memory_mb, tests, tests_passed
FROM sandpit_jobs;

CREATE VIEW job_tests AS
SELECT j.queue, j.id, j.language, j.runtime, j.labels, j.submitted_at, j.finished_at,
       t.number::integer AS test, t.name, t.passed, t.status, t.reason, coalesce(t.message, '') AS message, t.exit_code, t.signal,
       t.wall_ms, t.cpu_ms, t.starved_ms, t.peak_memory_mb
FROM sandpit_jobs j,
     ROWS FROM (jsonb_to_recordset(j.summary -> 'tests')
         AS (name text, passed boolean, status text, reason text, message text, exit_code integer, signal text,
             wall_ms double precision, cpu_ms double precision, starved_ms double precision, peak_memory_mb double precision))
     WITH ORDINALITY AS t (name, passed, status, reason, message, exit_code, signal, wall_ms, cpu_ms, starved_ms, peak_memory_mb, number)
WHERE j.tests IS NOT NULL;

-- +goose StatementBegin
-- It runs with its caller's rights, so only the views' owner can grant anything through it.
CREATE OR REPLACE PROCEDURE sandpit_grant_views(reader name) LANGUAGE plpgsql AS $$
BEGIN
    IF NOT has_schema_privilege(reader, current_schema(), 'USAGE') THEN
        EXECUTE format('GRANT USAGE ON SCHEMA %I TO %I', current_schema(), reader);
    END IF;
    EXECUTE format('GRANT SELECT ON job_history, job_steps, job_tests, job_limit_hits, job_attempts, job_egress, queue_status,
                    worker_status, worker_pools, janitor_actions, janitor_sweeps TO %I', reader);
END $$;
-- +goose StatementEnd

-- +goose StatementBegin
-- Whoever may read a job's steps may read its tests.
DO $$
DECLARE
    reader name;
BEGIN
    FOR reader IN
        SELECT r.rolname FROM pg_class c, aclexplode(c.relacl) a JOIN pg_roles r ON r.oid = a.grantee
        WHERE c.oid = 'job_steps'::regclass AND a.privilege_type = 'SELECT' AND a.grantee <> c.relowner
    LOOP
        EXECUTE format('GRANT SELECT ON job_tests TO %I', reader);
    END LOOP;
END $$;
-- +goose StatementEnd
