package secondhost

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/verify"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestSecondHost(t *testing.T) {
	h := boot(t)
	h.registerRunsc(t, "--network=none")
	h.run(t, "user", "docker load --input /opt/image.tar")

	t.Run("is of another kind", h.isOfAnotherKind)
	t.Run("setup lets a new member of the group docker build images", h.setupKeepsThePrimaryGroup)
	for _, runtime := range []string{runtimes.Docker, runtimes.GVisor} {
		t.Run("verify passes on "+runtime, func(t *testing.T) { h.verifyPasses(t, runtime) })
	}
	t.Run("each limit holds", h.eachLimitHolds)
	t.Run("runsc registered in other ways", h.otherRegistrations)
}

func (h host) registerRunsc(t *testing.T, argument string) {
	h.run(t, "root", fmt.Sprintf(`runsc install -- %[1]s; systemctl reload docker
		until [[ $(docker info --format '{{.Runtimes.runsc.Args}}') == '[%[1]s]' ]]; do sleep 1; done`, argument))
}

func (h host) otherRegistrations(t *testing.T) {
	// gVisor's own guide gives no arguments. Debian's runsc then starts nothing on Debian's kernel.
	h.registerRunsc(t, "")
	if status, stdout, stderr := h.try(t, "user", "sandpit verify --runtime gvisor"); status != 0 && !strings.Contains(stderr, "add --network=none") {
		t.Errorf("with no arguments, verify neither passed nor named the cause:\n%s\n%s", stdout, stderr)
	}
	// In this mode too, runsc has only the devices that Docker has brought up in the container.
	h.registerRunsc(t, "--network=host")
	h.verifyPasses(t, runtimes.GVisor)
}

func (h host) isOfAnotherKind(t *testing.T) {
	const info = "docker info --format "
	for _, c := range []struct{ script, want string }{
		{`. /etc/os-release; echo "$ID $VERSION_ID"`, "debian 13"},
		{"cat /proc/1/comm", "systemd"},
		{"stat --file-system --format=%T /sys/fs/cgroup", "cgroup2fs"},
		{"id --user; id --groups --name; sudo --non-interactive true 2>/dev/null || echo no sudo", "1000\nuser docker\nno sudo"},
		{"ls /sys/class/net", "docker0\nlo"},
		{info + `'{{.CgroupVersion}} {{.CgroupDriver}} {{index .SecurityOptions 0}} {{.Runtimes.runsc.Path}} {{.Runtimes.runsc.Args}}'`,
			"2 systemd name=apparmor /usr/bin/runsc [--network=none]"},
	} {
		if got := h.run(t, "user", c.script); got != c.want {
			t.Errorf("%s gave %q, want %q", c.script, got, c.want)
		}
	}
}

// The shell that adds the user to the group does not have it yet. newuidmap refuses a process whose primary group is not its user's.
func (h host) setupKeepsThePrimaryGroup(t *testing.T) {
	got := h.run(t, "root", `
		useradd --create-home newcomer
		echo 'newcomer ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/newcomer
		cat >/run/command <<'END'
id --group --name
echo "$KEPT"
docker version --format '{{.Server.Os}}'
mmdebstrap --unshare-helper id --user
END
		runuser --user newcomer -- env --chdir=/ KEPT='as it was' /opt/setup.sh --yes run -- bash -e /run/command`)
	if want := "newcomer\nas it was\nlinux\n0"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func (h host) verifyPasses(t *testing.T, runtime string) {
	status, stdout, stderr := h.try(t, "user", "sandpit verify --json --runtime "+runtime)
	var report verify.Report
	if err := json.Unmarshal([]byte(stdout), &report); err != nil {
		t.Fatalf("it exited with %d: %s", status, stderr)
	}
	if status != 0 || !report.Passed || report.Runtime != runtime || len(report.Results) < 26 {
		t.Errorf("it exited with %d: %v\n%+v", status, report.Err(), report)
	}
}

// limitCase is a bash job that meets one limit.
type limitCase struct {
	name, code string
	limits     jobs.Limits
	status     jobs.Status
	reason     string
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
		name: "memory", code: "echo began; head -c 400M /dev/zero | tail >/dev/null && echo survived", limits: jobs.Limits{MemoryMB: 48},
		status: jobs.StatusOutOfMemory, reason: "memory_limit", holds: prints("began\n"),
	},
	{
		// Unlike bash, dash gives up at the first fork that is refused.
		name: "processes", code: `exec dash -c 'for i in $(seq 40); do sleep infinity & done; echo survived'`, limits: jobs.Limits{Pids: 8},
		status: jobs.StatusFailed, reason: "process_limit", holds: prints(""),
	},
	{
		name: "disk", code: "head -c 16M /dev/zero >big || { wc -c <big; exit 1; }", limits: jobs.Limits{DiskMB: 2},
		status: jobs.StatusFailed, reason: "disk_full", holds: prints("2097152\n"),
	},
	{
		name: "output", code: "printf %5000s", limits: jobs.Limits{OutputBytes: 1000}, status: jobs.StatusSucceeded,
		holds: func(result jobs.Result) bool { return result.StdoutDropped == 4000 },
	},
	{
		name: "cpu", code: "SECONDS=0; while ((SECONDS < 5)); do :; done", limits: jobs.Limits{CPUs: 0.25}, status: jobs.StatusSucceeded,
		holds: func(result jobs.Result) bool {
			return result.CPUMS > 0 && result.CPUMS < 0.25*1.25*result.Steps[0].WallMS+100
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

var appArmorCase = limitCase{
	name: "apparmor", code: "cat /proc/self/attr/current", status: jobs.StatusSucceeded, holds: prints("docker-default (enforce)\n"),
}

// eachLimitHolds sends the jobs through the embedded NATS, Postgres and worker.
func (h host) eachLimitHolds(t *testing.T) {
	var cases []limitCase
	var onRuntime []string
	var lines strings.Builder
	add := func(runtime string, c limitCase) {
		if c.limits.TimeoutS == 0 {
			c.limits.TimeoutS = testenv.Patience.Seconds()
		}
		if c.limits.CPUs == 0 {
			c.limits.CPUs = 1
		}
		must.Succeed(t, json.NewEncoder(&lines).Encode(jobs.Job{Language: "bash", Runtime: runtime, Code: c.code, Limits: c.limits}))
		cases, onRuntime = append(cases, c), append(onRuntime, runtime)
	}
	for _, c := range limitCases {
		add(runtimes.Docker, c)
		add(runtimes.GVisor, c)
	}
	add(runtimes.Docker, appArmorCase)
	add(runtimes.GVisor, resolverCase)

	h.run(t, "root", `printf 'nameserver 127.0.0.99\nsearch host.example\n' >/etc/resolv.conf`)
	h.run(t, "root", "systemd-run --socket-property=ListenStream=127.0.0.1:7000 sleep infinity; : </dev/tcp/127.0.0.1/7000")
	output := h.run(t, "user", fmt.Sprintf("SANDPIT_WARM=none SANDPIT_POOL_MEMORY_MB=1 SANDPIT_SLOTS=2 sandpit batch <<'END'\n%sEND", &lines))
	results := slices.Collect(strings.Lines(output))
	if len(results) != len(cases) {
		t.Fatalf("%d jobs gave:\n%s", len(cases), output)
	}
	for i, c := range cases {
		var got jobs.Result
		must.Succeed(t, json.Unmarshal([]byte(results[i]), &got))
		if got.Status != c.status || got.Reason != c.reason || got.Runtime != onRuntime[i] || !c.holds(got) {
			t.Errorf("%s on %s gave %s", c.name, onRuntime[i], results[i])
		}
	}
	if left := h.run(t, "user", "docker ps --all --quiet"); left != "" {
		t.Errorf("these containers are left: %s", left)
	}
}
