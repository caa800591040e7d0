package jail

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

const testUID = 0x7000_0001

// jailed runs a script in a jail, and gives what it writes to descriptor 3.
func jailed(t *testing.T, limits Limits, script string) (*Process, Cgroup, io.Reader) {
	t.Helper()
	cgroup := CgroupNamed("test-" + rand.Text())
	if err := cgroup.Create(limits); err != nil {
		t.Fatal(err)
	}
	root := &Root{Dir: t.TempDir(), UID: testUID}
	t.Cleanup(func() {
		if err := cgroup.Remove(context.Background()); err != nil {
			t.Error(err)
		}
	})
	process, stream, err := StartWithStream(Command{Argv: []string{"/bin/sh", "-c", "exec >&3;" + script}, Cgroup: cgroup, Root: root})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = process.Abort(ErrEnded), stream.Close() })
	return process, cgroup, stream
}

var roomy = Limits{MemoryMB: 64, CPUs: 1, Threads: 16}

func TestAJailedProgramSeesAndHoldsNothing(t *testing.T) {
	t.Setenv("WORKER_SECRET", "leaked")
	process, cgroup, output := jailed(t, roomy, `echo $(ls /dev /etc) "[$WORKER_SECRET]" $(ls -d /home /proc /root /run /sys /tmp /var); exec sleep 600 3>&- >&-`)
	want := "/dev: null urandom /etc: ld.so.cache []\n"
	seen := make([]byte, len(want))
	if _, err := io.ReadFull(output, seen); string(seen) != want {
		t.Fatalf("got %q (%v), want %q", seen, err, want)
	}
	if len(cgroup.Pids()) != 2 {
		t.Fatalf("the cgroup holds %v, not the init script and the program", cgroup.Pids())
	}
	for _, pid := range cgroup.Pids() {
		proc := fmt.Sprint("/proc/", pid)
		status, _ := os.ReadFile(proc + "/status")
		for _, line := range []string{fmt.Sprintf("Uid:\t%d\t%[1]d\t%[1]d", testUID), "CapPrm:\t0000000000000000", "CapBnd:\t0000000000000000", "NoNewPrivs:\t1"} {
			if !strings.Contains(string(status), line) {
				t.Errorf("its status lacks %q:\n%s", line, status)
			}
		}
		for _, kind := range []string{"mnt", "net", "pid", "ipc", "uts"} {
			theirs, err := os.Readlink(proc + "/ns/" + kind)
			if ours, _ := os.Readlink("/proc/self/ns/" + kind); err != nil || ours == theirs {
				t.Errorf("it shares the %s namespace (%v)", kind, err)
			}
		}
		mounts, err := os.ReadFile(proc + "/mountinfo")
		if err != nil {
			t.Fatal(err)
		}
		for line := range strings.Lines(string(mounts)) {
			if !strings.HasPrefix(strings.Fields(line)[5], "ro,nosuid") {
				t.Errorf("it has the mount %s", line)
			}
		}
	}
	process.Kill()
	<-process.Done()
	if left := cgroup.Pids(); len(left) != 0 {
		t.Errorf("%v outlived the init script", left)
	}
	if _, err := os.Stat("/proc/self/root/tmp"); err != nil {
		t.Errorf("the jail's root reached this process: %v", err)
	}
}

func TestHostLimitsHold(t *testing.T) {
	for name, script := range map[string]string{
		"memory":  `x=$(head -c 100000000 /dev/urandom) && echo unlimited`,
		"threads": `for i in $(seq 40); do sleep 600 & done && echo unlimited`,
	} {
		process, _, output := jailed(t, roomy, "echo started;"+script)
		<-process.Done()
		if seen, _ := io.ReadAll(output); string(seen) != "started\n" {
			t.Errorf("%s: got %q", name, seen)
		}
	}
}

func TestAbortTellsWhatWasPrintedAndNoMore(t *testing.T) {
	process, _, _ := jailed(t, roomy, `printf 'no \033[2Jkernel' >&2; head -c 100000 /dev/urandom >&2; exit 3`)
	<-process.Done()
	told := process.Abort(ErrEnded).Error()
	if !strings.Contains(told, `exit status 3; it printed "no \x1b[2Jkernel`) || len(told) > 3000 {
		t.Errorf("got %d bytes: %.200s", len(told), told)
	}
}

func TestCgroupV2GetsEveryLimit(t *testing.T) {
	cgroup := Cgroup{mount: t.TempDir(), name: "vm", unified: true}
	limits := Limits{MemoryMB: 2, CPUs: 1.25, Threads: 7}
	if err := cgroup.Create(limits); err == nil {
		t.Error("a plain folder passed for a cgroup")
	}
	want := map[string]string{
		"cgroup.subtree_control": "+memory +cpu +pids", "sandpit-microvm/cgroup.subtree_control": "+memory +cpu +pids",
		"sandpit-microvm/vm/memory.max": "2097152", "sandpit-microvm/vm/memory.swap.max": "0",
		"sandpit-microvm/vm/cpu.max": "125000 100000", "sandpit-microvm/vm/pids.max": "7",
	}
	for file := range want {
		if err := os.WriteFile(filepath.Join(cgroup.mount, file), nil, 0o600); err != nil {
			t.Fatal(err)
		}
	}
	err := cgroup.Create(limits)
	for file, value := range want {
		if got, _ := os.ReadFile(filepath.Join(cgroup.mount, file)); err != nil || string(got) != value {
			t.Errorf("%s holds %q (%v), want %q", file, got, err, value)
		}
	}
}
