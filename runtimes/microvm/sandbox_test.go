package microvm_test

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/microvm"
)

var size = runtimes.Size{MemoryMB: 32, CPUs: 1, Pids: 16, DiskMB: 8, CarryMB: 1}

func emulated(t *testing.T) microvm.Config {
	return microvm.Config{
		Images: testenv.Engine(t), Deployment: testenv.Deployment(t), GuestPath: testenv.Guest(t),
		LongestJob: time.Hour, Monitor: microvm.Emulation,
	}
}

func newRuntime(t *testing.T, config microvm.Config) *microvm.Runtime {
	t.Helper()
	runtime, err := microvm.New(config)
	must.Succeed(t, err)
	return runtime
}

func start(t *testing.T, runtime *microvm.Runtime, spec runtimes.Spec) runtimes.Sandbox {
	t.Helper()
	sandbox, err := runtime.Start(t.Context(), spec)
	must.Succeed(t, err)
	t.Cleanup(func() { must.Succeed(t, sandbox.Destroy(context.Background())) })
	must.Succeed(t, sandbox.Load(t.Context(), runtimes.Load{}))
	return sandbox
}

func shell(script string) runtimes.Exec {
	return runtimes.Exec{Argv: []string{"bash", "-c", script}, Timeout: 2 * time.Minute, OutputBytes: 4 << 20}
}

func run(t *testing.T, sandbox runtimes.Sandbox, exec runtimes.Exec) runtimes.Outcome {
	t.Helper()
	outcome, err := sandbox.Exec(t.Context(), exec)
	must.Succeed(t, err)
	return outcome
}

func cache(name string) runtimes.Cache {
	return runtimes.Cache{Name: name, Version: "1", Open: func(context.Context) (io.ReadCloser, error) {
		var stream bytes.Buffer
		archive := tar.NewWriter(&stream)
		err := archive.WriteHeader(&tar.Header{Name: "deep/name", Mode: 0o666, Size: int64(len(name))})
		_, writeErr := io.WriteString(archive, name)
		return io.NopCloser(&stream), errors.Join(err, writeErr, archive.Close())
	}}
}

// Boots are costly under emulation, so one machine serves all of these.
func TestInsideAMachine(t *testing.T) {
	shared := t.TempDir()
	must.Succeed(t, os.Chmod(shared, 0o777), os.WriteFile(filepath.Join(shared, "data"), []byte("shared\n"), 0o644))
	spec := runtimes.Spec{Image: testenv.Image(t, "bash"), Size: size, Mounts: []runtimes.Mount{{Source: shared, Target: "/lib/shared"}}}
	spec.Size.CPUs = 1.5
	for i := range 15 { // With the folder, as many disks as a machine takes.
		spec.Caches = append(spec.Caches, cache(fmt.Sprint("test", i)))
	}
	config := emulated(t)
	sandbox := start(t, newRuntime(t, config), spec)

	for script, want := range map[string]string{
		`echo $(</caches/test0/deep/name) $(</caches/test14/deep/name) $(</lib/shared/data)`:                                                 "test0 test14 shared\n",
		`for f in /x /caches/x /caches/test3/deep/name /lib/shared/x /sys/fs/cgroup/memory.max; do : >$f; done 2>&1 | grep -c Read-only`:     "5\n",
		`cd /sys/class/net; echo * $(<lo/flags); cd /dev; echo *`:                                                                            "lo 0x9\nfd full mqueue null ptmx pts random shm stderr stdin stdout tty urandom zero\n",
		`id -un; echo $(</proc/1/comm) $HOSTNAME $SANDPIT_VSOCK; ls /proc/self/fd | wc -l; grep -E '^(CapBnd|NoNewPrivs)' /proc/self/status`: "sandpit\nsandpit-init sandpit\n4\nCapBnd:\t0000000000000000\nNoNewPrivs:\t1\n",
		`nproc; cat /sys/fs/cgroup/cpu.max`:               "2\n150000 100000\n",
		`unshare --user true 2>/dev/null || echo refused`: "refused\n",
	} {
		if got := run(t, sandbox, shell(script)); string(got.Stdout.Data) != want {
			t.Errorf("%s\ngave %q and %q, want %q", script, got.Stdout.Data, got.Stderr.Data, want)
		}
	}

	t.Run("its own kernel, with the host's time", func(t *testing.T) {
		host, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
		before := time.Now()
		var id string
		var seconds int64
		_, scanErr := fmt.Sscan(string(run(t, sandbox, shell(`echo $(</proc/sys/kernel/random/boot_id) $EPOCHSECONDS`)).Stdout.Data), &id, &seconds)
		must.Succeed(t, err, scanErr)
		if at := time.Unix(seconds, 0); strings.Contains(string(host), id) || before.Sub(at) > time.Minute || at.After(time.Now().Add(time.Second)) {
			t.Errorf("it has the boot id %s, and the time %s", id, at)
		}
	})

	t.Run("the stream carries both ways at once", func(t *testing.T) {
		exec := shell("exec cat")
		exec.Stdin = make([]byte, 2<<20)
		_, _ = rand.Read(exec.Stdin)
		if got := run(t, sandbox, exec).Stdout.Data; !bytes.Equal(got, exec.Stdin) {
			t.Errorf("%d other bytes came back", len(got))
		}
	})

	t.Run("each limit gives its verdict", func(t *testing.T) {
		sleeper := shell("sleep 600")
		sleeper.Timeout = 200 * time.Millisecond
		for _, c := range []struct {
			want runtimes.Limit
			exec runtimes.Exec
		}{
			{runtimes.LimitTime, sleeper},
			// It asks at once for more than the whole machine has.
			{runtimes.LimitMemory, shell("exec dd if=/dev/zero of=/dev/null bs=1G count=1")},
			{runtimes.LimitProcesses, shell(`exec sh -c 'for i in $(seq 40); do sleep 600 & done'`)},
			{runtimes.LimitDisk, shell("head -c 20M /dev/zero > big")},
		} {
			if got := run(t, sandbox, c.exec); got.Limit != c.want || got.SandboxEnded {
				t.Errorf("want the %s limit, got %+v", c.want, got)
			}
		}
	})

	t.Run("it can be scrubbed", func(t *testing.T) {
		must.Succeed(t, sandbox.Scrub(t.Context()), sandbox.Load(t.Context(), runtimes.Load{}))
		if got := run(t, sandbox, shell("echo *")).Stdout.Data; string(got) != "*\n" {
			t.Errorf("the workspace holds %q", got)
		}
	})

	t.Run("a janitor sees deadlines, and kills only its own", func(t *testing.T) { janitorSeesDeadlinesAndKillsOnlyItsOwn(t, config, sandbox) })
}

func TestBadSpecsAreRefusedAndLeaveNothing(t *testing.T) {
	runtime, image := newRuntime(t, emulated(t)), testenv.Image(t, "bash")
	broken := runtimes.Cache{Name: "broken", Open: func(context.Context) (io.ReadCloser, error) { return nil, errors.New("the store is away") }}
	for want, spec := range map[string]runtimes.Spec{
		"at most 16 caches and shared folders": {Caches: make([]runtimes.Cache, 17)},
		"shared folder /no/such/folder":        {Mounts: []runtimes.Mount{{Source: "/no/such/folder", Target: "/data"}}},
		"cache broken: the store is away":      {Caches: []runtimes.Cache{broken}},
	} {
		spec.Image, spec.Size = image, size
		if _, err := runtime.Start(t.Context(), spec); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	if left := machines(t, runtime); len(left) != 0 {
		t.Errorf("%v are left", left)
	}
}
