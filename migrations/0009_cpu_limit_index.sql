-- +goose Up

-- The index has a transaction of its own, so that no view is locked while it is built.
-- It joins sandpit_jobs_limited, which need not be built again. job_limit_hits repeats both conditions to the letter.
CREATE INDEX IF NOT EXISTS sandpit_jobs_cpu_limited ON sandpit_jobs (finished_at)
    WHERE summary @? '$.steps[*] ? (@.reason == "cpu_limit")';
