package e2e

import (
	"encoding/json"
	"net/http"
	"os/exec"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/localregistry/oci"
	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/worker/janitor"
)

// taskImage is made like SWE-bench's: a repository in its WORKDIR, and tools that only its PATH finds.
func taskImage(answer string) oci.Image {
	return oci.Image{Shell: true, Dir: "/testbed", Env: []string{"PATH=/opt/envs/testbed/bin:/bin"}, Files: map[string]string{
		"/opt/envs/testbed/bin/check": "#!/bin/sh\necho \"$PWD $(cat answer)\"\n[ \"$(cat answer)\" = 42 ]\n",
		"/testbed/answer":             answer,
	}}
}

func TestAJobRunsInAnImageFromAPrivateRegistry(t *testing.T) {
	t.Parallel()
	registry := oci.Start(t)
	broken, _ := registry.Push("bench/broken:1", taskImage("41"))
	sound, _ := registry.Push("bench/sound:1", taskImage("42"))
	dev := StartDev(t, "DOCKER_CONFIG="+registry.Config, "SANDPIT_IMAGE_ALLOW="+registry.Host+"/bench/*", "SANDPIT_RUNTIMES=docker,gvisor", "SANDPIT_MEMORY_BUDGET_MB=1024")
	shell := dev.Shell(t)
	run := func(job map[string]any) jobs.Result {
		t.Helper()
		job["language"] = "bash"
		text, err := json.Marshal(job)
		must.Succeed(t, err)
		outcome := shell.Run("run", "--json", "--job", shell.Write("job.json", string(text)))
		if strings.Contains(outcome.Stdout+dev.Log(), oci.Password) {
			t.Errorf("the password shows in the result or in the log:\n%s\n%s", outcome.Stdout, dev.Log())
		}
		return resultOf(outcome)
	}
	check := func(image string) jobs.Result {
		return run(map[string]any{"image": image, "command": []string{"check"}})
	}

	for range 2 {
		if got := check(broken); got.Status != jobs.StatusFailed || got.Stdout != "/testbed 41\n" || registry.Fetches("bench/broken") != 1 {
			t.Fatalf("after %d pulls: %+v", registry.Fetches("bench/broken"), got)
		}
	}
	// The disk is eight times the worker's whole budget of memory.
	for _, runtime := range []string{runtimes.Docker, runtimes.GVisor} {
		got := run(map[string]any{
			"image": broken, "runtime": runtime, "user": "root", "writable_root": true, "limits": map[string]any{"disk_mb": 8192},
			"command": []string{"sh", "-c", "sed -i s/41/42/ answer && check"},
		})
		if got.Status != jobs.StatusSucceeded || got.Stdout != "/testbed 42\n" || registry.Fetches("bench/broken") != 1 {
			t.Errorf("as root on %s, after %d pulls: %+v", runtime, registry.Fetches("bench/broken"), got)
		}
	}
	other, _ := registry.Push("other/sound:1", taskImage("42"))
	if got := check(other); got.Status != jobs.StatusRejected || !strings.Contains(got.Message, "SANDPIT_IMAGE_ALLOW") || registry.Fetches("other/sound") != 0 {
		t.Errorf("an image that is not allowed: %+v", got)
	}
	if got := check(registry.Host + "/bench/absent:1"); got.Status != jobs.StatusRejected || !strings.Contains(got.Message, "does not exist") {
		t.Errorf("an image that does not exist: %+v", got)
	}
	var refused atomic.Bool
	registry.Intercept(func(w http.ResponseWriter, request *http.Request) bool {
		first := request.Method == http.MethodGet && strings.Contains(request.URL.Path, "/manifests/") && !refused.Swap(true)
		if first {
			oci.Refuse(w, http.StatusTooManyRequests, "TOOMANYREQUESTS", "not now, "+oci.Password)
		}
		return first
	})
	if got := check(sound); got.Status != jobs.StatusSucceeded || got.Stdout != "/testbed 42\n" || !refused.Load() {
		t.Fatalf("after the registry was away: %+v", got)
	}

	// A janitor with no worker and no server keeps the one that was used last. Each takes 2 MB.
	dev.Signal(syscall.SIGTERM)
	dev.Wait()
	alone := NewShell(t, "SANDPIT_DEPLOYMENT="+dev.Env["SANDPIT_DEPLOYMENT"], "SANDPIT_IMAGES_MAX_MB=3")
	var removed []string
	testenv.Eventually(t, "an image is removed", func() bool {
		for _, action := range JSON[[]janitor.Action](alone.Run("janitor", "--json").Want(0)) {
			if action.Kind == "image" && action.Reason == "unused" {
				removed = append(removed, action.Name)
			}
		}
		return len(removed) > 0
	})
	has := func(ref string) bool { return exec.Command("docker", "inspect", ref).Run() == nil }
	if len(removed) != 1 || removed[0] != broken || has(broken) || !has(sound) {
		t.Errorf("the janitor removed %q", removed)
	}
}
