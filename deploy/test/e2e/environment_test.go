package e2e

import (
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/localregistry/oci"
	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/jobs"
)

// commands gives a function that runs a command line as a bash job, with these flags and then its own.
func commands(shell *Shell, common ...string) func(command string, flags ...string) Outcome {
	return func(command string, flags ...string) Outcome {
		shell.t.Helper()
		return shell.Run(slices.Concat([]string{"run", "--language", "bash", "--timeout", "2m", "--command", command}, common, flags)...)
	}
}

func TestAJobChoosesItsEnvironment(t *testing.T) {
	t.Parallel()
	registry := oci.Start(t)
	image, _ := registry.Push("tasks/one:1", oci.Image{
		Shell: true, Dir: "/testbed", Env: []string{"PATH=/opt/env/bin:/bin", "TASK=one"},
		Files: map[string]string{"/opt/env/bin/python3": "#!/bin/sh\necho \"$TASK $PWD $1\"\n", "/testbed/answer": "41"},
	})
	dev := StartDev(t, "SANDPIT_RUNTIMES=", "SANDPIT_MEMORY_BUDGET_MB=1024", "DOCKER_CONFIG="+registry.Config, "SANDPIT_IMAGE_ALLOW="+registry.Host+"/tasks/*")
	for _, runtime := range []string{"docker", "gvisor"} {
		t.Run(runtime, func(t *testing.T) {
			t.Parallel()
			shell := dev.Shell(t).With("SANDPIT_RUNTIME=" + runtime)
			run := commands(shell)

			run("pwd; id -un; touch /etc/new", "--cwd", "/usr").Want(1, "/etc/new").Prints("/usr\nsandpit\n")
			run("pwd", "--cwd", "absent").Want(126, "absent")
			run("id -u", "--user", "stranger").Want(125, "rejected", "user:", "stranger")
			run("id -un; touch /etc/new", "--user", "root").Want(1, "Read-only").Prints("root\n")
			run("df -m --output=size . | awk 'NR == 2 { print ($1 > 2500) }'", "--disk-mb", "3000").Want(0).Prints("1\n")

			first, second := runtime+"-first", runtime+"-second"
			asRoot := commands(shell, "--user", "root", "--writable-root", "--keep-workspace")
			asRoot("echo 1 >/etc/new; rm /usr/bin/bc; echo 2 >mine", "--id", first).Want(0, "is kept")
			asRoot("echo 3 >>/etc/new", "--id", second, "--from", first).Want(0, "is kept")
			shell.Run("release", first).Want(0)
			run("cat /etc/new mine; id -un; ! command -v bc && touch /etc/new", "--from", second).Want(1, "/etc/new").Prints("1\n3\n2\nsandpit\n")
			run("command -v bc; cat /etc/new").Want(1, "No such file").Prints("/usr/bin/bc\n")
			run(":", "--from", second, "--image", image).Want(125, "image: does not fit", "sandpit/bash")

			// The image has no bash, and its own python3.
			shell.Run("run", "--image", image, "-c", "print(1)").Want(0).Prints("one /workspace main.py\n")
			patched := runtime + "-patched"
			asRoot("echo 42 >answer", "--id", patched, "--image", image).Want(0, "is kept")
			run("cat answer; python3 x", "--from", patched).Want(0).Prints("42\none /testbed x\n")
		})
	}
}

func TestTheOperatorsBansAlsoHoldForWhatIsInherited(t *testing.T) {
	t.Parallel()
	registry := oci.Start(t)
	image, _ := registry.Push("tasks/two:1", oci.Image{Shell: true})
	dev := StartDev(t, "DOCKER_CONFIG="+registry.Config, "SANDPIT_IMAGE_ALLOW="+registry.Host+"/tasks/*")
	keep := commands(dev.Shell(t), "--keep-workspace")
	keep(":", "--id", "rooted", "--writable-root").Want(0, "is kept")
	keep(":", "--id", "imaged", "--image", image).Want(0, "is kept")
	dev.Stop()

	dev.shell = dev.shell.With("SANDPIT_IMAGE_ALLOW=")
	dev.Start("--forbid-user", "--forbid-writable-root")
	run := commands(dev.Shell(t))
	run(":", "--user", "root").Want(125, "user:", "SANDPIT_FORBID_USER")
	run(":", "--writable-root").Want(125, "writable_root:", "SANDPIT_FORBID_WRITABLE_ROOT")
	run(":", "--image", image).Want(125, "image:", "SANDPIT_IMAGE_ALLOW")
	run(":", "--from", "rooted").Want(125, "from:", "SANDPIT_FORBID_WRITABLE_ROOT")
	run(":", "--from", "imaged").Want(125, "from:", "SANDPIT_IMAGE_ALLOW")
	run("id -un", "--user", "sandpit").Want(0).Prints("sandpit\n")
}

func TestAPullThatHangsOrFailsCostsOnlyItsOwnJob(t *testing.T) {
	t.Parallel()
	registry := oci.Start(t)
	var hanging atomic.Bool
	registry.Intercept(func(w http.ResponseWriter, request *http.Request) bool {
		if strings.Contains(request.URL.Path, "/slow/") {
			hanging.Store(true)
			<-t.Context().Done()
		}
		if strings.Contains(request.URL.Path, "/manifests/") {
			oci.Refuse(w, http.StatusTooManyRequests, "TOOMANYREQUESTS", "not now")
			return true
		}
		return false
	})
	shell := StartDev(t, "SANDPIT_SLOTS=1", "DOCKER_CONFIG="+registry.Config, "SANDPIT_IMAGE_ALLOW="+registry.Host+"/*").Shell(t)
	shell.Run("submit", "--id", "slow", "--command", ":", "--image", registry.Host+"/slow").Want(0)
	testenv.Eventually(t, "the pull begins", hanging.Load)
	shell.Run("cancel", "slow").Want(0)
	if got := resultOf(shell.Run("get", "--wait", "slow")); got.Status != jobs.StatusCancelled {
		t.Errorf("during its pull: %+v", got)
	}
	run := commands(shell)
	got := resultOf(run(":", "--json", "--max-attempts", "2", "--image", registry.Host+"/busy"))
	if got.Status != jobs.StatusError || got.Attempts != 2 || !strings.Contains(got.Message, "could not be pulled") {
		t.Errorf("from a registry that is away: %+v", got)
	}
	run("echo on").Want(0).Prints("on\n")
}
