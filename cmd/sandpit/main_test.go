package main

import (
	"os"
	"strings"
	"testing"

	"mvdan.cc/sh/v3/expand"
	"mvdan.cc/sh/v3/syntax"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
)

func TestMain(m *testing.M) {
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); strings.HasPrefix(name, "SANDPIT_") {
			_ = os.Unsetenv(name) // it fails only for a malformed name
		}
	}
	testenv.Main(m)
}

// call runs a line of the form "NAME=value ... command args".
func call(t *testing.T, line string) (code int, stdout, stderr string) {
	args := strings.Fields(line)
	for len(args) > 0 && strings.Contains(args[0], "=") {
		name, value, _ := strings.Cut(args[0], "=")
		t.Setenv(name, value)
		args = args[1:]
	}
	var out, log strings.Builder
	return Run(t.Context(), args, strings.NewReader(""), &out, &log), out.String(), log.String()
}

func TestEveryCommandHasExamplesThatParse(t *testing.T) {
	for _, command := range leaves() {
		name := fullName(command)
		code, help, _ := call(t, "help "+name)
		examples := command.Detail
		if examples == "" {
			examples = command.Parent.Detail
		}
		_, examples, _ = strings.Cut(examples, "Examples:")
		if code != 0 || !strings.Contains(help, "Usage: sandpit "+name) || !strings.Contains(examples, "sandpit "+name) {
			t.Errorf("the help of %s has no example, or exits with %d", name, code)
		}
		for _, args := range sandpitCalls(t, examples) {
			if _, err := newParser(&commandLine{}).Parse(args); err != nil && !strings.Contains(err.Error(), "no such file") {
				t.Errorf("the example %q: %v", args, err)
			}
		}
	}
}

func sandpitCalls(t *testing.T, script string) (calls [][]string) {
	parsed, err := syntax.NewParser().Parse(strings.NewReader(script), "")
	if err != nil {
		t.Errorf("%s: %v", script, err)
		return nil
	}
	for node := range syntax.Preorder(parsed) {
		if call, ok := node.(*syntax.CallExpr); ok && len(call.Args) > 1 && call.Args[0].Lit() == "sandpit" {
			args, err := expand.Fields(&expand.Config{Env: expand.FuncEnviron(func(string) string { return "x" })}, call.Args[1:]...)
			if err != nil {
				t.Errorf("%s: %v", script, err)
			}
			calls = append(calls, args)
		}
	}
	return calls
}

func TestAFaultIsOneLineThatNamesItsCauseAndNoPassword(t *testing.T) {
	dead, folder := testenv.HangsUp(t), t.TempDir()
	nats := "SANDPIT_NATS_URL=" + testenv.NATS(t) + " "
	database := "SANDPIT_DATABASE_URL=" + testenv.Postgres(t) + " "
	worker := nats + database + "DOCKER_HOST=unix://" + folder + "/none "
	for _, c := range []struct {
		line string
		code int
		says string
	}{
		{"wroker", 2, `did you mean "worker"`},
		{"run --no-such-flag", 125, "--no-such-flag"},
		{"SANDPIT_SLOTS=many worker", 2, "SANDPIT_SLOTS: "},
		{"SANDPIT_SLOTS=0 worker", 2, "SANDPIT_SLOTS: must be at least 1"},
		{"SANDPIT_SLOTS=many worker --slots=10001", 2, "--slots: must be at most 10000"},
		{"SANDPIT_SLOTS= worker", 1, "SANDPIT_NATS_URL is not set"},
		{"SANDPIT_DRAIN=-1s worker", 2, "SANDPIT_DRAIN: must be at least 0"},
		{"SANDPIT_LEASE=15 worker", 2, "SANDPIT_LEASE: "},
		{"SANDPIT_RUNTIME=runc worker", 2, "SANDPIT_RUNTIME: must be one of gvisor"},
		{"SANDPIT_QUEUES=a:0 worker", 2, "SANDPIT_QUEUES: "},
		{"SANDPIT_LOG_LEVEL=loud version", 2, "SANDPIT_LOG_LEVEL: must be one of"},
		{"SANDPIT_CELLS=no worker", 2, "SANDPIT_CELLS: must be one of on, off"},
		{"SANDPIT_RUNSC_PLATFORM=xen worker", 2, "SANDPIT_RUNSC_PLATFORM: must be one of"},
		{"worker --listen 8080", 1, "SANDPIT_LISTEN"},
		{"SANDPIT_NATS_URL=nats://user:hunter2@" + dead + " worker", 1, "start nats-server"},
		{"SANDPIT_NATS_URL=nats://user:hunter2%zz@" + dead + " status", 1, "SANDPIT_NATS_URL cannot be read"},
		{"SANDPIT_NATS_URL=nats://hunter2:1/x@" + dead + " status", 1, "SANDPIT_NATS_URL cannot be read"},
		{"SANDPIT_NATS_URL=nats://hunter2,x@" + dead + " status", 1, "SANDPIT_NATS_URL cannot be read"},
		{nats + "SANDPIT_NATS_CA=" + folder + "/none status", 1, "SANDPIT_NATS_CA: "},
		{nats + "SANDPIT_NATS_CREDS=" + folder + "/none status", 1, "SANDPIT_NATS_CREDS: "},
		{nats + "SANDPIT_NATS_KEY=x status", 1, "go together"},
		{nats + "jobs", 1, "SANDPIT_DATABASE_URL is not set"},
		{nats + "SANDPIT_DATABASE_URL=postgres://user:hunter2@" + dead + "/db worker", 1, "start Postgres"},
		{"SANDPIT_DATABASE_URL=postgres://user:hunter2@[/db migrate", 1, "SANDPIT_DATABASE_URL"},
		{database + "jobs", 1, "run `sandpit migrate`"},
		{"SANDPIT_URL=http://" + dead + " status", 1, "set SANDPIT_NATS_URL"},
		{worker + "worker", 1, "cannot reach Docker"},
		{worker + "SANDPIT_EGRESS_ALLOW=* worker", 1, "SANDPIT_EGRESS_ALLOW: "},
		{worker + "SANDPIT_EGRESS_PRIVATE=10/8 worker", 1, "SANDPIT_EGRESS_PRIVATE: "},
		{worker + "SANDPIT_EGRESS_UPSTREAM=ftp://user:hunter2@" + dead + " worker", 1, "SANDPIT_EGRESS_UPSTREAM: "},
		{worker + "SANDPIT_WARM=cobol worker", 1, "SANDPIT_WARM: "},
		{worker + "SANDPIT_CONFIG=" + folder + "/none worker", 1, "SANDPIT_CONFIG: "},
		{nats + database + "SANDPIT_GUEST=" + folder + "/none worker", 1, "sandpit-guest is not at"},
		{nats + database + "SANDPIT_GUEST=" + os.Args[0] + " SANDPIT_RUNTIME=native worker", 1, "--unsafe-native"},
		{"images cobol", 1, `no language "cobol"`},
		{"run", 125, "there is no job"},
		{"run " + folder + "/none.py", 125, "none.py: no such file"},
		{"run " + folder, 125, "no main file"},
		{"run ../../go.mod", 125, "give --language"},
		{"run -c 1 --timeout 0", 125, "--timeout: must be a time above zero"},
		{"run -c 1 --memory-mb 1", 125, "limits.memory_mb: must be from 8"},
		{"run -c 1 -e =hunter2", 125, "env."},
		{"run -c 1 --file ../up=main.go", 125, "climb"},
		{"batch " + folder, 1, "is a directory"},
		{"sandbox create --on-ttl never", 1, `on_ttl: must be "end" or "pause"`},
		{"sandbox create ../../go.mod", 1, "go.mod: "},
		{"sandbox exec a.b true", 125, "<sandbox>: id: must be"},
		{"sandbox exec a", 125, "either a command or --code"},
		{"run -c 1 --context main", 125, "context: needs sandbox"},
		{"sandbox cp a:x b:y", 2, "one of the two paths"},
		{"sandbox forward a 80:65536", 2, "PORT or LOCAL:PORT"},
		{"sandbox list --state done", 1, `--state: "done" is not one of queued`},
		{"SANDPIT_DIR=" + folder + " sandbox create", 1, "start `sandpit dev`"},
		{"SANDPIT_DIR=" + folder + " run --sandbox a -c 1", 125, "a live sandbox needs a deployment"},
		{"cancel", 2, "either ids or --label"},
		{"jobs --status done", 1, `--status: "done" is not one of`},
		{"jobs --since 01/02/2026", 2, "--since: must be an age"},
		{"jobs --label novalue", 2, "--label: the form is NAME=VALUE"},
	} {
		t.Run(c.says, func(t *testing.T) {
			// A case that got further than it should must not start a stack in the user's home.
			t.Setenv("SANDPIT_DIR", os.DevNull)
			code, stdout, stderr := call(t, c.line)
			if code != c.code || stdout != "" || !strings.Contains(stderr, c.says) || strings.Count(stderr, "\n") != 1 || strings.Contains(stderr, "hunter2") {
				t.Errorf("%s: exit code %d, stdout %q, stderr %q; want %d and one line with %q", c.line, code, stdout, stderr, c.code, c.says)
			}
		})
	}
}

func TestACommandIgnoresTheSettingsOfOthers(t *testing.T) {
	if code, stdout, stderr := call(t, "SANDPIT_SLOTS=many --version"); code != 0 || !strings.HasPrefix(stdout, "sandpit ") {
		t.Errorf("exit code %d, stdout %q, stderr %q", code, stdout, stderr)
	}
}

func TestMigrateMakesQueuesThatTakeJobsWithNoWorker(t *testing.T) {
	t.Setenv("SANDPIT_NATS_URL", testenv.NATS(t))
	t.Setenv("SANDPIT_DATABASE_URL", testenv.Postgres(t))
	for _, step := range [][2]string{
		{"SANDPIT_QUEUES=a:3,b migrate", "queues: a, b\n"},
		{"queue list --json", `{"queue":"b","weight":null,`},
		{"submit -q b --id one -c 1", "one\n"},
		{"get one", `"status":"queued"`},
		{"get --job one", `{"queue":"b","language":"python","code":"1"}`},
		{"status --json", `{"queue":"b","backlog":1,`},
		{"SANDPIT_DATABASE_URL= status --json", `"workers":null`},
	} {
		if code, stdout, stderr := call(t, step[0]); code != 0 || !strings.Contains(stdout, step[1]) {
			t.Errorf("%s: exit code %d, stdout %q, stderr %q; want %q", step[0], code, stdout, stderr, step[1])
		}
	}
}
