package docker_test

import (
	"fmt"
	"os"
	"slices"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/sandpit-run/sandpit/deploy/testenv"
	"github.com/sandpit-run/sandpit/runtimes"
)

var aheads = map[string]runtimes.Ahead{
	"python": {Interpreter: "python", Argv: []string{"python3", "main.py"}, Env: []string{"PYTHONUNBUFFERED=1"}},
	"node":   {Interpreter: "node", Argv: []string{"node", "main.js"}, Env: []string{"NODE_OPTIONS=--max-old-space-size=128"}},
}

// runScript runs one job and scrubs, and describes all that the job's caller would see.
func runScript(t *testing.T, sandbox runtimes.Sandbox, ahead runtimes.Ahead, code string, env []string, files ...runtimes.File) string {
	t.Helper()
	must(t, sandbox.Load(t.Context(), runtimes.Load{Files: append(files, runtimes.File{Path: ahead.Argv[1], Content: []byte(code)})}))
	exec := command(ahead.Argv...)
	exec.Env, exec.Stdin = slices.Concat(ahead.Env, env), []byte("first\nsecond")
	got := run(t, sandbox, exec)
	must(t, sandbox.Scrub(t.Context()))
	return fmt.Sprintf("%d %s\n%s%s", got.ExitCode, got.Signal, got.Stdout.Data, got.Stderr.Data)
}

func TestProgramsDoNotNoticeAStartAhead(t *testing.T) {
	t.Parallel()
	var programs map[string][]string
	text, err := os.ReadFile("testdata/ahead.yaml")
	must(t, err, yaml.Unmarshal(text, &programs))
	runtime := testenv.Engine(t).Runtime(runtimes.Docker)
	for language, ahead := range aheads {
		spec := specFor(t, language)
		plain := start(t, runtime, spec)
		spec.Ahead = &ahead
		early := start(t, runtime, spec)
		for _, code := range programs[language] {
			env := []string{"ADDED=a=b é"}
			if want, got := runScript(t, plain, ahead, code, env), runScript(t, early, ahead, code, env); got != want {
				t.Errorf("%s\nplainly: %s\nahead: %s", code, want, got)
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

func TestNodeStartsAheadUnlessItsOptionsChange(t *testing.T) {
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
