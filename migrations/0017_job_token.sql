-- +goose Up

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

-- The name of the token that sent the job, or its id if it has none. Null for a job that came straight through NATS.
ALTER TABLE sandpit_jobs ADD COLUMN token text;

CREATE OR REPLACE VIEW job_history AS
SELECT queue, id, status, reason, language, runtime, worker, attempts, exit_code, message, labels,
       submitted_at, started_at, finished_at, queue_ms, run_ms, cpu_ms, peak_memory_mb, tests, tests_passed, template, sandbox, token
FROM sandpit_jobs;
