-- +goose Up

-- The last version of each name. It outlives the versions, so that a removed name:3 never comes back as something else.
CREATE TABLE sandpit_template_names (
    queue        text NOT NULL,
    name         text NOT NULL,
    last_version integer NOT NULL,
    PRIMARY KEY (queue, name)
);

CREATE TABLE sandpit_templates (
    queue     text NOT NULL,
    name      text NOT NULL,
    version   integer NOT NULL,
    -- A default image's plain name, or another pinned by its digest; and that other as FROM named it.
    image     text NOT NULL,
    named     text NOT NULL,
    env       text[] NOT NULL,
    dir       text NOT NULL,
    run_as    text NOT NULL,
    -- Lists of layers, the lowest first.
    root      jsonb NOT NULL,
    workspace jsonb NOT NULL,
    bytes     bigint NOT NULL,
    build_id  text NOT NULL,
    built_at  timestamptz NOT NULL DEFAULT now(),
    -- Its name in sandpit_layer_holders.
    holder    text NOT NULL GENERATED ALWAYS AS ('template/' || name || '/' || version::text) STORED,
    PRIMARY KEY (queue, name, version)
);

-- What each step of a build has left, by a hash of all that can affect it.
CREATE TABLE sandpit_template_steps (
    queue     text NOT NULL,
    key       text NOT NULL,
    root      jsonb NOT NULL,
    workspace jsonb NOT NULL,
    -- What the step itself has added to the object store.
    added     bigint NOT NULL,
    used_at   timestamptz NOT NULL DEFAULT now(),
    holder    text NOT NULL GENERATED ALWAYS AS ('step/' || key) STORED,
    PRIMARY KEY (queue, key)
);

-- +goose StatementBegin
CREATE FUNCTION sandpit_release_layers() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM sandpit_layer_holders WHERE queue = OLD.queue AND name = OLD.holder;
    RETURN NULL;
END $$;
-- +goose StatementEnd

CREATE TRIGGER release_layers AFTER DELETE ON sandpit_templates FOR EACH ROW EXECUTE FUNCTION sandpit_release_layers();
CREATE TRIGGER release_layers AFTER DELETE ON sandpit_template_steps FOR EACH ROW EXECUTE FUNCTION sandpit_release_layers();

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

ALTER TABLE sandpit_jobs ADD COLUMN template text;

CREATE OR REPLACE VIEW job_history AS
SELECT queue, id, status, reason, language, runtime, worker, attempts, exit_code, message, labels,
       submitted_at, started_at, finished_at, queue_ms, run_ms, cpu_ms, peak_memory_mb, tests, tests_passed, template
FROM sandpit_jobs;
