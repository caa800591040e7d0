package monitor

import (
	"bufio"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/runtimes/microvm/internal/jail"
)

func machineIn(dir string) Machine {
	id := filepath.Base(dir)
	return Machine{ID: id, Dir: dir, Disks: []string{"root", "cache"}, VCPUs: 3, MemoryMB: 512, UID: 0x7000_0002, Cgroup: jail.CgroupNamed(id)}
}

// prepare gives a machine whose folder is too deep for a socket's path.
func prepare(t *testing.T, fault string) (Firecracker, Machine) {
	t.Helper()
	machine := machineIn(filepath.Join(t.TempDir(), strings.Repeat("deep", 30), "test-"+rand.Text()))
	self, err := os.Executable()
	jailer := filepath.Join(machine.Dir, "jailer")
	err = errors.Join(err, os.MkdirAll(machine.FilesDir(), 0o700), os.Symlink(self, jailer),
		machine.Cgroup.Create(jail.Limits{MemoryMB: 512, CPUs: 2, Threads: 512}))
	for _, name := range append([]string{KernelFile, InitramfsFile}, machine.Disks...) {
		err = errors.Join(err, os.WriteFile(filepath.Join(machine.FilesDir(), name), nil, 0o444))
	}
	t.Cleanup(func() {
		if err := machine.Cgroup.Remove(context.Background()); err != nil {
			t.Error(err)
		}
	})
	if err != nil {
		t.Fatal(err)
	}
	return Firecracker{Program: "/usr/bin/" + fault, Jailer: jailer}, machine
}

// The pinned requests are what apicheck holds against Firecracker's API description.
func TestFirecrackerGetsThePinnedRequestsAndGivesAStream(t *testing.T) {
	firecracker, machine := prepare(t, "firecracker")
	process, stream, err := firecracker.Launch(t.Context(), machine)
	if err != nil {
		t.Fatal(err)
	}
	defer stream.Close()
	lines := bufio.NewReader(stream)
	sent, err := lines.ReadBytes('\n')
	pinned, pinnedErr := os.ReadFile("testdata/firecracker-requests.json")
	var got, want []recorded
	if err := errors.Join(err, pinnedErr, json.Unmarshal(sent, &got), json.Unmarshal(pinned, &want)); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("the requests are not the pinned ones (%v): %s", err, sent)
	}
	fmt.Fprintln(stream, "hello")
	if echo, err := lines.ReadString('\n'); echo != "hello\n" {
		t.Errorf("the stream gave %q, %v", echo, err)
	}
	if listening, _ := filepath.Glob(filepath.Join(machine.Dir, "*/*/root", vsockSocket+"_*")); len(listening) != 0 {
		t.Errorf("the machine could connect again, to %v", listening)
	}
	process.Kill()
	<-process.Done()
	if left := machine.Cgroup.Pids(); len(left) != 0 {
		t.Errorf("%v are left", left)
	}
}

func TestAFailedLaunchNamesTheCauseAndLeavesNoProcess(t *testing.T) {
	for fault, want := range map[string]string{
		"crashes": `the machine stopped; the monitor ended with exit status 1; it printed "cannot open /dev/kvm"`,
		"refuses": `PUT /vsock to Firecracker: status 400: "no vsock today"`,
		"hangs":   "deadline exceeded",
	} {
		t.Run(fault, func(t *testing.T) {
			t.Parallel()
			firecracker, machine := prepare(t, fault)
			patience := time.Minute
			if fault == "hangs" {
				patience = time.Second
			}
			ctx, cancel := context.WithTimeout(t.Context(), patience)
			defer cancel()
			if _, _, err := firecracker.Launch(ctx, machine); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("got %v, want %q", err, want)
			}
			if left := machine.Cgroup.Pids(); len(left) != 0 {
				t.Errorf("%v are left", left)
			}
		})
	}
}

func standInWorker() error {
	machine := machineIn(os.Args[1])
	firecracker := Firecracker{Program: "/usr/bin/firecracker", Jailer: filepath.Join(machine.Dir, "jailer")}
	process, _, err := firecracker.Launch(context.Background(), machine)
	if err == nil {
		fmt.Println("launched")
		<-process.Done()
	}
	return err
}

func TestFirecrackerDiesWithItsWorker(t *testing.T) {
	firecracker, machine := prepare(t, "firecracker")
	worker := exec.CommandContext(t.Context(), firecracker.Jailer, machine.Dir)
	worker.Args[0], worker.Stderr = "worker", os.Stderr
	output, err := worker.StdoutPipe()
	if err := errors.Join(err, worker.Start()); err != nil {
		t.Fatal(err)
	}
	if line, err := bufio.NewReader(output).ReadString('\n'); line != "launched\n" || len(machine.Cgroup.Pids()) == 0 {
		t.Errorf("the worker said %q (%v), and runs %v", line, err, machine.Cgroup.Pids())
	}
	_, _ = worker.Process.Kill(), worker.Wait()
	for deadline := time.Now().Add(time.Minute); len(machine.Cgroup.Pids()) > 0; time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("%v outlive the worker", machine.Cgroup.Pids())
		}
	}
}
