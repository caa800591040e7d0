package deploy

import (
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
)

// machine is a copy of the set-up script, with stubs for all through which it would change the real machine.
type machine struct{ shell }

func newMachine(t *testing.T) machine {
	t.Parallel()
	m := machine{shell{t: t, dir: t.TempDir()}}
	m.env = []string{
		"PATH=" + m.path("stubs") + ":" + os.Getenv("PATH"), "HERE=" + m.dir, "LOCAL_BIN=" + m.path("stubs"), "DOCKER_HOST=",
		"DOCKER_DAEMON_JSON=" + m.path("daemon.json"), "DOCKER_PID_FILE=" + m.path("docker.pid"),
	}
	m.run("mkdir", "stubs", "deploy")
	m.run("cp", filepath.Join(testenv.Root(t), "go.mod"), ".")
	m.run("cp", filepath.Join(testenv.Root(t), "deploy/setup.sh"), "deploy")
	m.stub("sudo", `exec "$@"`)
	m.stub("apt-get", `echo "$*" >>"$HERE/apt.log"`)
	m.stub("apt-cache", `echo "  Candidate: 1.0"`)
	m.stub("docker", `case $1 in version) ;; context) echo unix:///run/docker.sock;; *) cat "$HERE/runtimes";; esac`)
	return m
}

func (m machine) path(name string) string { return filepath.Join(m.dir, name) }

func (m machine) stub(name, script string) {
	write(m.t, m.path("stubs/"+name), "#!/bin/sh\n"+script+"\n")
}

func (m machine) read(name string) string {
	text, _ := os.ReadFile(m.path(name)) // a file that was never written reads as empty
	return string(text)
}

// want runs a command line, and checks its outcome and that it says a certain thing, or nothing.
func (m machine) want(line string, succeeds bool, says string) {
	m.t.Helper()
	said, err := m.command("sh", "-c", line).CombinedOutput()
	if (err == nil) != succeeds || !strings.Contains(string(said), says) || (says == "" && len(said) > 0) {
		m.t.Fatalf("%s gave %v, and said %q; want %q", line, err, said, says)
	}
}

func TestSetupAsksAtATerminalAndOnlyThere(t *testing.T) {
	m := newMachine(t)
	m.want("deploy/setup.sh build", true, "")
	m.want("deploy/setup.sh everything", false, "unknown argument everything")
	m.stub("dpkg-query", "exit 1")
	m.want("echo n | script -qec 'deploy/setup.sh build' /dev/null", false, "install with apt-get: ca-certificates")
	if log := m.read("apt.log"); log != "" {
		t.Fatalf("after a no, it ran apt-get %s", log)
	}
	m.want("echo y | script -qec 'deploy/setup.sh build' /dev/null", true, "Go ahead?")
	m.want("deploy/setup.sh build -- echo 'then  this'", true, "setup: done\nthen  this")
	if log := m.read("apt.log"); strings.Count(log, "install --yes --no-install-recommends ca-certificates\n") != 2 {
		t.Errorf("it ran apt-get %s", log)
	}
	m.stub("apt-cache", `echo "  Candidate: (none)"`)
	m.want("deploy/setup.sh build", false, "no package ca-certificates")
}

// startDaemon stands in for dockerd, which reads its config again on SIGHUP.
func (m machine) startDaemon() {
	// A shell cannot trap a signal that is ignored when it starts, as under nohup.
	daemon := m.command("env", "--default-signal=HUP", "sh", "-c",
		`trap 'jq -r ".runtimes.runsc | .path // \"shim\"" daemon.json >runtimes' HUP; echo $$ >docker.pid; while sleep 0.1; do :; done`)
	if err := daemon.Start(); err != nil {
		m.t.Fatal(err)
	}
	m.t.Cleanup(func() { _ = daemon.Process.Kill(); _ = daemon.Wait() })
	testenv.Eventually(m.t, "the stub daemon is up", func() bool { return m.read("docker.pid") != "" })
	// This clock moves only when a stub moves it.
	write(m.t, m.path("clock"), "0")
	m.stub("date", `cat "$HERE/clock"`)
}

func TestSetupTakesPtraceOnlyWhereItIsMuchFaster(t *testing.T) {
	m := newMachine(t)
	m.startDaemon()
	const usual = `["--network=none"]`
	for _, c := range []struct{ ptrace, before, want string }{
		{"takes=500", "{}", `["--network=none","--platform=ptrace"]`},
		{"takes=900", "{}", usual},
		{"exit 1", "{}", usual},
		{"takes=500", `{"runtimes": {"runsc": {"runtimeArgs": ["--platform=kvm"]}}}`, `["--platform=kvm"]`},
	} {
		m.stub("runsc", `case "$*" in --version) echo runsc version release-20260202.0; exit;; *=ptrace*) `+c.ptrace+`;; *) takes=1000;; esac
			now=$(date); echo $((now + takes)) >"$HERE/clock"`)
		write(t, m.path("daemon.json"), c.before)
		write(t, m.path("runtimes"), "")
		m.want("deploy/setup.sh gvisor", true, "set the runtime runsc")
		if got := m.run("jq", "--compact-output", ".runtimes.runsc.runtimeArgs", "daemon.json"); got != c.want {
			t.Errorf("%+v: got %s", c, got)
		}
	}
}

const unpacksRunsc = `[ "$1" = --extract ] || exit 0; mkdir -p usr/bin; printf '#!/bin/sh\necho runsc version 0.0~20240729.0' >usr/bin/runsc`

func TestSetupRegistersRunscAndKeepsTheRest(t *testing.T) {
	m := newMachine(t)
	m.startDaemon()
	m.stub("runsc", "echo runsc version release-20260202.0")
	for _, broken := range []string{`{"mtu": 1400,}`, `{} {}`, `[]`, `{"runtimes": {"runsc": "yes"}}`} {
		write(t, m.path("daemon.json"), broken)
		m.want("deploy/setup.sh gvisor", false, "daemon.json is not a JSON object")
		if got := m.read("daemon.json"); got != broken {
			t.Fatalf("it changed a file that it could not read to %s", got)
		}
	}

	const before = `{"mtu": 1400, "runtimes": {"kata": {"path": "/opt/kata"}}}`
	write(t, m.path("daemon.json"), before)
	m.want("deploy/setup.sh gvisor", true, "set the runtime runsc")
	if got := m.read("daemon.json.before-sandpit"); got != before {
		t.Errorf("the copy holds %q", got)
	}
	const want = `{"mtu":1400,"runtimes":{"kata":{"path":"/opt/kata"},"runsc":{"runtimeArgs":["--network=none"]}}}`
	if got := m.run("jq", "--compact-output", "del(.runtimes.runsc.path)", "daemon.json"); got != want {
		t.Errorf("the daemon's config is now %s", got)
	}
	m.want("deploy/setup.sh gvisor", true, "")

	m.stub("runsc", "echo runsc version 0.0~20221219.0")
	m.stub("dpkg-deb", unpacksRunsc)
	m.want("deploy/setup.sh gvisor", true, "copy runsc")
	m.want("deploy/setup.sh gvisor", true, "")
}

func TestSetupForRunningInstallsRunscIfItCanAndLeavesDockerAlone(t *testing.T) {
	m := newMachine(t)
	m.stub("runsc", "echo runsc version 0.0~20221219.0")
	m.want("echo n | script -qec 'deploy/setup.sh run' /dev/null", true, "going on without runsc")
	for _, failing := range []string{"update", "download"} {
		m.stub("apt-get", `case "$*" in *`+failing+`*) echo out of reach >&2; exit 100;; esac`)
		m.want("deploy/setup.sh run -- echo next", true, "share this host's kernel\nsetup: done\nnext")
		m.want("deploy/setup.sh run gvisor", false, "out of reach")
	}
	m.stub("apt-get", "")
	m.stub("dpkg-deb", unpacksRunsc)
	m.want("deploy/setup.sh run", true, "copy runsc from Debian 13's package to "+m.path("stubs")+"\nsetup: done")
	m.want("deploy/setup.sh run", true, "")
	m.want("test -e daemon.json", false, "")
}

func TestSetupLeavesAShimsEntryAsItIs(t *testing.T) {
	m := newMachine(t)
	m.startDaemon()
	m.stub("runsc", "echo runsc version release-20260202.0")
	const config = `{"runtimes":{"runsc":{"runtimeType":"io.containerd.runsc.v1","options":{"ConfigPath":"/etc/runsc.toml"}}}}`
	write(t, m.path("daemon.json"), config)
	m.want("deploy/setup.sh gvisor", true, "set the runtime runsc")
	if got := m.run("jq", "--compact-output", ".", "daemon.json"); got != config {
		t.Errorf("the daemon's config is now %s", got)
	}
	m.want("deploy/setup.sh gvisor", true, "")
}

func TestSetupUndoesWhatTheDaemonDoesNotTake(t *testing.T) {
	m := newMachine(t)
	m.stub("runsc", "echo runsc version release-20260202.0")
	write(t, m.path("docker.pid"), "none")
	m.want("deploy/setup.sh gvisor", false, "so that is as it was")
	m.want("test -e daemon.json", false, "")
	const before = `{"mtu": 1400}`
	write(t, m.path("daemon.json"), before)
	m.want("deploy/setup.sh gvisor", false, "so that is as it was")
	if got := m.read("daemon.json"); got != before {
		t.Errorf("the daemon's config is now %s", got)
	}
}

// The docker command is the real one here, and the daemon only describes itself.
func TestSetupFollowsDockersContext(t *testing.T) {
	m := newMachine(t)
	// Docker 20.10 takes an empty variable for one that is set.
	m.stub("docker", `for name in DOCKER_HOST DOCKER_CONTEXT; do [ -n "$(printenv $name)" ] || unset $name; done; PATH=${PATH#*:} exec docker "$@"`)
	m.stub("runsc", "echo runsc version release-20260202.0")
	daemon := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = w.Write([]byte(`{"Runtimes": ` + m.read("runtimes") + `}`))
	}))
	defer daemon.Close()
	address := "tcp://" + daemon.Listener.Addr().String()
	m.env = append(m.env, "DOCKER_CONFIG="+m.path("config"), "DOCKER_CONTEXT=")
	m.run("docker", "context", "create", "elsewhere", "--docker", "host="+address)
	m.run("docker", "context", "use", "elsewhere")

	write(t, m.path("runtimes"), `{"runc": {"path": "runc"}}`)
	m.want("deploy/setup.sh gvisor", false, address+" has no recent runsc")
	for _, entry := range []string{`{"path": "/only/there/runsc"}`, `{"runtimeType": "io.containerd.runsc.v1"}`, `{}`} {
		write(t, m.path("runtimes"), `{"runsc": `+entry+`}`)
		m.want("deploy/setup.sh gvisor", true, "")
	}
	m.want("DOCKER_CONTEXT=missing deploy/setup.sh gvisor", false, "no Docker daemon answers at the current context")
	daemon.Close()
	m.want("deploy/setup.sh gvisor", false, "no Docker daemon answers at "+address)
	m.want("test -e daemon.json", false, "")
}

func TestSetupReplacesAnOldGo(t *testing.T) {
	m := newMachine(t)
	m.stub("go", "echo go1.9.7")
	m.run("mkdir", "-p", "go/bin")
	write(t, m.path("go/bin/go"), "#!/bin/sh\necho go1.100.0\n")
	m.run("tar", "-czf", "go.tar.gz", "go")
	downloads := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		http.ServeFile(w, r, m.path("go.tar.gz"+strings.TrimPrefix(filepath.Ext(r.URL.Path), ".gz")))
	}))
	defer downloads.Close()
	m.env = append(m.env, "GO_DOWNLOADS="+downloads.URL, "no_proxy=127.0.0.1")

	write(t, m.path("go.tar.gz.sha256"), strings.Repeat("0", 64))
	m.want("deploy/setup.sh build", false, "does not match its checksum")
	write(t, m.path("go.tar.gz.sha256"), m.run("sha256sum", "go.tar.gz")[:64])
	m.want("deploy/setup.sh build -- go env GOVERSION", true, "go1.100.0")
	m.want("deploy/setup.sh build", true, "")
}
