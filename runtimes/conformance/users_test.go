package conformance_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/microvm"
	"github.com/sandpit-run/sandpit/runtimes/native"
)

// slowHog takes 80 MB, slowly enough for the guest to see it, and then waits.
const slowHog = `exec perl -e 'for (1..80) { push @held, "x" x 1e6; select undef, undef, undef, 0.002 } sleep 60'`

var asRoot = runtimes.Spec{User: "root", Storage: runtimes.Storage{WritableRoot: true}}

func TestUsersAndRoot(t *testing.T) {
	engine := testenv.Engine(t)
	for _, name := range []string{runtimes.Docker, runtimes.GVisor} {
		for title, check := range map[string]func(*testing.T, runtimes.Runtime){
			"account": account, "installer": installer, "copy": copyIn, "limits": rootsLimits, "guest": rootAndGuest, "steps": layeredSteps, "disk": diskIsNoMemory,
		} {
			t.Run(name+"/"+title, func(t *testing.T) {
				t.Parallel()
				check(t, engine.Runtime(name))
			})
		}
	}
}

func (b box) run(t *testing.T, exec runtimes.Exec) runtimes.Outcome {
	t.Helper()
	exec.MostStarved = patient
	got, err := b.Exec(t.Context(), exec)
	must.Succeed(t, err)
	return got
}

func account(t *testing.T, runtime runtimes.Runtime) {
	root := layersOf(tarOf(t, "etc/", "644:0 etc/group=staff:x:50:app\n", "644:0 etc/passwd=app:x:70:71::/srv:/bin/sh\n", "755:70 srv/"))
	for writable, home := range map[bool]string{false: "/tmp/home", true: "/srv"} {
		b := storedBox(t, runtime, runtimes.Spec{User: "app", Storage: runtimes.Storage{Root: root, WritableRoot: writable}})
		must.Succeed(t, b.Load(t.Context(), runtimes.Load{Files: []runtimes.File{{Path: "in/file"}}}))
		b.step(t, `id -G; echo $USER $HOME; touch ~/x; stat -c %u:%g . in in/file /tmp/home | uniq; grep CapEff /proc/self/status >/dev/stdout`,
			"71 50\napp "+home+"\n70:71\nCapEff:\t0000000000000000\n")
		if b.Scrub(t.Context()) == nil {
			t.Error("it was scrubbed for reuse")
		}
	}
}

// installer works outside the workspace, as a template's RUN does.
func installer(t *testing.T, runtime runtimes.Runtime) {
	b := storedBox(t, runtime, asRoot)
	got := b.run(t, inFolder("/usr/src", shell(`set -e; pwd; mkdir -p tool/DEBIAN tool/usr/bin; cp /usr/bin/id tool/usr/bin/tool
		printf 'Package: tool\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: none\n' >tool/DEBIAN/control
		printf '#!/bin/sh -e\nuseradd --create-home --uid 4321 tool\nchown tool: /usr/bin/tool\nchmod 2755 /usr/bin/tool\n' >tool/DEBIAN/postinst
		chmod +x tool/DEBIAN/postinst; dpkg-deb -Znone --build tool >&2; dpkg --install tool.deb >&2
		stat -c '%a %U' /usr/bin/tool; su tool -c 'tool -u; touch ~/own; touch /etc/x || echo refused'
		perl -MSocket -e 'socket S, AF_INET, SOCK_STREAM, 0; bind S, sockaddr_in(80, INADDR_LOOPBACK) or die $!'
		mkfifo /run/pipe; mknod /dev/shm/zero c 1 5 || echo no device`)))
	if string(got.Stdout.Data) != "/usr/src\n2755 tool\n4321\nrefused\nno device\n" {
		t.Errorf("it ended with %d %s %s after %v: %s%s", got.ExitCode, got.Signal, got.Limit, got.Wall, got.Stdout.Data, got.Stderr.Data)
	}
}

func copyIn(t *testing.T, runtime runtimes.Runtime) {
	spec := asRoot
	spec.Storage.RootTmp = true
	b := storedBox(t, runtime, spec)
	put := func(to, owner string, entries ...string) error {
		return b.Sandbox.(runtimes.Copying).Copy(t.Context(), runtimes.Copy{Archive: bytes.NewReader(tarOf(t, entries...)), To: to, Owner: owner})
	}
	must.Succeed(t, put("/", "", "bin/", "4711:5 bin/tool=#!/bin/sh\n"), put("/srv/new/deep", "nobody:7", "2750:0 in/", "in/file=text\n"), put("/own", "9"))
	must.Succeed(t, put("/tmp", "", "kept=", "home/dropped="), b.Resize(t.Context(), storedSize))
	b.step(t, "find /tmp -type f", "/tmp/kept\n")
	for cause, err := range map[string]error{
		`no user "absent"`: put("/x", "absent", "file="),
		"is a directory":   put("/", "", "usr="),
		"no space left":    put("/", "", "big="+strings.Repeat("x", 12<<20)),
	} {
		if _, blamed := errors.AsType[*runtimes.LoadError](err); !blamed || !strings.Contains(err.Error(), cause) {
			t.Errorf("got %v, want %s", err, cause)
		}
	}
	b.step(t, "rm /big; echo $HOME; test -L /bin && stat -c '%a %u:%g' /usr/bin/tool /srv/new /srv/new/deep/in /own; cat /srv/new/deep/in/file",
		"/root\n4711 0:0\n755 65534:7\n2750 65534:7\n755 9:9\ntext\n")
}

func rootsLimits(t *testing.T, runtime runtimes.Runtime) {
	b, few := storedBox(t, runtime, asRoot), storedSize
	few.Pids = 8
	must.Succeed(t, b.Resize(t.Context(), few))
	b.step(t, `exec perl -e '$n = 1; while ($n < 64 && defined($pid = fork)) { $pid or sleep 600; $n++ } print $n; kill 9, -1'`, "8")
	// gVisor counts processes for each user, so there the guest must stop a root that has several.
	spread := b.run(t, shell(`exec perl -e 'for $user (1..4) { (fork // exit 3) and next; $< = $> = $user; for (1..5) { (fork // exit 3) or last } sleep 600 } wait; exit 3'`))
	if spread.Limit != runtimes.LimitProcesses || spread.SandboxEnded {
		t.Errorf("as several users: %+v", spread)
	}
	input := shell(`(: >/proc/self/fd/0) 2>/dev/null; wc -c`)
	input.Stdin = make([]byte, 5000)
	if got := b.run(t, input); string(got.Stdout.Data) != "5000\n" {
		t.Errorf("root shrank its input, which is not counted as memory, to %s", got.Stdout.Data)
	}
	// The next step starts although another user has left shared memory.
	b.step(t, `perl -e '$< = $> = 7; print defined shmget(0, 4096, 0600)'`, "1")
	must.Succeed(t, b.Resize(t.Context(), storedSize))
	// Only gVisor lets root write to /dev.
	if got := b.run(t, shell("head -c 80M /dev/zero >/dev/big && exit; "+slowHog)); got.Limit != runtimes.LimitMemory {
		t.Errorf("a hog: %+v", got)
	}
}

// rootAndGuest shows that nothing which root does to the guest is a fault of ours.
func rootAndGuest(t *testing.T, runtime runtimes.Runtime) {
	b := storedBox(t, runtime, asRoot)
	// One of the guest's files holds the unused carry back from programs.
	b.step(t, `perl -e '-f and open F, "+<", $_ and truncate F, 0 for glob "/proc/1/fd/*"'
		head -c 8500K /dev/zero >/big || echo full; rm /big`, "full\n")
	b.step(t, "for signal in HUP INT QUIT ABRT SEGV PIPE TERM TSTP USR1; do kill -$signal 1; done; kill -KILL -1; sleep 0.1; echo alive", "alive\n")
	if runtime.Name() == runtimes.Docker {
		b.step(t, "kill -STOP 1; kill -KILL 1; renice 19 1 >&2 || echo refused", "refused\n")
		return
	}
	wantEnded := func(got runtimes.Outcome, limit runtimes.Limit) {
		if !got.SandboxEnded || got.Signal != "SIGKILL" || got.Limit != limit || !strings.Contains(string(got.Stderr.Data), "first process") {
			t.Errorf("got %+v", got)
		}
	}
	wantEnded(b.run(t, shell("kill -KILL 1; sleep 600")), "")
	wantEnded(storedBox(t, runtime, asRoot).run(t, shell("kill -STOP 1; kill -CONT 1; sleep 600")), "")
	// On a busy host the time can be up before the signal is sent.
	b, stop := storedBox(t, runtime, asRoot), shell("kill -STOP 1; exec sleep 600")
	var got runtimes.Outcome
	for stop.Timeout = time.Second; !got.SandboxEnded && stop.Timeout < patient; stop.Timeout *= 2 {
		got = b.run(t, stop)
	}
	wantEnded(got, runtimes.LimitTime)
}

func layeredSteps(t *testing.T, runtime runtimes.Runtime) {
	spec := asRoot
	spec.Storage.Workspace = layersOf(tarOf(t, "big="+strings.Repeat("x", 12<<20), "edited=old", "gone/", "gone/file=", "same=same"))
	b := storedBox(t, runtime, spec)
	files := []runtimes.File{{Path: "edited", Content: []byte("new")}, {Path: "same", Content: []byte("same")}}
	must.Succeed(t, b.Load(t.Context(), runtimes.Load{Remove: []string{"gone"}, Files: files}))
	b.changes(t, runtimes.TreeWorkspace, "edited -gone")

	got := b.run(t, shell("head -c 2M /dev/zero | tee /kept /tmp/left >made"))
	if got.WorkspaceBytes < 4<<20 || got.WorkspaceBytes > 4<<20+64<<10 {
		t.Errorf("the private layers take %d bytes", got.WorkspaceBytes)
	}
	next := storedSize
	next.CarryMB = runtimes.CarryClass(got.WorkspaceBytes)
	must.Succeed(t, b.Resize(t.Context(), next))
	b.step(t, "ls /tmp; wc -c </kept; head -c 8M /dev/zero >/tmp/a && echo fits; head -c 1M /dev/zero 2>/dev/null >/b || echo full", "home\n2097152\nfits\nfull\n")

	var names []string
	_, err := b.Collect(t.Context(), runtimes.Collect{Globs: []string{"*e*"}, MaxFiles: 9, MaxBytes: 4 << 20}, func(path string, _ int64, _ io.Reader) error {
		names = append(names, path)
		return nil
	})
	var whole bytes.Buffer
	must.Succeed(t, err, b.Export(t.Context(), &whole, 64<<20))
	if fmt.Sprint(names) != "[edited made same]" || whole.Len()>>20 != 14 {
		t.Errorf("collected %v, and exported %d bytes", names, whole.Len())
	}
}

func diskIsNoMemory(t *testing.T, runtime runtimes.Runtime) {
	b, size := storedBox(t, runtime, runtimes.Spec{Storage: runtimes.Storage{OnDisk: true}}), storedSize
	size.DiskMB = 200
	must.Succeed(t, b.Resize(t.Context(), size))
	if got := b.run(t, shell("cat /dev/zero >full")); got.Limit != runtimes.LimitDisk || got.PeakMemoryBytes > 16<<20 || got.WorkspaceBytes < 197<<20 {
		t.Errorf("filling the disk: %+v", got)
	}
	// The files must not be taken off the programs' memory either.
	if got := b.run(t, shell(slowHog)); got.Limit != runtimes.LimitMemory {
		t.Errorf("a hog: %+v", got)
	}
}

func TestOtherRuntimesRefuseWhatTheyCannotGive(t *testing.T) {
	t.Parallel()
	for _, runtime := range []runtimes.Runtime{native.Runtime{GuestPath: testenv.Guest(t)}, newMachines(t, microvm.Emulation)} {
		spec := runtimes.Spec{Image: testenv.Image(t, "bash"), Size: storedSize, User: "root"}
		_, err := runtime.Start(t.Context(), spec)
		if refusal, refused := errors.AsType[*runtimes.UserError](err); !refused || !strings.Contains(refusal.Problem, `"root"`) {
			t.Errorf("root on %s: %v", runtime.Name(), err)
		}
		spec.User, spec.Storage.OnDisk = "", true
		if _, err := runtime.Start(t.Context(), spec); !errors.Is(err, runtimes.ErrNoStorage) {
			t.Errorf("a disk on %s: %v", runtime.Name(), err)
		}
	}
}
