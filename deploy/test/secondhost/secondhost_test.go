package secondhost

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/images"
	"github.com/sandpit-run/sandpit/runtimes/verify"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestSecondHost(t *testing.T) {
	h := boot(t)
	// Or else systemd starts the user's manager for each script, and takes Postgres's shared memory away after it.
	h.run(t, "root", "loginctl enable-linger user")
	// gVisor's own guide gives no arguments.
	h.registerRunsc(t, "")
	h.importImage(t)

	t.Run("is of another kind", h.isOfAnotherKind)
	t.Run("setup lets a new member of the group docker build images", h.setupKeepsThePrimaryGroup)
	for _, runtime := range []string{runtimes.Docker, runtimes.GVisor} {
		t.Run("verify passes on "+runtime, func(t *testing.T) { h.verifyPasses(t, runtime, "on") })
	}
	t.Run("a worker", h.runsAWorker)
	t.Run("with cells off", h.withCellsOff)
	t.Run("falls back to containers where AppArmor is stricter", h.fallsBackToContainers)
}

// importImage gives the small image the names of two default ones, and Python's environment.
func (h host) importImage(t *testing.T) {
	python := testenv.Image(t, "python")
	changes, err := exec.CommandContext(t.Context(), "docker", "inspect", "--format", `{{range .Config.Env}}--change 'ENV {{.}}' {{end}}`, python).Output()
	must.Succeed(t, err)
	h.run(t, "user", fmt.Sprintf("docker import %s /opt/image.tar %s; docker tag %[2]s %s", bytes.TrimSpace(changes), python, images.Ref("bash")))
}

func (h host) registerRunsc(t *testing.T, argument string) {
	h.run(t, "root", fmt.Sprintf(`runsc install -- %[1]s; systemctl reload docker
		until [[ $(docker info --format '{{.Runtimes.runsc.Args}}') == '[%[1]s]' ]]; do sleep 1; done`, argument))
}

func (h host) withCellsOff(t *testing.T) {
	// With no arguments, Debian's runsc starts no container on Debian's kernel.
	if status, stdout, stderr := h.try(t, "user", "sandpit verify --cells off --runtime gvisor"); status != 0 && !strings.Contains(stderr, "add --network=none") {
		t.Errorf("with no arguments, verify neither passed nor named the cause:\n%s\n%s", stdout, stderr)
	}
	// In this mode too, runsc has only the devices that Docker has brought up in the container.
	h.registerRunsc(t, "--network=host")
	h.verifyPasses(t, runtimes.GVisor, "off")
}

func (h host) fallsBackToContainers(t *testing.T) {
	const setting = "apparmor_restrict_unprivileged_unconfined"
	h.run(t, "root", "echo 1 >/proc/sys/kernel/"+setting)
	if said := h.run(t, "user", "sandpit verify --runtime docker 2>&1"); !strings.Contains(said, refusal) || !strings.Contains(said, setting) {
		t.Errorf("verify passed, but named no refusal or not its cause:\n%s", said)
	}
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
			"2 systemd name=apparmor /usr/bin/runsc []"},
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

func (h host) verifyPasses(t *testing.T, runtime, cells string) {
	status, stdout, stderr := h.try(t, "user", "sandpit verify --json --runtime "+runtime+" --cells "+cells)
	var report verify.Report
	if err := json.Unmarshal([]byte(stdout), &report); err != nil {
		t.Fatalf("it exited with %d: %s", status, stderr)
	}
	if status != 0 || !report.Passed || report.Runtime != runtime || len(report.Results) < 26 {
		t.Errorf("it exited with %d: %v\n%+v", status, report.Err(), report)
	}
}
