-- +goose Up

-- A value is encrypted with a key that is not in the database, and opens only while the other columns are as they were set.
CREATE TABLE sandpit_secrets (
    queue      text NOT NULL,
    name       text NOT NULL,
    hosts      text[] NOT NULL,
    header     text NOT NULL,
    plain_http boolean NOT NULL,
    encrypted  bytea NOT NULL,
    updated_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (queue, name)
);

-- The certificate authority with which the proxy ends TLS for the hosts of secrets. Its private key is encrypted likewise.
CREATE TABLE sandpit_secret_authority (
    only_row    boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    certificate bytea NOT NULL,
    encrypted   bytea NOT NULL
);
