package store_test

import (
	"database/sql"
	"fmt"
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/pressly/goose/v3"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/migrations"
	"github.com/sandpit-run/sandpit/store"
)

// allUsage sums a queue's days, so that a test may run past midnight.
func allUsage(t *testing.T, s *store.Store, queue string) (sum store.Usage) {
	t.Helper()
	days, err := s.Usage(t.Context(), queue, time.Now().AddDate(0, 0, -9), time.Now().AddDate(0, 0, 1))
	must.Succeed(t, err)
	for _, day := range days {
		sum.Jobs, sum.CPUMS, sum.SandboxS = sum.Jobs+day.Jobs, sum.CPUMS+day.CPUMS, sum.SandboxS+day.SandboxS
	}
	return sum
}

func queuedSandbox(t *testing.T, s *store.Store, queue, id string) store.Sandbox {
	t.Helper()
	row, _, err := s.CreateSandbox(t.Context(), store.NewSandbox{Request: jobs.Sandbox{Queue: queue, ID: id, TTLS: 900, OnTTL: jobs.OnTTLEnd}, Fingerprint: []byte{1}})
	must.Succeed(t, err)
	return row
}

func runSandbox(t *testing.T, s *store.Store, row store.Sandbox) store.SandboxClaim {
	t.Helper()
	claimed, err := s.ClaimSandbox(t.Context(), row, "w", time.Hour)
	must.Succeed(t, err)
	claim := store.SandboxClaim{Queue: row.Queue, ID: row.ID, Epoch: claimed.Epoch}
	_, _, err = s.SandboxRuns(t.Context(), claim, store.StartedSandbox{Request: claimed.Request, PausedLife: time.Hour})
	must.Succeed(t, err)
	return claim
}

func TestUsageCountsEverythingOnce(t *testing.T) {
	t.Parallel()
	s, ctx, random := migrated(t), t.Context(), rand.New(rand.NewPCG(19, 16))
	want, uses := map[string]*store.Usage{}, map[string]*store.SandboxUse{}
	for _, queue := range []string{"a", "b"} {
		want[queue], uses[queue] = &store.Usage{}, &store.SandboxUse{SandboxClaim: runSandbox(t, s, queuedSandbox(t, s, queue, "box"))}
	}
	for step := range 250 {
		queue, cpuMS := []string{"a", "b"}[random.IntN(2)], float64(random.IntN(1000))
		switch kind := random.IntN(10); kind {
		case 0:
			_, err := s.RollUpUsage(ctx)
			must.Succeed(t, err)
		case 1:
			_, err := s.DeleteOlder(ctx, store.AgingHistory, 0, 100)
			must.Succeed(t, err)
		case 2, 3:
			// A report may be repeated, or overtaken by a later one.
			stale := *uses[queue]
			uses[queue].CPUMS, want[queue].CPUMS = stale.CPUMS+cpuMS, want[queue].CPUMS+cpuMS
			for _, use := range []store.SandboxUse{*uses[queue], stale, *uses[queue]}[:1+random.IntN(3)] {
				_, err := s.RenewSandboxes(ctx, []store.SandboxUse{use}, time.Hour)
				must.Succeed(t, err)
			}
		default:
			asked := request(fmt.Sprint(step), time.Hour)
			if asked.Queue = queue; kind == 4 {
				asked.Sandbox = "box"
			}
			result := finished(asked.ID, "")
			result.CPUMS = cpuMS
			first, err := s.Claim(ctx, asked)
			must.Succeed(t, err)
			last := first
			for range random.IntN(3) {
				must.Succeed(t, s.ChargeCPU(ctx, queue, asked.ID, 7))
				must.Succeed(t, s.Release(ctx, last, store.Fault{Reason: jobs.ReasonSandboxLost}, false))
				asked.Token, want[queue].CPUMS = asked.Token+1, want[queue].CPUMS+7
				last, err = s.Claim(ctx, asked)
				must.Succeed(t, err)
				if s.Commit(ctx, first, result, "") == nil {
					t.Fatal("a lost claim has committed")
				}
			}
			// Some jobs never finish, and some are committed twice.
			commits := random.IntN(3)
			for range commits {
				must.Succeed(t, s.Commit(ctx, last, result, ""))
			}
			if commits > 0 {
				if want[queue].Jobs++; asked.Sandbox == "" {
					want[queue].CPUMS += cpuMS
				}
			}
		}
		if got := allUsage(t, s, queue); got.Jobs != want[queue].Jobs || math.Abs(got.CPUMS-want[queue].CPUMS) > 0.01 {
			t.Fatalf("after step %d, %s has %+v, want %+v", step, queue, got, want[queue])
		}
	}
}

func TestASandboxIsCountedOnTheDaysOnWhichItRan(t *testing.T) {
	t.Parallel()
	s, ctx := migrated(t), t.Context()
	claim := runSandbox(t, s, queuedSandbox(t, s, "q", "box"))
	report := func(cpuMS float64) {
		_, err := s.RenewSandboxes(ctx, []store.SandboxUse{{SandboxClaim: claim, CPUMS: cpuMS}}, time.Hour)
		must.Succeed(t, err)
	}
	const back = `UPDATE sandpit_sandboxes SET counted_at = counted_at - interval '48 hours'`
	ask(t, s, back)
	report(2000)
	if got := ask(t, s, `SELECT round(cpu_ms / 100), sandbox_s FROM queue_usage ORDER BY day OFFSET 1 LIMIT 1`); got != "10 86400" {
		t.Errorf("the whole day in the middle has %s", got)
	}

	_, err := s.PauseSandbox(ctx, claim, store.PausedSandbox{InPlace: true})
	must.Succeed(t, err)
	ask(t, s, back)
	report(2000)
	_, _, err = s.SandboxRuns(ctx, claim, store.StartedSandbox{})
	must.Succeed(t, err)
	ask(t, s, `ALTER TABLE sandpit_sandboxes DISABLE TRIGGER count_usage; UPDATE sandpit_sandboxes SET lease_until = now() - interval '47 hours';
		ALTER TABLE sandpit_sandboxes ENABLE TRIGGER count_usage;`+back)
	_, err = s.SweepSandboxes(ctx, store.SandboxSweep{})
	must.Succeed(t, err)
	report(2500)
	if got := allUsage(t, s, "q"); math.Round(got.SandboxS/3600) != 48 || math.Round(got.CPUMS) != 2500 {
		t.Errorf("with a pause and a lost worker, which add no time: %+v", got)
	}
}

func TestUsageBeginsWithTheHistoryThatIsThere(t *testing.T) {
	t.Parallel()
	url, ctx := testenv.Postgres(t), t.Context()
	db, err := sql.Open("pgx", url)
	must.Succeed(t, err)
	defer db.Close()
	provider, err := goose.NewProvider(goose.DialectPostgres, db, migrations.Files, goose.WithTableName("sandpit_migrations"))
	must.Succeed(t, err)
	_, err = provider.UpTo(ctx, 5)
	must.Succeed(t, err)
	s := open(t, url)
	ask(t, s, `
		INSERT INTO sandpit_jobs (queue, id, fingerprint, message_seq, epoch, claim_token, attempts, worker, status, language, runtime, labels, submitted_at, cpu_ms, finished_at)
		SELECT 'q', id, '', 1, 1, 1, 1, 'w', 'running', '', '', '{}', now(), cpu_ms, now() - age::interval
		FROM (VALUES ('old', 1, '3 days'), ('unrun', NULL, '1 hour'), ('new', 20, '1 second'), ('running', NULL, NULL)) j (id, cpu_ms, age)`)
	_, err = s.Migrate(ctx)
	must.Succeed(t, err)
	// A worker of the first release knows nothing of usage.
	ask(t, s, `UPDATE sandpit_jobs SET cpu_ms = 300, finished_at = coalesce(finished_at, now()) WHERE id = 'running'`)
	if got := allUsage(t, s, "q"); got != (store.Usage{Jobs: 4, CPUMS: 321}) {
		t.Errorf("got %+v", got)
	}

	for _, bytes := range []int64{9, 5} {
		must.Succeed(t, s.SaveStoredBytes(ctx, map[string]int64{"q": bytes, "empty": 0}))
	}
	if got := ask(t, s, `SELECT DISTINCT queue, stored_bytes FROM queue_usage ORDER BY 2`); got != "q 0 | q 5" {
		t.Errorf("stored: %s", got)
	}
	if got, err := s.UsageToday(ctx, "empty"); err != nil || got != (store.Usage{Queue: "empty", Day: got.Day}) || time.Since(got.Day) > 25*time.Hour {
		t.Errorf("an idle queue has %+v, %v", got, err)
	}
}

func TestReleasedLayersCountNoMore(t *testing.T) {
	t.Parallel()
	s, ctx := migrated(t), t.Context()
	wantHeld := func(when string, want int64) {
		t.Helper()
		if held, err := s.HeldBytes(ctx, []string{"q"}); err != nil || held["q"] != want {
			t.Errorf("%s: %v, %v; want %d", when, held, err, want)
		}
	}
	add := func(holder store.Holder, bytes int64) store.Workspace {
		layer := store.Layer{ID: fmt.Sprint(bytes), StoredBytes: bytes}
		must.Succeed(t, s.AddLayer(ctx, holder, layer))
		return store.Workspace{Layers: []store.Layer{layer}}
	}
	build, err := s.Claim(ctx, request("build", time.Hour))
	must.Succeed(t, err)
	built := add(build.Holder(), 1)
	wantHeld("while a job runs", 1)
	must.Succeed(t, s.SaveTemplateStep(ctx, "q", "step", store.Workspace{}, built))
	_, err = s.AddTemplate(ctx, build, store.Template{Name: "t", Workspace: built.Layers})
	must.Succeed(t, err)
	must.Succeed(t, s.Commit(ctx, build, finished("build", ""), ""))

	queuedSandbox(t, s, "q", "box")
	add(store.SandboxHolder("q", "box"), 10)
	_, err = s.AddSnapshot(ctx, "shot", jobs.Sandbox{Queue: "q", ID: "box"}, store.SavedSandbox{Files: add(store.SandboxHolder("q", "box"), 100)}, time.Hour)
	must.Succeed(t, err)
	wantHeld("with a layer that two hold", 111)
	_, _, err = s.EndSandbox(ctx, "q", "box", -1, jobs.ReasonEnded, "")
	must.Succeed(t, err)
	wantHeld("after the sandbox's end", 101)
	must.Succeed(t, s.RemoveSnapshot(ctx, "q", "shot"))
	wantHeld("without the snapshot", 1)
	ask(t, s, `DELETE FROM sandpit_templates`)
	wantHeld("with only a cached step", 0)
}
