// Package caches keeps read-only package caches for npm, pip, cargo and Go.
//
// A Filler runs the tool in a sandbox and takes what it downloaded. The Catalog stores that tree as a tar
// in NATS, named by its hash, and lists it in Postgres, so every replica can mount it.
package caches

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/store"
)

var (
	validName    = regexp.MustCompile(`^[A-Za-z0-9_-]{1,64}$`)
	validVersion = regexp.MustCompile(fmt.Sprintf(`^[0-9a-f]{%d}$`, versionLength))
)

// Store is what a catalog needs of Postgres.
type Store interface {
	AddCache(ctx context.Context, cache store.Cache) (store.Cache, error)
	Cache(ctx context.Context, name, version string) (store.Cache, error)
	Caches(ctx context.Context) ([]store.Cache, error)
	RemoveCache(ctx context.Context, name, version string) (versions []string, err error)
}

// Catalog is a deployment's caches. It is safe for concurrent use.
type Catalog struct {
	store Store
	trees trees
}

// New does no I/O. The first fill makes the bucket.
func New(db Store, js jetstream.JetStream) *Catalog {
	return &Catalog{store: db, trees: trees{js: js}}
}

// Resolve finds the caches that a job names, each as name or name@version. Its env adds the tools' set-up to the own
// variables of a step that may reach the hosts in allow. A name that cannot be used gives a *jobs.InvalidError.
func (c *Catalog) Resolve(ctx context.Context, names []string) (mounts []runtimes.Cache, env func(allow, own []string) []string, err error) {
	var found []store.Cache
	for _, reference := range names {
		cache, err := c.find(ctx, reference)
		if err != nil {
			return nil, nil, err
		}
		repeated, err := checkCombination(found, cache)
		if err != nil {
			return nil, nil, err
		}
		if !repeated {
			found = append(found, cache)
			mounts = append(mounts, runtimes.Cache{Name: cache.Name, Version: cache.Version, Open: c.trees.opener(cache)})
		}
	}
	return mounts, func(allow, own []string) []string { return stepEnv(found, allow, own) }, nil
}

func (c *Catalog) find(ctx context.Context, reference string) (store.Cache, error) {
	name, version, err := parseReference(reference)
	if err != nil {
		return store.Cache{}, invalid("%v", err)
	}
	cache, err := c.store.Cache(ctx, name, version)
	if errors.Is(err, store.ErrNotFound) {
		return cache, invalid("%v", unknown(reference))
	}
	if err != nil {
		return cache, fmt.Errorf("look up the cache %s: %w", reference, err)
	}
	if _, known := toolNamed(cache.Tool); !known {
		return cache, invalid("%q is a cache for %s, which this version of Sandpit does not know", name, cache.Tool)
	}
	return cache, nil
}

func checkCombination(found []store.Cache, cache store.Cache) (repeated bool, err error) {
	tool, _ := toolNamed(cache.Tool)
	for _, other := range found {
		switch {
		case other.Name == cache.Name && other.Version == cache.Version:
			return true, nil
		case other.Name == cache.Name:
			return false, invalid("%q is named in two versions", cache.Name)
		case other.Tool == cache.Tool && !tool.readsSeveral:
			return false, invalid("%q and %q are both for %s, which reads only one cache", other.Name, cache.Name, cache.Tool)
		}
	}
	return false, nil
}

// List gives every version of every cache, by name, the current version first.
func (c *Catalog) List(ctx context.Context) ([]store.Cache, error) { return c.store.Caches(ctx) }

// Remove deletes name@version, or every version of a name, and returns the versions.
// A sandbox that has one mounted keeps it.
func (c *Catalog) Remove(ctx context.Context, reference string) (versions []string, err error) {
	name, version, err := parseReference(reference)
	if err != nil {
		return nil, err
	}
	// The rows go first, so that no job is given a cache whose tree is gone.
	if versions, err = c.store.RemoveCache(ctx, name, version); err != nil {
		return nil, err
	}
	if err := c.trees.remove(ctx, name, version); err != nil {
		return versions, fmt.Errorf("jobs no longer get %s, but its room in NATS is not freed; remove it again: %w", reference, err)
	}
	if len(versions) == 0 {
		return nil, unknown(reference)
	}
	return versions, nil
}

// CheckName reports what is wrong with the name for a new cache.
func CheckName(name string) error {
	if !validName.MatchString(name) {
		return fmt.Errorf("a cache's name is 1 to 64 of A-Z a-z 0-9 _ -, not %.100q", name)
	}
	return nil
}

func parseReference(reference string) (name, version string, err error) {
	name, version, pinned := strings.Cut(reference, "@")
	if pinned && !validVersion.MatchString(version) {
		return "", "", fmt.Errorf("%.100q has no valid version: that is the %d hex digits that `sandpit cache list` shows", reference, versionLength)
	}
	return name, version, CheckName(name)
}

func unknown(reference string) error {
	return fmt.Errorf("there is no cache %q; `sandpit cache list` shows those that are filled", reference)
}

func invalid(format string, args ...any) error {
	return &jobs.InvalidError{Field: "caches", Problem: fmt.Sprintf(format, args...)}
}
