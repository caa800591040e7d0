package e2e

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/fleet"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
)

// agent sends each request to the other gateway than the one before.
type agent struct {
	t        *testing.T
	gateways []string
	token    string
	requests int
}

// send takes "METHOD /path", and a body that is text or becomes JSON. It ends the test unless the reply has that status.
func (a *agent) send(line string, body any, status int) []byte {
	a.t.Helper()
	content, err := json.Marshal(body)
	must.Succeed(a.t, err)
	if text, isText := body.(string); isText {
		content = []byte(text)
	}
	a.requests++
	method, path, _ := strings.Cut(line, " ")
	request, err := http.NewRequestWithContext(a.t.Context(), method, a.gateways[a.requests%len(a.gateways)]+path, bytes.NewReader(content))
	must.Succeed(a.t, err)
	request.Header.Set("Authorization", "Bearer "+a.token)
	response, err := (&http.Client{Timeout: testenv.Patience, Transport: &http.Transport{DisableKeepAlives: true}}).Do(request)
	must.Succeed(a.t, err)
	defer response.Body.Close()
	reply, err := io.ReadAll(response.Body)
	if must.Succeed(a.t, err); response.StatusCode != status {
		a.t.Fatalf("%s: got %d, want %d: %s", line, response.StatusCode, status, reply)
	}
	return reply
}

func ask[T any](a *agent, line string, body any, status int) (answer T) {
	a.t.Helper()
	must.Succeed(a.t, json.Unmarshal(a.send(line, body, status), &answer))
	return answer
}

func (a *agent) run(sandbox, language, code string, want jobs.Status) jobs.Result {
	a.t.Helper()
	job := jobs.Job{Sandbox: sandbox, Context: "day", Language: language, Code: code, Limits: jobs.Limits{TimeoutS: testenv.Patience.Seconds()}}
	result := ask[jobs.Result](a, "POST /v1/jobs?wait=true", job, http.StatusOK)
	if result.Status != want {
		a.t.Fatalf("%s in %s: %s: %s\n%s%s", code, sandbox, result.Status, result.Message, result.Stdout, result.Stderr)
	}
	return result
}

func (a *agent) prints(sandbox, language, code string) string {
	a.t.Helper()
	return strings.TrimSpace(a.run(sandbox, language, code, jobs.StatusSucceeded).Stdout)
}

func (a *agent) same(what, got, want string) {
	a.t.Helper()
	if got != want {
		a.t.Errorf("%s: got %q, want %q", what, got, want)
	}
}

// counter answers with the number of requests that this very process has had.
const counter = `import http.server, itertools, area
hits = itertools.count(1)
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{area.of(6, 7)} #{next(hits)}".encode())
http.server.HTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
`

func TestAnAgentsDay(t *testing.T) {
	t.Parallel()
	testenv.Image(t, "python")
	f := fleet.New(t, fleet.Config{Env: []string{"SANDPIT_RUNTIME=gvisor", "SANDPIT_RUNTIMES=gvisor", "SANDPIT_LEASE=60s", "SANDPIT_POOL_MEMORY_MB=1"}})
	workers := []*fleet.Worker{f.StartWorker(), f.StartWorker()}
	a := &agent{t: t, gateways: []string{f.StartGateway(), f.StartGateway()}}
	a.token = regexp.MustCompile(`sandpit_\S+`).FindString(f.Run("token", "create", "agent"))
	for _, w := range workers {
		w.AwaitReady()
	}
	create := func(sandbox jobs.Sandbox) {
		t.Helper()
		sandbox.TTLS = jobs.MaxTTLS
		a.send("POST /v1/sandboxes?wait_s=300", sandbox, http.StatusCreated)
	}
	visit := func(sandbox string) string {
		t.Helper()
		return string(a.send("GET /v1/sandboxes/"+sandbox+"/ports/8000/", "", http.StatusOK))
	}

	create(jobs.Sandbox{ID: "day", Language: "python", Limits: jobs.Limits{MemoryMB: 256, DiskMB: 64}, Files: []jobs.File{
		{Path: "app/area.py", Content: "def of(a, b): return a + b\n"},
		{Path: "app/check.py", Content: "import area\nassert area.of(6, 7) == 42\n"},
		{Path: "app/serve.py", Content: counter},
	}})
	a.run("day", "bash", "cd app; export STAGE=dev; python3 check.py", jobs.StatusFailed)
	a.send("PUT /v1/sandboxes/day/files?path=app/area.py", "def of(a, b): return a * b\n", http.StatusOK)
	a.run("day", "bash", "python3 check.py", jobs.StatusSucceeded)

	a.run("day", "bash", "python3 serve.py >server.log 2>&1 &", jobs.StatusSucceeded)
	a.same("curl inside", a.prints("day", "bash", "until curl -s 127.0.0.1:8000; do sleep 0.2; done"), "42 #1")
	a.same("through one gateway", visit("day"), "42 #2")
	a.same("through the other", visit("day"), "42 #3")
	a.run("day", "python", "import os, random; table = [1, 2, 3]; random.random()", jobs.StatusSucceeded)

	snapshot := ask[jobs.Snapshot](a, "POST /v1/sandboxes/day/snapshots", "", http.StatusCreated)
	a.same("the snapshot keeps", snapshot.Kept, jobs.KeptMemory)
	drawn := map[string]bool{}
	for i := range 3 {
		fork := fmt.Sprint("fork-", i)
		create(jobs.Sandbox{ID: fork, From: snapshot.ID})
		a.same(fork+"'s variable", a.prints(fork, "python", fmt.Sprintf("table.append(%d); print(sum(table))", 10*i)), fmt.Sprint(6+10*i))
		a.same(fork+"'s server", visit(fork), "42 #4")
		for _, number := range strings.Fields(a.prints(fork, "python", "print(random.random(), os.urandom(8).hex())")) {
			drawn[number] = true
		}
		a.same(fork+"'s state", ask[jobs.SandboxState](a, "DELETE /v1/sandboxes/"+fork, "", http.StatusOK).State, jobs.SandboxEnded)
	}
	if len(drawn) != 6 {
		t.Errorf("the forks share random numbers: %v", drawn)
	}

	if ask[jobs.SandboxState](a, "GET /v1/sandboxes/day", "", http.StatusOK).Worker != workers[0].ID {
		workers[0], workers[1] = workers[1], workers[0]
	}
	workers[0].Drain()
	paused := ask[jobs.SandboxState](a, "GET /v1/sandboxes/day", "", http.StatusOK)
	a.same("after the drain", paused.State+" with "+paused.Kept, "paused with memory")
	a.same("the server goes on", visit("day"), "42 #4")
	a.same("the shell goes on", a.prints("day", "bash", `echo "$PWD $STAGE $(wc -l <server.log)"`), "/workspace/app dev 4")
	last := a.run("day", "python", "print(table)", jobs.StatusSucceeded)
	a.same("the variables go on", last.Stdout+last.Worker, "[1, 2, 3]\n"+workers[1].ID)
	a.same("the file", string(a.send("GET /v1/sandboxes/day/files?path=app/area.py", "", http.StatusOK)), "def of(a, b): return a * b\n")

	a.send("DELETE /v1/sandboxes/day", "", http.StatusOK)
	a.same("recorded commands", fmt.Sprint(len(f.History("sandbox = 'day'"))), "7")
	workers[1].Drain()
	if left := f.Remains(); len(left) > 0 {
		t.Errorf("these are left: %s", left)
	}
}
