package dashboard_test

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"html"
	"image"
	"image/png"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
)

const pictureWidth = 240

// addSandboxes records, as workers do, the running sandbox "agent" with count commands, and count others of the queue batch, of which one is lost.
func (s site) addSandboxes(t *testing.T, count int) {
	t.Helper()
	ctx := t.Context()
	create := func(request jobs.Sandbox) store.Sandbox {
		request.Language, request.TTLS, request.OnTTL = "python", 900, jobs.OnTTLPause
		row, _, err := s.Store.CreateSandbox(ctx, store.NewSandbox{Request: request, Fingerprint: []byte{1}})
		must.Succeed(t, err)
		return row
	}
	for i := range count {
		create(jobs.Sandbox{Queue: "batch", ID: fmt.Sprintf("other-%02d", i), Labels: map[string]string{"odd": fmt.Sprint(i%2 == 1)}})
	}
	_, _, err := s.Store.EndSandbox(ctx, "batch", "other-00", -1, jobs.ReasonWorkerLost, markup)
	must.Succeed(t, err)
	agent := jobs.Sandbox{
		Queue: "default", ID: "agent", Language: "python", Runtime: "gvisor", Labels: map[string]string{"note": markup}, Env: map[string]string{"KEY": "hunter2"},
		Limits: jobs.Limits{MemoryMB: 1024, CPUs: 1, Pids: 512, DiskMB: 4096},
	}
	claimed, err := s.Store.ClaimSandbox(ctx, create(agent), "worker-1", time.Hour)
	must.Succeed(t, err)
	claim := store.SandboxClaim{Queue: "default", ID: "agent", Epoch: claimed.Epoch}
	_, _, err = s.Store.SandboxRuns(ctx, claim, store.StartedSandbox{Request: agent, Kept: jobs.KeptMemory, PausedLife: time.Hour})
	must.Succeed(t, err)
	_, err = s.Store.RenewSandboxes(ctx, []store.SandboxUse{{SandboxClaim: claim, CPUMS: 2500, MemoryMB: 300, DiskMB: 12}}, time.Hour)
	must.Succeed(t, err)
	_, err = s.Store.AddSnapshot(ctx, "before-upgrade", agent, store.SavedSandbox{}, time.Hour)
	must.Succeed(t, err)

	var picture bytes.Buffer
	must.Succeed(t, png.Encode(&picture, image.NewGray(image.Rect(0, 0, pictureWidth, 80))))
	submitted := time.Now()
	for i := range count {
		job := jobs.Job{Sandbox: "agent", Command: jobs.Command{Argv: []string{"echo", fmt.Sprint(i)}}, Env: map[string]string{"KEY": "hunter3"}}
		result := broker.NewResult("default", fmt.Sprintf("command-%02d", i), jobs.StatusSucceeded, nil)
		if result.Sandbox, result.Language, result.ExitCode = "agent", "python", new(0); i == 0 {
			job.Command, job.Context, job.Code = jobs.Command{}, "main", "show('"+markup+"')\n2\n3\nfourth line"
			result.Cell, result.Displays = &jobs.Cell{Count: 1}, []jobs.Display{
				{"image/png": base64.StdEncoding.EncodeToString(picture.Bytes()), "text/plain": markup},
				{"text/plain": markup, "text/html": markup, "image/svg+xml": "<svg onload=alert(1)>", markup: "x"},
				{"image/png": base64.StdEncoding.EncodeToString([]byte("<svg/>"))}, {"image/gif": `"` + markup},
			}
		}
		body, err := json.Marshal(job)
		must.Succeed(t, err)
		// They share one time, so that paging must break ties.
		claim, err := s.Store.Claim(ctx, store.ClaimRequest{
			Queue: "default", ID: result.ID, Sandbox: "agent", Body: body, Fingerprint: []byte{1}, Submitted: submitted, Lease: time.Hour, Attempt: true,
		})
		must.Succeed(t, err)
		must.Succeed(t, s.Store.Commit(ctx, claim, result, ""))
	}
}

// walk follows a list to its last page, and gives the ids that it links to.
func (s site) walk(t *testing.T, path string) (ids []string) {
	t.Helper()
	for path != "" {
		page := s.get(t, path).want(http.StatusOK).without("hunter", "<img src=x")
		for _, link := range regexp.MustCompile(`class="id" href="[^"]+/([^"]+)"`).FindAllStringSubmatch(page.body, -1) {
			ids = append(ids, link[1])
		}
		path = ""
		if next := regexp.MustCompile(`rel="next" href="([^"]+)"`).FindStringSubmatch(page.body); next != nil {
			path = html.UnescapeString(next[1])
		}
	}
	return ids
}

func TestLiveSandboxesAndTheirCommands(t *testing.T) {
	t.Parallel()
	const count = store.DefaultPageSize + 2
	s := newSite(t)
	s.addSandboxes(t, count)
	for path, want := range map[string]int{
		"/sandboxes": count + 1, "/sandboxes?queue=batch": count, "/sandboxes?state=running,ended": 2, "/sandboxes?state=queued&label=odd=false": count/2 - 1,
		"/sandboxes?id=agent": 1, "/jobs?sandbox=agent": count, "/jobs?sandbox=agent&queue=batch": 0,
	} {
		if ids := s.walk(t, path); len(ids) != want || len(slices.Compact(slices.Sorted(slices.Values(ids)))) != want {
			t.Errorf("%s lists %v, want %d", path, ids, want)
		}
	}
	if ids := s.walk(t, "/sandboxes/default/agent"); len(ids) != count || !slices.IsSorted(ids) {
		t.Errorf("the commands are %v", ids)
	}
	s.get(t, "/sandboxes/default/agent").want(http.StatusOK, "300 MB of 1,024 MB", "before-upgrade", "echo 1", "context main", "worker-1").without("fourth line")
	s.get(t, "/sandboxes/batch/other-00").want(http.StatusOK, "worker_lost", "No command").without("<img src=x", "NaN")
	page := s.get(t, "/jobs/default/command-00").want(http.StatusOK, `href="/sandboxes/default/agent"`, "main, cell 1", "&lt;svg onload").without("<svg", "<img src=x")
	if pictures := strings.Count(page.body, `src="data:`); pictures != 1 {
		t.Errorf("the page has %d pictures, want only the true one", pictures)
	}
}
