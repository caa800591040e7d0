-- +goose Up

CREATE TABLE sandpit_tokens (
    id         text PRIMARY KEY,
    name       text NOT NULL,
    -- SHA-256 of the secret, which is random and too long to guess.
    hash       bytea NOT NULL UNIQUE,
    operator   boolean NOT NULL,
    queues     text[] NOT NULL,
    reuse      boolean NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    revoked_at timestamptz,
    CHECK (operator = (cardinality(queues) = 0))
);
