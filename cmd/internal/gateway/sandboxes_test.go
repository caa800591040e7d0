package gateway_test

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/url"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/access"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/api"
	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sandboxio"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker"
)

func TestSandboxesThatWaitForAWorker(t *testing.T) {
	t.Parallel()
	client := startGateway(t, gateway.Config{})
	for i := range 4 {
		body := fmt.Sprintf(`{"id":"s%d","language":"bash","labels":{"odd":"%d"}}`, i, i%2)
		for range 2 {
			created := client.send(t, "POST /v1/sandboxes?wait_s=0", body)
			equal(t, "state", read[jobs.SandboxState](t, created, http.StatusAccepted).State, jobs.SandboxQueued)
			equal(t, "location", created.header.Get("Location"), fmt.Sprintf("/v1/sandboxes/s%d?queue=default", i))
		}
	}
	equal(t, "ttl_s", read[jobs.SandboxState](t, client.send(t, "POST /v1/sandboxes/s0/extend", `{"ttl_s":5000}`), http.StatusOK).TTLS, 5000)
	client.send(t, "POST /v1/sandboxes/s0/resume?wait_s=0.01", "").want(t, http.StatusAccepted)
	equal(t, "reason", read[jobs.SandboxState](t, client.send(t, "DELETE /v1/sandboxes/s3", ""), http.StatusOK).Reason, jobs.ReasonEnded)

	// A page may end between two that were made at the same time.
	database, err := pgx.Connect(t.Context(), client.DatabaseURL)
	must.Succeed(t, err)
	defer database.Close(t.Context())
	_, err = database.Exec(t.Context(), `UPDATE sandpit_sandboxes SET created_at = (SELECT created_at FROM sandpit_sandboxes WHERE id = 's1') WHERE id IN ('s2', 's3')`)
	must.Succeed(t, err)
	for query, want := range map[string]string{
		"limit=2": "s3 s2 | s1 s0 |", "limit=3": "s3 s2 s1 | s0 |", "label=odd=1&limit=1": "s3 | s1 |", "state=queued,paused": "s2 s1 s0 |", "label=odd=2": "|",
	} {
		var got []string
		for cursor := ""; ; {
			page := read[api.SandboxPage](t, client.send(t, "GET /v1/sandboxes?"+query+cursor, ""), http.StatusOK)
			for _, state := range page.Sandboxes {
				got = append(got, state.ID)
			}
			if got = append(got, "|"); page.NextCursor == nil {
				break
			}
			cursor = "&cursor=" + url.QueryEscape(*page.NextCursor)
		}
		equal(t, query, strings.Join(got, " "), want)
	}

	for _, c := range []struct {
		line, body string
		status     int
		field      string
	}{
		{"POST /v1/sandboxes", `{"id":"s0","language":"python"}`, 409, "id"},
		{"POST /v1/sandboxes", `{"id":"s3","language":"bash","labels":{"odd":"1"}}`, 410, ""},
		{"POST /v1/sandboxes", `{}`, 400, "language"},
		{"POST /v1/sandboxes", `{"from":"nothing"}`, 400, "from"},
		{"POST /v1/sandboxes?wait_s=soon", `{"language":"bash"}`, 400, "wait_s"},
		{"POST /v1/sandboxes?queue=default", `{"language":"bash","queue":"other"}`, 400, "queue"},
		{"GET /v1/sandboxes?state=asleep", "", 400, "state"},
		{"GET /v1/sandboxes?limit=201", "", 400, "limit"},
		{"GET /v1/sandboxes?cursor=x", "", 400, "cursor"},
		{"GET /v1/sandboxes/a.b/files?path=a", "", 400, "id"},
		{"GET /v1/sandboxes/*/ports/80/", "", 400, "id"},
		{"GET /v1/sandboxes/s0/ports/65536/", "", 400, "port"},
		{"GET /v1/sandboxes/s0/files?name=a", "", 400, "name"},
		{"POST /v1/sandboxes/s0/extend", ``, 400, "ttl_s"},
		{"POST /v1/sandboxes/s0/extend", `{"ttl_s":"1"}`, 400, "ttl_s"},
		{"POST /v1/sandboxes/s0/extend", `{"ttl":1}`, 400, ""},
		{"POST /v1/sandboxes/s0/links", `{}`, 400, "port"},
		{"POST /v1/sandboxes/s0/links", `{"port":80,"ttl_s":1e9}`, 400, "ttl_s"},
		{"POST /v1/sandboxes/s0/pause", ``, 409, ""},
		{"POST /v1/sandboxes/s3/links", `{"port":80}`, 410, ""},
		{"GET /v1/sandboxes/s3/files?path=a", "", 410, ""},
		{"GET /v1/sandboxes/s3/ports/80/", "", 410, ""},
	} {
		t.Run(c.line, func(t *testing.T) { client.send(t, c.line, c.body).problem(t, c.status, c.field) })
	}
}

// stream sends a body of any length, and gives the reply as it begins.
func (client apiClient) stream(t *testing.T, line string, body io.Reader) *http.Response {
	t.Helper()
	method, path, _ := strings.Cut(line, " ")
	request, err := http.NewRequestWithContext(t.Context(), method, client.url()+path, body)
	must.Succeed(t, err)
	response, err := client.RoundTrip(request)
	must.Succeed(t, err)
	if response.StatusCode/100 != 2 {
		text, _ := io.ReadAll(response.Body)
		t.Fatalf("%s: status %d: %s", line, response.StatusCode, text)
	}
	return response
}

// awaitFrame reads frames until their output holds a text, or with an empty text until one that is not output.
func awaitFrame(t *testing.T, frames *json.Decoder, text string) sandboxio.Frame {
	t.Helper()
	for output := ""; ; {
		var frame sandboxio.Frame
		if err := frames.Decode(&frame); err != nil {
			t.Fatalf("waiting for %q after %q: %v", text, output, err)
		}
		if frame.Output != nil {
			output += string(frame.Output.Data)
		}
		if text == "" && frame.Output == nil || text != "" && strings.Contains(output, text) {
			return frame
		}
	}
}

func TestALiveSandbox(t *testing.T) {
	t.Parallel()
	client := startGateway(t, gateway.Config{}).withToken(t, store.Token{Queues: []string{jobs.DefaultQueue}, Reuse: true})
	testenv.Image(t, "python")
	client.Worker(t, worker.Config{Runtimes: []runtimes.Runtime{testenv.Engine(t).Runtime(runtimes.Docker)}})
	const box = " /v1/sandboxes/box"
	created := client.send(t, "POST /v1/sandboxes?wait_s=600", `{"id":"box","language":"python","ttl_s":3000,"writable_root":false,"limits":{"disk_mb":256}}`)
	equal(t, "state", read[jobs.SandboxState](t, created, http.StatusCreated).State, jobs.SandboxRunning)
	run := func(t *testing.T, sandbox, command string) string {
		t.Helper()
		body := asJSON(t, map[string]any{"sandbox": sandbox, "command": command, "limits": jobs.Limits{TimeoutS: testenv.Patience.Seconds()}})
		result := read[jobs.Result](t, client.send(t, "POST /v1/jobs?wait=true", body), http.StatusOK)
		equal(t, result.Message+result.Stderr, result.Status, jobs.StatusSucceeded)
		return result.Stdout
	}

	t.Run("what no worker offers is refused", func(t *testing.T) {
		client.send(t, "POST /v1/sandboxes", `{"language":"cobol"}`).problem(t, http.StatusUnprocessableEntity, "language")
		client.send(t, "POST /v1/sandboxes?wait_s=600", `{"template":"absent"}`).want(t, http.StatusUnprocessableEntity)
	})

	t.Run("a large file goes in and comes out", func(t *testing.T) {
		const size = 32 << 20
		sent, received := sha256.New(), sha256.New()
		content := io.TeeReader(io.LimitReader(rand.NewChaCha8([32]byte{}), size), sent)
		must.Succeed(t, client.stream(t, "PUT"+box+"/files?path=large", content).Body.Close())
		download := client.stream(t, "GET"+box+"/files?path=large", nil)
		defer download.Body.Close()
		n, err := io.Copy(received, download.Body)
		must.Succeed(t, err)
		equal(t, "size", n, size)
		equal(t, "the same content", bytes.Equal(sent.Sum(nil), received.Sum(nil)), true)
		client.send(t, "DELETE"+box+"/files?path=large", "").want(t, http.StatusNoContent)
	})

	t.Run("files", func(t *testing.T) {
		client.send(t, "POST"+box+"/files/mkdir?path=tree", "").want(t, http.StatusOK)
		watch := client.stream(t, "GET"+box+"/files/watch?path=tree", nil)
		defer watch.Body.Close()
		events := json.NewDecoder(watch.Body)
		equal(t, "watched", awaitFrame(t, events, "").Watching.Path, "/workspace/tree")
		const page = "<html><script>alert(1)</script>"
		equal(t, "mode", read[jobs.FileInfo](t, client.send(t, "PUT"+box+"/files?path=a.html&mode=700", page), http.StatusOK).Mode, 0o700)
		client.send(t, "POST"+box+"/files/move?path=a.html&to=tree/b.html", "").want(t, http.StatusOK)
		equal(t, "changed", awaitFrame(t, events, "").Event.Name, "b.html")
		client.send(t, "GET"+box+"/files?path=a.html", "").problem(t, http.StatusNotFound, "")
		client.send(t, "GET"+box+"/files/stat?path=/root/a", "").problem(t, http.StatusForbidden, "")

		download := client.send(t, "GET"+box+"/files?path=tree/b.html", "").want(t, http.StatusOK)
		equal(t, "content", download.body, page)
		contains(t, fmt.Sprint(download.header), "application/octet-stream", "attachment", "nosniff", "default-src 'none'; sandbox")
		equal(t, "listed", read[sandboxio.Listing](t, client.send(t, "GET"+box+"/files?path=tree", ""), http.StatusOK).Entries[0].Name, "b.html")

		archive := client.send(t, "GET"+box+"/files?path=tree&archive=tar", "").want(t, http.StatusOK)
		_, err := tar.NewReader(strings.NewReader(archive.body)).Next()
		must.Succeed(t, err)
		client.send(t, "PUT"+box+"/files?path=copy&archive=tar", archive.body).want(t, http.StatusOK)
		equal(t, "the copy", run(t, "box", "cat copy/b.html"), page)
	})

	t.Run("an upload that breaks off writes nothing", func(t *testing.T) {
		client.send(t, "PUT"+box+"/files?path=whole", "before").want(t, http.StatusOK)
		contains(t, client.raw(t, "PUT"+box+"/files?path=whole HTTP/1.1\r\nContent-Length: 100", "a part"), "400 Bad Request")
		hasty := client.anotherGateway(t, gateway.Config{Patience: 4 * time.Second})
		stalled, err := io.ReadAll(hasty.sendRaw(t, "PUT"+box+"/files?path=whole HTTP/1.1\r\nContent-Length: 100", "a part"))
		must.Succeed(t, err)
		contains(t, string(stalled), "408 Request Timeout")
		equal(t, "content", client.send(t, "GET"+box+"/files?path=whole", "").body, "before")
	})

	t.Run("a terminal", func(t *testing.T) {
		const process = box + "/processes/tag:a%2Fb"
		client.send(t, "POST"+box+"/processes", `{"command":["sh"],"tag":"a/b","terminal":{"rows":24,"columns":80}}`).want(t, http.StatusCreated)
		client.send(t, "POST"+box+"/processes", `{"command":"true","tag":"a/b"}`).problem(t, http.StatusConflict, "")
		contains(t, client.send(t, "GET"+box+"/processes", "").want(t, http.StatusOK).body, `"a/b"`)
		output := client.stream(t, "GET"+process+"/output", nil)
		defer output.Body.Close()
		frames := json.NewDecoder(output.Body)
		client.send(t, "POST"+process+"/resize", `{"rows":33,"columns":99}`).want(t, http.StatusNoContent)
		client.send(t, "POST"+process+"/input", "stty size\n").want(t, http.StatusNoContent)
		awaitFrame(t, frames, "33 99")
		client.send(t, "POST"+process+"/signal", `{"signal":"SIGKILL"}`).want(t, http.StatusNoContent)
		equal(t, "signal", awaitFrame(t, frames, "").Exit.Signal, "SIGKILL")
		client.send(t, "GET"+box+"/processes/%2E%2E/output", "").problem(t, http.StatusNotFound, "")
		client.send(t, "GET"+box+"/samples", "").want(t, http.StatusOK)
		testenv.Eventually(t, "the process is recorded", func() bool { return strings.Contains(client.send(t, "GET /v1/jobs", "").body, `"process-`) })
		client.wantOnlyOwnJobs(t)
		newest := read[api.Page](t, client.send(t, "GET /v1/jobs?limit=1", ""), http.StatusOK).Jobs[0]
		contains(t, client.send(t, "POST /v1/jobs/"+newest.ID+"/replay", "").problem(t, http.StatusBadRequest, "").Detail, "was a process")
	})

	t.Run("ports", func(t *testing.T) { testPorts(t, client) })

	t.Run("streams end with their token", func(t *testing.T) {
		brief := client.withToken(t, store.Token{Queues: []string{jobs.DefaultQueue}})
		link := brief.link(t, 3000)
		watch := brief.stream(t, "GET"+box+"/files/watch?path=/tmp", nil)
		defer watch.Body.Close()
		sockets := []io.Reader{brief.webSocket(t, "/v1/sandboxes/box/ports/8000/"), client.withSecret("").webSocket(t, link)}
		_, err := access.Revoke(t.Context(), client.Store, brief.token)
		must.Succeed(t, err)
		for _, stream := range append(sockets, watch.Body) {
			awaitEnd(t, stream)
		}
		client.withSecret("").send(t, "GET "+link, "").problem(t, http.StatusForbidden, "")
	})

	t.Run("pause, snapshot and fork", func(t *testing.T) {
		run(t, "box", "echo saved > note")
		paused := read[jobs.SandboxState](t, client.send(t, "POST"+box+"/pause", ""), http.StatusOK)
		equal(t, "paused", paused.State+" "+paused.Kept, "paused files")
		equal(t, "resumed", read[jobs.SandboxState](t, client.send(t, "POST"+box+"/resume?wait_s=600", ""), http.StatusOK).State, jobs.SandboxRunning)
		for range 2 {
			equal(t, "snapshot", read[jobs.Snapshot](t, client.send(t, "POST"+box+"/snapshots", `{"id":"first"}`), http.StatusCreated).ID, "first")
		}
		equal(t, "snapshots", len(read[api.Snapshots](t, client.send(t, "GET"+box+"/snapshots", ""), http.StatusOK).Snapshots), 1)
		stranger := client.withToken(t, store.Token{Queues: []string{"other"}})
		stranger.send(t, "POST /v1/sandboxes", `{"from":"first"}`).problem(t, http.StatusBadRequest, "from")
		stranger.send(t, "DELETE /v1/snapshots/first", "").problem(t, http.StatusNotFound, "")
		stranger.send(t, "GET"+box+"/files?path=note", "").problem(t, http.StatusNotFound, "")
		stranger.send(t, "GET"+box+"/ports/8000/", "").problem(t, http.StatusNotFound, "")

		client.send(t, "POST /v1/sandboxes?wait_s=600", `{"id":"fork","from":"first","ttl_s":3000}`).want(t, http.StatusCreated)
		client.send(t, "DELETE /v1/snapshots/first", "").want(t, http.StatusNoContent)
		equal(t, "snapshots", len(read[api.Snapshots](t, client.send(t, "GET /v1/snapshots", ""), http.StatusOK).Snapshots), 0)
		client.send(t, "POST /v1/sandboxes/fork/pause", `{"files_only":true}`).want(t, http.StatusOK)
		var note answer
		testenv.Eventually(t, "a read resumes the fork", func() bool {
			note = client.send(t, "GET /v1/sandboxes/fork/files?path=note", "")
			return note.status != http.StatusServiceUnavailable
		})
		equal(t, "read from a paused fork", note.body, "saved\n")
		client.send(t, "DELETE /v1/sandboxes/fork", "").want(t, http.StatusOK)
		client.run(t, jobs.Job{ID: "count", Sandbox: "box", Command: jobs.Command{Shell: "echo >>runs; wc -l <runs"}, Limits: shell("", "").Limits})
		equal(t, "a replayed command", client.replay(t, "count").Stdout, "2\n")
		client.send(t, "DELETE"+box, "").want(t, http.StatusOK)
		equal(t, "a replay after the end", client.replay(t, "count").Reason, jobs.ReasonSandboxEnded)
	})

	t.Run("the manual's example", func(t *testing.T) {
		// A writable root would cost a copy of the image.
		text := strings.Replace(example(t, "live-http.md", "bash"), `"python"`, `"python", "writable_root": false, "ttl_s": 3000`, 1)
		text = strings.Replace(text, `"ls site"`, `"ls site", "limits": {"timeout_s": 300}`, 1)
		script := exec.CommandContext(t.Context(), "bash", "-euc", text)
		script.Env = testenv.Environ("SANDPIT_URL="+client.url(), "SANDPIT_TOKEN="+client.token)
		output, err := script.CombinedOutput()
		equal(t, string(output), err, nil)
		contains(t, string(output), `"stdout":"index.html\n"`, "hello", `"state":"ended"`)
	})
}
