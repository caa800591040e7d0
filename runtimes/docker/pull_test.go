package docker_test

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/localregistry/oci"
	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/docker"
)

// withRegistry gives the settings of an engine that has the registry's login.
func withRegistry(t *testing.T) (*oci.Registry, docker.Config) {
	registry := oci.Start(t)
	return registry, docker.Config{Deployment: testenv.Deployment(t), Credentials: filepath.Join(registry.Config, "config.json")}
}

func holding(text string) oci.Image { return oci.Image{Files: map[string]string{"text": text}} }

func describe(t *testing.T, engine *docker.Engine, ref string) runtimes.ImageConfig {
	t.Helper()
	config, err := engine.DescribeImage(t.Context(), ref)
	must.Succeed(t, err)
	return config
}

// pulledImages lists them by name.
func pulledImages(t *testing.T, engine *docker.Engine) map[string]runtimes.PulledImage {
	t.Helper()
	list, err := engine.PulledImages(t.Context())
	must.Succeed(t, err)
	byName := map[string]runtimes.PulledImage{}
	for _, image := range list {
		byName[image.Name] = image
	}
	return byName
}

func TestReplicasAndTheirJobsPullAnImageOnce(t *testing.T) {
	t.Parallel()
	registry, config := withRegistry(t)
	ref, pinned := registry.Push("bench/task:1", oci.Image{Files: map[string]string{"a": "b"}, Env: []string{"PATH=/opt/bin"}, Dir: "/testbed"})
	var jobs sync.WaitGroup
	for range 3 {
		replica := testenv.EngineWith(t, config)
		for range 3 {
			jobs.Go(func() {
				got, err := replica.DescribeImage(t.Context(), ref)
				if err != nil || got.Pinned != pinned || got.Dir != "/testbed" || !slices.Equal(got.Env, []string{"PATH=/opt/bin"}) {
					t.Errorf("%+v, %v", got, err)
				}
			})
		}
	}
	jobs.Wait()
	// The tag moves, which a host that has the image does not notice.
	registry.Push("bench/task:1", holding("newer"))
	later := testenv.EngineWith(t, config)
	if describe(t, later, ref).Pinned != pinned || describe(t, later, pinned).Pinned != pinned || registry.Fetches("bench/task") != 1 {
		t.Errorf("it was pulled %d times", registry.Fetches("bench/task"))
	}
	if bash := testenv.Image(t, "bash"); describe(t, later, bash).Pinned != bash {
		t.Error("a default image has lost its name")
	}
}

func TestAFailedPullSaysWhoseFaultItIsAndKeepsTheLoginSecret(t *testing.T) {
	t.Parallel()
	registry, config := withRegistry(t)
	ref, _ := registry.Push("private:1", holding("a"))
	registry.Push("present:1", holding("b"))
	registry.Intercept(func(w http.ResponseWriter, request *http.Request) bool {
		switch strings.Split(request.URL.Path, "/")[2] {
		case "forbidden":
			oci.Refuse(w, http.StatusForbidden, "DENIED", "not for "+oci.Password)
		case "unauthorized":
			oci.Refuse(w, http.StatusServiceUnavailable, "UNAVAILABLE", "try later")
		case "limited":
			oci.Refuse(w, http.StatusTooManyRequests, "TOOMANYREQUESTS", "slow down, "+oci.Password+" "+request.Header.Get("Authorization"))
		case "foreign":
			w.Header().Set("Content-Type", "application/vnd.oci.image.index.v1+json")
			_, _ = fmt.Fprint(w, `{"schemaVersion": 2, "mediaType": "application/vnd.oci.image.index.v1+json", "manifests": []}`)
		default:
			return false
		}
		return true
	})
	logins, err := os.ReadFile(config.Credentials)
	must.Succeed(t, err)
	good, host := string(logins), registry.Host
	for name, c := range map[string]struct {
		ref, logins, says string
		bad               bool
	}{
		"no such repository": {host + "/absent:1", good, "does not exist", true},
		"no such tag":        {host + "/present:2", good, "does not exist", true},
		"no such digest":     {host + "/present@sha256:" + strings.Repeat("0", 64), good, "does not exist", true},
		"a malformed name":   {host + "/Not A Name", good, "not the name", true},
		"another platform":   {host + "/foreign:1", good, "processor", true},
		"forbidden":          {host + "/forbidden:1", good, "denies", true},
		"no login":           {ref, "{}", "denies", true},
		"a wrong password":   {ref, `{"auths": {"` + host + `": {"username": "a", "password": "b"}}}`, "denies", true},
		"a malformed login":  {ref, `{"auths": ` + oci.Password, "malformed", false},
		"a missing helper":   {ref, `{"credsStore": "sandpit-test-absent"}`, "helper", false},
		"a registry in need": {host + "/unauthorized:1", good, "503", false},
		"a rate limit":       {host + "/limited:1", good, "slow down", false},
		"a registry away":    {testenv.HangsUp(t) + "/any:1", good, "pull ", false},
	} {
		t.Run(name, func(t *testing.T) {
			config.Credentials = filepath.Join(t.TempDir(), "config.json")
			must.Succeed(t, os.WriteFile(config.Credentials, []byte(c.logins), 0o600))
			_, err := testenv.EngineWith(t, config).DescribeImage(t.Context(), c.ref)
			if !errors.Is(err, runtimes.ErrNoImage) || errors.Is(err, runtimes.ErrBadImage) != c.bad || !strings.Contains(err.Error(), c.says) {
				t.Fatalf("got %v", err)
			}
			if encoded := strings.Split(good, `"`)[7]; strings.Contains(err.Error(), oci.Password) || strings.Contains(err.Error(), encoded) {
				t.Errorf("the login shows in: %v", err)
			}
		})
	}
}

func TestALoginCanComeFromAHelperAndAFileFromWindows(t *testing.T) {
	registry, config := withRegistry(t)
	ref, _ := registry.Push("private:1", holding("a"))
	helper := fmt.Sprintf("#!/bin/sh\n[ \"$(cat)\" = %s ] && echo '{\"Username\": %q, \"Secret\": %q}'\n", registry.Host, oci.User, oci.Password)
	must.Succeed(t, os.WriteFile(filepath.Join(registry.Config, "docker-credential-test"), []byte(helper), 0o700),
		os.WriteFile(config.Credentials, fmt.Appendf(nil, "\ufeff{\r\n\"credHelpers\": {%q: \"test\"}\r\n}\r\n", registry.Host), 0o600))
	t.Setenv("PATH", registry.Config+":"+os.Getenv("PATH"))
	describe(t, testenv.EngineWith(t, config), ref)
}

func TestPullsTakeTurnsOutlastTheirCallersAndTimeOut(t *testing.T) {
	t.Parallel()
	registry, config := withRegistry(t)
	var waiting atomic.Int64
	held, release := context.WithCancel(t.Context())
	defer release()
	registry.Intercept(func(_ http.ResponseWriter, request *http.Request) bool {
		if strings.Contains(request.URL.Path, "/manifests/") && held.Err() == nil {
			waiting.Add(1)
			<-held.Done()
		}
		return false
	})
	engine := testenv.EngineWith(t, config)
	impatient, leave := context.WithCancel(t.Context())
	var callers sync.WaitGroup
	for i := range docker.ParallelPulls + 2 {
		ref, _ := registry.Push(fmt.Sprint("slow:", i), holding(fmt.Sprint(i)))
		callers.Go(func() {
			if _, err := engine.DescribeImage(impatient, ref); !errors.Is(err, context.Canceled) {
				t.Errorf("a caller that left got %v", err)
			}
		})
	}
	testenv.Eventually(t, "pulls begin", func() bool { return waiting.Load() >= docker.ParallelPulls })

	config.PullTimeout = 2 * time.Second
	_, err := testenv.EngineWith(t, config).DescribeImage(t.Context(), registry.Host+"/slow:0")
	if err == nil || errors.Is(err, runtimes.ErrBadImage) || !strings.Contains(err.Error(), "SANDPIT_IMAGE_PULL_TIMEOUT") {
		t.Errorf("a pull past its time gave %v", err)
	}
	if waiting.Load() != docker.ParallelPulls {
		t.Errorf("%d pulls ran at once", waiting.Load())
	}
	leave()
	callers.Wait()
	release()
	testenv.Eventually(t, "all are pulled", func() bool { return len(pulledImages(t, engine)) == docker.ParallelPulls+2 })
}

func TestAPullPastItsSizeIsRefused(t *testing.T) {
	t.Parallel()
	registry, config := withRegistry(t)
	config.PullBytes = 10 << 10
	engine := testenv.EngineWith(t, config)
	small, _ := registry.Push("small:1", holding("small"))
	describe(t, engine, small)
	// No other test has this layer, so it must be downloaded.
	noise := make([]byte, 2*config.PullBytes)
	_, _ = rand.Read(noise)
	large, _ := registry.Push("large:1", holding(string(noise)))
	if _, err := engine.DescribeImage(t.Context(), large); !errors.Is(err, runtimes.ErrBadImage) || !strings.Contains(err.Error(), "larger than the limit") {
		t.Errorf("a pull past its size gave %v", err)
	}
}

func TestOnlyWhatWasPulledForJobsCanBeRemoved(t *testing.T) {
	t.Parallel()
	registry, config := withRegistry(t)
	push := func(name string) string {
		ref, _ := registry.Push(name+":1", holding(name))
		return ref
	}
	job, profile, laterProfile, tagged, alias := push("job"), push("profile"), push("later"), push("tagged"), push("alias")
	_, byDigest := registry.Push("digest:1", holding("digest"))
	_, own := registry.Push("alias:1", holding("alias"))
	// An image that is built on a default one has its label.
	derived, _ := registry.Push("derived:1", oci.Image{Labels: map[string]string{"sandpit.image": "default"}})
	dockerCLI(t, "--config", registry.Config, "pull", own)
	config.ProfileImages = []string{profile}
	worker := testenv.EngineWith(t, config)
	for _, ref := range []string{job, profile, laterProfile, tagged, alias, own, byDigest, derived, testenv.Image(t, "bash")} {
		describe(t, worker, ref)
	}
	dockerCLI(t, "tag", tagged, registry.Host+"/kept")

	config.ProfileImages = []string{laterProfile}
	janitor := testenv.EngineWith(t, config)
	for _, image := range resourcesOf(t, janitor, runtimes.KindImage) {
		if image.ID == pulledImages(t, janitor)[derived].ID && !image.InUse {
			t.Errorf("a pulled image counts as superseded: %+v", image)
		}
	}
	if others := pulledImages(t, testenv.Engine(t)); len(others) > 0 {
		t.Errorf("another deployment could remove %v", others)
	}
	for _, image := range pulledImages(t, janitor) {
		must.Succeed(t, janitor.RemovePulled(t.Context(), image), janitor.RemovePulled(t.Context(), image))
	}
	for ref, want := range map[string]bool{job: false, byDigest: false, derived: false, profile: true, laterProfile: true, tagged: true, own: true} {
		if present, err := janitor.HasImage(t.Context(), ref); present != want || err != nil {
			t.Errorf("is %s there? %t, %v", ref, present, err)
		}
	}
}

func TestAnImageInUseStaysAndOneThatWentIsPulledAgain(t *testing.T) {
	t.Parallel()
	registry, config := withRegistry(t)
	ref, pinned := registry.Push("task:1", oci.Image{Shell: true, Files: map[string]string{"text": "first"}})
	worker, eager, janitor := testenv.EngineWith(t, config), testenv.EngineWith(t, config), testenv.EngineWith(t, config)
	eager.RecheckOften()
	describe(t, worker, ref)
	wantRefusal := func(image runtimes.PulledImage) {
		t.Helper()
		if err := janitor.RemovePulled(t.Context(), image); !errors.Is(err, runtimes.ErrInUse) {
			t.Fatalf("removing an image in use gave %v", err)
		}
	}
	listed := pulledImages(t, janitor)[ref]
	describe(t, eager, pinned)
	wantRefusal(listed)
	if tags := dockerCLI(t, "inspect", "--format", "{{len .RepoTags}}", ref); tags != "2" || listed.InUse || listed.Bytes < 100_000 {
		t.Errorf("%+v has %s tags", listed, tags)
	}

	runAndRemove := func(name string) {
		sandbox := start(t, worker.Runtime(runtimes.Docker), runtimes.Spec{Image: pinned, Size: small})
		wantOutput(t, sandbox, "cat /text", "first")
		if listed = pulledImages(t, janitor)[name]; !listed.InUse {
			t.Errorf("%+v", listed)
		}
		wantRefusal(listed)
		must.Succeed(t, sandbox.Destroy(t.Context()))
		worker.StopIdleSpawners()
		testenv.Eventually(t, "it is removed", func() bool { return janitor.RemovePulled(t.Context(), listed) == nil })
	}
	runAndRemove(ref)
	// What is pinned stays the same when the tag moves.
	_, moved := registry.Push("task:1", holding("second"))
	runAndRemove(pinned)
	if got := describe(t, eager, ref).Pinned; got != moved {
		t.Errorf("the tag gives %s, want %s", got, moved)
	}

	before := worker.Remembered()
	if worker.SeeManyImages(); before == 0 || worker.Remembered() != 0 {
		t.Errorf("of %d things about an image of long ago, %d are still held", before, worker.Remembered())
	}
}
