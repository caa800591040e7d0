package metrics_test

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/metrics"
	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/rig"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestAJanitorPartThatFailsHasASeriesForItsAlert(t *testing.T) {
	r := rig.New(t)
	must.Succeed(t, r.Store.SaveSweep(t.Context(), store.JanitorSweep{Janitor: "j", Part: "queues", Problem: "cannot reach NATS"}, nil))
	watcher := metrics.New("")
	watcher.WatchDeployment(r.Store)
	testenv.Eventually(t, "the series is there", func() bool {
		page := httptest.NewRecorder()
		watcher.Handler().ServeHTTP(page, httptest.NewRequest(http.MethodGet, "/metrics", nil))
		return strings.Contains(page.Body.String(), `sandpit_janitor_last_sweep_timestamp_seconds{part="queues"} 0`)
	})
}

func TestLiveSandboxesAreCountedFromPostgres(t *testing.T) {
	r := rig.New(t)
	must.Succeed(t, r.Store.SaveBacklog(t.Context(), "empty", 0, time.Time{}))
	for id, reason := range map[string]string{"waits": "", "lost": jobs.ReasonWorkerLost, "done": jobs.ReasonEnded} {
		request := jobs.Sandbox{Queue: "q", ID: id, TTLS: 900, OnTTL: jobs.OnTTLEnd}
		_, _, err := r.Store.CreateSandbox(t.Context(), store.NewSandbox{Request: request, Fingerprint: []byte{1}})
		if err == nil && reason != "" {
			_, _, err = r.Store.EndSandbox(t.Context(), "q", id, -1, reason, "")
		}
		must.Succeed(t, err)
	}
	watcher := metrics.New("")
	watcher.WatchDeployment(r.Store)
	for _, want := range []string{
		`queue_sandboxes{queue="q",state="queued"} 1`, `queue_sandboxes{queue="q",state="running"} 0`, `queue_sandboxes_lost{queue="q"} 1`,
		`queue_sandboxes_lost{queue="empty"} 0`, `queue_sandbox_wait_seconds{queue="empty"} 0`,
	} {
		testenv.Eventually(t, "a line ends in "+want, func() bool {
			page := httptest.NewRecorder()
			watcher.Handler().ServeHTTP(page, httptest.NewRequest(http.MethodGet, "/metrics", nil))
			return strings.Contains(page.Body.String(), want+"\n")
		})
	}
}

func TestEveryTestThatRanCountsOnce(t *testing.T) {
	build, skipped := jobs.StepResult{Kind: jobs.KindBuild, CPUMS: 1000}, jobs.TestResult{Reason: jobs.ReasonSkipped}
	m := metrics.New("")
	m.JobFinished(worker.Report{Result: jobs.Result{Queue: "unbuilt", Steps: []jobs.StepResult{build}, Tests: []jobs.TestResult{skipped}}})
	m.JobFinished(worker.Report{Result: jobs.Result{
		Queue: "q", Language: "c", Steps: []jobs.StepResult{build, {Kind: jobs.KindRun, Reason: jobs.ReasonTimeLimit, CPUMS: 4000}},
		Tests: []jobs.TestResult{{CPUMS: 2000}, {Reason: jobs.ReasonTimeLimit, CPUMS: 4000}, {Reason: jobs.ReasonTimeLimit, CPUMS: 8000}, skipped},
	}})
	page := httptest.NewRecorder()
	m.Handler().ServeHTTP(page, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	for _, want := range []string{
		`job_cpu_seconds_total{queue="unbuilt"} 1`, `job_cpu_seconds_total{queue="q"} 15`, `steps_total{kind="run",language="c",queue="q"} 3`,
		`limit_hits_total{kind="run",language="c",limit="timeout_s",queue="q"} 2`,
	} {
		if !strings.Contains(page.Body.String(), want+"\n") {
			t.Errorf("no line ends in %s", want)
		}
	}
}
