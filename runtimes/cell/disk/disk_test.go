//go:build linux

package disk

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/poll"
)

// These tests need root.

// holdIn has the test's program hold a disk in that folder until it is killed.
const holdIn = "DISK_TEST_HOLD_IN"

func TestMain(m *testing.M) {
	if dir := os.Getenv(holdIn); dir != "" {
		d, err := New(dir, 16)
		fmt.Println(err)
		_, _ = io.Copy(io.Discard, os.Stdin)
		_ = d.Close()
		return
	}
	os.Exit(m.Run())
}

// open gives a disk, and a path to its root that other processes can use too.
func open(t *testing.T, dir string, megabytes int) (d *Disk, root string) {
	t.Helper()
	d, err := New(dir, megabytes)
	must.Succeed(t, err)
	t.Cleanup(func() { _ = d.Close() })
	return d, fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), d.Mount())
}

// fill writes a file until the disk is full, and gives its size in megabytes.
func fill(t *testing.T, path string) float64 {
	t.Helper()
	file, err := os.Create(path)
	must.Succeed(t, err)
	defer func() { must.Succeed(t, file.Close()) }()
	for chunk := make([]byte, 64<<10); err == nil; {
		_, err = file.Write(chunk)
	}
	info, statErr := file.Stat()
	if must.Succeed(t, statErr); !errors.Is(err, unix.ENOSPC) {
		t.Fatal(err)
	}
	return float64(info.Size()) / (1 << 20)
}

// measure reads statfs as the guest does, in megabytes.
func measure(t *testing.T, path string) (used, left float64) {
	t.Helper()
	var stat unix.Statfs_t
	must.Succeed(t, unix.Statfs(path, &stat))
	return float64(stat.Blocks-stat.Bfree) * float64(stat.Bsize) / (1 << 20), float64(stat.Bavail) * float64(stat.Bsize) / (1 << 20)
}

func wantNearly(t *testing.T, what string, got, want float64) {
	t.Helper()
	if got > want || got < 0.99*want {
		t.Errorf("%s: %.2f MB, want within 1%% below %v", what, got, want)
	}
}

func shell(t *testing.T, script string, args ...string) {
	t.Helper()
	if output, err := exec.Command("sh", append([]string{"-ec", script, "sh"}, args...)...).CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", script, err, output)
	}
}

func TestTheQuotaHoldsAndCanChange(t *testing.T) {
	d, root := open(t, t.TempDir(), 32)
	_, left := measure(t, root)
	wantNearly(t, "left at first", left, 32)
	wantNearly(t, "written", fill(t, root+"/first"), 32)
	must.Succeed(t, d.Resize(96))
	used, left := measure(t, root)
	wantNearly(t, "used", used, 32)
	if used+left != 96 {
		t.Errorf("%v MB are used and %v left, of 96", used, left)
	}
	wantNearly(t, "written in all", used+fill(t, root+"/second"), 96)
	for _, megabytes := range []int{-1, 90, 2 * leastCeilingMB} {
		if err := d.Resize(megabytes); !errors.Is(err, ErrDoesNotFit) {
			t.Errorf("a resize to %d MB gave %v", megabytes, err)
		}
	}
	must.Succeed(t, unix.Syncfs(mustOpen(t, root)), os.Remove(root+"/first"), os.Remove(root+"/second"), d.Resize(8))
	wantNearly(t, "written after shrinking", fill(t, root+"/third"), 8)
	must.Succeed(t, d.Err())

	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var backing unix.Stat_t
	if poll.Until(ctx, func() (bool, error) {
		err := unix.Fstat(int(d.backing.Fd()), &backing)
		return backing.Blocks*512 < trimAbove, err
	}) != nil {
		t.Errorf("after the removals the host's file still takes %d KB", backing.Blocks/2)
	}
	if direct, err := os.ReadFile("/sys/block/" + d.device + "/loop/dio"); string(direct) != "1\n" {
		t.Errorf("the host caches the disk a second time: %q, %v", direct, err)
	}
}

func mustOpen(t *testing.T, path string) int {
	file, err := os.Open(path)
	must.Succeed(t, err)
	t.Cleanup(func() { _ = file.Close() })
	return int(file.Fd())
}

func TestE2fsckFindsNothingAfterUse(t *testing.T) {
	for _, megabytes := range []int{1, 5000} {
		d, root := open(t, t.TempDir(), megabytes)
		var stat unix.Statfs_t
		must.Succeed(t, unix.Statfs(root, &stat), d.Resize(64))
		if int(stat.Ffree) < megabytes*runtimes.EntriesPerMB+runtimes.SpareEntries || int(stat.Blocks) < growth*megabytes*blocksPerMB {
			t.Errorf("a disk of %d MB has %d inodes, and can grow to %d blocks", megabytes, stat.Ffree, stat.Blocks)
		}
		// An overlay's upper needs whiteouts and trusted attributes. Only e2fsck needs lost+found.
		shell(t, `cd "$1"; mkdir lost+found $(seq 300); mknod whiteout c 0 0; ln -s 1 link; cd 7; seq 3000 | xargs touch; seq 100000 >text; rm 1*`, root)
		must.Succeed(t, unix.Setxattr(root+"/7", "trusted.overlay.redirect", []byte("/6"), 0), d.trim())
		backing := mustOpen(t, pathOf(d.backing))
		must.Succeed(t, d.Close())
		awaitLoops(t, d.backing.Name(), 0)
		shell(t, `PATH=$PATH:/sbin e2fsck -fn "$1"`, fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), backing))
	}
}

// awaitLoops waits until so many loop devices have a file in the folder.
func awaitLoops(t *testing.T, dir string, want int) {
	t.Helper()
	for began := time.Now(); ; time.Sleep(5 * time.Millisecond) {
		files, err := filepath.Glob("/sys/block/loop*/loop/backing_file")
		must.Succeed(t, err)
		got := 0
		for _, file := range files {
			if name, _ := os.ReadFile(file); strings.HasPrefix(string(name), dir+"/") {
				got++
			}
		}
		if got == want {
			return
		}
		if time.Since(began) > time.Minute {
			t.Fatalf("%d loop devices, want %d", got, want)
		}
	}
}

func TestNothingIsLeftOfDisksOrOfAHolderThatIsKilled(t *testing.T) {
	dir := t.TempDir()
	holder := exec.CommandContext(t.Context(), os.Args[0])
	holder.Env = append(os.Environ(), holdIn+"="+dir)
	_, inErr := holder.StdinPipe()
	said, outErr := holder.StdoutPipe()
	must.Succeed(t, inErr, outErr, holder.Start())

	disks, errs := make([]*Disk, 6), make([]error, 6)
	var makers sync.WaitGroup
	for i := range disks {
		makers.Go(func() { disks[i], errs[i] = New(dir, 16) })
	}
	makers.Wait()
	must.Succeed(t, errs...)
	if line, _ := bufio.NewReader(said).ReadString('\n'); line != "<nil>\n" {
		t.Fatal(line)
	}
	awaitLoops(t, dir, len(disks)+1)
	for _, d := range disks {
		must.Succeed(t, d.Close())
	}
	must.Succeed(t, holder.Process.Kill())
	_ = holder.Wait()
	awaitLoops(t, dir, 0)
	if names, err := os.ReadDir(dir); len(names) > 0 || err != nil {
		t.Error(names, err)
	}
}

func TestAFullHostIsAFaultOfOurs(t *testing.T) {
	host, dir := open(t, t.TempDir(), hostSpareMB+64)
	if _, err := New(dir, 100); !errors.Is(err, ErrHostFull) {
		t.Errorf("a disk larger than the host's room: %v", err)
	}
	d, root := open(t, dir, 32)
	if err := d.Resize(100); !errors.Is(err, ErrHostFull) {
		t.Errorf("growing past the host's room: %v", err)
	}
	must.Succeed(t, host.Resize(4), d.Resize(16), os.WriteFile(root+"/file", make([]byte, 12<<20), 0o600), d.Err())
	_ = unix.Syncfs(mustOpen(t, root)) // It fails, but few programs would ask.
	if d.Err() == nil {
		t.Error("the lost write went unnoticed")
	}
}

func TestBadSizesAndFoldersAreRefused(t *testing.T) {
	for megabytes, dir := range map[int]string{0: t.TempDir(), MaxMB + 1: t.TempDir(), 1: t.TempDir() + "/missing"} {
		if _, err := New(dir, megabytes); err == nil || errors.Is(err, ErrHostFull) {
			t.Errorf("%d MB in %s: %v", megabytes, dir, err)
		}
	}
}

func TestWritingFarMoreThanTheMemoryLimitKillsNothing(t *testing.T) {
	group, limit := "/sys/fs/cgroup/memory", "memory.limit_in_bytes"
	if _, err := os.Stat("/sys/fs/cgroup/cgroup.controllers"); err == nil {
		group, limit = "/sys/fs/cgroup", "memory.max"
	}
	group, err := os.MkdirTemp(group, "sandpit-disk-test-")
	must.Succeed(t, err)
	defer func() {
		must.Succeed(t, poll.Until(t.Context(), func() (bool, error) { return !errors.Is(os.Remove(group), unix.EBUSY), nil }))
	}()
	must.Succeed(t, os.WriteFile(group+"/"+limit, []byte("32M"), 0))
	_, root := open(t, t.TempDir(), 400)
	shell(t, `echo $$ >"$2"/cgroup.procs; cd "$1"; dd if=/dev/zero of=large bs=1M count=256; head -c 96M large | split -b 16k -a 3`, root, group)
}
