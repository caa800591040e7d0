-- +goose Up

CREATE TABLE sandpit_sandboxes (
    queue          text NOT NULL,
    id             text NOT NULL,
    -- Tells a repeat of the request from another under its id.
    fingerprint    bytea NOT NULL,
    -- The request's JSON, with its env. It loses its files once it has started, and all of it at its end.
    request        bytea,
    -- Its language, runtime, limits and so on, as its state shows them.
    description    jsonb NOT NULL,
    labels         jsonb NOT NULL,
    -- Links and access tokens are made from this.
    secret         bytea NOT NULL,

    state          text NOT NULL DEFAULT 'queued',
    reason         text NOT NULL DEFAULT '',
    message        text NOT NULL DEFAULT '',
    kept           text NOT NULL DEFAULT '',
    -- Set while a queued or paused one should run. No job for it waits before waiting_seq in the queue's stream.
    wanted         boolean NOT NULL DEFAULT true,
    waiting_seq    bigint,
    -- The stored files and memory that it goes on from.
    saved          jsonb,

    -- As of a job. It is held while lease_until is set, and starts counts the claims since it last ran.
    epoch          bigint NOT NULL DEFAULT 0,
    lease_until    timestamptz,
    worker         text NOT NULL DEFAULT '',
    starts         integer NOT NULL DEFAULT 0,

    ttl            interval NOT NULL,
    on_ttl         text NOT NULL,
    -- With a stopped clock it ends after paused_life, unless it is resumed, which gives it ttl anew.
    clock_stopped  boolean NOT NULL DEFAULT false,
    paused_life    interval,
    created_at     timestamptz NOT NULL DEFAULT now(),
    started_at     timestamptz,
    expires_at     timestamptz NOT NULL,
    ended_at       timestamptz,

    cpu_ms         double precision NOT NULL DEFAULT 0,
    memory_mb      double precision NOT NULL DEFAULT 0,
    peak_memory_mb double precision NOT NULL DEFAULT 0,
    disk_mb        double precision NOT NULL DEFAULT 0,
    PRIMARY KEY (queue, id)
);
CREATE INDEX sandpit_sandboxes_open ON sandpit_sandboxes (queue) WHERE ended_at IS NULL;
CREATE INDEX sandpit_sandboxes_created ON sandpit_sandboxes (queue, created_at);
CREATE INDEX sandpit_sandboxes_ended ON sandpit_sandboxes (ended_at) WHERE ended_at IS NOT NULL;
CREATE INDEX sandpit_sandboxes_id ON sandpit_sandboxes (id);

CREATE TABLE sandpit_snapshots (
    queue      text NOT NULL,
    id         text NOT NULL,
    sandbox    text NOT NULL,
    kept       text NOT NULL,
    request    bytea NOT NULL,
    saved      jsonb NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    expires_at timestamptz NOT NULL,
    -- Its name in sandpit_layer_holders.
    holder     text NOT NULL GENERATED ALWAYS AS ('snapshot/' || id) STORED,
    PRIMARY KEY (queue, id)
);
CREATE INDEX sandpit_snapshots_sandbox ON sandpit_snapshots (queue, sandbox);
CREATE INDEX sandpit_snapshots_expiry ON sandpit_snapshots (expires_at);
CREATE TRIGGER release_layers AFTER DELETE ON sandpit_snapshots FOR EACH ROW EXECUTE FUNCTION sandpit_release_layers();

CREATE VIEW sandbox_history AS
SELECT queue, id, state, reason, worker, labels, created_at, ended_at, cpu_ms,
       message, description ->> 'language' AS language, description ->> 'runtime' AS runtime, description ->> 'template' AS template,
       started_at, expires_at, peak_memory_mb
FROM sandpit_sandboxes;

-- +goose StatementBegin
-- It runs with its caller's rights, so only the views' owner can grant anything through it.
CREATE OR REPLACE PROCEDURE sandpit_grant_views(reader name) LANGUAGE plpgsql AS $$
BEGIN
    IF NOT has_schema_privilege(reader, current_schema(), 'USAGE') THEN
        EXECUTE format('GRANT USAGE ON SCHEMA %I TO %I', current_schema(), reader);
    END IF;
    EXECUTE format('GRANT SELECT ON job_history, job_steps, job_tests, job_limit_hits, job_attempts, job_egress, queue_status,
                    worker_status, worker_pools, janitor_actions, janitor_sweeps, sandbox_history TO %I', reader);
END $$;
-- +goose StatementEnd

-- +goose StatementBegin
-- Whoever may read the history of jobs may read that of sandboxes.
DO $$
DECLARE
    reader name;
BEGIN
    FOR reader IN
        SELECT r.rolname FROM pg_class c, aclexplode(c.relacl) a JOIN pg_roles r ON r.oid = a.grantee
        WHERE c.oid = 'job_history'::regclass AND a.privilege_type = 'SELECT' AND a.grantee <> c.relowner
    LOOP
        EXECUTE format('GRANT SELECT ON sandbox_history TO %I', reader);
    END LOOP;
END $$;
-- +goose StatementEnd

-- This stops no read or write. It makes an autovacuum give way, which the short waits below would not.
LOCK TABLE sandpit_jobs IN SHARE UPDATE EXCLUSIVE MODE;

-- +goose StatementBegin
-- This takes the view and its table, or lets go of both before a deadlock is declared or jobs have waited long.
DO $$
DECLARE
    usual text := current_setting('lock_timeout');
BEGIN
    PERFORM set_config('lock_timeout', '200ms', true);
    LOOP
        BEGIN
            LOCK TABLE job_history;
            EXIT;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            PERFORM pg_sleep(0.2);
        END;
    END LOOP;
    PERFORM set_config('lock_timeout', usual, true);
END $$;
-- +goose StatementEnd

ALTER TABLE sandpit_jobs ADD COLUMN sandbox text;

CREATE OR REPLACE VIEW job_history AS
SELECT queue, id, status, reason, language, runtime, worker, attempts, exit_code, message, labels,
       submitted_at, started_at, finished_at, queue_ms, run_ms, cpu_ms, peak_memory_mb, tests, tests_passed, template, sandbox
FROM sandpit_jobs;
