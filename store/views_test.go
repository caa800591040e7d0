package store_test

import (
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
)

func manual(t *testing.T) string {
	t.Helper()
	text, err := os.ReadFile("../docs/sql.md")
	must.Succeed(t, err)
	return string(text)
}

// ask gives the rows of a query, with bars between them.
func ask(t *testing.T, s *store.Store, query string) string {
	t.Helper()
	rows, err := s.Answer(t.Context(), store.Recipe{SQL: query})
	must.Succeed(t, err)
	return strings.Join(rows, " | ")
}

func ran(status jobs.Status, reason string, wallMS, memoryMB float64) jobs.Result {
	return jobs.Result{
		Status: status, Reason: reason, Language: "python", QueueMS: wallMS / 10, RunMS: wallMS, CPUMS: wallMS,
		Steps: []jobs.StepResult{{
			Kind: jobs.KindRun, Status: status, Reason: reason, WallMS: wallMS, PeakMemoryMB: memoryMB,
			Limits: jobs.Limits{TimeoutS: 15, MemoryMB: 256, CPUs: 0.5, OutputBytes: 1024},
		}},
	}
}

// aDay records a few jobs as workers do, and a copy of each from two days ago that no answer may count.
func aDay(t *testing.T) *store.Store {
	t.Helper()
	s, ctx := migrated(t), t.Context()
	chatty := ran(jobs.StatusSucceeded, "", 3000, 40)
	chatty.StdoutDropped = 9
	denied := ran(jobs.StatusFailed, jobs.ReasonExit, 2000, 10)
	denied.Egress = []jobs.Egress{{Host: "example.com", Port: 443, Reason: "not_in_job_list", Count: 3}, {Host: "example.org", Port: 443, Allowed: true, Count: 1}}
	for _, prefix := range []string{"old-", ""} {
		for id, result := range map[string]jobs.Result{
			"quick": ran(jobs.StatusSucceeded, "", 1000, 20), "chatty": chatty, "denied": denied,
			"slow": ran(jobs.StatusTimeout, jobs.ReasonTimeLimit, 15000, 10), "slower": ran(jobs.StatusTimeout, jobs.ReasonTimeLimit, 16000, 10),
			"invalid": {Status: jobs.StatusRejected, Reason: jobs.ReasonInvalidJob, Language: "cobol"},
		} {
			asked := request(prefix+id, time.Hour)
			if asked.Attempt = id != "invalid"; strings.HasPrefix(id, "slow") {
				asked.Labels = map[string]string{"team": "search"}
			}
			claim, err := s.Claim(ctx, asked)
			must.Succeed(t, err)
			if id == "quick" {
				must.Succeed(t, s.Release(ctx, claim, store.Fault{Reason: jobs.ReasonSandboxLost}, false))
				asked.Worker, asked.Token = "w2", asked.Token+1
				claim, err = s.Claim(ctx, asked)
				must.Succeed(t, err)
			}
			result.Attempts = claim.Attempts
			must.Succeed(t, s.Commit(ctx, claim, result, ""))
		}
	}
	ask(t, s, `UPDATE sandpit_jobs SET submitted_at = now() - interval '2 days', finished_at = now() - interval '2 days' WHERE id LIKE 'old-%'`)
	_, err := s.Claim(ctx, request("running", time.Hour))
	must.Succeed(t, err)
	for _, id := range []string{"idle", "busy", "done", "old"} {
		_, _, err := s.CreateSandbox(ctx, store.NewSandbox{Request: jobs.Sandbox{Queue: "q", ID: id, TTLS: 900, OnTTL: jobs.OnTTLEnd}, Fingerprint: []byte{1}})
		must.Succeed(t, err)
	}
	ask(t, s, `
		UPDATE sandpit_sandboxes SET state = 'running', worker = 'w', created_at = now() - interval '3 days', cpu_ms = 4000, peak_memory_mb = 30;
		UPDATE sandpit_sandboxes SET state = 'ended', reason = 'expired', ended_at = now() - CASE id WHEN 'old' THEN interval '2 days' ELSE '0' END
		WHERE id IN ('done', 'old');
		UPDATE sandpit_jobs SET sandbox = CASE id WHEN 'quick' THEN 'busy' WHEN 'old-quick' THEN 'idle' END`)
	must.Succeed(t, s.SaveBacklog(ctx, "q", 7, time.Time{}))
	must.Succeed(t, s.SaveSweep(ctx, store.JanitorSweep{Janitor: "j", Part: "sandboxes"}, []store.JanitorAction{
		{At: time.Now(), Kind: "sandbox", Name: "a", Reason: "orphaned", Count: 1}, {At: time.Now(), Kind: "sandbox", Name: "b", Reason: "orphaned", Count: 1},
		{At: time.Now().Add(-48 * time.Hour), Kind: "sandbox", Name: "c", Reason: "orphaned", Count: 1},
	}))
	for _, worker := range []store.Worker{{ID: "w", State: "ready"}, {ID: "w2", State: "waiting", Problem: "no Docker"}, {ID: "w3", State: "ready"}} {
		worker.Host, worker.Queues, worker.Slots, worker.Offer, worker.Pools = "h", []string{"q"}, 4, json.RawMessage(`{}`), json.RawMessage(`[]`)
		_, err = s.CheckIn(ctx, worker)
		must.Succeed(t, err)
	}
	// A time to come keeps a worker alive however slowly the test runs.
	ask(t, s, `UPDATE sandpit_workers SET seen_at = now() + CASE id WHEN 'w3' THEN interval '-1 hour' ELSE interval '1 hour' END`)
	return s
}

func TestTheCookbookAnswersItsQuestions(t *testing.T) {
	s := aDay(t)
	answers := map[string]string{
		"How did the last day go?":                                 "q succeeded 2 | q timeout 2 | q failed 1 | q rejected 1",
		"Why do jobs not succeed?":                                 "python timeout time_limit 2 slower | cobol rejected invalid_job 1 invalid | python failed exit 1 denied",
		"Which limits are too low?":                                "q python run timeout_s 15 2 | q python run output_bytes 1024 1",
		"How much time and memory do the steps that succeed need?": "python run 2 3000 40",
		"Should I add workers?":                                    "q 1 4 1 7 0 1600",
		"Which jobs ran longest?":                                  "q slower timeout 16000 | q slow timeout 15000 | q chatty succeeded 3000 | q denied failed 2000 | q quick succeeded 1000",
		"Who uses the CPU, by the label `team`?":                   "search 2 31 | (none) 4 6",
		"Which hosts were denied?":                                 "example.com 443 not_in_job_list 1 3",
		"On which workers are tries lost?":                         "w sandbox_lost 1",
		"Which workers take no jobs, and why?":                     "w2 h waiting no Docker | w3 h lost",
		"What has the janitor removed?":                            "sandbox orphaned 2",
		"How do live sandboxes end?":                               "q expired 1 4 30",
		"Which live sandboxes have had no command for an hour?":    "q idle w",
	}
	for _, recipe := range store.Cookbook() {
		if got, want := ask(t, s, recipe.SQL), answers[recipe.Question]; got != want || want == "" {
			t.Errorf("%s\n got %s\nwant %s", recipe.Question, got, want)
		}
	}
	if len(store.Cookbook()) != len(answers) {
		t.Error("cookbook.sql and this test must hold the same recipes")
	}
	shown := regexp.MustCompile("(?s)```sql\n-- ([^\n]+)\n(.*?)\n```").FindStringSubmatch(manual(t))
	if shown == nil || !slices.Contains(store.Cookbook(), store.Recipe{Question: shown[1], SQL: shown[2]}) {
		t.Errorf("docs/sql.md must show a recipe of cookbook.sql, and shows %q", shown)
	}
}

func TestWhatThePagesRead(t *testing.T) {
	s, ctx, from := aDay(t), t.Context(), time.Now().Add(-90*time.Minute)
	trends, err := s.Trends(ctx, from, time.Hour)
	must.Succeed(t, err)
	slices.SortFunc(trends, func(a, b store.Trend) int { return a.Interval - b.Interval })
	if got, want := fmt.Sprintf("%.5v", trends), fmt.Sprintf("%.5v", []store.Trend{
		{Interval: store.WholeSpan, Succeeded: 2, Failed: 1, Limited: 2, Unrun: 1, RunMS: []float64{3000, 15800}, QueueMS: []float64{300, 1580}},
		{Interval: 1, Succeeded: 2, Failed: 1, Limited: 2, Unrun: 1, RunMS: []float64{3000, 15800}, QueueMS: []float64{300, 1580}},
	}); got != want {
		t.Errorf("trends: %s, want %s", got, want)
	}
	hits, err := s.LimitsHit(ctx, from, 10)
	must.Succeed(t, err)
	want := store.LimitHits{Queue: "q", Language: "python", Kind: jobs.KindRun, Limit: "output_bytes", Value: 1024, Jobs: 1, Of: 5, Latest: "chatty"}
	if len(hits) != 2 || hits[0].Jobs != 2 || hits[1] != want {
		t.Errorf("limits hit: %v", hits)
	}
	for id, want := range map[string]string{"quick": "1 w interrupted;2 w2 succeeded;", "running": "1 w running;", "invalid": ""} {
		attempts, err := s.Attempts(ctx, "q", id)
		must.Succeed(t, err)
		var got strings.Builder
		for _, attempt := range attempts {
			fmt.Fprintf(&got, "%d %s %s;", attempt.Number, attempt.Worker, attempt.Status)
		}
		if got.String() != want {
			t.Errorf("attempts of %s: %s, want %s", id, &got, want)
		}
	}
}

func TestEveryColumnOfEveryViewIsDocumented(t *testing.T) {
	columns := ask(t, migrated(t), `
		SELECT table_name, column_name FROM information_schema.columns JOIN information_schema.views USING (table_schema, table_name)
		WHERE table_schema = 'public'`)
	for pair := range strings.SplitSeq(columns, " | ") {
		view, column, _ := strings.Cut(pair, " ")
		_, section, _ := strings.Cut(manual(t), "### `"+view+"`")
		if section, _, _ = strings.Cut(section, "\n#"); !strings.Contains(section, "`"+column+"`") {
			t.Errorf("docs/sql.md lacks %s.%s", view, column)
		}
	}
}
