package faults

import (
	"bytes"
	"os/exec"
	"reflect"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/fleet"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// patientLease is for tests in which no takeover is due: on a loaded machine a healthy worker can miss a short one.
const patientLease = "SANDPIT_LEASE=10s"

// pooled is for tests in which warm sandboxes matter. The others are spared starting them.
const pooled = "SANDPIT_POOL_MEMORY_MB="

// scenario is a fleet, with programs that run for exactly as long as the test wants.
type scenario struct {
	*fleet.Fleet
	t *testing.T
	// starts holds each sandbox in which a gated program has been seen.
	starts []string
	// announced counts the gated programs that have said that they wait.
	announced atomic.Int64
}

func newScenario(t *testing.T, config fleet.Config) *scenario {
	t.Parallel()
	config.Env = append([]string{"SANDPIT_POOL_MEMORY_MB=1"}, config.Env...)
	s := &scenario{Fleet: fleet.New(t, config), t: t}
	_, err := s.JS.Conn().Subscribe("sandpit.output.default.*", func(frame *nats.Msg) {
		if bytes.Contains(frame.Data, []byte("at the gate")) {
			s.announced.Add(1)
		}
	})
	must.Succeed(t, err)
	return s
}

func echo(id string) jobs.Job {
	return jobs.Job{ID: id, Language: "bash", Code: "echo " + id, Limits: jobs.Limits{TimeoutS: testenv.Patience.Seconds()}}
}

// gated is a job that waits for a word from the test, and prints it. The word tells its runs apart.
func gated(id string) jobs.Job {
	job := echo(id)
	job.Code = `mkfifo gate; echo at the gate >&2; read -r word <gate; echo "$word"`
	return job
}

func withAttempts(attempts int, job jobs.Job) jobs.Job {
	job.MaxAttempts = attempts
	return job
}

// awaitStart returns the sandbox of the next run of a gated job.
func (s *scenario) awaitStart() (sandbox string) {
	s.t.Helper()
	looked := time.Now()
	testenv.Eventually(s.t, "a gated program starts", func() bool {
		// Looking inside is costly, so it waits for the program's word, unless a fault may have lost that.
		if int(s.announced.Load()) <= len(s.starts) && time.Since(looked) < 10*time.Second {
			return false
		}
		looked = time.Now()
		for _, found := range s.Sandboxes() {
			if sandbox = found.ID; !slices.Contains(s.starts, sandbox) && beside(sandbox, "test -p $root/workspace/gate").Run() == nil {
				return true
			}
		}
		return false
	})
	s.starts = append(s.starts, sandbox)
	return sandbox
}

// beside runs a script in a sandbox's container, with the path of the sandbox's files in $root.
// For a cell, that container is its spawner, and $first is the cell's first process.
func beside(sandbox, script string) *exec.Cmd {
	container, cell, isCell := strings.Cut(sandbox, "/")
	if !isCell {
		return exec.Command("docker", "exec", "--user=1000", container, "sh", "-c", "root=; "+script)
	}
	const find = `first=$(cat /sys/fs/cgroup/$0/cgroup.procs /sys/fs/cgroup/pids/$0/cgroup.procs | sort -n | head -n 1); root=/proc/$first/root; `
	return exec.Command("docker", "exec", "--user=0", container, "sh", "-c", find+script, cell)
}

// spawnerOf ends the test unless the sandbox is a cell.
func (s *scenario) spawnerOf(sandbox string) string {
	s.t.Helper()
	spawner, _, isCell := strings.Cut(sandbox, "/")
	if !isCell {
		s.t.Fatalf("the sandbox %s is not a cell", sandbox)
	}
	return spawner
}

func (s *scenario) docker(args ...string) string {
	s.t.Helper()
	said, err := exec.Command("docker", args...).CombinedOutput()
	if err != nil {
		s.t.Fatalf("docker %s: %v: %s", args, err, said)
	}
	return string(said)
}

// finish lets a gated program print word and exit.
func (s *scenario) finish(sandbox, word string) {
	s.t.Helper()
	// The sandbox may be gone before the command has been seen to exit. The job's result shows whether it worked.
	// A plain redirection would try to create the file, which the kernel may refuse for another user's pipe.
	_ = beside(sandbox, "echo "+word+" | dd conv=nocreat of=$root/workspace/gate").Run()
}

func (s *scenario) awaitGone(sandbox string) {
	s.t.Helper()
	testenv.Eventually(s.t, "the sandbox stops", func() bool {
		return len(testenv.Cgroups(sandbox)) == 0 && !slices.ContainsFunc(s.Sandboxes(), func(r runtimes.Resource) bool { return r.ID == sandbox })
	})
}

// outlastLeases is long enough for whatever a lapsed lease would bring about.
func outlastLeases() { time.Sleep(2*fleet.Lease + time.Second) }

type outcome struct {
	status   jobs.Status
	stdout   string
	attempts int
}

func printed(word string, attempts int) outcome {
	return outcome{jobs.StatusSucceeded, word + "\n", attempts}
}

// want waits for a job's result, and checks that every copy of it, and its row, say the same.
func (s *scenario) want(id string, want outcome) jobs.Result {
	s.t.Helper()
	var results []jobs.Result
	testenv.Eventually(s.t, id+" has a result", func() bool { results = s.Published(id); return len(results) > 0 })
	result := results[0]
	if got := (outcome{result.Status, result.Stdout, result.Attempts}); got != want {
		s.t.Fatalf("%s ended as %+v (%s: %s), want %+v", id, got, result.Reason, result.Message, want)
	}
	for _, again := range results[1:] {
		if !reflect.DeepEqual(again, result) {
			s.t.Errorf("%s has two results:\n%+v\n%+v", id, result, again)
		}
	}
	if row := s.Row(id); row.Status != result.Status || row.Attempts != result.Attempts {
		s.t.Errorf("%s has the row %+v, but ended as %+v", id, row, want)
	}
	return result
}

func (s *scenario) wantNothingLeft() {
	s.t.Helper()
	if left := s.Remains(); len(left) > 0 {
		s.t.Errorf("these are left: %s", left)
	}
}

func (s *scenario) wantSwept() {
	s.t.Helper()
	if left := s.Sweep(); len(left) > 0 {
		s.t.Errorf("the janitor left %s", left)
	}
}
