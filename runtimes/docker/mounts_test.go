package docker_test

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/docker"
)

func archiveOf(t *testing.T, files map[string]string) []byte {
	var archive bytes.Buffer
	writer := tar.NewWriter(&archive)
	for name, content := range files {
		must.Succeed(t, writer.WriteHeader(&tar.Header{Name: name, Mode: 0o777, Size: int64(len(content))}))
		_, err := io.WriteString(writer, content)
		must.Succeed(t, err)
	}
	must.Succeed(t, writer.Close())
	return archive.Bytes()
}

func TestAnImageWithOnlyBusyboxWorksUnmodified(t *testing.T) {
	t.Parallel()
	path, err := exec.LookPath("busybox")
	must.Succeed(t, err)
	busybox, err := os.ReadFile(path)
	rootfs, ref := filepath.Join(t.TempDir(), "rootfs.tar"), "sandpit-test/"+testenv.Deployment(t)
	must.Succeed(t, err, os.WriteFile(rootfs, archiveOf(t, map[string]string{"bin/sh": string(busybox), "bin/busybox": string(busybox), "data/seed": "seed\n"}), 0o644))
	dockerCLI(t, "import", "-c", "USER 7", "-c", `ENTRYPOINT ["absent"]`, "-c", "VOLUME /data", "-c", "ENV HOME=/root OWN=kept GOMAXPROCS=64", rootfs, ref)
	t.Cleanup(func() { dockerCLI(t, "rmi", ref) })
	engine := testenv.Engine(t)
	for _, name := range []string{runtimes.Docker, runtimes.GVisor} {
		wantOutput(t, start(t, engine.Runtime(name), runtimes.Spec{Image: ref, Size: small}),
			"busybox id -un; busybox id -gn; busybox hostname -i; echo $OWN $GOMAXPROCS $GOGC >~/a; busybox cat ~/a /data/seed; echo x >>/data/seed || echo refused",
			"sandpit\nsandpit\n127.0.0.1\nkept 64\nseed\nrefused\n")
	}
}

func TestAnImagesClosedFoldersAndOddVolumesWork(t *testing.T) {
	t.Parallel()
	path, err := exec.LookPath("busybox")
	must.Succeed(t, err)
	busybox, err := os.ReadFile(path)
	var archive bytes.Buffer
	writer := tar.NewWriter(&archive)
	for _, folder := range []tar.Header{{Name: "root/", Mode: 0o700}, {Name: "root/.m2/", Mode: 0o755}, {Name: "tools/", Mode: 0o700, Uid: 1000}} {
		must.Succeed(t, writer.WriteHeader(&folder))
	}
	rootfs := filepath.Join(t.TempDir(), "rootfs.tar")
	archive.Write(archiveOf(t, map[string]string{"tools/sh": string(busybox), "tmp/seeds/seed": "seed\n"}))
	must.Succeed(t, err, os.WriteFile(rootfs, archive.Bytes(), 0o644))
	for volume, want := range map[string]string{"/root/.m2": "cell\n", "/tmp/seeds": "seed\n"} {
		ref := "sandpit-test/" + testenv.Deployment(t)
		dockerCLI(t, "import", "-c", "VOLUME "+volume, "-c", "ENV PATH=/tools", rootfs, ref)
		t.Cleanup(func() { dockerCLI(t, "rmi", ref) })
		sandbox := start(t, testenv.Engine(t).Runtime(runtimes.Docker), runtimes.Spec{Image: ref, Size: small})
		wantOutput(t, sandbox, "read word </tmp/seeds/seed; echo ${word:-cell}", want)
		if isCell := containerOf(sandbox) != sandbox.ID(); isCell != (want == "cell\n") {
			t.Errorf("with the volume %s, the sandbox is %s", volume, sandbox.ID())
		}
	}
}

// It inherits the default image's label, but not its users.
func TestAnImageBuiltOnADefaultOneIsInspected(t *testing.T) {
	t.Parallel()
	passwd, name := filepath.Join(t.TempDir(), "passwd"), testenv.Deployment(t)
	must.Succeed(t, os.WriteFile(passwd, []byte("root:x:0:0::/root:/bin/sh\n"), 0o644))
	id, ref := dockerCLI(t, "create", "--label", "sandpit.deployment="+name, testenv.Image(t, "bash"), "true"), "sandpit-test/"+name
	dockerCLI(t, "cp", passwd, id+":/etc/passwd")
	dockerCLI(t, "commit", id, ref)
	t.Cleanup(func() { dockerCLI(t, "rmi", ref) })
	wantOutput(t, start(t, testenv.Engine(t).Runtime(runtimes.Docker), runtimes.Spec{Image: ref, Size: small}), "id -un", "sandpit\n")
}

func TestReplicasShareACacheAndRestoreItWhenItIsRemoved(t *testing.T) {
	inCellsAndContainers(t, shareACache)
}

func shareACache(t *testing.T, config docker.Config) {
	spec, shared := specFor(t, "bash"), t.TempDir()
	must.Succeed(t, os.Chmod(shared, 0o777), os.WriteFile(shared+"/model", []byte("model\n"), 0o644))
	opened, broken := 0, errors.New("the store went away")
	spec.Mounts = []runtimes.Mount{{Source: shared, Target: "/shared"}}
	spec.Caches = []runtimes.Cache{{Name: "wheels", Version: "1", Open: func(context.Context) (io.ReadCloser, error) {
		content := io.Reader(bytes.NewReader(archiveOf(t, map[string]string{"a/b.whl": "wheel\n"})))
		if opened++; opened == 1 {
			content = io.MultiReader(content, iotest.ErrReader(broken))
		}
		return io.NopCloser(content), nil
	}}}
	use := func(engine *docker.Engine, runtime string, wantOpened int) {
		t.Helper()
		sandbox := start(t, engine.Runtime(runtime), spec)
		wantOutput(t, sandbox, "cat /caches/wheels/a/b.whl /shared/model; for f in /caches/wheels/a/b.whl /shared/new /usr/new; do touch $f 2>&1 | grep -cE 'Read-only|denied'; done", "wheel\nmodel\n1\n1\n1\n")
		must.Succeed(t, sandbox.Destroy(t.Context()))
		engine.StopIdleSpawners()
		awaitNoContainer(t, config.Deployment)
		if opened != wantOpened {
			t.Fatalf("the cache was fetched %d times, want %d", opened, wantOpened)
		}
	}
	first, second := testenv.EngineWith(t, config), testenv.EngineWith(t, config)
	if _, err := first.Runtime(runtimes.Docker).Start(t.Context(), spec); !errors.Is(err, broken) {
		t.Fatalf("with a download that fails: %v", err)
	}
	use(first, runtimes.Docker, 2)
	use(second, runtimes.GVisor, 2)

	dockerCLI(t, "volume", "rm", dockerCLI(t, "volume", "ls", "-q", "-f", "label=sandpit.deployment="+config.Deployment, "-f", "label=sandpit.content=cache:wheels@1"))
	use(first, runtimes.Docker, 3)
	for _, volume := range resourcesOf(t, first, runtimes.KindVolume) {
		must.Succeed(t, first.Remove(t.Context(), volume))
	}
	use(second, runtimes.Docker, 4)

	spec.Mounts[0].Source += "/absent"
	if _, err := first.Runtime(runtimes.Docker).Start(t.Context(), spec); err == nil || !strings.Contains(err.Error(), "/absent") {
		t.Fatalf("with a missing folder: %v", err)
	}
}

// Cells otherwise have host ids of their own, to which such a file would be closed.
func TestAMountThatOnlyTheSandboxUserMayReadIsReadable(t *testing.T) {
	onBoth(t, func(t *testing.T, runtime runtimes.Runtime) {
		spec, shared := specFor(t, "bash"), t.TempDir()
		must.Succeed(t, os.Chmod(shared, 0o755))
		// A test that is not root can give a file away only through Docker.
		dockerCLI(t, "run", "--rm", "--network=none", "--user=0", "--volume="+shared+":/shared", spec.Image,
			"sh", "-c", "umask 077; cd /shared; echo model >own; echo secret >roots; chown 1000:1000 own")
		spec.Mounts = []runtimes.Mount{{Source: shared, Target: "/shared"}}
		wantOutput(t, start(t, runtime, spec), "cd /shared; cat own; stat -c %u:%g own; cat roots || echo refused; echo >>own || echo refused",
			"model\n1000:1000\nrefused\nrefused\n")
	})
}
