package conformance_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes"
)

// forkedExit leaves out the starts that are slow and have no fork. The plain start on docker shows that the case is right.
func (s subject) forkedExit(t *testing.T, c testCase) {
	if s.runtime.Name() == runtimes.Docker {
		s.everyStart(t, c)
	} else {
		s.reused(t, c.started(byOwnServer))
	}
}

func (s subject) forks(t *testing.T) {
	t.Run("reused", func(t *testing.T) {
		s.run(t, object{"language": "python", "reuse": "forks", "code": "0"}, object{"status": "succeeded"})
		s.likeAPlainStart(t, object{"reuse": "forks"}, "", byOwnServer)
	})
	// Only the interpreter's teardown raises this event. With no quick exit, exits.yaml would show nothing.
	const watched = "import os, sys\nsys.addaudithook(lambda event, _, write=os.write: 'State_Clear' in event and write(1, b'slow'))"
	exit := func(stdout string) testCase {
		return testCase{Job: object{"language": "python", "code": watched}, Expect: object{"status": "succeeded", "stdout": stdout}}
	}
	t.Run("a quick exit", func(t *testing.T) { s.reused(t, exit("").started(byOwnServer)) })
	if s.runtime.Name() != runtimes.Docker {
		return
	}
	t.Run("a quick exit when fresh, and none when plain", func(t *testing.T) {
		fresh, plain := exit(""), exit("slow")
		plain.Job["env"] = object{"TZ": "UTC"}
		s.run(t, fresh.Job, fresh.Expect)
		s.run(t, plain.Job, plain.Expect)
	})
	t.Run("fresh", func(t *testing.T) { s.likeAPlainStart(t, object{}, "", bySharedServer) })
	t.Run("resized", func(t *testing.T) {
		s.likeAPlainStart(t, object{"limits": object{"memory_mb": 100, "pids": 40, "disk_mb": 8}}, "", bySharedServer)
	})
	t.Run("with numpy", func(t *testing.T) {
		const preloaded = "import colorsys, numpy, os, sys\n" +
			"assert sorted(['numpy', 'colorsys'], key=list(sys.modules).index)[0] == ('colorsys' if os.getppid() else 'numpy')\n"
		s.likeAPlainStart(t, object{}, preloaded, bySharedServer)
	})
}

// likeAPlainStart runs a program twice in one job. Only the first step can be forked.
func (s subject) likeAPlainStart(t *testing.T, job object, preamble, parent string) {
	step := object{"command": []any{"python3", "main.py"}}
	job["language"], job["steps"], job["env"] = "python", []any{step, step}, object{"ADDED": "by the job"}
	job["files"] = []any{object{"path": "main.py", "content": preamble + testdata(t, "describe_process.py") +
		"print(os.getppid() " + parent + ", os.getppid() " + byGuest + ", file=sys.stderr)\n"}}
	result := s.run(t, job, object{
		"status": "succeeded", "stderr": "False True\n", "steps": []any{object{"stderr": "True False\n", "stdout_has": "CapEff"}, object{}},
	})
	if t.Failed() {
		return
	}
	forked := strings.Split(as[string](as[object](as[[]any](result["steps"])[0])["stdout"]), "\n")
	plain := strings.Split(as[string](result["stdout"]), "\n")
	if !slices.Equal(forked, plain) {
		t.Errorf("only when forked: %q\nonly when plain: %q", without(forked, plain), without(plain, forked))
	}
}

func without(lines, others []string) []string {
	return slices.DeleteFunc(slices.Clone(lines), func(line string) bool { return slices.Contains(others, line) })
}

// TestPreloading has fork servers import the modules that hold seeds.
func TestPreloading(t *testing.T) {
	size := runtimes.Size{MemoryMB: 256, CPUs: 1, Pids: 64, DiskMB: 16, CarryMB: 1}
	ahead := &runtimes.Ahead{
		Interpreter: "python", Argv: []string{"python3", "main.py"}, Env: []string{"OPENBLAS_NUM_THREADS=1"}, Preload: []string{"numpy.random", "random"},
	}
	check := func(t *testing.T, next func() box) {
		run := func(files ...runtimes.File) []string {
			b := next()
			must.Succeed(t, b.Load(t.Context(), runtimes.Load{Files: files}))
			got, err := b.Exec(t.Context(), runtimes.Exec{Argv: ahead.Argv, Env: ahead.Env, Timeout: patient, OutputBytes: 4 << 10})
			if err != nil || got.ExitCode != 0 || len(got.Stdout.Data) == 0 {
				t.Fatalf("%s%s, %v", got.Stdout.Data, got.Stderr.Data, err)
			}
			return strings.Fields(string(got.Stdout.Data))
		}
		draw := runtimes.File{Path: "main.py", Content: []byte(`import sys
random, numpy = sys.modules["random"], sys.modules["numpy.random"]
print(hash("the server's"), random.random(), numpy.random(), numpy.default_rng().random())`)}
		if first, second := run(draw), run(draw); !slices.Equal(without(first, second), first[1:]) {
			t.Errorf("two forks of one server should share only the hash: %q and %q", first, second)
		}
		own := run(runtimes.File{Path: "main.py", Content: []byte("import numpy")}, runtimes.File{Path: "numpy.py", Content: []byte("print('mine')")})
		if own[0] != "mine" {
			t.Errorf("the job's own numpy.py printed %q", own)
		}
	}
	t.Run("fresh", func(t *testing.T) {
		t.Parallel()
		runtime := newCells(t, runtimes.Docker)
		check(t, func() box { return newBox(t, runtime, size, ahead) })
	})
	for _, name := range []string{runtimes.Docker, runtimes.GVisor} {
		t.Run("reused on "+name, func(t *testing.T) {
			t.Parallel()
			b := newBox(t, newCells(t, name), size, ahead)
			check(t, func() box {
				must.Succeed(t, b.Scrub(t.Context()))
				return b
			})
		})
	}
}
