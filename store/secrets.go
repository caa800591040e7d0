package store

import (
	"context"
	"time"
)

// Secret is a value that the proxy adds to requests, and where it may go.
type Secret struct {
	Queue  string   `json:"queue"`
	Name   string   `json:"name"`
	Hosts  []string `json:"hosts"`
	Header string   `json:"header"`
	// PlainHTTP lets the value travel without TLS too.
	PlainHTTP bool      `json:"plain_http"`
	Encrypted []byte    `json:"-"`
	UpdatedAt time.Time `json:"updated_at"`
}

const selectSecrets = `SELECT queue, name, hosts, header, plain_http, encrypted, updated_at FROM sandpit_secrets `

// SaveSecret adds a secret, or replaces the one of its queue and name.
func (s *Store) SaveSecret(ctx context.Context, secret Secret) error {
	_, err := s.pool.Exec(ctx, `
		INSERT INTO sandpit_secrets (queue, name, hosts, header, plain_http, encrypted) VALUES ($1, $2, $3, $4, $5, $6)
		ON CONFLICT (queue, name) DO UPDATE SET hosts = $3, header = $4, plain_http = $5, encrypted = $6, updated_at = now()`,
		secret.Queue, secret.Name, secret.Hosts, secret.Header, secret.PlainHTTP, secret.Encrypted)
	return err
}

// Secrets lists a queue's secrets, or with no queue all, sorted.
func (s *Store) Secrets(ctx context.Context, queue string) ([]Secret, error) {
	return allRows[Secret](ctx, s, selectSecrets+`WHERE $1 IN ('', queue) ORDER BY queue COLLATE "C", name COLLATE "C"`, queue)
}

// NamedSecrets gives those of the names that the queue has, in the order of the names.
func (s *Store) NamedSecrets(ctx context.Context, queue string, names []string) ([]Secret, error) {
	return allRows[Secret](ctx, s, selectSecrets+`WHERE queue = $1 AND name = ANY($2::text[]) ORDER BY array_position($2::text[], name)`, queue, names)
}

// RemoveSecret returns ErrNotFound if there is none.
func (s *Store) RemoveSecret(ctx context.Context, queue, name string) error {
	return notFound(s.pool.QueryRow(ctx, `DELETE FROM sandpit_secrets WHERE queue = $1 AND name = $2 RETURNING name`, queue, name).Scan(&name))
}

// ReencryptSecret replaces the encrypted value of a secret, unless the secret has changed since it was read.
func (s *Store) ReencryptSecret(ctx context.Context, read Secret, encrypted []byte) error {
	_, err := s.pool.Exec(ctx, `UPDATE sandpit_secrets SET encrypted = $4 WHERE queue = $1 AND name = $2 AND encrypted = $3`,
		read.Queue, read.Name, read.Encrypted, encrypted)
	return err
}

// Authority is the deployment's certificate authority, with its encrypted private key.
type Authority struct{ Certificate, Encrypted []byte }

// Authority returns ErrNotFound until the first secret is set.
func (s *Store) Authority(ctx context.Context) (Authority, error) {
	return oneRow[Authority](ctx, s, `SELECT certificate, encrypted FROM sandpit_secret_authority`)
}

// SaveAuthority stores the first authority, or replaces the one that was read. Otherwise it changes nothing.
func (s *Store) SaveAuthority(ctx context.Context, read, next Authority) error {
	_, err := s.pool.Exec(ctx, `
		INSERT INTO sandpit_secret_authority AS old (certificate, encrypted) VALUES ($1, $2)
		ON CONFLICT (only_row) DO UPDATE SET certificate = $1, encrypted = $2 WHERE old.encrypted = $3`,
		next.Certificate, next.Encrypted, read.Encrypted)
	return err
}
