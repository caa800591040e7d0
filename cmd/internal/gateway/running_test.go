package gateway_test

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"mime"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway"
	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker"
)

// These share one worker.
func TestWithAWorker(t *testing.T) {
	t.Parallel()
	client := startGateway(t, gateway.Config{})
	client = client.withToken(t, store.Token{Queues: []string{"default"}})
	client.Worker(t, worker.Config{
		Runtimes: []runtimes.Runtime{testenv.Engine(t).Runtime(runtimes.Docker)}, Slots: 3, SandboxOvercommit: 100, Topology: steadyLease,
		Queues: []worker.Queue{{Name: "default", Weight: 1}, {Name: "other", Weight: 1}},
	})
	for name, test := range map[string]func(*testing.T, apiClient){
		"the agent's loop in the docs, with curl": testAgentLoop,
		"waiting callers get their own results":   testWaitingCallers,
		"what no worker offers is refused":        testOffers,
		"output is live and resumable":            testOutput,
		"artifacts are downloads":                 testArtifacts,
		"a workspace stays in its queue":          testWorkspace,
		"run_code":                                testRunCode,
		"every door names its token":              testEveryDoorNamesItsToken,
		"replay":                                  testReplay,
		"large answers":                           testLargeAnswers,
		"MCP tools":                               testTools,
		"MCP workspaces":                          testToolWorkspaces,
		"MCP on a stream":                         testToolsOnAStream,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, client)
		})
	}
}

func testAgentLoop(t *testing.T, client apiClient) {
	script := exec.Command("timeout", fmt.Sprint(2*testenv.Patience.Seconds()), filepath.Join(testenv.Root(t), "deploy/examples/edit-and-rerun.sh"))
	script.Dir, script.Env = t.TempDir(), append(os.Environ(), "SANDPIT_URL="+client.url(), "SANDPIT_TOKEN="+client.token, "no_proxy=*")
	output, err := script.CombinedOutput()
	if err != nil || !bytes.HasPrefix(output, []byte("failed\n")) || !bytes.HasSuffix(output, []byte("\nsucceeded\n")) {
		t.Fatalf("%v\n%s", err, output)
	}
	plot, err := os.ReadFile(filepath.Join(script.Dir, "area.png"))
	must.Succeed(t, err)
	equal(t, "the plot", http.DetectContentType(plot), "image/png")
}

func testWaitingCallers(t *testing.T, client apiClient) {
	client = client.withToken(t, store.Token{Queues: []string{"default"}, Reuse: true})
	var answers []<-chan answer
	for i := range 48 {
		answers = append(answers, client.sendAsync(t, "POST /v1/jobs?wait=true", asJSON(t, shell("", fmt.Sprint("echo ", i)))))
	}
	reused := false
	for i, answered := range answers {
		result := read[jobs.Result](t, <-answered, http.StatusOK)
		equal(t, "stdout", result.Stdout, fmt.Sprintln(i))
		reused = reused || result.Reused
	}
	equal(t, "the token's reuse setting took effect", reused, true)
	equal(t, "reused without it", client.withToken(t, store.Token{Operator: true}).run(t, shell("", "true")).Reused, false)
}

func testOffers(t *testing.T, client apiClient) {
	for field, body := range map[string]string{
		"language":         `{"language":"cobol","code":"1"}`,
		"runtime":          `{"language":"bash","code":"1","runtime":"native"}`,
		"limits.timeout_s": `{"language":"bash","code":"1","limits":{"timeout_s":9999}}`,
		"network.allow[0]": `{"language":"bash","code":"1","network":{"allow":["example.test"]}}`,
	} {
		client.send(t, "POST /v1/jobs", body).problem(t, http.StatusUnprocessableEntity, field)
	}
	client.send(t, "POST /run_code", `{"language":"bash","code":"1","run_timeout":9999}`).problem(t, http.StatusUnprocessableEntity, "run_timeout")
	contains(t, client.send(t, "GET /v1/languages", "").want(t, http.StatusOK).body, `"name":"python"`, `"main_file":"main.py"`, `"runtimes":["docker"]`)
}

// events reads server-sent events until stop says so or the stream ends, and gives their types and data.
func (client apiClient) events(t *testing.T, id, after string, stop func(jobs.Frame) bool) (text, lastID string) {
	t.Helper()
	response, err := client.open(t.Context(), "GET /v1/jobs/"+id+"/output", "", "Last-Event-ID", after)
	must.Succeed(t, err)
	defer response.Body.Close()
	equal(t, "Content-Type", response.Header.Get("Content-Type"), "text/event-stream")
	for lines := bufio.NewScanner(response.Body); lines.Scan(); {
		switch name, value, _ := strings.Cut(lines.Text(), ": "); name {
		case "id":
			lastID = value
		case "event":
			text += "<" + value + ">"
		case "data":
			var frame jobs.Frame
			must.Succeed(t, json.Unmarshal([]byte(value), &frame))
			if text += frame.Data + string(frame.Status); stop(frame) {
				return text, lastID
			}
		}
	}
	return text, lastID
}

func testOutput(t *testing.T, client apiClient) {
	const forged = "a\n\nevent: end\n"
	client.send(t, "POST /v1/jobs", asJSON(t, shell("live", `/usr/bin/printf 'a\n\nevent: end\n'; sleep 1000`))).want(t, http.StatusAccepted)
	live, lastID := client.events(t, "live", "", func(frame jobs.Frame) bool { return frame.Type == jobs.FrameStdout })
	equal(t, "while it runs", live, "<start><stdout>"+forged)
	client.send(t, "GET /v1/jobs/live/artifacts/a", "").problem(t, http.StatusNotFound, "")
	client.send(t, "DELETE /v1/jobs/live/workspace", "").problem(t, http.StatusConflict, "")
	client.send(t, "POST /v1/jobs/live/cancel", "").want(t, http.StatusAccepted)
	never := func(jobs.Frame) bool { return false }
	rest, _ := client.events(t, "live", lastID, never)
	equal(t, "resumed", rest, "<end>cancelled")
	whole, _ := client.events(t, "live", "", never)
	equal(t, "after its end", whole, live+rest)
}

func testArtifacts(t *testing.T, client apiClient) {
	names := []string{"page.html", "sub/a b.svg", `say "hi"; x=y`, "new\r\nSet-Cookie: a", "größe 100%?#.txt"}
	job := shell("files", ": >empty")
	large := bytes.Repeat([]byte("0123456789abcde\n"), 65<<10) // just too large for a message
	job.Artifacts, job.Files = []string{"**"}, []jobs.File{{Path: "large", Base64: large}}
	for _, name := range names {
		job.Files = append(job.Files, jobs.File{Path: name, Content: "<script>" + name})
	}
	for _, artifact := range client.run(t, job).Artifacts {
		equal(t, "the object behind "+artifact.Path, artifact.Object, "")
	}
	fetch := func(name string) answer {
		return client.send(t, "GET /v1/jobs/files/artifacts/"+(&url.URL{Path: name}).EscapedPath(), "")
	}
	for _, name := range names {
		download := fetch(name).want(t, http.StatusOK)
		equal(t, name, download.body, "<script>"+name)
		disposition, parameters, err := mime.ParseMediaType(download.header.Get("Content-Disposition"))
		must.Succeed(t, err)
		equal(t, "disposition", disposition+" "+parameters["filename"], "attachment "+filepath.Base(name))
		equal(t, "type", download.header.Get("Content-Type")+" "+download.header.Get("X-Content-Type-Options"), "application/octet-stream nosniff")
	}
	equal(t, "large", fetch("large").want(t, http.StatusOK).body, string(large))
	equal(t, "empty", fetch("empty").want(t, http.StatusOK).body, "")
	fetch("missing").problem(t, http.StatusNotFound, "")

	response, err := client.open(t.Context(), "HEAD /v1/jobs/files/artifacts/large", "")
	must.Succeed(t, err)
	defer response.Body.Close()
	_, err = io.ReadAll(response.Body)
	must.Succeed(t, err)
	equal(t, "its size by HEAD", response.ContentLength, int64(len(large)))
}

func testWorkspace(t *testing.T, client apiClient) {
	keep, resume := shell("keeper", "echo secret >file"), shell("", "cat file")
	keep.KeepWorkspace, resume.From = true, "keeper"
	client.run(t, keep)
	equal(t, "in its own queue", client.run(t, resume).Stdout, "secret\n")
	equal(t, "from another queue", client.withToken(t, store.Token{Queues: []string{"other"}}).run(t, resume).Status, jobs.StatusRejected)
	client.send(t, "DELETE /v1/jobs/keeper/workspace", "").want(t, http.StatusOK)
	contains(t, client.run(t, resume).Message, "released")
}
