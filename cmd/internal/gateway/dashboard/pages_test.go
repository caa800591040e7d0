package dashboard_test

import (
	"html"
	"net/http"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
)

func TestPagesWithNothingToShow(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	for path, text := range map[string]string{
		"/": "No worker has been seen", "/?span=7d": "Nothing in this span", "/jobs": "No job has run yet",
		"/jobs?id=x&status=&label=": "No job matches", "/limits": "No job hit a limit", "/usage": "Nothing was used", "/usage?queue=%00&token=%ff": "no such queue",
		"/queues/batch": "Nothing waits",
		"/sandboxes":    "no live sandbox yet", "/sandboxes?state=paused&id=%00": "No sandbox matches",
	} {
		s.get(t, path).want(http.StatusOK, text).without("NaN", "Inf")
	}
	for _, path := range []string{"/jobs/default/x", "/jobs/nowhere/x", "/jobs/default/%00", "/queues/nowhere", "/sandboxes/default/%00", "/x"} {
		s.get(t, path).want(http.StatusNotFound)
	}
}

func TestABadFilterIsNamed(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	for path, name := range map[string]string{
		"/jobs?status=done": "status", "/jobs?since=yesterday": "since", "/jobs?until=2030-13-01": "until", "/jobs?label=team": "label",
		"/jobs?queue=a.b": "queue", "/jobs?limit=0": "limit", "/jobs?cursor=x": "cursor", "/jobs?stauts=failed": "stauts",
		"/jobs?since=1h&until=2h": "until", "/jobs?id=a&id=b": "id", "/?span=1y": "span", "/limits?span=1y": "span",
		"/usage?days=0": "days", "/usage?days=367": "days", "/usage?by=cost": "by",
		"/sandboxes?state=done": "state", "/sandboxes?status=running": "status", "/sandboxes/default/x?cursor=x": "cursor",
	} {
		s.get(t, path).want(http.StatusBadRequest, `role="alert">`+name+": ")
	}
}

func TestPagesCountWhatHistoryHolds(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	must.Succeed(t, s.Store.AddSampleHistory(t.Context(), 0, 120, time.Now(), time.Second))
	s.get(t, "/").want(http.StatusOK, `id="finished">120<`, `<rect class="succeeded"`, `<path class="run" d="M`).without("NaN")

	seen := map[string]bool{}
	for path := "/jobs?queue=default&since=1h"; path != ""; {
		page := s.get(t, path).want(http.StatusOK).without("/jobs/batch/")
		for _, link := range regexp.MustCompile(`/jobs/default/sample-\d+`).FindAllString(page.body, -1) {
			seen[link] = true
		}
		path = ""
		if next := regexp.MustCompile(`rel="next" href="([^"]+)"`).FindStringSubmatch(page.body); next != nil {
			path = html.UnescapeString(next[1])
		}
	}
	if len(seen) != 90 {
		t.Errorf("the pages hold %d jobs of the queue, want 90", len(seen))
	}
	s.get(t, "/jobs/batch/sample-7").want(http.StatusOK, "1 denied", "example.com", "passed their retention", "of 256 MB")
	s.get(t, "/jobs/default/sample-9").want(http.StatusOK, "worker-0 stopped answering")
}

func TestTestsAreShownAsText(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	claim, err := s.Store.Claim(t.Context(), store.ClaimRequest{Queue: "default", ID: "a", Fingerprint: []byte{1}, Submitted: time.Now(), Lease: time.Hour, Attempt: true})
	must.Succeed(t, err)
	result := broker.NewResult("default", "a", jobs.StatusFailed, nil)
	result.TestsPassed, result.Tests = new(0), make([]jobs.TestResult, 1000)
	for i := range result.Tests {
		result.Tests[i] = jobs.TestResult{Name: "<i>", Status: jobs.StatusFailed, Reason: jobs.ReasonWrongAnswer, Output: jobs.Output{Stdout: "<u>" + strings.Repeat("x", 2000)}}
	}
	must.Succeed(t, s.Store.Commit(t.Context(), claim, result, ""))
	page := s.get(t, "/jobs/default/a").want(http.StatusOK, "Tests: 0 of 1000 passed", "&lt;i&gt;", "&lt;u&gt;", ">wrong_answer<").without("<i>", "<u>")
	if len(page.body) > 1<<20 {
		t.Errorf("the page takes %d bytes", len(page.body))
	}
	s.get(t, "/jobs").want(http.StatusOK, "0 of 1000 tests")
}

func TestAQueuedJobIsFoundAndShownWithoutEnvValues(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.Start(t, jobs.Job{
		ID: "waits", Language: "bash", Env: map[string]string{"API_KEY": "hunter2"}, Labels: map[string]string{"team": "a&b"},
		Steps: []jobs.Step{{Command: jobs.Command{Argv: []string{"make", "all"}}, Env: map[string]string{"STEP_KEY": "hunter3"}}},
	})
	s.get(t, "/jobs/default/waits").want(http.StatusOK, ">queued<", "make all", "API_KEY, STEP_KEY", `id="cancel"`, "label=team%3Da%26b").without("hunter")
	s.get(t, "/jobs?id=waits").want(http.StatusOK, "/jobs/default/waits").without("hunter")
	s.get(t, "/queues/default").want(http.StatusOK, "/jobs/default/waits").without("hunter")

	s.StartMessage(t, broker.Message{Queue: "default", ID: "broken", Body: []byte(`{"language":"bash","evn":{"KEY":"hunter4"}`)})
	s.get(t, "/jobs/default/broken").want(http.StatusOK, "not valid").without("hunter")
}
