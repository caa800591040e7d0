package e2b_test

import (
	"archive/tar"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/access"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/e2b"
	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/rig"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker"
	"github.com/sandpit-run/sandpit/worker/plan"
)

// deployment has two gateways, of which only the second has a domain and public ports.
type deployment struct {
	*rig.Rig
	api, public client
	// stranger's key is of another queue.
	stranger client
}

func TestTheWire(t *testing.T) {
	r := rig.New(t, "other")
	testenv.Image(t, "python")
	engine := testenv.Engine(t)
	r.Worker(t, worker.Config{
		Runtimes: []runtimes.Runtime{engine.Runtime(runtimes.GVisor)}, Images: engine, Queues: []worker.Queue{{Name: jobs.DefaultQueue, Weight: 1}, {Name: "other", Weight: 1}},
		Topology: broker.Topology{Lease: time.Minute}, Offer: plan.Offer{Egress: map[string][]string{jobs.DefaultQueue: {"*.sandpit.test", "192.0.2.7"}}},
	})
	plain := startGateway(t, r, e2b.Settings{})
	d := deployment{Rig: r, api: plain.withKey(t, r, jobs.DefaultQueue), stranger: plain.withKey(t, r, "other")}
	d.public = startGateway(t, r, e2b.Settings{Domain: "sandboxes.test", PublicPorts: true}).with(d.api.headers...)

	// This makes the template base, so that no image has to be built for it.
	if !t.Run("templates", d.testTemplates) {
		return
	}
	shared := d.api.create(t, "base", `, "envVars": {"OF_SANDBOX": "box"}, "metadata": {"who": "a b&c=d"}`)
	for name, test := range map[string]func(*testing.T, sandbox){
		"commands": d.testCommands, "terminals": testTerminals, "sudo": testSudo, "files": testFiles, "watching": d.testWatching, "signed URLs": testSignedURLs,
		"interpreter": testInterpreter, "charts": testCharts, "ports": d.testPorts, "other queues": d.testOtherQueues, "descriptions": d.testDescriptions,
	} {
		t.Run(name, func(t *testing.T) { test(t, shared) })
	}
	t.Run("history", func(t *testing.T) {
		entries, err := r.Store.History(t.Context(), store.Filter{Limit: store.MaxPageSize})
		if err != nil || len(entries) == 0 {
			t.Fatalf("history is empty: %v", err)
		}
		for _, entry := range entries {
			// The test published that one's build itself.
			if entry.Token == nil && !strings.Contains(asJSON(entry), `"template":"served.11:1"`) {
				t.Errorf("%s has no token", asJSON(entry))
			}
		}
	})
	t.Run("refusals", d.testRefusals)
	t.Run("life", d.testLife)
	t.Run("expiry", d.testExpiry)
	t.Run("over a budget", func(t *testing.T) {
		r.SetQuotas(t, store.QueueSettings{Queue: jobs.DefaultQueue, CPUSPerDay: 1})
		must.Succeed(t, r.Store.ChargeCPU(t.Context(), jobs.DefaultQueue, "any", 1000))
		refusal := d.api.want(t, 429, "POST /sandboxes", `{"templateID": "base"}`, `{"code":429,"message":"`, "cpu_s_per_day is 1")
		if refusal.header.Get("Retry-After") == "" {
			t.Error("the refusal has no Retry-After")
		}
	})
}

// archive is what the SDKs upload for a COPY, from names and contents in pairs.
func archive(t *testing.T, files ...string) string {
	t.Helper()
	var text strings.Builder
	zipped := gzip.NewWriter(&text)
	out := tar.NewWriter(zipped)
	for file := range slices.Chunk(files, 2) {
		must.Succeed(t, out.WriteHeader(&tar.Header{Name: file[0], Mode: 0o644, Size: int64(len(file[1]))}))
		_, err := io.WriteString(out, file[1])
		must.Succeed(t, err)
	}
	must.Succeed(t, errors.Join(out.Close(), zipped.Close()))
	return text.String()
}

// build gives the path of its status, and the first that is final.
func (d deployment) build(t *testing.T, order, request string) (path, status string) {
	t.Helper()
	built := decode[struct{ TemplateID, BuildID string }](t, d.api.want(t, 202, "POST /v3/templates", order).body)
	path = fmt.Sprintf("/templates/%s/builds/%s", built.TemplateID, built.BuildID)
	d.api.want(t, 200, "GET "+path+"/status", "", `"status":"waiting"`)
	d.api.want(t, 202, "POST /v2"+path, request)
	d.stranger.refuses(t, 404, "GET "+path+"/status", "", "does not exist")
	testenv.Eventually(t, "the build has ended", func() bool {
		status = d.api.want(t, 200, "GET "+path+"/status", "").body
		return !strings.Contains(status, `"status":"building"`)
	})
	return path + "/status", status
}

func (d deployment) testTemplates(t *testing.T) {
	const hash = "0123456789abcdef"
	var files []string
	for _, name := range []string{"e2b-code-interpreter/formats.py", "e2b-code-interpreter/e2b_charts.py", "e2b-base/sudo.py", "e2b-base/sudo.sh"} {
		text, err := os.ReadFile(filepath.Join(testenv.Root(t), "runtimes/images/recipes", name))
		must.Succeed(t, err)
		files = append(files, "src/"+filepath.Base(name), string(text))
	}
	link := decode[struct{ URL string }](t, d.api.want(t, 201, "GET /templates/base/files/"+hash, "", `"present":false`).body)
	client{url: link.URL}.want(t, 200, "PUT ", archive(t, files...))
	client{url: link.URL}.refuses(t, 403, "PUT ", "", "has been used")

	path, status := d.build(t, `{"name": "base", "tags": ["default", "v1.0"], "cpuCount": 1, "memoryMB": 512}`, `{"fromImage": "sandpit/python", "steps": [
		{"type": "COPY", "args": ["src", "my \"$code", "", "0755"], "filesHash": "`+hash+`"},
		{"type": "ENV", "args": ["OF_TEMPLATE", "say \"hi\" \\ $LANG"]},
		{"type": "RUN", "args": ["cd /home/user/my* && cp e2b_charts.py /usr/lib/python3/dist-packages && install -Dt /etc/ipython/startup formats.py && echo copied as $(id -un)", "root"]}]}`)
	contains(t, status, `"status":"ready"`, `"message":"copied as root"`)
	d.api.want(t, 200, "GET "+path+"?logsOffset=1000", "", `"logEntries":[]`)
	d.api.want(t, 200, "GET /templates/base/tags", "", `"tag":"default"`, `"tag":"v1.0"`)

	_, status = d.build(t, `{"name": "broken"}`, `{"fromTemplate": "base", "steps": [{"type": "USER", "args": ["user"]}, {"type": "RUN", "args": ["pwd; exit 3"]}]}`)
	contains(t, status, `"status":"error"`, `"step":"2"`, `"message":"/home/user"`)
	d.api.refuses(t, 404, "GET /templates/aliases/broken", "", "not found")

	_, status = d.build(t, `{"name": "served:one"}`,
		`{"fromTemplate": "base:v1.0", "steps": [{"type": "WORKDIR", "args": ["/app"]}], "startCmd": "sleep 0.3; id -un >up; sleep 999", "readyCmd": "test -s up"}`)
	contains(t, status, `"status":"ready"`)
	d.api.want(t, 201, "POST /templates/tags", `{"target": "served:one", "tags": ["two"]}`, `"tags":["two"]`)
	d.api.want(t, 204, "DELETE /templates/tags", `{"name": "served", "tags": ["one"]}`)
	d.api.refuses(t, 404, "POST /sandboxes", `{"templateID": "served:one"}`, "not found")
	d.api.want(t, 200, "GET /templates/aliases/served", "", `"templateID":"served"`)
	d.stranger.refuses(t, 404, "GET /templates/aliases/served", "", "not found")

	box := d.api.create(t, "served:two", "")
	equal(t, "what the template left", box.run(t, `pwd; cat up; echo "$OF_TEMPLATE"; stat -c '%n %U %a' ~/my*/formats.py`),
		"/app\nuser\nsay \"hi\" \\ C.UTF-8\n/home/user/my \"$code/formats.py user 755\n")
	d.api.want(t, 204, "DELETE "+box.route, "")
	// A template that only has a dot in its name is nobody's tag.
	d.Run(t, jobs.Job{Language: "dockerfile", Code: "FROM base", BuildTemplate: &jobs.TemplateBuild{Name: "served.11"}})
	d.api.want(t, 204, "DELETE /templates/served", "")
	_, err := d.Store.Template(t.Context(), jobs.DefaultQueue, "served.11", 0)
	must.Succeed(t, err)
	d.api.refuses(t, 404, "DELETE /templates/served", "", "not found")

	built := decode[struct{ BuildID string }](t, d.api.want(t, 202, "POST /v3/templates", `{"name": "bad"}`).body)
	for request, reason := range map[string]string{
		`{"fromImage": "a\nRUN b"}`:                                                       "not an image's name",
		`{"fromImageRegistry": {"type": "registry"}}`:                                     "fromImageRegistry",
		`{"steps": [{"type": "ADD", "args": ["a"]}]}`:                                     "step 1",
		`{"steps": [{"type": "ENV", "args": ["A", "b\nRUN c"]}]}`:                         "one line",
		`{"steps": [{"type": "RUN", "args": ["a", "b\nRUN c"]}]}`:                         "not a user's name",
		`{"steps": [{"type": "COPY", "args": ["a", "b"], "filesHash": "f` + hash + `"}]}`: "have not been uploaded",
	} {
		d.api.refuses(t, 400, "POST /v2/templates/bad/builds/"+built.BuildID, request, reason)
	}
}

func (d deployment) testRefusals(t *testing.T) {
	for fields, reason := range map[string]string{
		`"volumeMounts": [{"name": "a", "path": "/a"}]`: "volumes are not supported",
		`"mcp": {}`:                                             "mcp is not supported",
		`"iam": {"tokens": {}}`:                                 "iam is not supported",
		`"gpus": 1`:                                             "gpus",
		`"timeout": -1`:                                         "timeout must be",
		`"metadata": {"e2b/public": "true"}`:                    "reserved",
		`"envVars": {"A=B": ""}`:                                "env",
		`"network": {"allowPublicTraffic": true}`:               "allows no public ports",
		`"network": {"maskRequestHost": "a\r\nb"}`:              "maskRequestHost",
		`"network": {"rules": {"a.sandpit.test": [{}]}}`:        "network.rules",
		`"network": {"denyOut": ["192.0.2.7"]}`:                 "denyOut can only be",
		`"network": {"allowOut": ["192.0.2.0/24"]}`:             "range",
		`"network": {"allowOut": ["elsewhere.test"]}`:           "SANDPIT_EGRESS_ALLOW",
		`"network": {"egressProxy": {"address": "proxy.test"}}`: "egressProxy",
	} {
		d.api.refuses(t, 400, "POST /sandboxes", `{"templateID": "base", `+fields+`}`, reason)
	}
	d.api.refuses(t, 400, "POST /volumes", `{"name": "a"}`, "volumes are not supported")
	client{url: d.api.url}.refuses(t, 400, "GET /volumecontent/a/file", "", "volumes are not supported")
	client{url: d.api.url}.refuses(t, 401, "POST /sandboxes", "{}", "X-API-Key")
	d.api.with("X-API-Key", "e2b_00").refuses(t, 401, "GET /v2/sandboxes", "", "unknown")
	d.api.refuses(t, 404, "GET /sandboxes/nosuchsandbox", "", "does not exist")
	d.api.refuses(t, 501, "GET /sandboxes/a/logs", "", "not among")
	for _, query := range []string{"limit=0", "nextToken=x", "state=ended", "order=asc", "metadata=%25zz", "startedAfter=now"} {
		name, _, _ := strings.Cut(query, "=")
		d.api.refuses(t, 400, "GET /v2/sandboxes?"+query, "", name)
	}
}

func (d deployment) testDescriptions(t *testing.T, box sandbox) {
	d.api.want(t, 200, "GET "+box.route, "", `"state":"running"`, `"metadata":{"who":"a b&c=d"}`, `"memoryMB":512`, `"templateID":"base"`,
		`"allowOut":["*.sandpit.test","192.0.2.7"]`, `"onTimeout":"kill"`, `"domain":"invalid"`)
	// The SDKs escape it three times.
	d.api.want(t, 200, "GET /v2/sandboxes?metadata="+url.QueryEscape("who="+url.QueryEscape("a%20b%26c%3Dd")), "", box.SandboxID)
	d.api.want(t, 200, "GET /sandboxes", "", box.SandboxID)
	for _, query := range []string{"metadata=who%3Dnobody", "state=paused", "template=other", "startedAfter=2999-01-01T00:00:00Z"} {
		equal(t, query, d.api.want(t, 200, "GET /v2/sandboxes?"+query, "").body, "[]\n")
	}
	testenv.Eventually(t, "there are metrics", func() bool {
		return strings.Contains(d.api.want(t, 200, "GET "+box.route+"/metrics", "").body, `"memTotal":536870912`)
	})
	equal(t, "earlier metrics", d.api.want(t, 200, "GET "+box.route+"/metrics?end=1000", "").body, "[]\n")
	d.api.want(t, 204, "PUT "+box.route+"/network", "{}")
	d.api.refuses(t, 400, "PUT "+box.route+"/network", `{"allow_internet_access": false}`, "cannot be changed")
}

func (d deployment) testOtherQueues(t *testing.T, box sandbox) {
	for _, line := range []string{"GET ", "DELETE ", "POST /connect", "POST /pause", "POST /fork", "POST /snapshots", "GET /metrics"} {
		method, action, _ := strings.Cut(line, " ")
		d.stranger.refuses(t, 404, method+" "+box.route+action, "", "does not exist")
	}
	equal(t, "another queue's list", d.stranger.want(t, 200, "GET /v2/sandboxes", "").body, "[]\n")

	// Another queue can give one of its own sandboxes the same id, which must change nothing.
	native := d.stranger.with("Authorization", "Bearer "+d.stranger.headers[1])
	native.want(t, 201, "POST /v1/sandboxes", `{"id": "`+box.SandboxID+`", "language": "python", "labels": {"e2b/api": "true"}}`)
	d.stranger.refuses(t, 404, "POST "+box.route+"/connect", "", "does not exist")
	equal(t, "the sandbox that answers", box.run(t, "echo $OF_SANDBOX"), "box\n")
	native.want(t, 200, "DELETE /v1"+box.route, "")

	for _, token := range []string{"", box.TrafficAccessToken, d.api.headers[1]} {
		box.with("X-Access-Token", token).refuses(t, 401, "GET /files?path=/etc/passwd", "", "access token")
		box.with("X-Access-Token", token).want(t, 401, "POST /process.Process/List", "{}", `"code":"unauthenticated"`)
	}
	box.port("49999").with("E2B-Traffic-Access-Token", "").refuses(t, 403, "POST /execute", `{"code": "1"}`, "traffic access token")
}

func (d deployment) testLife(t *testing.T) {
	box := d.api.create(t, "base", `, "metadata": {"test": "life"}, "network": {"denyOut": ["0.0.0.0/0"], "allowOut": ["192.0.2.7/32"]}`)
	endAt := func() string {
		return decode[struct{ EndAt string }](t, d.api.want(t, 200, "GET "+box.route, "", `"allowOut":["192.0.2.7"]`).body).EndAt
	}
	before := endAt()
	d.api.want(t, 200, "POST "+box.route+"/connect", `{"timeout": 10}`, box.EnvdAccessToken)
	equal(t, "the end after a shorter connect", endAt(), before)
	d.api.want(t, 200, "POST /v2"+box.route+"/connect", `{"timeout": 7200}`)
	equal(t, "a longer connect extends", endAt() > before, true)
	d.api.want(t, 204, "POST "+box.route+"/timeout", `{"timeout": 1800}`)
	equal(t, "a timeout shortens", endAt() < before, true)

	box.run(t, "echo kept >file")
	pid := box.start(t, "sleep 9999", "", "").pid(t)
	d.api.want(t, 204, "POST "+box.route+"/pause", "")
	d.api.refuses(t, 409, "POST "+box.route+"/pause", "", "paused")
	box.refuses(t, 502, "GET /health", "", "paused")
	d.api.want(t, 200, "GET /v2/sandboxes?state=paused", "", box.SandboxID)
	d.api.want(t, 201, "POST "+box.route+"/connect", `{"timeout": 3600}`, box.EnvdAccessToken)
	box.want(t, 204, "GET /health", "")
	box.run(t, fmt.Sprint("kill -0 ", pid))
	d.api.want(t, 204, "POST "+box.route+"/pause", `{"memory": false}`)
	d.api.want(t, 201, "POST "+box.route+"/resume", `{"timeout": 3600}`)
	d.api.refuses(t, 409, "POST "+box.route+"/resume", "", "already running")
	box.want(t, 200, "POST /process.Process/List", "{}", `"processes":[]`)

	d.api.want(t, 201, "POST "+box.route+"/snapshots", `{"name": "saved"}`, `{"snapshotID":"saved","names":["saved"]}`)
	d.api.refuses(t, 409, "POST "+box.route+"/snapshots", `{"name": "saved"}`, "delete it first")
	d.stranger.refuses(t, 404, "POST /sandboxes", `{"templateID": "saved"}`, "not found")
	restored := d.api.create(t, "saved", "")
	forked := d.api.reach(decode[[]struct{ Sandbox connection }](t, d.api.want(t, 201, "POST "+box.route+"/fork", `{"timeout": 3600}`).body)[0].Sandbox)
	equal(t, "the snapshots", d.api.want(t, 200, "GET /snapshots?sandboxID="+box.SandboxID, "").body, `[{"snapshotID":"saved","names":["saved"]}]`+"\n")
	d.api.want(t, 204, "DELETE /templates/saved", "")
	d.api.refuses(t, 404, "DELETE /templates/saved", "", "not found")

	first := d.api.want(t, 200, "GET /v2/sandboxes?metadata=test%3Dlife&limit=1", "", forked.SandboxID)
	second := d.api.want(t, 200, "GET /v2/sandboxes?metadata=test%3Dlife&limit=1&nextToken="+first.header.Get("X-Next-Token"), "", box.SandboxID)
	equal(t, "the token after the last page", second.header.Get("X-Next-Token"), "")
	for _, other := range []sandbox{restored, forked} {
		equal(t, "a copy's file and user", other.run(t, "cat file; id -un"), "kept\nuser\n")
		other.with("X-Access-Token", box.EnvdAccessToken).refuses(t, 401, "GET /health", "", "access token")
		d.api.want(t, 204, "DELETE "+other.route, "")
	}

	// The SDKs know a sandbox's end by a stream that breaks off, and then by its health.
	command := box.start(t, "sleep 9999", "", "")
	command.pid(t)
	cell := box.port("49999").open(t, "POST /execute", `{"language": "bash", "code": "echo up; sleep 9999"}`) //nolint:bodyclose // The test's end does.
	_, err := cell.Body.Read(make([]byte, 1))
	must.Succeed(t, err)
	d.api.want(t, 204, "DELETE "+box.route, "")
	for _, cut := range []io.Reader{command.body, cell.Body} {
		if rest, err := io.ReadAll(cut); !errors.Is(err, io.ErrUnexpectedEOF) {
			t.Errorf("a stream went on with %q and %v; want it broken off", rest, err)
		}
	}
	box.refuses(t, 502, "GET /health", "", "not found")
	d.api.refuses(t, 404, "DELETE "+box.route, "", "has ended")
}

func (d deployment) testExpiry(t *testing.T) {
	expire := func(box sandbox, sign string) {
		box.start(t, "sleep 9999", "", "").pid(t)
		d.api.want(t, 204, "POST "+box.route+"/timeout", `{"timeout": 0}`)
		testenv.Eventually(t, "its time is up", func() bool { return strings.Contains(d.api.send(t, "GET "+box.route, "").body, sign) })
	}
	expire(d.api.create(t, "base", ""), "has ended")

	creator := client{url: d.api.url}.withKey(t, d.Rig, jobs.DefaultQueue)
	waking := creator.create(t, "base", `, "autoPause": true, "autoResume": {"enabled": true}`)
	expire(waking, `"state":"paused"`)
	waking.want(t, 200, "POST /process.Process/List", "{}", "sleep 9999")
	d.api.want(t, 200, "GET "+waking.route, "", `"state":"running"`, `{"onTimeout":"pause","autoResume":true}`)
	_, err := access.Revoke(t.Context(), d.Store, creator.headers[1])
	must.Succeed(t, err)
	waking.refuses(t, 401, "GET /health", "", "revoked")
	d.api.want(t, 204, "DELETE "+waking.route, "")

	cold := d.api.create(t, "base", `, "autoPause": true, "autoPauseMemory": false`)
	expire(cold, `"state":"paused"`)
	cold.want(t, 502, "POST /process.Process/List", "{}", `"code":"unavailable"`)
	d.api.want(t, 201, "POST /v2"+cold.route+"/connect", "")
	cold.want(t, 200, "POST /process.Process/List", "{}", `"processes":[]`)
	d.api.want(t, 204, "DELETE "+cold.route, "")
}
