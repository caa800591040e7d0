package metrics_test

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/cmd/internal/metrics"
	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/rig"
	"github.com/sandpit-run/sandpit/store"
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
