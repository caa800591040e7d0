-- +goose Up

-- One row for each layer in a queue's bucket of layers. The row is made before the objects, and deleted before them.
CREATE TABLE sandpit_layers (
    queue        text NOT NULL,
    id           text NOT NULL,
    sha256       text NOT NULL,
    stored_bytes bigint NOT NULL,
    bytes        bigint NOT NULL,
    created_at   timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (queue, id)
);

-- What needs layers: a running job, a kept workspace, a version of a template or a step of its build.
CREATE TABLE sandpit_layer_holders (
    queue      text NOT NULL,
    name       text NOT NULL,
    -- If set, the holder lapses once that job has finished, unless the job's workspace_object is the holder's name.
    job        text,
    -- Of a kept workspace: its layers in order, and the environment that they lie on.
    workspace  jsonb,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (queue, name)
);

-- The second key settles every race between a new holder and a janitor: one of the two fails.
CREATE TABLE sandpit_layer_holds (
    queue  text NOT NULL,
    holder text NOT NULL,
    layer  text NOT NULL,
    PRIMARY KEY (queue, holder, layer),
    FOREIGN KEY (queue, holder) REFERENCES sandpit_layer_holders ON DELETE CASCADE,
    FOREIGN KEY (queue, layer) REFERENCES sandpit_layers
);
CREATE INDEX sandpit_layer_holds_layer ON sandpit_layer_holds (queue, layer);
