package docker_test

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/cell"
	"github.com/sandpit-run/sandpit/runtimes/docker"
)

// layeredSpec has one workspace layer with a file of that name and a megabyte. It also gives how often that was opened.
func layeredSpec(t *testing.T, name string) (runtimes.Spec, *atomic.Int64) {
	return sizedSpec(t, name, 1<<20)
}

func sizedSpec(t *testing.T, name string, size int) (runtimes.Spec, *atomic.Int64) {
	var content bytes.Buffer
	archive := tar.NewWriter(&content)
	must.Succeed(t, archive.WriteHeader(&tar.Header{Name: name, Mode: 0o644, Size: int64(size)}))
	_, err := archive.Write(bytes.Repeat([]byte("x"), size))
	must.Succeed(t, err, archive.Close())
	spec, opened := specFor(t, "bash"), new(atomic.Int64)
	spec.Storage.Workspace = []runtimes.Layer{{Key: fmt.Sprintf("%x", sha256.Sum256(content.Bytes())), Open: func(context.Context) (io.ReadCloser, error) {
		opened.Add(1)
		return io.NopCloser(bytes.NewReader(content.Bytes())), nil
	}}}
	return spec, opened
}

// storeOf gives the folder of a deployment's layers on this machine.
func storeOf(t *testing.T, deployment string) string {
	volumes, err := testenv.LayerVolumes(deployment)
	must.Succeed(t, err)
	return dockerCLI(t, append([]string{"volume", "inspect", "--format={{.Mountpoint}}"}, volumes...)...)
}

// loopOf gives a function that reports whether a cell's disk is still on its loop device.
func loopOf(t *testing.T, sandbox runtimes.Sandbox) (attached func() bool) {
	found := dockerCLI(t, "exec", "--user=0", containerOf(sandbox), "sh", "-c", "stat -L -c '%n %Hd:%Ld' /proc/1/fd/* | sed -n 's/.* 7:/7:/p' | sort -u")
	read := func() string {
		name, _ := os.ReadFile("/sys/dev/block/" + found + "/loop/backing_file")
		return string(name)
	}
	backing := read()
	if backing == "" {
		t.Fatalf("the spawner's loop devices are %q", found)
	}
	return func() bool { return read() == backing }
}

func TestLayeredCellsLeaveNothing(t *testing.T) {
	onBoth(t, func(t *testing.T, runtime runtimes.Runtime) {
		spec, _ := layeredSpec(t, "file")
		spec.Storage.OnDisk, spec.Storage.WritableRoot = true, true
		use := func() runtimes.Sandbox {
			sandbox := start(t, runtime, spec)
			wantOutput(t, sandbox, "cp file copy", "")
			must.Succeed(t, sandbox.(runtimes.Changing).Changes(t.Context(), runtimes.TreeWorkspace, io.Discard, 8<<20))
			return sandbox
		}
		first := use()
		attached := loopOf(t, first)
		// One that starts later must not keep the first one's mounts.
		second := use()
		must.Succeed(t, first.Destroy(t.Context()))
		testenv.Eventually(t, "the loop device is free", func() bool { return !attached() })
		must.Succeed(t, second.Destroy(t.Context()))
		testenv.Eventually(t, "the spawner holds nothing of its cells", func() bool {
			held := dockerCLI(t, "exec", "--user=0", containerOf(first), "sh", "-c",
				`cat /proc/1/mountinfo | grep stage; readlink /proc/1/fd/* | grep -E '^/|^user'; find /sys/fs/cgroup -name 'layer-*' -o -name 'sandpit-*'; true`)
			return !slices.ContainsFunc(strings.Fields(held), func(name string) bool {
				return !strings.HasPrefix(name, "/sys/fs/cgroup/cpu") || strings.Contains(name, "-")
			})
		})

		lost := use()
		attached = loopOf(t, lost)
		dockerCLI(t, "kill", containerOf(lost))
		testenv.Eventually(t, "a killed spawner's loop device is free", func() bool { return !attached() })
	})
}

func TestLayersAreSharedUntilTheBudgetIsFull(t *testing.T) {
	t.Parallel()
	config := docker.Config{Deployment: testenv.Deployment(t), LayerBudgetMB: 1}
	one := testenv.EngineWith(t, config)
	distant := alteredDaemon{info: func(info map[string]any) { info["KernelVersion"] = "another" }}
	config.Host = distant.serve(t)
	other := testenv.EngineWith(t, config)
	held, heldOpened := layeredSpec(t, "held")
	idle, idleOpened := layeredSpec(t, "idle")
	last, _ := layeredSpec(t, "last")
	user := start(t, one.Runtime(runtimes.Docker), held)
	tunnelled := other.Runtime(runtimes.Docker)
	must.Succeed(t, start(t, tunnelled, idle).Destroy(t.Context()))
	sandbox := start(t, tunnelled, last)
	store := storeOf(t, config.Deployment)
	testenv.Eventually(t, "the layer that is not in use has gone", func() bool {
		left, err := filepath.Glob(store + "/layers/*/*/*/files/*")
		return err == nil && len(left) == 2
	})
	wantOutput(t, user, "wc -c held", "1048576 held\n")
	wantOutput(t, start(t, tunnelled, held), "ls", "held\n")
	wantOutput(t, start(t, tunnelled, idle), "ls", "idle\n")
	if heldOpened.Load() != 1 || idleOpened.Load() != 2 {
		t.Errorf("the layer in use was opened %d times, and the other %d", heldOpened.Load(), idleOpened.Load())
	}
	wantOutput(t, sandbox, "cp last copy", "")
	var changes bytes.Buffer
	if err := sandbox.(runtimes.Changing).Changes(t.Context(), runtimes.TreeWorkspace, &changes, 2<<20); err != nil || changes.Len() < 1<<20 || !docker.IsTunnelled(sandbox) {
		t.Errorf("through a tunnel, %d bytes of changes: %v", changes.Len(), err)
	}
	if info, err := os.Stat(store); err != nil || info.Mode().Perm() != 0o700 {
		t.Errorf("the store is open to others: %v, %v", info, err)
	}

	must.Succeed(t, one.Close(), other.Close())
	testenv.Eventually(t, "the volume can be removed", func() bool {
		removeErr := testenv.EngineWith(t, docker.Config{Deployment: config.Deployment}).RemoveUnusedVolumes(t.Context())
		left, err := testenv.LayerVolumes(config.Deployment)
		return removeErr == nil && err == nil && len(left) == 0
	})
}

func TestNoLayerFillsTheHostsDisk(t *testing.T) {
	t.Parallel()
	// Layers leave 1024 MB free.
	cramped := alteredDaemon{create: func(host map[string]any) {
		mounts, _ := host["Mounts"].([]any)
		for _, each := range mounts {
			if mount := each.(map[string]any); mount["Target"] == cell.StoreDir {
				mount["VolumeOptions"].(map[string]any)["DriverConfig"] = map[string]any{"Options": map[string]string{"type": "tmpfs", "device": "tmpfs", "o": "size=1027m"}}
			}
		}
	}}
	runtime := testenv.EngineWith(t, docker.Config{Deployment: testenv.Deployment(t), Host: cramped.serve(t)}).Runtime(runtimes.Docker)
	fits, _ := layeredSpec(t, "fits")
	user := start(t, runtime, fits)
	large, _ := sizedSpec(t, "large", 2<<20)
	if _, err := runtime.Start(t.Context(), large); err == nil || !strings.Contains(err.Error(), "the host's disk is too full") || errors.Is(err, runtimes.ErrNoStorage) {
		t.Errorf("a layer with no room: %v", err)
	}
	wantOutput(t, user, "wc -c fits", "1048576 fits\n")
	must.Succeed(t, user.Destroy(t.Context()))
	testenv.Eventually(t, "the unused layer makes room", func() bool { return runtime.(runtimes.Layering).Prepare(t.Context(), large) == nil })
}

// It looks at the process while that waits for a layer which never comes.
func TestLayersAreUnpackedByAConfinedProcess(t *testing.T) {
	onBoth(t, func(t *testing.T, runtime runtimes.Runtime) {
		spec, _ := layeredSpec(t, "first")
		container := containerOf(start(t, runtime, spec))
		spec, _ = layeredSpec(t, runtime.Name())
		stalled := spec
		stalled.Storage.Workspace = []runtimes.Layer{{Key: spec.Storage.Workspace[0].Key, Open: func(ctx context.Context) (io.ReadCloser, error) {
			<-ctx.Done()
			return nil, ctx.Err()
		}}}
		ctx, cancel := context.WithCancel(t.Context())
		prepared := make(chan error, 1)
		go func() { prepared <- runtime.(runtimes.Layering).Prepare(ctx, stalled) }()
		var process string
		testenv.Eventually(t, "the process has its filter", func() bool {
			for line := range strings.Lines(dockerCLI(t, "top", container, "-o", "pid,args")) {
				if strings.Contains(line, "sandpit-guest layer") {
					process = "/proc/" + strings.Fields(line)[0]
				}
			}
			status, _ := os.ReadFile(process + "/status")
			filters := map[string]int{runtimes.Docker: 2, runtimes.GVisor: 1}[runtime.Name()]
			return strings.Contains(string(status), fmt.Sprintf("Seccomp_filters:\t%d\n", filters))
		})
		for file, wants := range map[string][]string{
			"status": {"Uid:\t2147483648\t", "NoNewPrivs:\t1", "CapPrm:\t000000000000001b", "CapBnd:\t0000000000000000", "\t1\nNSpgid"},
			"cgroup": {"/layer-"},
		} {
			text, err := os.ReadFile(process + "/" + file)
			if err != nil || slices.ContainsFunc(wants, func(want string) bool { return !strings.Contains(string(text), want) }) {
				t.Errorf("want %q in %s (%v)", wants, text, err)
			}
		}
		if seen, err := os.ReadDir(process + "/root"); err != nil || fmt.Sprint(seen) != "[d .sandpit/ d files/]" {
			t.Errorf("it sees %v (%v)", seen, err)
		}
		if cancel(); !errors.Is(<-prepared, context.Canceled) {
			t.Error("the cancellation was not reported")
		}
		wantOutput(t, start(t, runtime, spec), "ls", runtime.Name()+"\n")
	})
}

func TestAHostWithNoLoopDevicesStillHasLayers(t *testing.T) {
	t.Parallel()
	strict := alteredDaemon{create: func(host map[string]any) { delete(host, "DeviceCgroupRules") }}
	runtime := testenv.EngineWith(t, docker.Config{Deployment: testenv.Deployment(t), Host: strict.serve(t)}).Runtime(runtimes.Docker)
	spec, _ := layeredSpec(t, "file")
	must.Succeed(t, runtime.(runtimes.Layering).CheckStorage(t.Context(), spec))
	wantOutput(t, start(t, runtime, spec), "ls", "file\n")
	spec.Storage.OnDisk = true
	_, err := runtime.Start(t.Context(), spec)
	for _, err := range []error{err, runtime.(runtimes.Layering).CheckStorage(t.Context(), spec)} {
		if !errors.Is(err, runtimes.ErrNoStorage) || !strings.Contains(err.Error(), "loop") {
			t.Errorf("a disk: %v", err)
		}
	}
	// A plain cell's spawner has gained nothing.
	granted := dockerCLI(t, "inspect", "--format={{.HostConfig.CapAdd}} {{index .HostConfig.SecurityOpt 0}} {{.Mounts}}", containerOf(startCell(t, runtime)))
	if strings.Contains(granted, "CHOWN") || strings.Contains(granted, "layers") || !strings.Contains(granted, "no-new-privileges") {
		t.Error(granted)
	}
}
