// Package builds has the jobs of a queue that need the same build make it once, on any number of workers.
//
// Postgres holds each build, and says which job is making it. Sharing only saves work: whenever
// it fails, a job builds for itself.
//
// A job waits for another's build for at most twice the sum of its timeout and its bound on starved time, plus 15 s.
// After a build has failed, identical ones run side by side for a minute, as the cause may be passing. A queue keeps the 2,000 that were
// used last, within 512 MB. The table is unlogged, so a crash or a failover of Postgres empties it. The key has the image's digest,
// and each host makes its own default images, so builds in those are shared only among the workers of one host.
package builds

import (
	"context"
	"crypto/sha256"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/store"
)

// MaxBytes bounds one build: the archive of its workspace before compression, and its output.
const MaxBytes = 32 << 20

const (
	// pollInterval is how often a worker asks about a build that another worker is making.
	pollInterval = 50 * time.Millisecond
	queryTimeout = 10 * time.Second
)

var perQueue = store.BuildBounds{Count: 2000, Bytes: 512 << 20}

// Build is what a compile step left, and what it printed.
type Build = store.Build

// Key is a hash of all that can affect a build.
type Key [sha256.Size]byte

// Store is what sharing needs of Postgres.
type Store interface {
	TakeBuild(ctx context.Context, claim store.Claim, key []byte) (*Build, error)
	SaveBuild(ctx context.Context, queue string, key []byte, build Build, bounds store.BuildBounds) error
	MarkBuildUnshared(ctx context.Context, claim store.Claim, key []byte) error
	AbandonBuild(ctx context.Context, claim store.Claim, key []byte) error
}

// Shared is one worker's way to the builds. It is safe for concurrent use.
type Shared struct {
	Store Store
	Log   *slog.Logger
	// gates holds a channel for each build that a job here is making or asking about. The other jobs
	// wait for it to close, so they cost no queries, and learn at once that the build has ended.
	gates sync.Map
}

// Job is a claimed job that may share its build.
type Job struct {
	shared *Shared
	claim  store.Claim
}

// For names the job that asks. It is given only the builds of its own queue.
func (s *Shared) For(claim store.Claim) Job { return Job{s, claim} }

// Await gives the build, or else the turn to make it, which the caller must end. For a build that is
// under way it waits, but no longer than patience. It fails only if ctx ends.
func (j Job) Await(ctx context.Context, key Key, patience time.Duration) (*Build, *Turn, error) {
	waiting, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	turn := &Turn{job: j, key: key}
	if leave, entered := j.enter(waiting, key); entered {
		build, err := j.poll(waiting, key)
		if build == nil && err == nil {
			turn.leave = leave
			return nil, turn, nil
		}
		leave()
		if build != nil {
			return build, nil, nil
		}
		if waiting.Err() == nil && !errors.Is(err, store.ErrUnshared) {
			j.warn(err)
		}
	}
	if ctx.Err() != nil {
		return nil, nil, context.Cause(ctx)
	}
	return nil, turn, nil
}

func (j Job) enter(ctx context.Context, key Key) (leave func(), entered bool) {
	name, ours := [2]any{j.claim.Queue, key}, make(chan struct{})
	for {
		theirs, taken := j.shared.gates.LoadOrStore(name, ours)
		if !taken {
			return func() { j.shared.gates.Delete(name); close(ours) }, true
		}
		select {
		case <-theirs.(chan struct{}):
		case <-ctx.Done():
			return nil, false
		}
	}
}

func (j Job) poll(ctx context.Context, key Key) (*Build, error) {
	for {
		query, cancel := context.WithTimeout(ctx, queryTimeout)
		build, err := j.shared.Store.TakeBuild(query, j.claim, key[:])
		cancel()
		if !errors.Is(err, store.ErrBuilding) {
			return build, err
		}
		select {
		case <-time.After(pollInterval):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

func (j Job) warn(err error) {
	j.shared.Log.Warn("a build cannot be shared", "queue", j.claim.Queue, "job", j.claim.ID, "error", err)
}

// Turn is a job's making of a build. The first call of Save, KeepPrivate or Abandon ends it, and later ones do nothing.
type Turn struct {
	job   Job
	key   Key
	ended bool
	// leave is nil unless other jobs wait for this one.
	leave func()
}

// Save gives the build to the jobs that wait, and to later ones.
func (t *Turn) Save(ctx context.Context, build Build) {
	t.end(ctx, func(ctx context.Context) error {
		err := t.job.shared.Store.SaveBuild(ctx, t.job.claim.Queue, t.key[:], build, perQueue)
		if err != nil {
			err = errors.Join(err, t.job.shared.Store.MarkBuildUnshared(ctx, t.job.claim, t.key[:]))
		}
		return err
	})
}

// KeepPrivate is for a build that ran and may not be shared. The jobs that wait then all build at
// once, as taking turns at a program that does not compile would only delay them.
func (t *Turn) KeepPrivate(ctx context.Context) {
	t.end(ctx, func(ctx context.Context) error {
		return t.job.shared.Store.MarkBuildUnshared(ctx, t.job.claim, t.key[:])
	})
}

// Abandon is for a build that was cut short. One of the jobs that wait takes over.
func (t *Turn) Abandon(ctx context.Context) {
	t.end(ctx, func(ctx context.Context) error { return t.job.shared.Store.AbandonBuild(ctx, t.job.claim, t.key[:]) })
}

// end records the outcome even for a job that was cancelled. If it cannot, the turn ends with the job's claim.
func (t *Turn) end(ctx context.Context, record func(context.Context) error) {
	if t == nil || t.ended {
		return
	}
	t.ended = true
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), queryTimeout)
	defer cancel()
	if err := record(ctx); err != nil {
		t.job.warn(err)
	}
	if t.leave != nil {
		t.leave()
	}
}
