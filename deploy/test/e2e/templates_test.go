package e2e

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/sandpit-run/sandpit/deploy/test/localregistry"
	"github.com/sandpit-run/sandpit/deploy/test/localregistry/oci"
	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
)

// templateFleet is servers with the queues default and other, and a registry that jobs may reach. It has no worker yet.
type templateFleet struct {
	*Shell
	registry         *localregistry.Registry
	url, databaseURL string
}

func newTemplateFleet(t *testing.T, image string) templateFleet {
	testenv.Image(t, image)
	f := templateFleet{registry: &localregistry.Registry{}, databaseURL: testenv.Postgres(t)}
	server := httptest.NewServer(f.registry)
	t.Cleanup(server.Close)
	f.url, f.Shell = server.URL, NewShell(t, "SANDPIT_NATS_URL="+testenv.NATS(t), "SANDPIT_DATABASE_URL="+f.databaseURL, "SANDPIT_QUEUES=default,other",
		"SANDPIT_EGRESS_ALLOW="+server.Listener.Addr().String(), "SANDPIT_EGRESS_PRIVATE=127.0.0.1", "SANDPIT_WARM=none")
	return f
}

// replica starts a worker as if on a host of its own: it has none of the others' layers.
func (f templateFleet) replica(id, runtime string, env ...string) (stop func()) {
	worker := f.With("SANDPIT_DEPLOYMENT="+testenv.Deployment(f.t), "SANDPIT_WORKER_ID="+id, "SANDPIT_RUNTIME="+runtime, "SANDPIT_RUNTIMES="+runtime,
		"SANDPIT_LISTEN=").With(env...).Start(nil, "worker")
	stop = func() {
		worker.Signal(syscall.SIGTERM)
		worker.Wait().Want(0)
	}
	f.t.Cleanup(func() {
		if stop(); f.t.Failed() {
			f.t.Logf("the log of %s:\n%s", id, worker.Log())
		}
	})
	worker.Await("worker started")
	return stop
}

func (f templateFleet) job(format string, values ...any) jobs.Result {
	f.t.Helper()
	return resultOf(f.Pipe(`{"limits": {"timeout_s": 300, "cpus": 1}, `+fmt.Sprintf(format, values...)+"}", "run", "--json", "--job", "-"))
}

// ran lists the steps of a successful build that were not cached, counting from 1.
func ran(o Outcome) (steps []int) {
	o.t.Helper()
	for i, step := range resultOf(o.Want(0)).Steps {
		if !step.Cached {
			steps = append(steps, i+1)
		}
	}
	return steps
}

const shopDockerfile = `FROM sandpit/python
ARG INDEX
COPY requirements.txt /tmp/
RUN pip install --index-url "$INDEX" -r /tmp/requirements.txt
COPY --chown=sandpit repo /testbed
ENV SHOP_RATE=10
WORKDIR /testbed
`

const shopPatch = `diff --git a/shop.py b/shop.py
--- a/shop.py
+++ b/shop.py
@@ -2,2 +2,2 @@
 def total(price):
-    return price - taxes.on(price)
+    return price + taxes.on(price)
`

func TestAnAgentMendsARepositoryInATemplate(t *testing.T) {
	for _, runtime := range []string{"docker", "gvisor"} {
		t.Run(runtime, func(t *testing.T) {
			t.Parallel()
			f := newTemplateFleet(t, "python")
			f.registry.AddWheel(localregistry.Package{Name: "taxes", Version: "1.0", Files: map[string]string{
				"taxes.py": "import os\ndef on(price): return price * int(os.environ['SHOP_RATE']) // 100\n",
			}})
			f.Write("shop/Dockerfile", "\ufeff"+strings.ReplaceAll(shopDockerfile, "\n", "\r\n"))
			f.Write("shop/.dockerignore", "**/*.secret\n")
			f.Write("shop/requirements.txt", "taxes==1.0\n")
			f.Write("shop/repo/shop.py", "import taxes\ndef total(price):\n    return price - taxes.on(price)\n")
			f.Write("shop/repo/test_shop.py", "import shop, unittest\nclass Shop(unittest.TestCase):\n    def test_total(self): self.assertEqual(shop.total(100), 110)\n")
			git := exec.Command("sh", "-c", "git init -q && git add . && git -c user.name=A -c user.email=a@example.com commit -qm 'Open the shop'")
			git.Dir = filepath.Join(f.Dir, "shop/repo")
			must.Succeed(t, git.Run())
			f.Write("shop/repo/key.secret", "left out")
			build := []string{"template", "build", "shop", "shop", "--build-arg", "INDEX=" + f.url + localregistry.PipPath}

			stop := f.replica("builder", runtime)
			f.Run(build...).Want(0, "[2/4] RUN pip install", "Successfully installed taxes-1.0").Prints("shop:1\n")
			stop()
			f.replica("second", runtime)

			const tests = "python3 -m unittest 2>&1"
			failing := f.job(`"language": "python", "template": "shop", "command": %q`, tests)
			if failing.Reason != jobs.ReasonExit || !strings.Contains(failing.Stdout, "90 != 110") ||
				failing.Worker != "second" || failing.Runtime != runtime || failing.Template != "shop:1" {
				t.Fatalf("before the patch: %+v", failing)
			}
			patched := f.job(`"language": "python", "template": "shop:1", "writable_root": true, "keep_workspace": true,
				"files": [{"path": "fix.patch", "content": %q}], "command": "git apply /workspace/fix.patch"`, shopPatch)
			if patched.Status != jobs.StatusSucceeded {
				t.Fatalf("the patch: %+v", patched)
			}
			if steps := ran(f.Run(append(build, "--json")...)); steps != nil {
				t.Errorf("another replica ran the unchanged steps %v", steps)
			}

			// The kept workspace needs neither the template nor the layers that only the template held.
			f.Run("template", "remove", "shop").Want(0, "removed shop:1", "removed shop:2")
			passing := f.job(`"language": "python", "from": %q, "artifacts": ["fix.diff"], "command": %q`, patched.ID,
				tests+` && git diff >/workspace/fix.diff && git status --short && git log --format=%s && echo "$(id -un) [$INDEX$http_proxy]" /tmp/*.txt`)
			if !strings.Contains(passing.Stdout, "Ran 1 test") || !strings.HasSuffix(passing.Stdout, "\n M shop.py\nOpen the shop\nsandpit [] /tmp/*.txt\n") ||
				len(passing.Artifacts) != 1 || !strings.HasSuffix(string(passing.Artifacts[0].Base64), shopPatch[strings.Index(shopPatch, " def total"):]) {
				t.Errorf("after the patch: %+v", passing)
			}
		})
	}
}

func TestTemplatesInstallForEveryoneWithAptAndNpm(t *testing.T) {
	t.Parallel()
	f := newTemplateFleet(t, "node")
	f.registry.SetDeb(localregistry.Package{Name: "greet", Version: "1.0", Files: map[string]string{"usr/bin/greet": "#!/bin/sh\nid -un greeter\n"}},
		"chmod +x /usr/bin/greet; useradd --system greeter")
	f.registry.AddNPM(localregistry.Package{Name: "shout", Version: "1.0.0", Files: map[string]string{"cli.js": "#!/usr/bin/env node\nconsole.log('HELLO')\n"}})
	f.registry.AddNPM(localregistry.Package{Name: "answer", Version: "1.0.0", Files: map[string]string{"index.js": "module.exports = 42"}})
	f.Write("Dockerfile", fmt.Sprintf(`FROM sandpit/node
RUN rm /etc/apt/sources.list.d/* && echo 'deb [trusted=yes] %s%s ./' >/etc/apt/sources.list && apt-get update && apt-get install -y greet
RUN npm install --registry %[1]s%[3]s -g shout && npm install --registry %[1]s%[3]s answer
`, f.url, localregistry.APTPath, localregistry.NPMPath))
	f.replica("only", "docker")
	f.Run("template", "build", "tools").Want(0, "Setting up greet")
	result := f.job(`"language": "node", "template": "tools", "code": "console.log(require('answer'))", "command": "greet; /usr/local/bin/shout; node main.js; rm -r node_modules"`)
	if result.Stdout != "greeter\nHELLO\n42\n" || result.Status != jobs.StatusSucceeded {
		t.Errorf("got %+v", result)
	}
}

func TestATemplateOnAnAllowedImageIsPinnedToIt(t *testing.T) {
	t.Parallel()
	registry := oci.Start(t)
	ref, pinned := registry.Push("bench/task:1", oci.Image{
		Shell: true, Dir: "/testbed", Env: []string{"PATH=/opt/bin:/bin", "A=image"},
		Files: map[string]string{"/opt/bin/note": "#!/bin/sh\necho \"$PWD $A\"\n", "/testbed/old": "old\n"},
	})
	f := newTemplateFleet(t, "bash")
	f.Shell = f.With("DOCKER_CONFIG="+registry.Config, "SANDPIT_IMAGE_ALLOW="+registry.Host+"/bench/*")
	stop := f.replica("first", "docker")
	build := func(from string) Outcome {
		return f.Pipe("# A task.\nFROM "+from+"\nENV A=$A-template\nRUN note >new\n", "template", "build", "task", "--file", "-")
	}
	build(ref).Want(0).Prints("task:1\n")
	build(registry.Host+"/bench/absent:1").Want(1, "line 2", "does not exist")
	build(registry.Host+"/private/task:1").Want(1, "line 2", "SANDPIT_IMAGE_ALLOW")
	if listed := JSON[store.TemplateSummary](f.Run("template", "list", "--json").Want(0)); listed.Image != pinned {
		t.Errorf("listed %+v, want the image %s", listed, pinned)
	}
	result := f.job(`"language": "bash", "template": "task", "command": "cat old new; note"`)
	if result.Stdout != "old\n/testbed image-template\n/testbed image-template\n" {
		t.Errorf("got %+v", result)
	}

	// A name that was given on the host has no digest, and may come to mean another image.
	local := registry.Host + "/bench/local:1"
	other, _ := registry.Push("bench/other:1", oci.Image{Shell: true, Dir: "/testbed", Env: []string{"PATH=/opt/bin:/bin", "A=image"}})
	build(other).Want(1, "note: not found")
	must.Succeed(t, exec.Command("docker", "tag", ref, local).Run())
	build(local).Want(0)
	stop()
	must.Succeed(t, exec.Command("docker", "tag", other, local).Run())
	f.replica("second", "docker")
	build(local).Want(1, "note: not found")
}

func TestTemplatesHaveVersionsAndBelongToOneQueue(t *testing.T) {
	t.Parallel()
	f := newTemplateFleet(t, "bash")
	stop := f.replica("builder", "docker")
	build := func(name, dockerfile string, flags ...string) Outcome {
		t.Helper()
		return f.Run(append([]string{"template", "build", name, "--file", f.Write("Recipe", dockerfile)}, flags...)...)
	}
	prints := func(template, command, want string) {
		t.Helper()
		if result := f.job(`"language": "bash", "template": %q, "command": %q`, template, command); result.Stdout != want {
			t.Errorf("%s in %s: want %q, got %+v", command, template, want, result)
		}
	}
	runs := func(o Outcome, want ...int) {
		t.Helper()
		if got := ran(o); !slices.Equal(got, want) {
			t.Errorf("%q ran the steps %v, want %v", o.args, got, want)
		}
	}
	other := f.With("SANDPIT_QUEUE=other")
	probe := func() []string {
		return []string{
			resultOf(other.Run("run", "--json", "-l", "bash", "--template", "app", "--command", "true")).Message,
			other.Pipe("FROM app:1\n", "template", "build", "copy", "--file", "-").Want(1, "line 1: FROM app:1 is neither").Stderr,
			other.Run("template", "remove", "app").Want(1, `no template "app"`).Stderr,
			other.Run("template", "list", "--json").Want(0).Stdout,
		}
	}
	unknown := probe()

	const first = "FROM sandpit/bash\nCOPY --chmod=755 tool /usr/local/bin\nRUN rm /usr/bin/bc && id -un >seed\nUSER sandpit\nRUN id -un >>seed && echo "
	f.Write("tool", "#!/bin/sh\necho tool\n")
	runs(build("app", first+"one >>seed", "--json"), 1, 2, 3)
	must.Succeed(t, os.Chtimes(filepath.Join(f.Dir, "tool"), time.Unix(1, 0), time.Unix(1, 0)))
	runs(build("app", first+"two >>seed", "--json"), 3)
	if now := probe(); !slices.Equal(now, unknown) || !strings.Contains(unknown[0], "app") {
		t.Errorf("another queue saw %q, and now sees %q", unknown, now)
	}
	runs(build("app", first+"one >>seed", "--json", "--queue", "other"), 1, 2, 3)

	build("app", "FROM sandpit/bash\n\nEXPOSE 80\n").Want(1, "line 3", "EXPOSE")
	if o := build("app", "FROM sandpit/bash\nRUN echo begun\nCOPY absent /\n").Want(1, `line 3: "absent" is not in the context`); strings.Contains(o.Stderr, "begun") {
		t.Errorf("a step ran: %s", o.Stderr)
	}
	build("app", first+"sorry && exit 7").Want(1, "(cached)", "sorry\n", "line 5: RUN id -un", "exited with code 7")
	build("app", "FROM sandpit/bash\nUSER nemo\nRUN true\n").Want(1, "line 3", "nemo")
	build("app", "FROM sandpit/bash\nRUN sleep 100\n", "--timeout", "0.2").Want(1, "timeout: Dockerfile: line 2")
	unlisted := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("RUN reached a host that is not allowed") }))
	defer unlisted.Close()
	build("app", "FROM sandpit/bash\nRUN curl -fsS "+unlisted.URL).Want(1, "line 2", "403")
	cancelled := f.Start(strings.NewReader("FROM sandpit/bash\nRUN echo wait''ing && sleep 1000\n"), "template", "build", "app", "--file", "-")
	cancelled.Await("waiting\n")
	cancelled.Signal(os.Interrupt)
	cancelled.Wait().Want(130, "cancelled")
	prints("app", "tool; command -v bc; echo mine >>seed; cat seed", "tool\nroot\nsandpit\ntwo\nmine\n")
	prints("app:1", "tail -1 seed", "one\n")

	const child = "FROM app:1\nENV A=b\nRUN <<END\n#!/bin/bash\necho $EUID >>seed\nEND\n"
	runs(build("child", child, "--json", "--build-arg", "TYPO=1").Want(0, "no ARG TYPO"), 1)
	runs(build("child", child, "--json", "--no-cache"), 1)
	f.Run("template", "remove", "app:1").Want(0, "removed app:1")
	listed := Lines[store.TemplateSummary](f.Run("template", "list", "--json").Want(0))
	if len(listed) != 2 || !slices.Equal(listed[0].Versions, []int{2}) || listed[1].Version != 2 || listed[1].Image != "sandpit/bash" {
		t.Errorf("listed %+v", listed)
	}

	testenv.Eventually(t, "a much-used template has a warm sandbox", func() bool {
		return f.job(`"language": "bash", "template": "app", "queue": "other", "command": "true"`).Warm
	})

	stop()
	f.replica("strict", "docker", "SANDPIT_FORBID_WRITABLE_ROOT=true", "SANDPIT_FORBID_USER=true")
	prints("child", "echo $A; tail -2 seed", "b\none\n1000\n")
	database, err := pgx.Connect(t.Context(), f.databaseURL)
	must.Succeed(t, err)
	defer database.Close(t.Context())
	// A worker that has just stopped still counts for a while.
	_, err = database.Exec(t.Context(), `DELETE FROM sandpit_workers WHERE id = 'builder'`)
	must.Succeed(t, err)
	build("child", child).Want(1, "a build is root in a writable root", "SANDPIT_FORBID_WRITABLE_ROOT")
	var history string
	must.Succeed(t, database.QueryRow(t.Context(), `SELECT string_agg(language || ' ' || template, ', ' ORDER BY submitted_at) FROM job_history WHERE queue = 'default'`).Scan(&history))
	if history != "dockerfile app:1, dockerfile app:2, bash app:2, bash app:1, dockerfile child:1, dockerfile child:2, bash child:2" {
		t.Errorf("the history has %s", history)
	}
}
