-- +goose Up

-- What each token has used of each queue on each day, in UTC. No retention applies to it.
CREATE TABLE sandpit_usage (
    queue        text NOT NULL,
    day          date NOT NULL,
    -- Empty for what came straight through NATS, and for stored bytes, which are the queue's.
    token        text NOT NULL DEFAULT '',
    jobs         bigint NOT NULL DEFAULT 0,
    cpu_ms       double precision NOT NULL DEFAULT 0,
    sandbox_s    double precision NOT NULL DEFAULT 0,
    -- The last figure that was measured on that day.
    stored_bytes bigint NOT NULL DEFAULT 0,
    PRIMARY KEY (queue, day, token)
);

-- Use that has yet to be added to the table above. Commits only append here, so none waits for another.
CREATE TABLE sandpit_usage_entries (
    queue     text NOT NULL,
    day       date NOT NULL,
    token     text NOT NULL DEFAULT '',
    jobs      integer NOT NULL DEFAULT 0,
    cpu_ms    double precision NOT NULL DEFAULT 0,
    sandbox_s double precision NOT NULL DEFAULT 0
) WITH (vacuum_truncate = false);
CREATE INDEX sandpit_usage_entries_queue ON sandpit_usage_entries (queue);

CREATE VIEW queue_usage AS
SELECT queue, day, sum(jobs)::bigint AS jobs, sum(cpu_ms) AS cpu_ms, sum(sandbox_s) AS sandbox_s, max(stored_bytes) AS stored_bytes
FROM (SELECT queue, day, jobs, cpu_ms, sandbox_s, stored_bytes FROM sandpit_usage
      UNION ALL SELECT queue, day, jobs, cpu_ms, sandbox_s, 0 FROM sandpit_usage_entries) used
GROUP BY queue, day;

-- +goose StatementBegin
-- A trigger also counts what workers of earlier releases commit. The CPU time of a command is part of its sandbox's.
CREATE FUNCTION sandpit_count_job() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO sandpit_usage_entries (queue, token, day, jobs, cpu_ms)
    VALUES (NEW.queue, coalesce(NEW.token, ''), NEW.finished_at AT TIME ZONE 'UTC', 1,
            CASE WHEN NEW.sandbox IS NULL THEN greatest(NEW.cpu_ms, 0) ELSE 0 END);
    RETURN NULL;
END $$;
-- +goose StatementEnd

-- +goose StatementBegin
-- Shares a sandbox's CPU time, and the span if it ran, among the days of that span.
CREATE FUNCTION sandpit_count_span(of_queue text, of_token text, since timestamptz, until timestamptz, used_ms double precision, ran boolean)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    first timestamp := since AT TIME ZONE 'UTC';
    last  timestamp := greatest(until, since + interval '1 microsecond') AT TIME ZONE 'UTC';
BEGIN
    INSERT INTO sandpit_usage_entries (queue, token, day, cpu_ms, sandbox_s)
    SELECT of_queue, coalesce(of_token, ''), midnight, used_ms * seconds / extract(epoch FROM last - first), CASE WHEN ran THEN seconds ELSE 0 END
    FROM generate_series(date_trunc('day', first), last, '1 day') AS midnight,
         extract(epoch FROM least(last, midnight + '1 day') - greatest(first, midnight)) AS seconds;
END $$;
-- +goose StatementEnd

-- +goose StatementBegin
CREATE FUNCTION sandpit_count_sandbox() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    -- One whose worker is lost is not known to have run since its last report.
    ran boolean := OLD.state = 'running' AND (OLD.lease_until >= now() OR NEW.lease_until > OLD.lease_until) IS TRUE;
BEGIN
    IF OLD.state = 'running' AND NEW.state = 'running' AND NOT ran AND NEW.cpu_ms <= OLD.cpu_ms THEN
        RETURN NEW; -- Its worker may yet come back, and report on this time.
    END IF;
    NEW.counted_at := greatest(clock_timestamp(), OLD.counted_at);
    IF ran OR NEW.cpu_ms > OLD.cpu_ms THEN
        PERFORM sandpit_count_span(OLD.queue, OLD.token, OLD.counted_at, NEW.counted_at, greatest(NEW.cpu_ms - OLD.cpu_ms, 0), ran);
    END IF;
    RETURN NEW;
END $$;
-- +goose StatementEnd

-- +goose StatementBegin
-- Reports whether another job of the queue may run. The claims of a queue take turns from here to their commit,
-- and a volatile function counts with a new snapshot, which has the claim before. Leases lapse as they do for a takeover.
CREATE FUNCTION sandpit_take_job_place(of_queue text, of_job text, most integer, lease interval, spare_holders boolean)
RETURNS boolean LANGUAGE plpgsql VOLATILE AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('sandpit jobs'), hashtext(of_queue));
    RETURN most > (
        SELECT count(*) FROM sandpit_jobs
        WHERE queue = of_queue AND finished_at IS NULL AND status = 'running' AND sandbox IS NULL AND id <> of_job
          AND (spare_holders OR greatest(lease_until, pg_postmaster_start_time() + lease) >= now()));
END $$;
-- +goose StatementEnd

-- +goose StatementBegin
-- Gives the queue's max_sandboxes if that many run or are starting, and otherwise null.
CREATE FUNCTION sandpit_sandbox_limit_reached(of_queue text) RETURNS integer LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT max_sandboxes FROM sandpit_queue_settings WHERE queue = of_queue AND max_sandboxes > 0 AND max_sandboxes <= (
        SELECT count(*) FROM sandpit_sandboxes
        WHERE queue = of_queue AND ended_at IS NULL AND (state = 'running' OR starts > 0) AND lease_until IS NOT NULL));
END $$;
-- +goose StatementEnd

-- +goose StatementBegin
-- The same as sandpit_take_job_place, for a live sandbox.
CREATE FUNCTION sandpit_take_sandbox_place(of_queue text) RETURNS boolean LANGUAGE plpgsql VOLATILE AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('sandpit sandboxes'), hashtext(of_queue))
    FROM sandpit_queue_settings WHERE queue = of_queue AND max_sandboxes > 0;
    RETURN NOT FOUND OR (SELECT sandpit_sandbox_limit_reached(of_queue)) IS NULL;
END $$;
-- +goose StatementEnd

-- +goose StatementBegin
-- It runs with its caller's rights, so only the views' owner can grant anything through it.
CREATE OR REPLACE PROCEDURE sandpit_grant_views(reader name) LANGUAGE plpgsql AS $$
BEGIN
    IF NOT has_schema_privilege(reader, current_schema(), 'USAGE') THEN
        EXECUTE format('GRANT USAGE ON SCHEMA %I TO %I', current_schema(), reader);
    END IF;
    EXECUTE format('GRANT SELECT ON job_history, job_steps, job_tests, job_limit_hits, job_attempts, job_egress, queue_status,
                    worker_status, worker_pools, janitor_actions, janitor_sweeps, sandbox_history, queue_usage TO %I', reader);
END $$;
-- +goose StatementEnd

-- +goose StatementBegin
-- Whoever may read the history of jobs may read the queues' usage.
DO $$
DECLARE
    reader name;
BEGIN
    FOR reader IN
        SELECT r.rolname FROM pg_class c, aclexplode(c.relacl) a JOIN pg_roles r ON r.oid = a.grantee
        WHERE c.oid = 'job_history'::regclass AND a.privilege_type = 'SELECT' AND a.grantee <> c.relowner
    LOOP
        EXECUTE format('GRANT SELECT ON queue_usage TO %I', reader);
    END LOOP;
END $$;
-- +goose StatementEnd

-- History is counted while jobs go on, except for its last minutes, in which a commit may still be open.
INSERT INTO sandpit_usage (queue, day, jobs, cpu_ms)
SELECT queue, (finished_at AT TIME ZONE 'UTC')::date, count(*), sum(CASE WHEN sandbox IS NULL THEN greatest(cpu_ms, 0) ELSE 0 END)
FROM sandpit_jobs WHERE finished_at < now() - interval '5 minutes' GROUP BY 1, 2;

-- This stops no read or write. It makes an autovacuum give way, which the short waits below would not.
LOCK TABLE sandpit_jobs, sandpit_sandboxes IN SHARE UPDATE EXCLUSIVE MODE;

-- +goose StatementBegin
-- This takes both tables, or lets go of both before a deadlock is declared or jobs have waited long.
DO $$
DECLARE
    usual text := current_setting('lock_timeout');
BEGIN
    PERFORM set_config('lock_timeout', '200ms', true);
    LOOP
        BEGIN
            LOCK TABLE sandpit_sandboxes;
            LOCK TABLE sandpit_jobs IN SHARE ROW EXCLUSIVE MODE;
            EXIT;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            PERFORM pg_sleep(0.2);
        END;
    END LOOP;
    PERFORM set_config('lock_timeout', usual, true);
END $$;
-- +goose StatementEnd

INSERT INTO sandpit_usage_entries (queue, day, jobs, cpu_ms)
SELECT queue, (finished_at AT TIME ZONE 'UTC')::date, count(*), sum(CASE WHEN sandbox IS NULL THEN greatest(cpu_ms, 0) ELSE 0 END)
FROM sandpit_jobs WHERE finished_at >= now() - interval '5 minutes' GROUP BY 1, 2;

CREATE TRIGGER count_usage AFTER UPDATE OF finished_at ON sandpit_jobs
FOR EACH ROW WHEN (OLD.finished_at IS NULL AND NEW.finished_at IS NOT NULL) EXECUTE FUNCTION sandpit_count_job();

-- Earlier pauses left no record, so a sandbox counts as having run for all of its life so far.
SELECT sandpit_count_span(queue, token, started_at, coalesce(ended_at, now()), cpu_ms, true) FROM sandpit_sandboxes WHERE started_at IS NOT NULL;

-- Its use up to this time has been counted.
ALTER TABLE sandpit_sandboxes ADD COLUMN counted_at timestamptz NOT NULL DEFAULT now();
CREATE INDEX sandpit_sandboxes_running ON sandpit_sandboxes (queue) WHERE ended_at IS NULL AND (state = 'running' OR starts > 0);

CREATE TRIGGER count_usage BEFORE UPDATE OF state, lease_until, cpu_ms ON sandpit_sandboxes
FOR EACH ROW EXECUTE FUNCTION sandpit_count_sandbox();
