package store_test

import (
	"errors"
	"fmt"
	"reflect"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/store"
)

var roomy = store.BuildBounds{Count: 100, Bytes: 1 << 20}

func claimed(t *testing.T, s *store.Store, id string) store.Claim {
	t.Helper()
	claim, err := s.Claim(t.Context(), request(id, time.Hour))
	must.Succeed(t, err)
	return claim
}

func TestOneJobTakesOverABuildThatLostItsBuilder(t *testing.T) {
	t.Parallel()
	s, ctx, key := migrated(t), t.Context(), []byte("key")
	race := func(round string) (builder store.Claim) {
		claims, errs := make([]store.Claim, 8), make([]error, 8)
		var group sync.WaitGroup
		for i := range claims {
			claims[i] = claimed(t, s, fmt.Sprint(round, i))
		}
		for i := range claims {
			group.Go(func() { _, errs[i] = s.TakeBuild(ctx, claims[i], key) })
		}
		group.Wait()
		for i, err := range errs {
			if err == nil && builder.ID == "" {
				builder = claims[i]
			} else if !errors.Is(err, store.ErrBuilding) {
				t.Fatalf("%s: got %v", round, errs)
			}
		}
		if builder.ID == "" {
			t.Fatalf("%s: nobody builds", round)
		}
		return builder
	}
	must.Succeed(t, s.AbandonBuild(ctx, race("new"), key))
	must.Succeed(t, s.Renew(ctx, race("abandoned"), -time.Second))
	must.Succeed(t, s.Release(ctx, race("lapsed"), store.Fault{}, true))
	replaced := race("released")
	must.Succeed(t, s.Commit(ctx, replaced, finished(replaced.ID, ""), ""))
	builder, waiter := race("finished"), claimed(t, s, "waiter")

	must.Succeed(t, errors.Join(s.AbandonBuild(ctx, replaced, key), s.MarkBuildUnshared(ctx, replaced, key)))
	if _, err := s.TakeBuild(ctx, waiter, key); !errors.Is(err, store.ErrBuilding) {
		t.Fatalf("after a replaced builder gave up: %v", err)
	}
	must.Succeed(t, s.MarkBuildUnshared(ctx, builder, key))
	if _, err := s.TakeBuild(ctx, waiter, key); !errors.Is(err, store.ErrUnshared) {
		t.Fatalf("after a failed build: %v", err)
	}
	first := store.Build{Workspace: []byte("\x00\xff"), WorkspaceBytes: 1, Stdout: []byte("o"), Stderr: []byte("\x00"), StdoutDropped: 2, StderrDropped: 3}
	must.Succeed(t, s.SaveBuild(ctx, "q", key, first, roomy))
	must.Succeed(t, s.SaveBuild(ctx, "q", key, store.Build{Workspace: []byte("second")}, roomy))
	if got, err := s.TakeBuild(ctx, waiter, key); err != nil || !reflect.DeepEqual(got, &first) {
		t.Fatalf("got %+v, %v", got, err)
	}
}

func TestAQueueKeepsTheBuildsThatItUsedLast(t *testing.T) {
	t.Parallel()
	s, ctx := migrated(t), t.Context()
	has := func(queue, key string) bool {
		build, err := s.TakeBuild(ctx, store.Claim{Queue: queue}, []byte(key))
		must.Succeed(t, err)
		return build != nil
	}
	all := map[string]store.BuildBounds{"count": {Count: 2, Bytes: 1000}, "bytes": {Count: 100, Bytes: 25}}
	for queue, bounds := range all {
		for _, key := range []string{"used", "unused", "new"} {
			must.Succeed(t, s.SaveBuild(ctx, queue, []byte(key), store.Build{Workspace: []byte("12345"), Stderr: []byte("67890")}, bounds))
			has(queue, "used")
		}
	}
	for queue := range all {
		if used, unused, added := has(queue, "used"), has(queue, "unused"), has(queue, "new"); !used || unused || !added {
			t.Errorf("bounded by %s: has used %v, unused %v, new %v", queue, used, unused, added)
		}
	}
}

func TestFailedBuildsPushOutNoneAndDoNotPileUp(t *testing.T) {
	t.Parallel()
	url, ctx := testenv.Postgres(t), t.Context()
	s := open(t, url)
	_, err := s.Migrate(ctx)
	must.Succeed(t, err)
	conn, err := pgx.Connect(ctx, url)
	must.Succeed(t, err)
	defer conn.Close(ctx)
	claim := claimed(t, s, "builder")
	save := func(key string) {
		must.Succeed(t, s.SaveBuild(ctx, "q", []byte(key), store.Build{Workspace: []byte("w")}, store.BuildBounds{Count: 2, Bytes: 100}))
	}
	take := func(key string) []byte {
		_, err := s.TakeBuild(ctx, claim, []byte(key))
		must.Succeed(t, err)
		return []byte(key)
	}
	save("old")
	take("building")
	must.Succeed(t, s.MarkBuildUnshared(ctx, claim, take("stale")))
	_, err = conn.Exec(ctx, `UPDATE sandpit_builds SET used_at = used_at - interval '61 seconds'`)
	must.Succeed(t, err)
	must.Succeed(t, s.MarkBuildUnshared(ctx, claim, take("failed1")))
	must.Succeed(t, s.MarkBuildUnshared(ctx, claim, take("failed2")))
	save("new")
	var keys string
	must.Succeed(t, conn.QueryRow(ctx, `SELECT string_agg(encode(key, 'escape'), ' ' ORDER BY key) FROM sandpit_builds`).Scan(&keys))
	if keys != "building failed1 failed2 new old" {
		t.Errorf("the table has %s", keys)
	}
}
