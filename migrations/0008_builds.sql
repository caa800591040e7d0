-- +goose Up

-- One row for each shared build. It is kept here, and not in the queue's bucket, which publishers can write to.
-- The table is unlogged, so it costs no sync and no replication. A crash empties it, and programs are then built again.
CREATE UNLOGGED TABLE sandpit_builds (
    queue           text NOT NULL,
    -- A hash of all that can affect the build.
    key             bytea NOT NULL,
    -- The job that is building, and its claim. That job's lease is the build's too.
    builder         text,
    epoch           bigint,
    used_at         timestamptz NOT NULL DEFAULT now(),
    -- A tar archive compressed with zstd. With neither it nor a builder, the last build could not be shared.
    workspace       bytea,
    workspace_bytes bigint NOT NULL DEFAULT 0,
    stdout          bytea,
    stderr          bytea,
    stdout_dropped  bigint NOT NULL DEFAULT 0,
    stderr_dropped  bigint NOT NULL DEFAULT 0,
    stored_bytes    bigint NOT NULL DEFAULT 0,
    PRIMARY KEY (queue, key)
);

ALTER TABLE sandpit_builds ALTER workspace SET STORAGE EXTERNAL;
