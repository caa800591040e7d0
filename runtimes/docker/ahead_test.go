package docker_test

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes"
)

var aheads = map[string]runtimes.Ahead{
	"python": {Interpreter: "python", Argv: []string{"python3", "main.py"}, Env: []string{"PYTHONUNBUFFERED=1"}},
	"node":   {Interpreter: "node", Argv: []string{"node", "main.js"}, Env: []string{"NODE_OPTIONS=--max-old-space-size=128"}},
}

// runScript runs one job and scrubs, and describes all that the job's caller would see.
func runScript(t *testing.T, sandbox runtimes.Sandbox, ahead runtimes.Ahead, code string, env []string, files ...runtimes.File) string {
	t.Helper()
	must.Succeed(t, sandbox.Load(t.Context(), runtimes.Load{Files: append(files, runtimes.File{Path: ahead.Argv[1], Content: []byte(code)})}))
	exec := command(ahead.Argv...)
	exec.Env, exec.Stdin = slices.Concat(ahead.Env, env), []byte("first\nsecond")
	got := run(t, sandbox, exec)
	must.Succeed(t, sandbox.Scrub(t.Context()))
	return fmt.Sprintf("%d %s\n%s%s", got.ExitCode, got.Signal, got.Stdout.Data, got.Stderr.Data)
}

func TestProgramsDoNotNoticeAStartAhead(t *testing.T) {
	t.Parallel()
	var programs map[string][]string
	text, err := os.ReadFile("testdata/ahead.yaml")
	must.Succeed(t, err, yaml.Unmarshal(text, &programs))
	runtime := testenv.Engine(t).Runtime(runtimes.Docker)
	for language, ahead := range aheads {
		spec := specFor(t, language)
		plain := start(t, runtime, spec)
		spec.Ahead = &ahead
		reused, env := start(t, runtime, spec), []string{"ADDED=a=b é"}
		must.Succeed(t, reused.Scrub(t.Context())) // From here on, Python is forked.
		for _, code := range programs[language] {
			ways := map[string]runtimes.Sandbox{"reused": reused}
			if language == "python" {
				ways["fresh"] = start(t, runtime, spec)
			}
			want := runScript(t, plain, ahead, code, env)
			for way, sandbox := range ways {
				if got := runScript(t, sandbox, ahead, code, env); got != want {
					t.Errorf("%s\nplain: %s\n%s: %s", code, want, way, got)
				}
			}
		}
	}
}

func TestAJobThatWouldNoticeStartsPlainly(t *testing.T) {
	onBoth(t, func(t *testing.T, runtime runtimes.Runtime) {
		spec, ahead := specFor(t, "python"), aheads["python"]
		spec.Ahead = &ahead
		sandbox := start(t, runtime, spec)
		// The kernel's copy of the environment is from the process's start.
		const code = "print(b'.sandpit' in open('/proc/self/environ', 'rb').read())"
		for _, test := range []struct {
			env   []string
			files []runtimes.File
			ahead string
		}{
			{env: []string{"API_KEY=1"}, ahead: "True"},
			{env: []string{"PYTHONHASHSEED=1"}, ahead: "False"},
			{env: []string{"HOME=/tmp"}, ahead: "False"},
			{files: []runtimes.File{{Path: ".local/lib/installed"}}, ahead: "False"},
			{ahead: "True"},
		} {
			if got := runScript(t, sandbox, ahead, code, test.env, test.files...); got != "0 \n"+test.ahead+"\n" {
				t.Errorf("%+v: %s", test, got)
			}
		}
	})
}

func TestNodeStartsAheadUnlessItWouldNotice(t *testing.T) {
	t.Parallel()
	spec, ahead := specFor(t, "node"), aheads["node"]
	spec.Ahead = &ahead
	sandbox := start(t, testenv.Engine(t).Runtime(runtimes.Docker), spec)
	const code = "console.log(require('fs').readFileSync('/proc/self/environ', 'utf8').includes('.sandpit'))"
	for entry, want := range map[string]string{"A=1": "0 \ntrue\n", "NODE_OPTIONS=": "0 \nfalse\n", "TZ=Asia/Tokyo": "0 \nfalse\n"} {
		if got := runScript(t, sandbox, ahead, code, []string{entry}); got != want {
			t.Errorf("%s: %s", entry, got)
		}
	}
	manifest := runtimes.File{Path: "package.json", Content: []byte(`{"type": "module"}`)}
	if got := runScript(t, sandbox, ahead, "console.log(typeof require)", nil, manifest); got != "0 \nundefined\n" {
		t.Errorf("package.json was ignored: %s", got)
	}
}

func TestTheForkServerIsOutOfEveryJobsReach(t *testing.T) {
	t.Parallel()
	spec, ahead := specFor(t, "python"), aheads["python"]
	ahead.Preload, spec.Ahead = []string{"numpy.random"}, &ahead
	ahead.Env = append(slices.Clone(ahead.Env), "OPENBLAS_NUM_THREADS=1")
	sandbox := start(t, testenv.Engine(t).Runtime(runtimes.Docker), spec)
	must.Succeed(t, sandbox.Scrub(t.Context()))
	const code = `
import os, random, resource, sys
numpy = sys.modules["numpy"]
[server] = [int(name) for name in os.listdir("/proc") if name.isdigit() and int(name) not in (1, os.getpid())]
for attack in [lambda: os.kill(server, 9), lambda: os.setpriority(os.PRIO_PROCESS, server, 9), lambda: os.sched_setaffinity(server, [0]),
        lambda: resource.prlimit(server, resource.RLIMIT_NOFILE, (9, 9)), lambda: open(f"/proc/{server}/mem", "wb"),
        lambda: open(f"/proc/{server}/oom_score_adj", "w"), lambda: os.listdir(f"/proc/{server}/fd"), lambda: os.setuid(999), lambda: numpy.trace_left]:
    try: sys.exit(f"allowed: {attack()}")
    except (PermissionError, AttributeError): pass
numpy.trace_left = True
os.system("setsid sleep 600 &")
print(server, random.random(), numpy.random.random())`
	first, second := strings.Fields(runScript(t, sandbox, ahead, code, nil)), strings.Fields(runScript(t, sandbox, ahead, code, nil))
	if len(first) != 4 || len(second) != 4 || first[1] != second[1] || first[2] == second[2] || first[3] == second[3] {
		t.Fatalf("want one server and different random numbers:\n%s\n%s", first, second)
	}
}

func TestWithoutAForkServerPythonStillStartsAhead(t *testing.T) {
	t.Parallel()
	spec, ahead := specFor(t, "python"), aheads["python"]
	ahead.Preload, spec.Ahead = []string{"absent"}, &ahead
	sandbox := start(t, testenv.Engine(t).Runtime(runtimes.Docker), spec)
	must.Succeed(t, sandbox.Scrub(t.Context()))
	if got := runScript(t, sandbox, ahead, "env = open('/proc/self/environ').read()\nprint('.sandpit' in env, 'FORK' in env)", nil); got != "0 \nTrue False\n" {
		t.Fatal(got)
	}
}

// The conformance suite has the traces that Scrub must wipe. These are the ones that it may not be able to.
func TestAPortIsFreeForTheNextJobOrScrubRefuses(t *testing.T) {
	onBoth(t, func(t *testing.T, runtime runtimes.Runtime) {
		sandbox := start(t, runtime, specFor(t, "python"))
		const bind = "import socket\nserver = socket.socket()\nserver.bind(('127.0.0.1', 8000))\n"
		wantOutput(t, sandbox, `python3 -c "`+bind+`server.listen()
client = socket.create_connection(('127.0.0.1', 8000))
server.accept()[0].close()"`, "")
		if err := sandbox.Scrub(t.Context()); err == nil {
			wantOutput(t, sandbox, `python3 -c "`+bind+`"`, "")
		} else if runtime.Name() == runtimes.Docker {
			t.Fatal(err)
		}
	})
}
