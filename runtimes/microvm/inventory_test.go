package microvm_test

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/docker"
	"github.com/sandpit-run/sandpit/runtimes/microvm"
	"github.com/sandpit-run/sandpit/runtimes/microvm/internal/jail"
)

func TestMain(m *testing.M) {
	if os.Args[0] == "worker" {
		fmt.Println(standInWorker(os.Args[1], os.Args[2], os.Args[3]))
		os.Exit(1)
	}
	testenv.Main(m)
}

// standInWorker starts a machine, prints its id, and waits to be killed.
func standInWorker(deployment, guestPath, image string) error {
	engine, err := docker.New(docker.Config{Deployment: deployment, GuestPath: guestPath})
	if err != nil {
		return err
	}
	runtime, err := microvm.New(microvm.Config{Images: engine, Deployment: deployment, GuestPath: guestPath, Monitor: microvm.Emulation})
	if err != nil {
		return err
	}
	sandbox, err := runtime.Start(context.Background(), runtimes.Spec{Image: image, Size: size})
	if err == nil {
		fmt.Println(sandbox.ID())
		<-sandbox.Done()
	}
	return err
}

func machines(t *testing.T, inventory runtimes.Inventory) []runtimes.Resource {
	t.Helper()
	resources, err := inventory.Resources(t.Context())
	must.Succeed(t, err)
	return slices.DeleteFunc(resources, func(r runtimes.Resource) bool { return r.Kind != runtimes.KindSandbox })
}

func cgroupsOf(id string) []string {
	v1, _ := filepath.Glob("/sys/fs/cgroup/*/sandpit-microvm/" + id)
	v2, _ := filepath.Glob("/sys/fs/cgroup/sandpit-microvm/" + id)
	return append(v1, v2...)
}

// janitorSeesDeadlinesAndKillsOnlyItsOwn ends the sandbox.
func janitorSeesDeadlinesAndKillsOnlyItsOwn(t *testing.T, config microvm.Config, sandbox runtimes.Sandbox) {
	janitor := newRuntime(t, microvm.Config{Deployment: config.Deployment})
	found := machines(t, janitor)
	if len(found) != 1 || found[0].ID != sandbox.ID() || !found[0].InUse || time.Until(found[0].Deadline) < config.LongestJob {
		t.Fatalf("the janitor sees %+v", found)
	}
	soon := time.Now().Add(time.Minute)
	for _, c := range []struct{ set, want time.Time }{{soon, soon}, {time.Time{}, found[0].Deadline}} {
		sandbox.SetDeadline(c.set)
		testenv.Eventually(t, "the deadline shows", func() bool { return machines(t, janitor)[0].Deadline.Sub(c.want).Abs() <= time.Second })
	}

	stranger := newRuntime(t, microvm.Config{Deployment: testenv.Deployment(t)})
	if seen := machines(t, stranger); len(seen) != 0 || stranger.Remove(t.Context(), found[0]) == nil || run(t, sandbox, shell("exit 7")).ExitCode != 7 {
		t.Errorf("another deployment's janitor sees %v, or harmed the machine", seen)
	}

	must.Succeed(t, janitor.Remove(t.Context(), found[0]), janitor.Remove(t.Context(), found[0]))
	<-sandbox.Done()
	if _, err := sandbox.Exec(t.Context(), shell("true")); err == nil {
		t.Error("a killed machine gave a verdict")
	}
	if left := machines(t, janitor); len(left)+len(cgroupsOf(sandbox.ID())) != 0 {
		t.Errorf("%v and %v are left", left, cgroupsOf(sandbox.ID()))
	}
}

func TestQEMUIsConfinedAndDiesWithItsWorker(t *testing.T) {
	deployment := testenv.Deployment(t)
	self, err := os.Executable()
	worker := exec.CommandContext(t.Context(), self, deployment, testenv.Guest(t), testenv.Image(t, "bash"))
	worker.Args[0] = "worker"
	output, pipeErr := worker.StdoutPipe()
	must.Succeed(t, err, pipeErr, worker.Start())
	id, _ := bufio.NewReader(output).ReadString('\n')
	id = strings.TrimSpace(id)
	pids := jail.CgroupNamed(id).Pids()
	if len(pids) != 2 {
		t.Fatalf("the worker said %q, and runs %v", id, pids)
	}
	var statuses string
	for _, pid := range pids {
		status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
		must.Succeed(t, err)
		statuses += string(status)
	}
	if strings.Contains(statuses, "Uid:\t0") || !strings.Contains(statuses, "Seccomp:\t2") {
		t.Errorf("QEMU is root, or has no seccomp filter:\n%s", statuses)
	}

	_, _ = worker.Process.Kill(), worker.Wait()
	testenv.Eventually(t, "QEMU dies", func() bool { return len(jail.CgroupNamed(id).Pids()) == 0 })
	janitor := newRuntime(t, microvm.Config{Deployment: deployment})
	left := machines(t, janitor)
	if len(left) != 1 || left[0].InUse || len(cgroupsOf(id)) == 0 {
		t.Fatalf("the janitor sees %+v, with the cgroups %v", left, cgroupsOf(id))
	}
	must.Succeed(t, janitor.Remove(t.Context(), left[0]))
	if left := machines(t, janitor); len(left)+len(cgroupsOf(id)) != 0 {
		t.Errorf("%v and %v are left", left, cgroupsOf(id))
	}
}

func TestRemoveTakesOnlyIDsThatWereListed(t *testing.T) {
	dir := t.TempDir()
	janitor := newRuntime(t, microvm.Config{Dir: dir})
	stale := filepath.Join(dir, "cache", "disk@1")
	must.Succeed(t, os.Mkdir(filepath.Dir(stale), 0o700), os.WriteFile(stale, nil, 0o600), os.Chtimes(stale, time.Unix(1, 0), time.Unix(1, 0)))
	for _, kind := range []runtimes.ResourceKind{runtimes.KindSandbox, runtimes.KindImage, runtimes.KindVolume} {
		for _, id := range []string{"", ".", "..", "../cache/disk@1"} {
			if janitor.Remove(t.Context(), runtimes.Resource{Kind: kind, ID: id}) == nil {
				t.Errorf("the %s %q was accepted", kind, id)
			}
		}
	}
	found, err := janitor.Resources(t.Context())
	if err != nil || len(found) != 1 || found[0].Kind != runtimes.KindImage || found[0].InUse {
		t.Fatalf("the janitor sees %+v, %v", found, err)
	}
	must.Succeed(t, janitor.Remove(t.Context(), found[0]))
	if _, err := os.Stat(stale); err == nil {
		t.Error("the stale disk is still there")
	}
}
