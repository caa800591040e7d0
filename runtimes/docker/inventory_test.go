package docker_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/docker/docker/client"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/docker"
	guestclient "github.com/sandpit-run/sandpit/runtimes/guest/client"
)

func resourcesOf(t *testing.T, engine *docker.Engine, kind runtimes.ResourceKind) []runtimes.Resource {
	t.Helper()
	all, err := engine.Resources(t.Context())
	must.Succeed(t, err)
	return slices.DeleteFunc(all, func(resource runtimes.Resource) bool { return resource.Kind != kind })
}

func TestAJanitorSeesDeadlinesAndItsKillIsAFaultOfOurs(t *testing.T) {
	inCellsAndContainers(t, watchAndKill)
}

// watchAndKill has a second engine for the janitor, which reaches cells through a tunnel.
func watchAndKill(t *testing.T, config docker.Config) {
	sandbox, janitor := start(t, testenv.EngineWith(t, config).Runtime(runtimes.Docker), specFor(t, "bash")), testenv.EngineWith(t, config)
	if others := resourcesOf(t, testenv.Engine(t), runtimes.KindSandbox); len(others) > 0 {
		t.Fatalf("another deployment sees %v", others)
	}
	listed := func() runtimes.Resource { return resourcesOf(t, janitor, runtimes.KindSandbox)[0] }
	idle := listed()
	if age := idle.Deadline.Sub(idle.Created); idle.ID != sandbox.ID() || !idle.InUse || age.Round(10*time.Minute) != runtimes.MaxIdle+time.Hour {
		t.Fatalf("%+v", idle)
	}
	if volumes := resourcesOf(t, janitor, runtimes.KindVolume); len(volumes) != 1 || !volumes[0].InUse || !errors.Is(janitor.Remove(t.Context(), volumes[0]), runtimes.ErrInUse) {
		t.Fatalf("the guest's volume is not held: %+v", volumes)
	}
	deadline := time.Now().Add(time.Minute)
	sandbox.SetDeadline(deadline)
	testenv.Eventually(t, "the job's deadline shows", func() bool {
		late := listed().Deadline.Sub(deadline)
		return late >= 0 && late <= time.Second
	})
	sandbox.SetDeadline(time.Time{})
	testenv.Eventually(t, "it is taken back", func() bool { return listed().Deadline.Equal(idle.Deadline) })

	exec, removed := command("sh", "-c", "echo started; sleep 600"), make(chan error, 1)
	exec.OnOutput = func(bool, []byte) { go func() { removed <- janitor.Remove(t.Context(), idle) }() }
	if outcome, err := sandbox.Exec(t.Context(), exec); !errors.Is(err, guestclient.ErrLost) || outcome.Limit != "" {
		t.Fatalf("%+v, %v", outcome, err)
	}
	<-sandbox.Done()
	must.Succeed(t, <-removed, janitor.Remove(t.Context(), idle))
}

func TestOnlyOlderTagsOfACurrentImageAreSuperseded(t *testing.T) {
	t.Parallel()
	name := "sandpit-test/" + testenv.Deployment(t)
	engine := newEngine(t, docker.Config{CurrentImages: []string{name + ":new"}})
	inUse := map[string]bool{name + ":old": false, name + ":new": true, name + "-derived:old": true}
	for ref := range inUse {
		must.Succeed(t, engine.ImportImage(t.Context(), ref, bytes.NewReader(archiveOf(t, map[string]string{"name": ref})), []string{`A=$B "c"`}))
	}
	if _, env, err := engine.Image(t.Context(), name+":new"); err != nil || !slices.Contains(env, `A=$B "c"`) {
		t.Errorf("env %q, %v", env, err)
	}
	for _, image := range resourcesOf(t, engine, runtimes.KindImage) {
		if want, ours := inUse[image.Name]; ours {
			delete(inUse, image.Name)
			must.Succeed(t, engine.Remove(t.Context(), image))
			if image.InUse != want {
				t.Errorf("%+v", image)
			}
		}
	}
	if len(inUse) > 0 {
		t.Errorf("not listed: %v", inUse)
	}
}

func TestAnImageThatWasRemovedIsObtainedAgain(t *testing.T) {
	t.Parallel()
	ref, builder, builds := "sandpit-test/"+testenv.Deployment(t), testenv.Engine(t), 0
	engine := newEngine(t, docker.Config{BuildImage: func(ctx context.Context, _ string) (bool, error) {
		builds++
		return true, builder.ImportImage(ctx, ref, bytes.NewReader(archiveOf(t, map[string]string{"name": ref})), nil)
	}})
	for want := range 2 {
		digest, _, err := engine.Image(t.Context(), ref)
		if err != nil || builds != want+1 {
			t.Fatalf("%d builds, want %d; %v", builds, want+1, err)
		}
		must.Succeed(t, engine.Remove(t.Context(), runtimes.Resource{Kind: runtimes.KindImage, ID: digest}))
	}
}

func TestADigestOrAParentKeepsOnlyAnUntaggedImage(t *testing.T) {
	t.Parallel()
	daemon := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		answer := "null"
		if strings.HasSuffix(request.URL.Path, "/images/json") {
			answer = `[{"Id":"sha256:old", "RepoTags":["ours:old"], "RepoDigests":["ours@sha256:1"]},
				{"Id":"sha256:current", "RepoTags":["ours:new"], "RepoDigests":["ours@sha256:2"]},
				{"Id":"sha256:derived", "RepoTags":["theirs:old"], "ParentId":"sha256:current"},
				{"Id":"sha256:pulled", "RepoDigests":["theirs@sha256:3"]},
				{"Id":"sha256:layer", "ParentId":"sha256:current"},
				{"Id":"sha256:nameless", "RepoTags":["<none>:<none>"], "RepoDigests":["<none>@<none>"]}]`
		}
		_, _ = io.WriteString(w, answer)
	}))
	defer daemon.Close()
	engine := newEngine(t, docker.Config{Host: "tcp://" + daemon.Listener.Addr().String(), CurrentImages: []string{"ours:new"}})
	var removable []string
	for _, image := range resourcesOf(t, engine, runtimes.KindImage) {
		if !image.InUse {
			removable = append(removable, image.ID)
		}
	}
	if !slices.Equal(removable, []string{"sha256:old", "sha256:nameless"}) {
		t.Errorf("removable: %v", removable)
	}
}

// relay leads from a socket to the machine's daemon until cut is called.
func relay(t *testing.T, socket string) (cut func()) {
	daemon, err := client.NewClientWithOpts(client.FromEnv)
	must.Succeed(t, err)
	listener, err := net.Listen("unix", socket)
	must.Succeed(t, err)
	ctx, cancel := context.WithCancel(context.Background())
	go func() {
		for near, err := listener.Accept(); err == nil; near, err = listener.Accept() {
			far, err := daemon.Dialer()(ctx)
			if err != nil {
				_ = near.Close()
				continue
			}
			closeBoth := func() { _, _ = near.Close(), far.Close() }
			context.AfterFunc(ctx, closeBoth)
			go func() { _, _ = io.Copy(near, far); closeBoth() }()
			go func() { _, _ = io.Copy(far, near); closeBoth() }()
		}
	}()
	return func() { _ = listener.Close(); cancel() }
}

func TestAnOutageStopsSandboxesAndPasses(t *testing.T) {
	inCellsAndContainers(t, sufferAnOutage)
}

func sufferAnOutage(t *testing.T, config docker.Config) {
	socket := filepath.Join(t.TempDir(), "s")
	config.Host = "unix://" + socket
	runtime := testenv.EngineWith(t, config).Runtime(runtimes.Docker)
	cut := relay(t, socket)
	sandbox, err := runtime.Start(t.Context(), specFor(t, "bash"))
	must.Succeed(t, err)
	exec := command("sh", "-c", "echo started; sleep 600")
	exec.OnOutput = func(bool, []byte) { cut() }
	if _, err := sandbox.Exec(t.Context(), exec); !errors.Is(err, guestclient.ErrLost) {
		t.Fatalf("got %v", err)
	}
	testenv.Eventually(t, "the container stops by itself", func() bool {
		running, err := testenv.Running(config.Deployment)
		return err == nil && len(running) == 0
	})
	// Docker removes a spawner by itself.
	if _, err := runtime.Check(t.Context()); err == nil || !strings.Contains(err.Error(), "cannot reach Docker") || (sandbox.Destroy(t.Context()) != nil) != config.NoCells {
		t.Fatalf("with Docker away: %v", err)
	}

	t.Cleanup(relay(t, socket))
	_, err = runtime.Check(t.Context())
	must.Succeed(t, err, sandbox.Destroy(t.Context()))
	awaitNoContainer(t, config.Deployment)
	wantOutput(t, start(t, runtime, specFor(t, "bash")), "echo back", "back\n")
}

func awaitNoContainer(t *testing.T, deployment string) {
	t.Helper()
	testenv.Eventually(t, "no container is left", func() bool {
		containers, _, err := testenv.Leftovers(deployment)
		return err == nil && len(containers) == 0
	})
}
