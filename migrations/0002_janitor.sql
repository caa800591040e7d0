-- +goose Up

CREATE TABLE sandpit_janitor_actions (
    id      bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    at      timestamptz NOT NULL,
    janitor text NOT NULL,
    kind    text NOT NULL,
    -- Empty where one row stands for a batch.
    name    text NOT NULL,
    reason  text NOT NULL,
    detail  text NOT NULL,
    count   bigint NOT NULL
);
CREATE INDEX sandpit_janitor_actions_at ON sandpit_janitor_actions (at);
-- A hash index, as a client may give an object a name too long for a B-tree.
CREATE INDEX sandpit_janitor_actions_name ON sandpit_janitor_actions USING hash (name) WHERE name <> '';

CREATE TABLE sandpit_janitor_sweeps (
    janitor  text NOT NULL,
    part     text NOT NULL,
    swept_at timestamptz NOT NULL,
    -- Empty if the part was swept to its end.
    problem  text NOT NULL,
    PRIMARY KEY (janitor, part)
);

-- Janitors take turns at the parts that are the same from every host.
CREATE TABLE sandpit_janitor_turns (
    part     text PRIMARY KEY,
    taken_at timestamptz NOT NULL
);

CREATE VIEW janitor_actions AS
SELECT at, janitor, kind, name, reason, detail, count FROM sandpit_janitor_actions;

CREATE VIEW janitor_sweeps AS
SELECT janitor, part, swept_at, problem FROM sandpit_janitor_sweeps;
