-- +goose Up

-- +goose StatementBegin
-- Gives the name of the token that has signed a scope, or its id if it has none. For a signature that does not hold it gives null.
CREATE FUNCTION sandpit_signer(token_id text, scope bytea, signed bytea) RETURNS text LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RETURN (SELECT coalesce(nullif(name, ''), id) FROM sandpit_tokens WHERE id = token_id AND sha256(sha256(hash) || scope) = signed);
END $$;
-- +goose StatementEnd

-- This stops no read or write. It makes an autovacuum give way, which the short waits below would not.
LOCK TABLE sandpit_jobs, sandpit_sandboxes IN SHARE UPDATE EXCLUSIVE MODE;

-- +goose StatementBegin
-- This takes the views and their tables, or lets go of all before a deadlock is declared or jobs have waited long.
DO $$
DECLARE
    usual text := current_setting('lock_timeout');
BEGIN
    PERFORM set_config('lock_timeout', '200ms', true);
    LOOP
        BEGIN
            LOCK TABLE job_history, sandbox_history;
            EXIT;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            PERFORM pg_sleep(0.2);
        END;
    END LOOP;
    PERFORM set_config('lock_timeout', usual, true);
END $$;
-- +goose StatementEnd

-- These are null for what came straight through NATS.
ALTER TABLE sandpit_jobs ADD COLUMN token text;
ALTER TABLE sandpit_sandboxes ADD COLUMN token text;

CREATE OR REPLACE VIEW job_history AS
SELECT queue, id, status, reason, language, runtime, worker, attempts, exit_code, message, labels,
       submitted_at, started_at, finished_at, queue_ms, run_ms, cpu_ms, peak_memory_mb, tests, tests_passed, template, sandbox, token
FROM sandpit_jobs;

CREATE OR REPLACE VIEW sandbox_history AS
SELECT queue, id, state, reason, worker, labels, created_at, ended_at, cpu_ms,
       message, description ->> 'language' AS language, description ->> 'runtime' AS runtime, description ->> 'template' AS template,
       started_at, expires_at, peak_memory_mb, token
FROM sandpit_sandboxes;
