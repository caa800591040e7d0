-- +goose Up

-- The queues of the deployment. A zero sets nothing: no quota, and the worker's own weight.
CREATE TABLE sandpit_queue_settings (
    queue         text PRIMARY KEY,
    weight        integer NOT NULL DEFAULT 0,
    -- Null leaves the allowlist to each worker's own settings.
    egress_allow  text[],
    max_running   integer NOT NULL DEFAULT 0,
    max_sandboxes integer NOT NULL DEFAULT 0,
    cpu_s_per_day bigint NOT NULL DEFAULT 0,
    storage_mb    bigint NOT NULL DEFAULT 0,
    -- Set while its streams and records are being deleted. Nobody serves it, or makes its streams again.
    removing      boolean NOT NULL DEFAULT false,
    created_at    timestamptz NOT NULL DEFAULT now()
);

-- Rises with every change, so that a replica reads one number each second, and not every queue.
CREATE TABLE sandpit_queue_settings_version (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    version  bigint NOT NULL
);
INSERT INTO sandpit_queue_settings_version (version) VALUES (1);

-- +goose StatementBegin
CREATE FUNCTION sandpit_queue_settings_changed() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    UPDATE sandpit_queue_settings_version SET version = version + 1;
    RETURN NULL;
END $$;
-- +goose StatementEnd

CREATE TRIGGER changed AFTER INSERT OR UPDATE OR DELETE ON sandpit_queue_settings
FOR EACH ROW EXECUTE FUNCTION sandpit_queue_settings_changed();
