package conformance_test

import (
	"maps"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/verify"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestConformance(t *testing.T) {
	for name, setUp := range setups() {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newSubject(t, setUp(t), name == emulated)
			t.Run("verify", func(t *testing.T) { verifyFully(t, s.runtime) })
			t.Run("ordinary", func(t *testing.T) { s.each(t, "ordinary.jsonl", s.ordinary) })
			t.Run("surprises", func(t *testing.T) { s.each(t, "surprises.jsonl", s.ordinary) })
			if !s.emulated || *allEmulated {
				t.Run("environments", func(t *testing.T) { s.each(t, "environments.jsonl", s.ordinary) })
				t.Run("processes", func(t *testing.T) { s.each(t, "processes.yaml", s.everyStart) })
				t.Run("exits", func(t *testing.T) { s.each(t, "exits.yaml", s.forkedExit) })
				t.Run("forks", s.forks)
			}
			t.Run("limits", s.limits)
			t.Run("hostile", func(t *testing.T) { s.each(t, "hostile.yaml", s.hostile) })
			t.Run("reuse", s.reuse)
		})
	}
}

// TestContainers covers what differs where cells are off or refused, and each sandbox is a container.
func TestContainers(t *testing.T) {
	t.Run("docker", func(t *testing.T) {
		t.Parallel()
		s := newSubject(t, newContainers(t, runtimes.Docker), false)
		t.Run("verify", func(t *testing.T) { verifyFully(t, s.runtime) })
		t.Run("limits", s.limits)
		t.Run("reuse", s.reuse)
	})
	t.Run("gvisor", func(t *testing.T) {
		t.Parallel()
		verifyFully(t, newContainers(t, runtimes.GVisor))
	})
}

func (s subject) each(t *testing.T, file string, check func(*testing.T, testCase)) {
	for _, c := range loadCases(t, file) {
		if language := c.Job["language"]; s.emulated && !*allEmulated && language != "python" && language != "bash" {
			continue
		}
		t.Run(c.Name, func(t *testing.T) { check(t, c) })
	}
}

func verifyFully(t *testing.T, runtime runtimes.Runtime) {
	report, err := verify.Full(t.Context(), verify.Config{Runtime: runtime, Image: testenv.Image(t, "bash"), GuestPath: testenv.Guest(t)})
	must.Succeed(t, err)
	for _, result := range report.Results {
		if !result.Passed {
			t.Errorf("%s: %s", result.Probe, result.Seen)
		}
	}
}

func (s subject) limits(t *testing.T) {
	s.each(t, "limits.yaml", func(t *testing.T, c testCase) { s.run(t, c.Job, c.Expect) })
	if !s.emulated {
		t.Run("only a cell is resized in place", s.resized)
	}
}

// resized goes by the time of a file's last change, which no copy can keep.
func (s subject) resized(t *testing.T) {
	want := "moved\n"
	if hasCells(s.runtime) {
		want = "stayed\n"
	}
	s.run(t, object{"language": "bash", "steps": []any{
		object{"kind": "build", "command": "echo >file; stat -c %z file >changed; sleep 0.02"},
		object{"command": `case $(stat -c %z file) in "") ;; "$(cat changed)") echo stayed;; *) echo moved;; esac`},
	}}, object{"status": "succeeded", "stdout": want})
}

func (s subject) ordinary(t *testing.T, c testCase) {
	for _, job := range c.Before {
		s.run(t, job, object{"status": "succeeded"})
	}
	if c.IdleBeforeS > 0 {
		s.reused(t, c)
	} else {
		s.run(t, c.Job, stretched(c.Expect))
	}
}

// stretched loosens run_ms_below for a busy machine. It still tells a job that returned from one that hung.
func stretched(expect object) object {
	const stretch = 15
	expect = maps.Clone(expect)
	if most, set := expect["run_ms_below"]; set && !*exact {
		expect["run_ms_below"] = as[float64](most) * stretch
	}
	return expect
}

// reused runs an interpreter's case in a sandbox that has waited for it. Only a reuse key makes sure of that.
func (s subject) reused(t *testing.T, c testCase) {
	job, expect := maps.Clone(c.Job), stretched(c.Expect)
	job["reuse"], expect["reused"] = "waiting", true
	s.run(t, object{"language": job["language"], "reuse": job["reuse"], "limits": job["limits"], "code": "0"}, object{"status": "succeeded"})
	time.Sleep(time.Duration(c.IdleBeforeS * float64(time.Second)))
	s.run(t, job, expect)
}

// An interpreter's parent tells how it has started. These are tests of that process id, in Python.
const (
	byGuest = "== 1"
	// The server that cells share is outside their PID namespaces.
	bySharedServer = "== 0"
	byOwnServer    = "> 1"
)

// everyStart runs an interpreter's case in each way that it can start: in a fresh sandbox, after a scrub, and plainly.
func (s subject) everyStart(t *testing.T, c testCase) {
	if language := c.Job["language"]; (language != "python" && language != "node") || c.Job["code"] == nil {
		s.ordinary(t, c)
		return
	}
	fresh := byGuest
	if s.runtime.Name() == runtimes.Docker {
		fresh = bySharedServer
	}
	t.Run("fresh", func(t *testing.T) { s.run(t, c.started(fresh).Job, stretched(c.Expect)) })
	t.Run("reused", func(t *testing.T) { s.reused(t, c.started(byOwnServer)) })
	c.Job["env"] = object{"TZ": "UTC"} // An interpreter that has already started cannot take this on.
	t.Run("plain", func(t *testing.T) { s.reused(t, c.started(byGuest)) })
}

// started makes a Python case fail if it starts another way, which the guest falls back to without a word.
func (c testCase) started(parent string) testCase {
	if c.Job["language"] == "python" {
		c.Job = maps.Clone(c.Job)
		c.Job["code"] = "assert __import__('os').getppid() " + parent + ", 'started another way'\n" + as[string](c.Job["code"])
	}
	return c
}

// hostile offers the next job the very sandbox, if the worker still thinks it fit.
func (s subject) hostile(t *testing.T, c testCase) {
	c.Job["reuse"] = "hostile"
	s.run(t, c.Job, c.Expect)
	next := object{
		"language": c.Job["language"], "reuse": "hostile", "limits": object{},
		"command": `head -c 4M /dev/zero > /tmp/room && (ls -A) | cat`,
	}
	for name, value := range as[object](c.Job["limits"]) {
		if name != "timeout_s" {
			as[object](next["limits"])[name] = value
		}
	}
	s.run(t, next, object{"status": "succeeded", "stdout": "", "stderr": ""})
}

func (s subject) reuse(t *testing.T) {
	leave, find := testdata(t, "leave_traces.py"), testdata(t, "find_traces.py")
	python := func(code, key, traces string) object {
		return object{"language": "python", "code": code, "reuse": key, "env": object{"TRACES": traces}}
	}
	clean := s.run(t, python(find, "fresh", ""), object{"status": "succeeded", "reused": false})["stdout"]

	s.run(t, python(leave, "files", "files"), object{"status": "succeeded", "reused": false})
	s.run(t, python(find, "files", ""), object{"status": "succeeded", "reused": true, "stdout": clean})

	s.run(t, python(leave, "all", "all"), object{"status": "succeeded", "reused": false})
	expect := object{"status": "succeeded", "stdout": clean}
	// gVisor cannot show that sockets and shared memory are gone, so that sandbox is retired.
	if s.runtime.Name() != runtimes.GVisor {
		expect["reused"] = true
	}
	s.run(t, python(find, "all", ""), expect)

	// The search does see the traces where nothing has removed them.
	both := python("", "all", "all")
	both["files"] = []any{object{"path": "main.py", "content": find}}
	both["command"], both["stdin"] = "python3 - && exec python3 main.py", leave
	for line := range strings.Lines(as[string](s.run(t, both, object{"status": "succeeded", "stdout_has": "processes"})["stdout"])) {
		for _, kind := range []string{"/workspace ", "/tmp ", "/dev/shm ", "ipc ", "sockets ", "processes "} {
			if strings.HasPrefix(line, kind) && strings.Contains(as[string](clean), line) {
				t.Errorf("no trace shows in %q", line)
			}
		}
	}
}
