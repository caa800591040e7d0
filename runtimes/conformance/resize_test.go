package conformance_test

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes"
)

// TestResize takes one cell down, up and down again.
func TestResize(t *testing.T) {
	small := runtimes.Size{MemoryMB: 48, CPUs: 0.7, Pids: 6, DiskMB: 4, CarryMB: 1}
	large := runtimes.Size{MemoryMB: 400, CPUs: 1, Pids: 40, DiskMB: 24, CarryMB: 1}
	for _, name := range []string{runtimes.Docker, runtimes.GVisor} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := newBox(t, newCells(t, name), large, nil)
			must.Succeed(t, b.Resize(t.Context(), small), b.Load(t.Context(), runtimes.Load{}))
			// No copy keeps the time of a file's last change.
			b.step(t, "echo kept >file; stat -c %z file >changed", "")
			const stayed = `cat file; stat -c %z file | cmp - changed && echo stayed; ls /tmp /dev/shm`
			const onlyTheWorkspace = "kept\nstayed\n/dev/shm:\n\n/tmp:\nhome\n"
			b.wantSize(t, small)

			must.Succeed(t, b.Resize(t.Context(), large))
			b.wantSize(t, large)
			if got := b.python(t, `import time; held = b"x" * (300 << 20); time.sleep(0.1)`); got.ExitCode != 0 || got.Limit != "" || got.PeakMemoryBytes < 200<<20 {
				t.Errorf("with more memory: %+v", got)
			}
			b.step(t, "touch /tmp/left /dev/shm/left", "")

			must.Succeed(t, b.Resize(t.Context(), small))
			if got := b.python(t, `import time; held = b"x" * (20 << 20); time.sleep(0.3)`); got.Limit != "" || got.PeakMemoryBytes < 20<<20 || got.PeakMemoryBytes > 48<<20 {
				t.Errorf("the peak is not the step's own: %+v", got)
			}
			b.step(t, stayed, onlyTheWorkspace)
			b.wantSize(t, small)

			larger := small
			larger.DiskMB = 2 * large.DiskMB
			if err := b.Resize(t.Context(), larger); name == runtimes.Docker {
				must.Succeed(t, err)
				b.step(t, "head -c 47M /dev/zero >full && rm full && echo fits", "fits\n")
			} else if !errors.Is(err, runtimes.ErrFixedSize) {
				t.Errorf("gVisor's disk grew past its first size: %v", err)
			}
			b.step(t, stayed, onlyTheWorkspace)
			if got, err := b.Exec(t.Context(), shell(hog)); err != nil || got.Limit != runtimes.LimitMemory {
				t.Errorf("with less memory: %+v, %v", got, err)
			}
		})
	}
}

// TestAReusedCellKeepsNothingOfAnEarlierSize has a small job with a large input first.
func TestAReusedCellKeepsNothingOfAnEarlierSize(t *testing.T) {
	t.Parallel()
	ahead := &runtimes.Ahead{Interpreter: "python", Argv: []string{"python3", "main.py"}}
	first := runtimes.Size{MemoryMB: 32, CPUs: 1, Pids: 64, DiskMB: 4, CarryMB: 32}
	b := newBox(t, newCells(t, runtimes.Docker), first, ahead)
	const threadStackMB = `import ctypes
libc, attributes, size = ctypes.CDLL(None), ctypes.create_string_buffer(128), ctypes.c_size_t()
libc.pthread_getattr_default_np(attributes), libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))
print(size.value >> 20)`
	must.Succeed(t, b.Load(t.Context(), runtimes.Load{}))
	for _, next := range []runtimes.Size{{MemoryMB: 32, CPUs: 1, Pids: 64, DiskMB: 4, CarryMB: 1}, {MemoryMB: 128, CPUs: 1, Pids: 64, DiskMB: 4, CarryMB: 1}} {
		must.Succeed(t, b.Scrub(t.Context()), b.Resize(t.Context(), next))
		must.Succeed(t, b.Load(t.Context(), runtimes.Load{Files: []runtimes.File{{Path: "main.py", Content: []byte(threadStackMB)}}}))
		got, err := b.Exec(t.Context(), runtimes.Exec{Argv: ahead.Argv, Timeout: patient, OutputBytes: 1 << 10})
		if err != nil || string(got.Stdout.Data) != fmt.Sprintln(next.MemoryMB) {
			t.Errorf("under %+v, a thread's stack has %s%s MB, %v", next, got.Stdout.Data, got.Stderr.Data, err)
		}
	}
}

func (b box) python(t *testing.T, code string) runtimes.Outcome {
	t.Helper()
	got, err := b.Exec(t.Context(), runtimes.Exec{Argv: []string{"python3", "-Sc", code}, Timeout: patient, OutputBytes: 1 << 10})
	must.Succeed(t, err)
	return got
}

// wantSize checks the limits that a cell is sure to survive.
func (b box) wantSize(t *testing.T, size runtimes.Size) {
	t.Helper()
	const threads = `
import _thread, resource, time
count = 1
try:
    while count < 100: _thread.start_new_thread(time.sleep, (600,)); count += 1
except RuntimeError:
    print(count, resource.getrlimit(resource.RLIMIT_STACK)[0] >> 20)`
	if got := b.python(t, threads); string(got.Stdout.Data) != fmt.Sprintln(size.Pids, size.MemoryMB) {
		t.Errorf("threads and stack under %+v: %s%s", size, got.Stdout.Data, got.Stderr.Data)
	}
	// The file has no name, and so goes with the step. Where the kernel does not refuse a write, the guest ends the step.
	const fill = "exec 3>full; rm full; head -c %dM /dev/zero >&3 && sleep 0.05 && echo fits; head -c 2M /dev/zero >&3 && sleep 60"
	got, err := b.Exec(t.Context(), shell(fmt.Sprintf(fill, size.DiskMB-1)))
	if err != nil || string(got.Stdout.Data) != "fits\n" || got.Limit != runtimes.LimitDisk && !strings.Contains(string(got.Stderr.Data), "No space") {
		t.Errorf("the disk under %+v: %s%s, limit %q, %v", size, got.Stdout.Data, got.Stderr.Data, got.Limit, err)
	}
	if got, want := b.cpuQuota(t), fmt.Sprint(int(size.CPUs*100_000)); got != want {
		t.Errorf("the CPU quota is %q, want %s", got, want)
	}
}

// cpuQuota asks the host's kernel, as no program can show that it has got more CPU on a busy machine.
func (b box) cpuQuota(t *testing.T) (quota string) {
	must.Succeed(t, filepath.WalkDir("/sys/fs/cgroup", func(dir string, entry fs.DirEntry, _ error) error {
		if entry != nil && entry.Name() == path.Base(b.ID()) {
			for _, file := range []string{"cpu.max", "cpu.cfs_quota_us"} {
				if text, err := os.ReadFile(filepath.Join(dir, file)); err == nil {
					quota = strings.Fields(string(text))[0]
				}
			}
		}
		return nil
	}))
	return quota
}
