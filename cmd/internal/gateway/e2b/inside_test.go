package e2b_test

import (
	"cmp"
	"compress/gzip"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"mime/multipart"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/websocket"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
)

const process, filesystem = "POST /process.Process/", "POST /filesystem.Filesystem/"

func (s sandbox) as(user string) client {
	return s.with("Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(user+":")))
}

func selecting(pid int, fields string) string {
	return fmt.Sprintf(`{"process": {"pid": %d} %s}`, pid, fields)
}

func input(kind, text string) string {
	return fmt.Sprintf(`, "input": {%q: %s}`, kind, asJSON([]byte(text)))
}

func (d deployment) testCommands(t *testing.T, box sandbox) {
	got := box.start(t, `echo $USER $HOME $PWD $OF_SANDBOX $OWN; echo no >&2; exit 3`, `, "envs": {"OWN": "own"}`, "").rest(t)
	equal(t, "a command", got, outcome{
		stdout: "user /home/user /home/user box own\n", stderr: "no\n", trailer: "{}",
		end: `{"error":"exit status 3","exitCode":3,"exited":true,"status":"exit status 3"}`,
	})
	equal(t, "as root", box.as("root").run(t, "id -un; pwd"), "root\n/root\n")
	box.run(t, "mkdir -p below")
	equal(t, "a relative cwd", box.start(t, "pwd", `, "cwd": "below"`, "").rest(t).stdout, "/home/user/below\n")
	contains(t, box.start(t, "pwd", `, "cwd": "absent"`, "").rest(t).trailer, `"code":"invalid_argument"`)
	contains(t, box.as("nobody-here").start(t, "pwd", "", "").rest(t).trailer, `"code":"unauthenticated"`)
	contains(t, box.with("Connect-Timeout-Ms", "100").start(t, "sleep 9999", "", "").rest(t).trailer, `"code":"deadline_exceeded"`)
	box.want(t, 415, process+"Start", "{}", "Content-Type")
	box.want(t, 501, process+"StreamInput", "{}", `"code":"unimplemented"`)

	// A process outlives its caller's connection, and can be reached again.
	first := box.with("Keepalive-Ping-Interval", "1").start(t, "cat", "", `, "tag": "reader"`)
	pid := first.pid(t)
	equal(t, "a quiet stream", first.next(t), `{"event":{"keepalive":{}}}`)
	must.Succeed(t, first.body.Close())
	box.want(t, 200, process+"List", "{}", fmt.Sprintf(`{"pid":%d,"tag":"reader","config":{"cmd":"/bin/bash","args":["-l","-c","cat"]`, pid))
	second := box.stream(t, "process.Process/Connect", `{"process": {"tag": "reader"}}`)
	equal(t, "the pid", second.pid(t), pid)
	box.want(t, 200, process+"SendInput", selecting(pid, input("stdin", "\xffsent")))
	box.want(t, 200, process+"CloseStdin", selecting(pid, ""))
	equal(t, "its output", second.rest(t).stdout, "\xffsent")
	contains(t, box.stream(t, "process.Process/Connect", selecting(pid, "")).rest(t).trailer, `"code":"not_found"`)

	for signal, status := range map[string]string{"SIGNAL_SIGKILL": "killed", "SIGNAL_SIGTERM": "terminated"} {
		sleeper := box.start(t, "sleep 9999", "", "")
		request := selecting(sleeper.pid(t), `, "signal": "`+signal+`"`)
		box.want(t, 200, process+"SendSignal", request)
		contains(t, sleeper.rest(t).end, `"exitCode":-1`, `"exited":false`, `"status":"signal: `+status)
		box.want(t, 404, process+"SendSignal", request, `"code":"not_found"`)
	}

	history := d.api.with("Authorization", "Bearer "+d.api.headers[1])
	testenv.Eventually(t, "the command is in the history", func() bool {
		listed := decode[struct{ Jobs []jobs.Result }](t, history.want(t, 200, "GET /v1/jobs?sandbox="+box.SandboxID, "").body)
		for _, job := range listed.Jobs {
			if job.ExitCode != nil && *job.ExitCode == 3 {
				return true
			}
		}
		return false
	})
}

// testSudo has the stand-in of the default templates, whose images would take minutes to build.
func testSudo(t *testing.T, box sandbox) {
	box.as("root").start(t, "~user/my*/sudo.sh", "", "").pid(t)
	box.run(t, "until [ -p /dev/sudo.wanted ]; do sleep 0.1; done; [ ! -e /dev/sudo.socket ]")
	got := box.start(t, `cd /tmp; echo in | ~/my*/sudo.py sh -c 'cat; id -un; pwd; exit 5'`, "", "").rest(t)
	contains(t, got.stdout+got.end, "in\nroot\n/tmp\n", `"exitCode":5`)
	box.run(t, `[ ! -e /dev/sudo.socket ] || [ "$(stat -c %U:%a /dev/sudo.socket)" = user:600 ]`)
	box.as("root").run(t, "echo >/etc/sudoers.d/user")
	equal(t, "sudo without its rule", box.run(t, "~/my*/sudo.py -n id -un || echo refused"), "refused\n")
}

func testTerminals(t *testing.T, box sandbox) {
	terminal := box.stream(t, "process.Process/Start", `{"process": {"cmd": "/bin/bash", "args": ["-i", "-l"]}, "pty": {"size": {"cols": 80, "rows": 24}}}`)
	pid := terminal.pid(t)
	box.want(t, 200, process+"Update", selecting(pid, `, "pty": {"size": {"cols": 123, "rows": 45}}`))
	box.want(t, 200, process+"SendInput", selecting(pid, input("pty", "stty size; exit 4\n")))
	got := terminal.rest(t)
	contains(t, got.pty+got.end, "45 123\r\n", `"exitCode":4`)
}

func (c client) raw() client { return c.with("Content-Type", "application/octet-stream") }

func testFiles(t *testing.T, box sandbox) {
	box.raw().with("X-Metadata-Author", "me").want(t, 200, "POST /files?path=tree/a/one.txt", "first",
		`[{"name":"one.txt","path":"/home/user/tree/a/one.txt","type":"file","metadata":{"author":"me"}}]`)
	box.want(t, 200, filesystem+"Stat", `{"path": "~/tree/a/one.txt"}`,
		`"type":"FILE_TYPE_FILE"`, `"size":"5","mode":420,"permissions":"-rw-r--r--","owner":"user","group":"user"`, `"metadata":{"author":"me"}`)

	for _, move := range []string{`"tree/a/one.txt", "destination": "away/two.txt"`, `"away", "destination": "back"`} {
		box.want(t, 200, filesystem+"Move", `{"source": `+move+`}`)
	}
	box.want(t, 200, filesystem+"Move", `{"source": "back/two.txt", "destination": "tree/a/one.txt"}`, `"metadata":{"author":"me"}`)

	var zipped, form strings.Builder
	compressor := gzip.NewWriter(&zipped)
	_, err := io.WriteString(compressor, "second")
	must.Succeed(t, errors.Join(err, compressor.Close()))
	box.raw().with("Content-Encoding", "gzip").want(t, 200, "POST /files?path=tree/a/one.txt", zipped.String())
	box.raw().with("Content-Encoding", "gzip").refuses(t, 400, "POST /files?path=tree/a/one.txt", zipped.String()[:20], "cannot be read")
	read := box.want(t, 200, "GET /files?path=tree/a/one.txt", "")
	equal(t, "the file", read.body, "second")
	contains(t, read.header.Get("Content-Security-Policy"), "sandbox")

	// A place that only root may write to still takes a file, which is then the user's.
	parts := multipart.NewWriter(&form)
	for _, name := range []string{"tree/b/empty", "/opt/new/empty"} {
		_, err := parts.CreateFormFile("file", name)
		must.Succeed(t, err)
	}
	must.Succeed(t, parts.Close())
	box.with("Content-Type", parts.FormDataContentType()).want(t, 200, "POST /files", form.String(), "/home/user/tree/b/empty", `"/opt/new/empty"`)
	equal(t, "an empty file's length", box.want(t, 200, "GET /files?path=/opt/new/empty", "").header.Get("Content-Length"), "0")
	box.raw().want(t, 200, "POST /files?username=root&path=own", "", `"/root/own"`)
	equal(t, "the owners", box.as("root").run(t, "stat -c %U:%G /opt /opt/new /opt/new/empty /root/own; ln -s a ~user/tree/link"), "root:root\nuser:user\nuser:user\nroot:root\n")

	box.want(t, 200, filesystem+"MakeDir", `{"path": "tree/c/d"}`, `"permissions":"drwxr-xr-x","owner":"user"`)
	box.want(t, 409, filesystem+"MakeDir", `{"path": "tree/c"}`, `"code":"already_exists"`)
	box.want(t, 200, filesystem+"Move", `{"source": "tree/b/empty", "destination": "tree/e/moved"}`, `"path":"/home/user/tree/e/moved"`)
	for range 2 {
		box.want(t, 200, filesystem+"Remove", `{"path": "tree/c"}`)
	}
	var listing []string
	type entry struct {
		Name, Type, SymlinkTarget string
		Metadata                  map[string]string
	}
	for _, e := range decode[struct{ Entries []entry }](t, box.want(t, 200, filesystem+"ListDir", `{"path": "tree", "depth": 2}`).body).Entries {
		listing = append(listing, fmt.Sprint(e.Name, ":", e.Type[len("FILE_TYPE_"):][:1], e.SymlinkTarget, len(e.Metadata)))
	}
	equal(t, "the listing", strings.Join(listing, " "), "a:D0 one.txt:F0 b:D0 e:D0 moved:F0 link:D/home/user/tree/a0")

	box.want(t, 404, filesystem+"Stat", `{"path": "absent"}`, `"code":"not_found"`)
	box.want(t, 400, filesystem+"Remove", `{}`, "path is required")
	box.raw().with("X-Metadata-Long", strings.Repeat("a", 5000)).refuses(t, 400, "POST /files?path=absent", "", "4000 bytes")
	box.refuses(t, 404, "GET /files?path=absent", "", "absent")
	box.refuses(t, 400, "GET /files?path=tree", "", "")
	box.refuses(t, 401, "GET /files?path=/etc/passwd&username=nobody-here", "", "nobody-here")
}

func (d deployment) testWatching(t *testing.T, box sandbox) {
	const request = `{"path": "watched", "recursive": true, "includeEntry": true}`
	box.run(t, "mkdir -p watched/below")
	streamed := box.stream(t, "filesystem.Filesystem/WatchDir", request)
	equal(t, "the first message", streamed.next(t), `{"start":{}}`)
	watcher := box.want(t, 200, filesystem+"CreateWatcher", request).body
	box.raw().want(t, 200, "POST /files?path=watched/below/new", "text")

	const created = `{"name":"below/new","type":"EVENT_TYPE_CREATE","entry":{"name":"new"`
	contains(t, streamed.next(t), created)
	must.Succeed(t, streamed.body.Close())
	// Any gateway can serve the next poll.
	elsewhere, events := d.public.reach(box.connection), ""
	testenv.Eventually(t, "the write is reported", func() bool {
		events += elsewhere.want(t, 200, filesystem+"GetWatcherEvents", watcher).body
		return strings.Contains(events, "EVENT_TYPE_WRITE")
	})
	contains(t, events, created)
	box.want(t, 200, filesystem+"RemoveWatcher", watcher)
	box.want(t, 404, filesystem+"GetWatcherEvents", watcher, `"code":"not_found"`)
	box.want(t, 400, filesystem+"CreateWatcher", `{"path": "watched/below/new"}`, `"code":"invalid_argument"`)
	contains(t, box.with("Connect-Timeout-Ms", "1").stream(t, "filesystem.Filesystem/WatchDir", request).rest(t).trailer, `"code":"deadline_exceeded"`)
}

func testSignedURLs(t *testing.T, box sandbox) {
	signed := func(operation string, until int64) string {
		sum := sha256.Sum256(fmt.Appendf(nil, "signed.txt:%s:user:%s:%d", operation, box.EnvdAccessToken, until))
		signature := strings.ReplaceAll(base64.RawStdEncoding.EncodeToString(sum[:]), "+", "%2B")
		return fmt.Sprintf("/files?path=signed.txt&username=user&signature=v1_%s&signature_expiration=%d", signature, until)
	}
	anybody, later := client{url: box.url}.raw(), time.Now().Unix()+3600
	anybody.want(t, 200, "POST "+signed("write", later), "sent")
	equal(t, "the file", anybody.want(t, 200, "GET "+signed("read", later), "").body, "sent")
	equal(t, "an old signature", anybody.want(t, 401, "GET "+signed("read", 1), "").body, `{"code":401,"message":"signature is already expired"}`+"\n")
	anybody.refuses(t, 401, "POST "+signed("read", later), "changed", "fits no sandbox")
	anybody.refuses(t, 401, "GET "+strings.Replace(signed("read", later), "signed.txt", "/etc/shadow", 1), "", "fits no sandbox")
}

func testInterpreter(t *testing.T, box sandbox) {
	interpreter := box.port("49999")
	execute := func(request string, parts ...string) {
		t.Helper()
		interpreter.want(t, 200, "POST /execute", request, append(parts, `{"type":"end_of_execution"}`)...)
	}
	execute(`{"code": "import os; x = 41; print('a', os.environ['ONCE']); os.getcwd()", "language": null, "context_id": null, "env_vars": {"ONCE": "b"}}`,
		`"text":"a b\n"`, `{"is_main_result":true,"text":"/home/user","type":"result"}`, `"execution_count":`)
	execute(`{"code": "os.chdir('/tmp'); [x + 1, os.getenv('ONCE')]"}`, `"json":[42,null]`)
	execute(`{"code": "os.getcwd()"}`, `"text":"/tmp"`)
	execute(`{"code": "y"}`, `{"name":"NameError","traceback":"Traceback`, `"value":"name 'y' is not defined"`)
	execute(`{"code": "echo $OF_SANDBOX; false", "language": "bash"}`, `"text":"box\n"`, `"name":"ExecutionError"`)
	execute(`{"code": ""}`)
	interpreter.refuses(t, 400, "POST /execute", `{"code": "1", "language": "cobol"}`, "not supported")

	// Output comes while the cell runs, and a caller who leaves interrupts it.
	running := interpreter.open(t, "POST /execute", `{"code": "import time; print('begun'); time.sleep(9999)"}`)
	for seen := ""; !strings.Contains(seen, "begun"); {
		piece := make([]byte, 1000)
		n, err := running.Body.Read(piece)
		must.Succeed(t, err)
		seen += string(piece[:n])
	}
	must.Succeed(t, running.Body.Close())
	execute(`{"code": "x"}`, `"text":"41"`)

	made := interpreter.want(t, 200, "POST /contexts", `{"language": "bash", "cwd": "/root"}`, `"language":"bash","cwd":"/root"`).body
	id := decode[struct{ ID string }](t, made).ID
	in := func(code string) string { return fmt.Sprintf(`{"context_id": %q, "code": %q}`, id, code) }
	interpreter.want(t, 200, "GET /contexts", "", `[{"id":"python"`, `"id":"javascript"`, strings.TrimSpace(made)+"]")
	execute(in("v=1; pwd"), `"text":"/root\n"`)
	interpreter.want(t, 204, "POST /contexts/"+id+"/restart", "")
	execute(in("echo ${v-gone} $PWD"), `"text":"gone /root\n"`)
	interpreter.want(t, 204, "DELETE /contexts/"+id, "")
	interpreter.refuses(t, 404, "POST /execute", in("true"), "does not exist")
	interpreter.refuses(t, 400, "POST /contexts", `{"cwd": "/absent"}`, "no folder")
}

func testCharts(t *testing.T, box sandbox) {
	code := `
import datetime, pandas, matplotlib.pyplot as plt
figure, (line, dots, bars, pie, boxes) = plt.subplots(5, dpi=20)
line.plot([datetime.date(2020, 1, 2), datetime.date(2020, 1, 3)], [1, float("nan")], label="days"); line.set_ylabel("Time (s)")
dots.scatter(["a"], [2])
bars.barh(["b", "c"], [3, 4], label="sold")
pie.pie([3, 1], labels=["most", "rest"])
boxes.boxplot([[1, 2, 3, 4, 50]], tick_labels=["d"])
plt.show()
pandas.DataFrame({"a": [1, None]})`
	box.port("49999").want(t, 200, "POST /execute", asJSON(map[string]string{"code": code}), `"png":"iVBOR`, `{"type":"superchart"`,
		`{"label":"days","points":[["2020-01-02T00:00:00",1.0],["2020-01-03T00:00:00",null]]}`, `"y_unit":"s"`, `"x_scale":"datetime"`,
		`"type":"scatter"`, `"points":[["a",2.0]]`, `{"label":"c","group":"sold","value":4.0}`, `{"label":"rest","angle":90.0,"radius":1.0}`,
		`{"label":"d","min":1.0,"first_quartile":2.0,"median":3.0,"third_quartile":4.0,"max":4.0,"outliers":[50.0]}`, `"data":{"a":[1.0,null]}`)
}

// echoServer answers with the request's path and headers. On a WebSocket, it sends each short message back.
const echoServer = `exec python3 -uc '
import base64, hashlib
from http.server import *
class Echo(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Upgrade"] != "websocket":
            self.send_response(200); self.end_headers(); self.wfile.write(f"{self.path}\n{self.headers}".encode())
            return
        proof = hashlib.sha1(self.headers["Sec-WebSocket-Key"].encode() + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest()
        self.wfile.write(b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: %s\r\n\r\n" % base64.b64encode(proof))
        while head := self.rfile.read(6):
            message = bytes(byte ^ head[2 + i % 4] for i, byte in enumerate(self.rfile.read(head[1] & 127)))
            self.wfile.write(bytes([head[0], len(message)]) + message)
server = ThreadingHTTPServer(("127.0.0.1", 8000), Echo); print(); server.serve_forever()'`

// webSocket gives one that has had two messages echoed.
func (c client) webSocket(t *testing.T) *websocket.Conn {
	t.Helper()
	address := strings.TrimPrefix(c.url, "http://")
	conn, err := net.Dial("tcp", address)
	must.Succeed(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	must.Succeed(t, conn.SetDeadline(time.Now().Add(testenv.Patience)))
	config, err := websocket.NewConfig("ws://"+cmp.Or(c.header().Get("Host"), address), c.url)
	must.Succeed(t, err)
	config.Header = c.header()
	socket, err := websocket.NewClient(config, conn)
	must.Succeed(t, err)
	for _, message := range []string{"one", "two"} {
		var echo string
		must.Succeed(t, websocket.Message.Send(socket, message), websocket.Message.Receive(socket, &echo))
		equal(t, "the echo", echo, message)
	}
	return socket
}

func (d deployment) testPorts(t *testing.T, private sandbox) {
	open := d.public.create(t, "base", `, "network": {"maskRequestHost": "masked:${PORT}"}`)
	for _, box := range []sandbox{private, open} {
		server := box.start(t, echoServer, "", "")
		server.pid(t)
		server.next(t)
	}
	got := private.port("8000").with(d.api.headers...).want(t, 200, "GET /v1/jobs?a=b", "", "/v1/jobs?a=b\n", "Host: localhost:8000")
	if lower := strings.ToLower(got.body); strings.Contains(lower, "e2b") || strings.Contains(lower, "key") {
		t.Errorf("the server got the caller's credentials: %s", got.body)
	}
	contains(t, got.header.Get("Content-Security-Policy"), "sandbox")
	private.port("8001").refuses(t, 502, "GET /", "", "8001")
	private.port("0").refuses(t, 400, "GET /", "", "port")

	byHost := func(port string, box sandbox) client {
		return client{url: d.public.url}.with("Host", port+"-"+box.SandboxID+".sandboxes.test")
	}
	byHost("8000", private).refuses(t, 403, "GET /", "", "traffic access token")
	byHost("8000", private).with("E2B-Traffic-Access-Token", private.TrafficAccessToken).want(t, 200, "GET /", "", "Host: 8000-"+private.SandboxID)
	byHost("8000", open).want(t, 200, "GET /", "", "Host: masked:8000")
	byHost("49999", open).refuses(t, 403, "GET /contexts", "", "traffic access token")
	byHost("49983", open).refuses(t, 401, "GET /files?path=/etc/passwd", "", "access token")
	// A gateway that allows no public ports has none, whichever made the sandbox.
	d.api.reach(open.connection).port("8000").with("E2B-Traffic-Access-Token", "").refuses(t, 403, "GET /", "", "traffic access token")

	private.port("8000").webSocket(t)
	byHost("8000", private).with("Connection", "Upgrade", "Upgrade", "websocket").refuses(t, 403, "GET /", "", "traffic access token")
	socket := byHost("8000", open).webSocket(t)
	d.api.want(t, 204, "DELETE "+open.route, "")
	if _, err := socket.Read(make([]byte, 1)); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("a WebSocket outlived its sandbox: %v", err)
	}
}
