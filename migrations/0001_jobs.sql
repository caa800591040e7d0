-- +goose Up

-- A replica whose newest migration is below oldest_version refuses to start.
CREATE TABLE sandpit_compatibility (
    only_row       boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    oldest_version bigint NOT NULL
);
INSERT INTO sandpit_compatibility (oldest_version) VALUES (1);

CREATE TABLE sandpit_deployment (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    id       text NOT NULL
);
INSERT INTO sandpit_deployment (id) VALUES (left(replace(gen_random_uuid()::text, '-', ''), 12));

CREATE TABLE sandpit_jobs (
    queue          text NOT NULL,
    id             text NOT NULL,
    -- Tells a repeat of the job from another job under its id.
    fingerprint    bytea NOT NULL,
    message_seq    bigint NOT NULL,

    -- The fence: it rises with every claim, and only its holder may write.
    epoch          bigint NOT NULL,
    claim_token    bigint NOT NULL,
    lease_until    timestamptz,
    attempts       integer NOT NULL,
    worker         text NOT NULL,
    -- [{attempt, worker, started_at, ended_at, reason, message, counted}] for tries that gave no result.
    past_attempts  jsonb NOT NULL DEFAULT '[]',

    status         text NOT NULL,
    reason         text NOT NULL DEFAULT '',
    message        text NOT NULL DEFAULT '',
    language       text NOT NULL,
    runtime        text NOT NULL,
    labels         jsonb NOT NULL,
    exit_code      integer,
    submitted_at   timestamptz NOT NULL,
    started_at     timestamptz,
    finished_at    timestamptz,
    queue_ms       double precision,
    run_ms         double precision,
    cpu_ms         double precision,
    peak_memory_mb double precision,
    -- The result without its output and artifacts.
    summary        jsonb,

    workspace_object     text,
    workspace_expires_at timestamptz,

    PRIMARY KEY (queue, id)
);
CREATE INDEX sandpit_jobs_submitted ON sandpit_jobs (submitted_at);
CREATE INDEX sandpit_jobs_finished ON sandpit_jobs (finished_at) WHERE finished_at IS NOT NULL;
CREATE INDEX sandpit_jobs_unfinished ON sandpit_jobs (queue) WHERE finished_at IS NULL;
CREATE INDEX sandpit_jobs_labels ON sandpit_jobs USING gin (labels jsonb_path_ops) WHERE labels <> '{}';
CREATE INDEX sandpit_jobs_workspaces ON sandpit_jobs (workspace_expires_at) WHERE workspace_object IS NOT NULL;

-- The large and the private parts, as exact bytes, with a retention of their own.
CREATE TABLE sandpit_job_bodies (
    queue       text NOT NULL,
    id          text NOT NULL,
    job         bytea NOT NULL,
    result      bytea,
    finished_at timestamptz,
    PRIMARY KEY (queue, id),
    FOREIGN KEY (queue, id) REFERENCES sandpit_jobs ON DELETE CASCADE
);
CREATE INDEX sandpit_job_bodies_finished ON sandpit_job_bodies (finished_at) WHERE finished_at IS NOT NULL;

CREATE TABLE sandpit_workers (
    id          text PRIMARY KEY,
    host        text NOT NULL,
    version     text NOT NULL,
    queues      text[] NOT NULL,
    slots       integer NOT NULL,
    busy        integer NOT NULL,
    -- ready, waiting (for the cause in problem), draining or stopped.
    state       text NOT NULL,
    problem     text NOT NULL,
    memory_mb   integer NOT NULL,
    -- Set while the replica runs a job larger than its share of the host.
    borrowed_mb integer NOT NULL DEFAULT 0,
    offer       jsonb NOT NULL,
    pools       jsonb NOT NULL,
    started_at  timestamptz NOT NULL DEFAULT now(),
    seen_at     timestamptz NOT NULL DEFAULT now()
);
CREATE UNIQUE INDEX sandpit_workers_one_borrower ON sandpit_workers (host) WHERE borrowed_mb > 0;

-- What was last seen of each queue in NATS.
CREATE TABLE sandpit_queues (
    queue               text PRIMARY KEY,
    backlog             bigint NOT NULL DEFAULT 0,
    oldest_submitted_at timestamptz,
    observed_at         timestamptz NOT NULL DEFAULT now(),
    -- How far the stream created at scanned_stream has been searched for start deadlines.
    scanned_stream      timestamptz,
    scanned_seq         bigint NOT NULL DEFAULT 0
);

CREATE TABLE sandpit_deadlines (
    queue    text NOT NULL,
    id       text NOT NULL,
    start_by timestamptz NOT NULL,
    PRIMARY KEY (queue, start_by, id)
);

CREATE VIEW job_history AS
SELECT queue, id, status, reason, language, runtime, worker, attempts, exit_code, message, labels,
       submitted_at, started_at, finished_at, queue_ms, run_ms, cpu_ms, peak_memory_mb
FROM sandpit_jobs;

CREATE VIEW queue_status AS
SELECT q.queue,
       q.backlog,
       coalesce(greatest(extract(epoch FROM now() - q.oldest_submitted_at), 0), 0)::double precision AS backlog_age_s,
       (SELECT count(*) FROM sandpit_jobs j
        WHERE j.queue = q.queue AND j.finished_at IS NULL AND j.status = 'running') AS running,
       w.workers,
       w.slots,
       q.observed_at
FROM sandpit_queues q,
LATERAL (SELECT count(*) AS workers, coalesce(sum(slots), 0) AS slots FROM sandpit_workers
         WHERE q.queue = ANY (queues) AND state = 'ready' AND seen_at > now() - interval '30 seconds') w;
