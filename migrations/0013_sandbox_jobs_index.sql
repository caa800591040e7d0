-- +goose Up

-- The index has a transaction of its own, so that no view is locked while it is built.
CREATE INDEX IF NOT EXISTS sandpit_jobs_sandbox ON sandpit_jobs (queue, sandbox, submitted_at) WHERE sandbox IS NOT NULL;
