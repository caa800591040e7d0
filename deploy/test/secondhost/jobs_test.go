package secondhost

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/worker/plan"
)

// limitCase is a job that meets one limit.
type limitCase struct {
	// build is the start of a build's script.
	name, code, build string
	// python is set if the code is not bash, and built if a build with other limits comes first.
	python, built bool
	// root makes it root's, with a writable root, which is kept.
	root   bool
	limits jobs.Limits
	status jobs.Status
	reason string
	// holds checks the rest of the result.
	holds func(jobs.Result) bool
}

func prints(want string) func(jobs.Result) bool {
	return func(result jobs.Result) bool { return result.Stdout == want }
}

var limitCases = []limitCase{
	{
		name: "time", code: "sleep infinity", limits: jobs.Limits{TimeoutS: 2},
		status: jobs.StatusTimeout, reason: "time_limit",
		holds: func(result jobs.Result) bool { return result.Steps[0].WallMS >= 2000 },
	},
	{
		// It shares the one processor with the worker and the spawner.
		name: "CPU time", code: "while :; do :; done", limits: jobs.Limits{CPUS: 0.5},
		status: jobs.StatusTimeout, reason: "cpu_limit",
		holds: func(result jobs.Result) bool { return result.CPUMS >= 500 && result.Steps[0].StarvedMS > 0 },
	},
	{
		name: "memory", built: true, code: "echo began; head -c 400M /dev/zero | tail >/dev/null && echo survived", limits: jobs.Limits{MemoryMB: 48},
		status: jobs.StatusOutOfMemory, reason: "memory_limit", holds: prints("began\n"),
	},
	{
		// Unlike bash, dash gives up at the first fork that is refused.
		name: "processes", built: true, code: `exec dash -c 'for i in $(seq 40); do sleep infinity & done; echo survived'`, limits: jobs.Limits{Pids: 8},
		status: jobs.StatusFailed, reason: "process_limit", holds: prints(""),
	},
	{
		name: "disk", code: "head -c 16M /dev/zero >big || { wc -c <big; exit 1; }", limits: jobs.Limits{DiskMB: 2},
		status: jobs.StatusFailed, reason: "disk_full", holds: prints("2097152\n"),
	},
	{
		name: "a writable root on a disk", root: true, limits: jobs.Limits{DiskMB: plan.MostDiskInMemoryMB + 1, MemoryMB: 48},
		code:   "set -e; echo '# mine' >>/etc/passwd; tail -1 /etc/passwd; head -c 8M /dev/zero >/usr/big; stat --format='%u %s' /usr/big",
		status: jobs.StatusSucceeded, holds: prints("# mine\n0 8388608\n"),
	},
	{
		name: "output", code: "printf %5000s", limits: jobs.Limits{OutputBytes: 1000}, status: jobs.StatusSucceeded,
		holds: func(result jobs.Result) bool { return result.StdoutDropped == 4000 },
	},
	{
		name: "cpu", built: true, code: "SECONDS=0; while ((SECONDS < 5)); do :; done", limits: jobs.Limits{CPUs: 0.25}, status: jobs.StatusSucceeded,
		holds: func(result jobs.Result) bool {
			run := result.Steps[1]
			return run.CPUMS > 0 && run.CPUMS < 0.25*1.25*run.WallMS+100
		},
	},
	{
		// The host listens on that port. A refusal also shows that the sandbox's own loopback is up.
		name: "network", code: `(: </dev/tcp/127.0.0.1/7000) 2>&1 | sed -n '1s/.*: //p'; sed -n 's/^ *\(.*\):.*/\1/p' /proc/net/dev`,
		status: jobs.StatusSucceeded, holds: prints("Connection refused\nlo\n"),
	},
}

// resolverCase fails if the host's name servers or domains show.
var resolverCase = limitCase{
	name: "resolver", code: "! grep -e 127.0.0.99 -e host.example /etc/resolv.conf", status: jobs.StatusSucceeded, holds: prints(""),
}

const confined = "docker-default (enforce)\n"

var dockerCases = []limitCase{
	{
		// The cgroup's own record of its peak stays that of the build.
		name: "a peak below the build's", built: true, build: "head -c 64M /dev/zero | tail >/dev/null; ",
		code: "head -c 16M /dev/zero | tail >/dev/null", limits: jobs.Limits{MemoryMB: 48}, status: jobs.StatusSucceeded,
		holds: func(result jobs.Result) bool {
			return result.Steps[0].PeakMemoryMB > 48 && result.Steps[1].PeakMemoryMB > 12 && result.Steps[1].PeakMemoryMB < 24
		},
	},
	{
		name: "the profiles of a program and its guest", code: "echo $PPID; cat /proc/{self,1}/attr/apparmor/current",
		status: jobs.StatusSucceeded, holds: prints("1\n" + confined + confined),
	},
	{
		name: "root's profile", root: true, code: "cat /proc/self/attr/apparmor/current", status: jobs.StatusSucceeded, holds: prints(confined),
	},
	{
		// A parent outside the cell has the id 0.
		name: "a forked Python", python: true, status: jobs.StatusSucceeded, holds: prints("0\n" + confined + confined),
		code: "import os\nprint(os.getppid())\nfor pid in 'self', 1: print(open(f'/proc/{pid}/attr/apparmor/current').read(), end='')",
	},
	{
		name: "a forked Python's memory", python: true, limits: jobs.Limits{MemoryMB: 48},
		code:   "import os\nprint(os.getppid())\nheld = b'x' * (400 << 20)\nprint('survived')",
		status: jobs.StatusOutOfMemory, reason: "memory_limit", holds: prints("0\n"),
	},
}

// identity differs between any two sandboxes: by the kernel on gVisor, and by the cgroup on docker.
const identity = `"$(</proc/sys/kernel/random/boot_id) $(stat --format=%i /sys/fs/cgroup)"`

// job has a run step that ends early if it is not in the sandbox of its build.
func (c limitCase) job(runtime string) jobs.Job {
	job := jobs.Job{Language: "bash", Runtime: runtime, Code: c.code, Limits: c.limits, MaxAttempts: 1}
	job.Limits.TimeoutS, job.Limits.CPUs = cmp.Or(c.limits.TimeoutS, testenv.Patience.Seconds()), cmp.Or(c.limits.CPUs, 1)
	if c.root {
		job.User, job.WritableRoot, job.KeepWorkspace = "root", true, true
	}
	if c.python {
		job.Language = "python"
	}
	if c.built {
		job.Code, job.Steps = "", []jobs.Step{
			{Kind: jobs.KindBuild, Command: jobs.Command{Shell: "set -e; " + c.build + "echo " + identity + " >built"}, Limits: jobs.Limits{MemoryMB: 512, DiskMB: 256}},
			{Kind: jobs.KindRun, Command: jobs.Command{Shell: "[[ $(<built) == " + identity + " ]] || exit 99; " + c.code}},
		}
	}
	return job
}

// asInput gives the end of a command that reads the jobs.
func asInput(t *testing.T, list ...jobs.Job) string {
	var lines strings.Builder
	for _, job := range list {
		must.Succeed(t, json.NewEncoder(&lines).Encode(job))
	}
	return fmt.Sprintf(" <<'END'\n%sEND\n", &lines)
}

func (h host) eachLimitHolds(t *testing.T) {
	var cases []limitCase
	var sent []jobs.Job
	add := func(runtime string, list ...limitCase) {
		for _, c := range list {
			cases, sent = append(cases, c), append(sent, c.job(runtime))
		}
	}
	for _, c := range limitCases {
		add(runtimes.Docker, c)
		add(runtimes.GVisor, c)
	}
	add(runtimes.Docker, dockerCases...)
	add(runtimes.GVisor, resolverCase)

	output := h.run(t, "user", withServers+"sandpit batch"+asInput(t, sent...))
	results := slices.Collect(strings.Lines(output))
	if len(results) != len(cases) {
		t.Fatalf("%d jobs gave:\n%s", len(cases), output)
	}
	for i, c := range cases {
		var got jobs.Result
		must.Succeed(t, json.Unmarshal([]byte(results[i]), &got))
		if got.Status != c.status || got.Reason != c.reason || got.Runtime != sent[i].Runtime || !c.holds(got) {
			t.Errorf("%s on %s gave %s", c.name, sent[i].Runtime, results[i])
		}
	}
}
