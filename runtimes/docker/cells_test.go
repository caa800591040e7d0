package docker_test

import (
	"bytes"
	"fmt"
	"log/slog"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/docker"
)

// startCell fails if the runtime falls back on a container.
func startCell(t *testing.T, runtime runtimes.Runtime) runtimes.Sandbox {
	t.Helper()
	sandbox := start(t, runtime, specFor(t, "bash"))
	if containerOf(sandbox) == sandbox.ID() {
		t.Fatal("the sandbox is not a cell")
	}
	return sandbox
}

func TestCellsLeaveNothingInTheirSpawner(t *testing.T) {
	onBoth(t, func(t *testing.T, runtime runtimes.Runtime) {
		// The spawner opens what it keeps for good by its first cell.
		first := startCell(t, runtime)
		must.Succeed(t, first.Destroy(t.Context()))
		holdings := func() string {
			return dockerCLI(t, "exec", "--user=0", containerOf(first), "sh", "-c", `cat /proc/1/mountinfo; readlink /proc/1/fd/* | grep -v ^socket | sort
				ls /.spawner; find /sys/fs/cgroup -type d; for process in /proc/[0-9]*; do [ $process = /proc/$$ ] || cat $process/comm; done`)
		}
		before := holdings()
		busy, cancelled := startCell(t, runtime), startCell(t, runtime)
		wantOutput(t, busy, "head -c 1M /dev/zero | tee a /tmp/a >/dev/shm/a", "")
		if _, name, _ := strings.Cut(busy.ID(), "/"); !strings.Contains(holdings(), name) {
			t.Fatal("a live cell does not show")
		}
		step, destroyed := command("sh", "-c", "setsid sleep 600 & echo started; sleep 600"), make(chan error, 1)
		step.OnOutput = func(bool, []byte) { go func() { destroyed <- cancelled.Destroy(t.Context()) }() }
		if _, err := cancelled.Exec(t.Context(), step); err == nil {
			t.Fatal("the step outlived its cell")
		}
		must.Succeed(t, <-destroyed, busy.Destroy(t.Context()))
		if after := holdings(); after != before {
			t.Errorf("before:\n%s\nafter:\n%s", before, after)
		}
	})
}

func TestCellsOfADistantDaemonWorkThroughATunnel(t *testing.T) {
	t.Parallel()
	distant := alteredDaemon{info: func(info map[string]any) { info["KernelVersion"] = "another" }}
	engine := testenv.EngineWith(t, docker.Config{Deployment: testenv.Deployment(t), Host: distant.serve(t)})
	for _, name := range []string{runtimes.Docker, runtimes.GVisor} {
		sandbox, step := startCell(t, engine.Runtime(name)), command("cat")
		step.Stdin = bytes.Repeat([]byte("\x00\xff\n"), 300_000)
		if got := run(t, sandbox, step); !docker.IsTunnelled(sandbox) || !bytes.Equal(got.Stdout.Data, step.Stdin) {
			t.Errorf("%s: %d bytes came back; tunnelled: %t", name, len(got.Stdout.Data), docker.IsTunnelled(sandbox))
		}
	}
}

func TestGVisorNeedsNoEntryInTheDaemon(t *testing.T) {
	t.Parallel()
	runsc, err := exec.LookPath("runsc")
	must.Succeed(t, err)
	plain := alteredDaemon{info: func(info map[string]any) { delete(info["Runtimes"].(map[string]any), "runsc") }}
	// Every host can run this platform.
	config := docker.Config{Deployment: testenv.Deployment(t), Host: plain.serve(t), Runsc: runsc, RunscPlatform: "ptrace"}
	wantOutput(t, startCell(t, testenv.EngineWith(t, config).Runtime(runtimes.GVisor)), "dmesg | grep -c 'Starting gVisor'", "1\n")

	config.NoCells = true
	if _, err := testenv.EngineWith(t, config).Runtime(runtimes.GVisor).Check(t.Context()); err == nil || !strings.Contains(err.Error(), "needs runsc") {
		t.Errorf("with cells off: %v", err)
	}
}

func TestAHostThatRefusesCellsGetsContainersAndOneWarning(t *testing.T) {
	t.Parallel()
	strict := alteredDaemon{create: func(host map[string]any) {
		added, _ := host["CapAdd"].([]any)
		host["CapAdd"] = slices.DeleteFunc(added, func(name any) bool { return strings.HasSuffix(name.(string), "SYS_ADMIN") })
	}}
	var log bytes.Buffer
	config := docker.Config{Deployment: testenv.Deployment(t), Host: strict.serve(t), Log: slog.New(slog.NewTextHandler(&log, nil))}
	runtime, spec := testenv.EngineWith(t, config).Runtime(runtimes.Docker), specFor(t, "bash")
	for range 2 {
		sandbox := start(t, runtime, spec)
		wantOutput(t, sandbox, "echo ran", "ran\n")
		if memory := dockerCLI(t, "inspect", "--format={{.HostConfig.Memory}}", sandbox.ID()); memory == "0" {
			t.Error("the container has no limit")
		}
	}
	for _, want := range []string{"level=WARN", "400 ms of CPU", "SANDPIT_CELLS=off", "may not mount"} {
		if strings.Count(log.String(), want) != 1 {
			t.Errorf("want %q once in: %s", want, &log)
		}
	}
	if resizing := runtime.(runtimes.Resizing); resizing.Yields() || resizing.Generalize(spec).Size != spec.Size {
		t.Error("the pool would still take its sandboxes for cells")
	}
}

// With these arguments, the kernel itself would answer most of the calls in another way than the filter does.
func TestACellMayMakeNoneOfTheSpawnersCalls(t *testing.T) {
	t.Parallel()
	calls := map[string][]int{
		"clone": {unix.SYS_CLONE, unix.CLONE_NEWUSER | unix.CLONE_FS}, "unshare": {unix.SYS_UNSHARE}, "setns": {unix.SYS_SETNS, -1},
		"mount": {unix.SYS_MOUNT}, "umount2": {unix.SYS_UMOUNT2, 0, -1}, "pivot_root": {unix.SYS_PIVOT_ROOT},
		"open_tree": {unix.SYS_OPEN_TREE}, "move_mount": {unix.SYS_MOVE_MOUNT}, "fsopen": {unix.SYS_FSOPEN},
		"fsconfig": {unix.SYS_FSCONFIG, -1}, "fsmount": {unix.SYS_FSMOUNT, -1}, "fspick": {unix.SYS_FSPICK},
	}
	code, want := "import ctypes, errno\nlibc = ctypes.CDLL(None, use_errno=True)\n", "0 \n"
	for _, name := range docker.SpawnerCalls {
		if calls[name] == nil {
			t.Fatalf("%s is not tried", name)
		}
		arguments := strings.ReplaceAll(fmt.Sprint(append(calls[name], 0, 0, 0, 0, 0)), " ", ",")
		code += fmt.Sprintf("print(%q, libc.syscall(*map(ctypes.c_long, %s)), errno.errorcode.get(ctypes.get_errno()))\n", name, arguments)
		want += name + " -1 EPERM\n"
	}
	runtime, spec, ahead := testenv.Engine(t).Runtime(runtimes.Docker), specFor(t, "python"), aheads["python"]
	plain := start(t, runtime, spec)
	spec.Ahead = &ahead
	rooted := specFor(t, "python")
	rooted.User, rooted.Storage.WritableRoot = "root", true
	attempt := code + fmt.Sprintf("print(libc.syscall(%d, -1, 0, -1, 0, 0), errno.errorcode.get(ctypes.get_errno()))", unix.SYS_MOUNT_SETATTR)
	if got := run(t, start(t, runtime, rooted), command("python3", "-c", attempt)); "0 \n"+string(got.Stdout.Data) != want+"-1 EPERM\n" {
		t.Errorf("as root: %s%s", got.Stdout.Data, got.Stderr.Data)
	}
	// A forked interpreter is not the guest's child, and installs its filter itself.
	for way, sandbox := range map[string]runtimes.Sandbox{"plain": plain, "forked": start(t, runtime, spec)} {
		if got := runScript(t, sandbox, ahead, code, nil); got != want || containerOf(sandbox) == sandbox.ID() {
			t.Errorf("%s, in %s: %s", way, sandbox.ID(), got)
		}
	}
}
