package dashboard_test

import (
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/access"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sender"
	"github.com/sandpit-run/sandpit/store"
)

// addUsage makes up a month of use by queues, of which a few use most. One in three has quotas.
func (s site) addUsage(t *testing.T, queues int) {
	t.Helper()
	_, err := s.Store.Answer(t.Context(), store.Recipe{SQL: fmt.Sprintf(`
		CREATE TEMPORARY TABLE made_up ON COMMIT DROP AS
		SELECT n, CASE WHEN n = 3 THEN repeat('W', 64) ELSE 'team-' || n END AS queue, 1.0 / (n + 1) ^ 1.4 AS size FROM generate_series(0, %d - 1) n;
		INSERT INTO sandpit_queue_settings (queue, max_running, max_sandboxes, cpu_s_per_day, storage_mb)
		SELECT queue, 8 * (n %% 3 = 0)::integer, 4 * (n %% 6 = 0)::integer, (n %% 3 = 0)::integer * ceil(size * 100000), 4096 * (n %% 6 = 0)::integer FROM made_up;
		INSERT INTO sandpit_usage (queue, day, token, jobs, cpu_ms, sandbox_s, stored_bytes)
		SELECT queue, (now() AT TIME ZONE 'UTC')::date - age, token, ceil(amount * 9000), amount * 4e7, amount * 9e4 * (k = 1)::integer, size * 3e9 * (k = 0)::integer
		FROM made_up, generate_series(0, 29) age,
		     unnest(ARRAY['', CASE WHEN n = 1 THEN $$%s$$ ELSE 'agent of ' || queue END, 'ci'], ARRAY[0, 1, 2]) AS sent (token, k),
		     LATERAL (SELECT size * (0.3 + (hashtext(queue || age || k) & 255) / 255.0) * (1 - age / 50.0) * (ARRAY[0.3, 1.5, 0.5])[k + 1] AS amount) used`,
		queues, markup)})
	must.Succeed(t, err)
}

// finish records a job as a worker would. Half of its CPU time is that of a try which gave no result.
func (s site) finish(t *testing.T, key sender.Key, queue string, cpuMS float64) {
	t.Helper()
	id := jobs.NewID()
	scope := sender.Job(queue, id)
	claim, err := s.Store.Claim(t.Context(), store.ClaimRequest{
		Queue: queue, ID: id, Fingerprint: []byte{1}, Submitted: time.Now(), Lease: time.Hour, Attempt: true, Sender: sender.Read(key.Sign(scope), scope),
	})
	must.Succeed(t, err)
	must.Succeed(t, s.Store.ChargeCPU(t.Context(), queue, id, cpuMS/2))
	must.Succeed(t, s.Store.Commit(t.Context(), claim, jobs.Result{Status: jobs.StatusSucceeded, CPUMS: cpuMS / 2}, ""))
}

// rows gives the text of a table of the page, with a bar after each row.
func (a answer) rows(id string) string {
	body := regexp.MustCompile(`(?s)id="` + id + `".*?<tbody>(.*?)</tbody>`).FindStringSubmatch(a.want(http.StatusOK).body)[1]
	return strings.Join(strings.Fields(regexp.MustCompile(`<[^>]*>`).ReplaceAllString(strings.ReplaceAll(body, "</tr>", "|"), " ")), " ")
}

func TestUsageSaysWhoUsedWhat(t *testing.T) {
	t.Parallel()
	s, ctx := newSite(t), t.Context()
	// What is used must still be today's when the page is read.
	if left := time.Until(time.Now().Truncate(24 * time.Hour).Add(24 * time.Hour)); left < time.Minute {
		time.Sleep(left)
	}
	token, _, err := access.Create(ctx, s.Store, store.Token{Name: "ci / night", Operator: true})
	must.Succeed(t, err)
	key := access.Caller{Token: token}.Key()
	s.finish(t, key, "default", 6000)
	s.finish(t, sender.Key{}, "default", 1000)
	_, err = s.Store.RollUpUsage(ctx)
	must.Succeed(t, err)
	s.finish(t, key, "batch", 1000)
	scope := sender.Creation("batch", "box")
	_, _, err = s.Store.CreateSandbox(ctx, store.NewSandbox{
		Request: jobs.Sandbox{Queue: "batch", ID: "box", TTLS: 900}, Fingerprint: []byte{1}, Sender: sender.Read(key.Sign(scope), scope),
	})
	must.Succeed(t, err)
	// The sums outlast history.
	_, err = s.Store.Answer(ctx, store.Recipe{SQL: `
		UPDATE sandpit_sandboxes SET cpu_ms = 2000;
		DELETE FROM sandpit_jobs;
		INSERT INTO sandpit_usage (queue, day, token, jobs) VALUES ('batch', current_date - 10, 'old', 70)`})
	must.Succeed(t, err)

	for _, c := range [][3]string{
		{"days=7", "queue", "default 70.0% 7 s 2 – | batch 30.0% 3 s 1 – |"},
		{"days=7", "token", "ci / night 90.0% 9 s 2 – | (no token) 10.0% 1 s 1 – |"},
		{"days=7&queue=batch", "token", "ci / night 100.0% 3 s 1 – |"},
		{"days=7&token=-", "queue", "default 100.0% 1 s 1 – |"},
		{"by=jobs", "queue", "batch 97.3% 3 s 71 – | default 2.7% 7 s 2 – |"},
	} {
		if got := s.get(t, "/usage?"+c[0]).rows(c[1]); got != c[2] {
			t.Errorf("%s, by %s: got %q, want %q", c[0], c[1], got, c[2])
		}
	}
	s.get(t, "/usage?days=2").want(http.StatusOK, `id="cpu">10 s<`, "ci / night: 9 s</title>", "token=ci&#43;%2F&#43;night")
	s.get(t, "/usage?by=sandboxes").want(http.StatusOK, "Nothing in this span").without("NaN", "Inf")

	for _, queue := range []store.QueueSettings{{Queue: "batch", CPUSPerDay: 3, MaxRunning: 2}, {Queue: "default", StorageMB: 2}, {Queue: "idle"}} {
		_, err = s.Store.SaveQueueSettings(ctx, queue)
		must.Succeed(t, err)
	}
	must.Succeed(t, s.Store.SaveStoredBytes(ctx, map[string]int64{"default": 1 << 20}))
	const quotas = "batch 3 s of 3 s 0 of 2 0 0 | default 7 s 0 0 1 MB of 2 MB | idle 0 0 0 0 |"
	if got := s.get(t, "/usage").want(http.StatusOK, `id="reached">1<`).rows("quota"); got != quotas {
		t.Errorf("the quotas are %q, want %q", got, quotas)
	}

	s.addUsage(t, 40)
	for query, want := range map[string]int{"": 8, "all=queue": 42} {
		if got := strings.Count(s.get(t, "/usage?"+query).without(markup).rows("queue"), "|"); got != want {
			t.Errorf("with %q the page lists %d queues, want %d", query, got, want)
		}
	}
}
