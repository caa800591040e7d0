package store

import (
	"context"
	"slices"
	"time"
)

// Token is what is known of a gateway token. Its secret is not stored.
type Token struct {
	ID   string `json:"id"`
	Name string `json:"name"`
	// An operator's token has no Queues, and reaches them all.
	Operator bool     `json:"operator"`
	Queues   []string `json:"queues"`
	// Reuse gives the token's jobs a reuse key, unless they bring their own.
	Reuse     bool       `json:"reuse"`
	CreatedAt time.Time  `json:"created_at"`
	RevokedAt *time.Time `json:"revoked_at"`
	// ExpiresAt is nil for a token that lasts until it is revoked.
	ExpiresAt *time.Time `json:"expires_at"`
	// SigningKey lets a gateway say which token sent a job: see package sender.
	SigningKey []byte `json:"-"`
}

// Expired reports whether the token's time is up.
func (t Token) Expired() bool { return t.ExpiresAt != nil && !time.Now().Before(*t.ExpiresAt) }

// Until gives the time at which something that the token has made ends: the one wanted, or the token's own end if that comes first.
func (t Token) Until(wanted time.Time) time.Time {
	if t.ExpiresAt != nil && t.ExpiresAt.Before(wanted) {
		return *t.ExpiresAt
	}
	return wanted
}

// expiringHash is what a token that expires is stored under. A gateway of the first release would accept it for ever, if it found it.
func expiringHash(hash []byte) []byte { return append(slices.Clip(hash), 1) }

// The signing key is derived, as the hash itself signs the sessions of the dashboard. The function sandpit_signer does the same.
const tokenColumns = `id, name, operator, queues, reuse, created_at, revoked_at, expires_at, sha256(hash)`

// CreateToken stores a token under the hash of its secret, and returns it as stored.
func (s *Store) CreateToken(ctx context.Context, token Token, hash []byte) (Token, error) {
	if token.ExpiresAt != nil {
		hash = expiringHash(hash)
	}
	return oneRow[Token](ctx, s, `
		INSERT INTO sandpit_tokens (id, name, hash, operator, queues, reuse, expires_at) VALUES ($1, $2, $3, $4, $5, $6, $7)
		RETURNING `+tokenColumns, token.ID, cleanText(token.Name), hash, token.Operator, cleanAll(token.Queues), token.Reuse, token.ExpiresAt)
}

// LiveToken finds a token that has not been revoked, or returns ErrNotFound. It may have expired.
func (s *Store) LiveToken(ctx context.Context, hash []byte) (Token, error) {
	return oneRow[Token](ctx, s, `SELECT `+tokenColumns+` FROM sandpit_tokens WHERE hash IN ($1, $2) AND revoked_at IS NULL`, hash, expiringHash(hash))
}

// LiveTokenByID is LiveToken for a token's id.
func (s *Store) LiveTokenByID(ctx context.Context, id string) (Token, error) {
	return oneRow[Token](ctx, s, `SELECT `+tokenColumns+` FROM sandpit_tokens WHERE id = $1 AND revoked_at IS NULL`, cleanText(id))
}

// OperatorHash returns the stored hash of a live operator's token, or ErrNotFound.
func (s *Store) OperatorHash(ctx context.Context, id string) (hash []byte, err error) {
	err = s.pool.QueryRow(ctx, `SELECT hash FROM sandpit_tokens WHERE id = $1 AND operator AND revoked_at IS NULL`, cleanText(id)).Scan(&hash)
	return hash, notFound(err)
}

// Tokens lists every token, oldest first.
func (s *Store) Tokens(ctx context.Context) ([]Token, error) {
	return allRows[Token](ctx, s, `SELECT `+tokenColumns+` FROM sandpit_tokens ORDER BY created_at, id`)
}

// RevokeToken revokes a token, if it is not revoked yet. An unknown id gives ErrNotFound.
func (s *Store) RevokeToken(ctx context.Context, id string) (Token, error) {
	return oneRow[Token](ctx, s, `UPDATE sandpit_tokens SET revoked_at = coalesce(revoked_at, now()) WHERE id = $1 RETURNING `+tokenColumns, cleanText(id))
}
