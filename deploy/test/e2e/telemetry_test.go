package e2e

import (
	"bytes"
	"encoding/hex"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
)

// collector keeps the OTLP requests that it gets.
type collector struct {
	mutex    sync.Mutex
	received []byte
}

func (c *collector) ServeHTTP(_ http.ResponseWriter, request *http.Request) {
	body, _ := io.ReadAll(request.Body)
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if request.URL.Path == "/v1/traces" {
		c.received = append(c.received, body...)
	}
}

func (c *collector) has(part string) bool {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	return bytes.Contains(c.received, []byte(part))
}

func TestJobsShowInMetricsAndTraces(t *testing.T) {
	t.Parallel()
	const traceID, parentID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
	spans := &collector{}
	server := httptest.NewServer(spans)
	t.Cleanup(server.Close)
	dev := StartDev(t, "OTEL_EXPORTER_OTLP_ENDPOINT="+server.URL, "SANDPIT_EGRESS_ALLOW=allowed.test")
	call := func(method, path, body string) string {
		request, _ := http.NewRequestWithContext(t.Context(), method, dev.Env["SANDPIT_URL"]+path, strings.NewReader(body))
		request.Header = http.Header{"Authorization": {"Bearer " + dev.Env["SANDPIT_TOKEN"]}, "Traceparent": {"00-" + traceID + "-" + parentID + "-01"}}
		response, err := http.DefaultClient.Do(request)
		if err != nil {
			t.Fatal(err)
		}
		defer response.Body.Close()
		answer, _ := io.ReadAll(response.Body)
		return string(answer)
	}
	// The proxy refuses a name that is not listed before it would look it up.
	call(http.MethodPost, "/v1/jobs?wait=true", `{"language":"bash","code":"curl -s http://denied.test","network":{"allow":["allowed.test"]}}`)
	call(http.MethodPost, "/v1/jobs?wait=true", `{"language":"bash","code":"sleep 60","env":{"KEY":"hush-hush"},"limits":{"timeout_s":0.1}}`)

	var metrics string
	for _, line := range []string{
		`sandpit_limit_hits_total{kind="run",language="bash",limit="timeout_s",queue="default"} 1`,
		`sandpit_jobs_total{queue="default",status="timeout"} 1`,
		`sandpit_jobs_total{queue="default",status="error"} 0`,
		`sandpit_stage_seconds_count{stage="commit"} 2`,
		`sandpit_egress_attempts_total{allowed="false",reason="not_in_job_list"} 1`,
		`sandpit_queue_workers{queue="default"} 1`,
		`sandpit_janitor_last_sweep_timestamp_seconds{part="retention"}`,
	} {
		testenv.Eventually(t, "the metrics have "+line, func() bool {
			metrics = call(http.MethodGet, "/metrics", "")
			return strings.Contains(metrics, line)
		})
	}
	lint := exec.CommandContext(t.Context(), "promtool", "check", "metrics")
	lint.Stdin = strings.NewReader(metrics)
	if output, err := lint.CombinedOutput(); err != nil {
		t.Errorf("promtool: %v\n%s", err, output)
	}
	checkNamesIn := func(text, source, target, targetName string) {
		for _, name := range regexp.MustCompile(text).FindAllStringSubmatch(source, -1) {
			if !strings.Contains(target, name[1]) {
				t.Errorf("%s is not in %s", name[1], targetName)
			}
		}
	}
	rules, _ := os.ReadFile(filepath.Join(testenv.Root(t), "deploy/alerts/rules.yml"))
	manual, _ := os.ReadFile(filepath.Join(testenv.Root(t), "docs/monitoring.md"))
	checkNamesIn(`((?:sandpit|process)_\w+)`, string(rules), metrics, "the metrics, though an alert needs it")
	checkNamesIn(`# TYPE (sandpit_\w+)`, metrics, string(manual), "the manual")

	ids, _ := hex.DecodeString(traceID + parentID)
	for _, part := range []string{string(ids[:16]), string(ids[16:]), "sandpit.job", "commit", "timeout"} {
		testenv.Eventually(t, "the spans arrive", func() bool { return spans.has(part) })
	}
	if len(rules) == 0 || spans.has("hush-hush") || strings.Contains(metrics, "denied.test") {
		t.Error("a job's own text reached the telemetry, or the rules were not read")
	}
}
