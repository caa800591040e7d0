package store_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
)

func waitingForLocks(t *testing.T, admin *pgx.Conn) (count int) {
	t.Helper()
	must.Succeed(t, admin.QueryRow(t.Context(), `SELECT count(*) FROM pg_locks WHERE NOT granted`).Scan(&count))
	return count
}

func TestStuckReportsHoldUpNobodyElse(t *testing.T) {
	address, admin := administered(t)
	s, ctx := open(t, address+"&pool_max_conns=1"), t.Context()
	s.SetReportTimes(testenv.Patience, testenv.Patience)
	execute(t, admin, `SELECT pg_advisory_lock(1)`)
	const flood = 40
	ended := make(chan error, flood)
	for range flood {
		go func() {
			_, err := s.Answer(ctx, store.Recipe{SQL: `SELECT pg_advisory_xact_lock(1)`})
			ended <- err
		}()
	}
	testenv.Eventually(t, "a report is stuck", func() bool { return waitingForLocks(t, admin) > 0 })

	claim, err := s.Claim(ctx, request("a", time.Hour))
	must.Succeed(t, err)
	must.Succeed(t, s.Commit(ctx, claim, finished("a", ""), ""))
	if found, err := s.History(ctx, store.Filter{Reader: "another"}); err != nil || len(found) != 1 {
		t.Errorf("another reader found %v, %v", found, err)
	}
	if count := waitingForLocks(t, admin); count != 1 || len(ended) > 0 {
		t.Errorf("the flood holds %d connections, and %d of its reports have ended", count, len(ended))
	}
	execute(t, admin, `SELECT pg_advisory_unlock(1)`)
	for range flood {
		must.Succeed(t, <-ended)
	}
}

func TestTheServerStopsAReportAtItsLimit(t *testing.T) {
	address, admin := administered(t)
	for _, address := range []string{address, testenv.PgBouncer(t, address)} {
		s, ctx := open(t, address), t.Context()
		s.SetReportTimes(testenv.Patience, 50*time.Millisecond)
		execute(t, admin, `BEGIN; LOCK sandpit_jobs`)
		_, history := s.History(ctx, store.Filter{Language: "rust"})
		_, trends := s.Trends(ctx, time.Now(), time.Minute)
		_, limits := s.LimitsHit(ctx, time.Now(), 1)
		for _, err := range []error{history, trends, limits} {
			if !errors.Is(err, store.ErrReportTooSlow) {
				t.Errorf("got %v", err)
			}
		}
		testenv.Eventually(t, "no query lives on", func() bool { return waitingForLocks(t, admin) == 0 })
		execute(t, admin, `COMMIT`)
		s.SetReportTimes(testenv.Patience, time.Hour)
		if got := ask(t, s, `SHOW statement_timeout`); got != "1h" {
			t.Errorf("the server has the limit %s", got)
		}
		// No session keeps the limit for its next user.
		next, err := pgx.Connect(ctx, address)
		must.Succeed(t, err)
		for range 4 {
			var limit string
			if err := next.QueryRow(ctx, `SHOW statement_timeout`, pgx.QueryExecModeExec).Scan(&limit); err != nil || limit != "0" {
				t.Errorf("a session has the limit %s: %v", limit, err)
			}
		}
		must.Succeed(t, next.Close(ctx))
	}
}

// mixedHistory has sample jobs, of which the oldest differ from the rest in each field that can be searched.
func mixedHistory(t *testing.T, size int, newest time.Time) *store.Store {
	t.Helper()
	s := migrated(t)
	s.SetReportTimes(testenv.Patience, testenv.Patience)
	must.Succeed(t, s.AddSampleHistory(t.Context(), 0, size, newest, time.Second))
	ask(t, s, fmt.Sprintf(`
		UPDATE sandpit_jobs SET queue = 'old', language = 'go', status = 'succeeded', token = 'old', labels = '{"run": "old"}' WHERE message_seq >= %d;
		UPDATE sandpit_jobs SET status = 'running', finished_at = NULL WHERE message_seq %% 997 = 1;
		UPDATE sandpit_jobs SET submitted_at = date_trunc('minute', submitted_at) WHERE message_seq < 200;
		ANALYZE sandpit_jobs`, size-300))
	return s
}

func TestEverySearchIsRightAndReadsLittle(t *testing.T) {
	const size = 20000
	newest := time.Now().Truncate(time.Second)
	s, ctx, random := mixedHistory(t, size, newest), t.Context(), rand.New(rand.NewPCG(5, 6))
	// Each choice has the same condition in plain SQL.
	type choice struct {
		sql string
		set func(*store.Filter)
	}
	queues := func(names ...string) choice {
		return choice{"queue IN ('" + strings.Join(names, "', '") + "')", func(f *store.Filter) { f.Queues = names }}
	}
	statuses := func(a, b jobs.Status) choice {
		return choice{fmt.Sprintf("status IN ('%s', '%s')", a, b), func(f *store.Filter) { f.Statuses = []jobs.Status{a, b} }}
	}
	language := func(name string) choice {
		return choice{"language = '" + name + "'", func(f *store.Filter) { f.Language = name }}
	}
	label := func(name, value string) choice {
		return choice{"labels ->> '" + name + "' = '" + value + "'", func(f *store.Filter) { f.Labels = map[string]string{name: value} }}
	}
	token := func(name string) choice {
		return choice{"token = '" + name + "'", func(f *store.Filter) { f.Token = name }}
	}
	middle := newest.Add(-size / 2 * time.Second)
	fields := [][]choice{
		{queues("default"), queues("old"), queues("none"), queues("batch", "old", "batch")},
		{statuses("succeeded", "succeeded"), statuses("error", "running"), statuses("failed", "timeout"), statuses("queued", "cancelled")},
		{language("python"), language("go"), language("rust")},
		{token("agent"), token("ci"), token("old"), token("none")},
		{label("team", "team-3"), label("run", "old"), label("run", "none"), {"id = 'sample-9'", func(f *store.Filter) { f.ID = "sample-9" }}},
		{
			{"submitted_at >= '" + middle.Format(time.RFC3339) + "'", func(f *store.Filter) { f.Since = middle }},
			{"submitted_at < '" + middle.Format(time.RFC3339) + "'", func(f *store.Filter) { f.Until = middle }},
		},
	}
	for range 80 {
		filter, condition := store.Filter{Limit: 10}, "true"
		for _, choices := range fields {
			if random.IntN(5) < 2 {
				chosen := choices[random.IntN(len(choices))]
				chosen.set(&filter)
				condition += " AND " + chosen.sql
			}
		}
		most := size / 20
		if filter.Labels != nil {
			// The newest 5,000 rows, and then those with the label.
			most += 5000 + size/7
		}
		var found []string
		for range 2 {
			if read, err := s.RowsRead(ctx, filter); err != nil || read > most {
				t.Errorf("%s read %d rows: %v", condition, read, err)
			}
			page, err := s.History(ctx, filter)
			must.Succeed(t, err)
			for _, entry := range page {
				found, filter.After = append(found, entry.ID), &entry
			}
		}
		want, err := s.Answer(ctx, store.Recipe{SQL: `SELECT id FROM job_history WHERE ` + condition + ` ORDER BY submitted_at DESC, queue DESC, id DESC LIMIT 20`})
		if err != nil || !slices.Equal(found, want) {
			t.Errorf("%s found %v, want %v: %v", condition, found, want, err)
		}
	}
	if plan := ask(t, s, `EXPLAIN SELECT * FROM job_limit_hits WHERE finished_at > now() - interval '1 hour'`); !strings.Contains(plan, "sandpit_jobs_limited") {
		t.Errorf("limits are found without their index: %s", plan)
	}
}

func TestEveryKindOfLimitHitIsListed(t *testing.T) {
	s, ctx := migrated(t), t.Context()
	limits := jobs.Limits{TimeoutS: 1.5, MemoryMB: 2, DiskMB: 3, Pids: 4, OutputBytes: 5, CPUs: 0.5, CPUS: 6}
	var want []string
	for id, test := range map[string]struct {
		first jobs.StepResult
		last  jobs.Output
		hits  string
	}{
		"a": {first: jobs.StepResult{Reason: "time_limit"}, hits: "1 timeout_s 1.5"},
		"b": {first: jobs.StepResult{Reason: "memory_limit"}, hits: "1 memory_mb 2"},
		"c": {first: jobs.StepResult{Reason: "disk_full"}, hits: "1 disk_mb 3"},
		"d": {first: jobs.StepResult{Reason: "process_limit"}, hits: "1 pids 4"},
		"e": {first: jobs.StepResult{ThrottledMS: 1000.5}, hits: "1 cpus 0.5"},
		"f": {first: jobs.StepResult{Output: jobs.Output{StdoutDropped: 1}}, hits: "1 output_bytes 5"},
		"g": {first: jobs.StepResult{Output: jobs.Output{StderrDropped: 1}}, hits: "1 output_bytes 5"},
		"h": {last: jobs.Output{StdoutDropped: 1}, hits: "2 output_bytes 5"},
		"i": {last: jobs.Output{StderrDropped: 1}, hits: "2 output_bytes 5"},
		"j": {first: jobs.StepResult{Reason: "exit", ThrottledMS: 1000}},
		"k": {first: jobs.StepResult{Reason: "cpu_limit"}, hits: "1 cpu_s 6"},
	} {
		claim, err := s.Claim(ctx, request(id, time.Hour))
		must.Succeed(t, err)
		test.first.Limits = limits
		must.Succeed(t, s.Commit(ctx, claim, jobs.Result{Output: test.last, Steps: []jobs.StepResult{test.first, {Limits: limits}}}, ""))
		if test.hits != "" {
			want = append(want, id+" "+test.hits)
		}
	}
	slices.Sort(want)
	if got := ask(t, s, `SELECT id, step, limit_name, limit_value FROM job_limit_hits ORDER BY id`); got != strings.Join(want, " | ") {
		t.Errorf("got %s, want %q", got, want)
	}
}
