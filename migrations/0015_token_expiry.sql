-- +goose Up

-- A token that expires has one more byte at the end of its hash. So a gateway that knows nothing of expiry does not find it.
ALTER TABLE sandpit_tokens ADD COLUMN expires_at timestamptz;
