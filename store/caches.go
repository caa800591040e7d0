package store

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
)

// Cache is one version of a package cache.
type Cache struct {
	Name    string `json:"name"`
	Version string `json:"version"`
	Tool    string `json:"tool"`
	// Registry is empty for the tool's default.
	Registry string `json:"registry"`
	// Hosts has each host:port that the packages came from.
	Hosts    []string  `json:"hosts"`
	Bytes    int64     `json:"bytes"`
	FilledAt time.Time `json:"filled_at"`
}

const cacheColumns = `name, version, tool, registry, hosts, bytes, filled_at`

// AddCache makes a version, new or known, the current one of its name.
func (s *Store) AddCache(ctx context.Context, cache Cache) (Cache, error) {
	err := s.pool.QueryRow(ctx, `
		INSERT INTO sandpit_caches (name, version, tool, registry, hosts, bytes)
		VALUES ($1, $2, $3, $4, coalesce($5::text[], '{}'), $6)
		ON CONFLICT (name, version) DO UPDATE SET registry = $4, hosts = excluded.hosts, filled_at = clock_timestamp()
		RETURNING filled_at`,
		cache.Name, cache.Version, cache.Tool, cache.Registry, cache.Hosts, cache.Bytes,
	).Scan(&cache.FilledAt)
	return cache, err
}

// Cache finds a version, or with none given the current one. It fails with ErrNotFound.
func (s *Store) Cache(ctx context.Context, name, version string) (Cache, error) {
	return oneRow[Cache](ctx, s, `SELECT `+cacheColumns+` FROM sandpit_caches
		WHERE name = $1 AND $2 IN ('', version) ORDER BY filled_at DESC LIMIT 1`, name, version)
}

// Caches lists every version, by name, the current one first.
func (s *Store) Caches(ctx context.Context) ([]Cache, error) {
	return allRows[Cache](ctx, s, `SELECT `+cacheColumns+` FROM sandpit_caches ORDER BY name, filled_at DESC`)
}

// RemoveCache deletes a version, or with none given all of the name's, and returns those that there were.
func (s *Store) RemoveCache(ctx context.Context, name, version string) (versions []string, err error) {
	rows, err := s.pool.Query(ctx, `DELETE FROM sandpit_caches WHERE name = $1 AND $2 IN ('', version) RETURNING version`, name, version)
	if err != nil {
		return nil, err
	}
	return pgx.CollectRows(rows, pgx.RowTo[string])
}
