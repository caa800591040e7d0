-- +goose Up

-- This is sandpit_jobs_groups for each token. It has a transaction of its own, so that no view is locked while it is built.
CREATE INDEX IF NOT EXISTS sandpit_jobs_token_groups
    ON sandpit_jobs (token, queue, status, language, (submitted_at AT TIME ZONE 'UTC'))
    WHERE finished_at IS NOT NULL AND token IS NOT NULL;
