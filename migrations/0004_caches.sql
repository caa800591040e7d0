-- +goose Up

-- One row for each version of a package cache. The tree itself is in NATS, under name/version.
CREATE TABLE sandpit_caches (
    name      text NOT NULL,
    version   text NOT NULL,
    tool      text NOT NULL,
    -- Empty for the tool's own default.
    registry  text NOT NULL,
    -- Each host:port that the packages came from.
    hosts     text[] NOT NULL,
    bytes     bigint NOT NULL,
    -- A name alone means the version that was filled last.
    filled_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    PRIMARY KEY (name, version)
);
