package store

import "context"

// SandboxKey is what it takes to judge a request that names a sandbox, but no queue.
type SandboxKey struct {
	Queue, ID     string
	State, Reason string
	Labels        map[string]string
	Secret        []byte
}

// SandboxKeys gives the sandboxes of any queue that have this id, and have not ended.
func (s *Store) SandboxKeys(ctx context.Context, id string) ([]SandboxKey, error) {
	return allRows[SandboxKey](ctx, s, `SELECT queue, id, state, reason, labels, secret FROM sandpit_sandboxes WHERE id = $1 AND ended_at IS NULL`, cleanText(id))
}

// SandboxSecrets gives the secrets of the sandboxes of any queue that have a label and have not ended.
func (s *Store) SandboxSecrets(ctx context.Context, label string) ([]SandboxSecret, error) {
	return allRows[SandboxSecret](ctx, s, `SELECT id, secret FROM sandpit_sandboxes WHERE ended_at IS NULL AND labels ->> $1::text IS NOT NULL`, label)
}

// SandboxSecret is the secret from which a sandbox's access tokens are made.
type SandboxSecret struct {
	ID     string
	Secret []byte
}
