package deploy

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes/cell"
)

// project is docker-compose.yml under a name of its own.
type project struct {
	shell
	compose       []string
	name, envFile string
}

func newProject(t *testing.T, name string) project {
	p := project{shell: shell{t: t, dir: testenv.Root(t)}, compose: []string{"docker-compose"}, name: name, envFile: filepath.Join(t.TempDir(), "env")}
	if exec.Command("docker", "compose", "version").Run() == nil {
		p.compose = []string{"docker", "compose"}
	}
	p.compose = append(p.compose, "--project-name", name, "--env-file", p.envFile)
	write(t, p.envFile, "")
	return p
}

func (p project) do(args ...string) string {
	p.t.Helper()
	return p.run(p.compose[0], append(p.compose[1:len(p.compose):len(p.compose)], args...)...)
}

// inspect gives a line for each of the project's containers.
func (p project) inspect(format string) string {
	p.t.Helper()
	ids := p.run("docker", "ps", "--all", "--quiet", "--filter=label=com.docker.compose.project="+p.name)
	return p.run("docker", append([]string{"inspect", "--format", format}, strings.Fields(ids)...)...)
}

func (p project) up(workers int) {
	p.t.Helper()
	p.do("up", "--detach", "--no-build", "--scale", fmt.Sprint("worker=", workers))
	testenv.Eventually(p.t, "every container is healthy", func() bool {
		time.Sleep(time.Second) // asking is costly, and checks are seconds apart
		return p.inspect("{{.State.Health.Status}} {{.RestartCount}}")+"\n" == strings.Repeat("healthy 0\n", 4+workers)
	})
}

// post sends a job through the gateway, and waits for its result.
func (p project) post(token, job string) (result jobs.Result) {
	p.t.Helper()
	url := "http://" + p.do("port", "gateway", "8080") + "/v1/jobs?wait=true"
	request, err := http.NewRequestWithContext(p.t.Context(), http.MethodPost, url, strings.NewReader(job))
	if err != nil {
		p.t.Fatal(err)
	}
	request.Header = http.Header{"Authorization": {"Bearer " + token}, "Content-Type": {"application/json"}}
	response, err := (&http.Client{Timeout: testenv.Patience}).Do(request)
	if err != nil {
		p.t.Fatal(err)
	}
	defer response.Body.Close()
	if err := json.NewDecoder(response.Body).Decode(&result); err != nil || result.Status != jobs.StatusSucceeded {
		p.t.Fatalf("%s: %+v: %v", response.Status, result, err)
	}
	return result
}

// wantCell checks that a job runs in a cell, which its worker can reach only through a tunnel.
func (p project) wantCell(token, runtime string) {
	p.t.Helper()
	// A sandbox that is kept for reuse stays to be looked at.
	result := p.post(token, fmt.Sprintf(`{"language": "bash", "runtime": %q, "reuse": "cell", "code": "echo ran"}`, runtime))
	if result.Stdout != "ran\n" || result.Runtime != runtime {
		p.t.Errorf("got %+v", result)
	}
	if own := p.run("docker", "ps", "--quiet", "--filter=label=sandpit.deployment="+p.name); own != "" {
		p.t.Errorf("sandboxes have containers of their own: %s", own)
	}
	var found bool
	for _, sandbox := range testenv.Sandboxes(p.t, p.name)() {
		spawner, _, isCell := strings.Cut(sandbox.ID, "/")
		mounts := p.run("docker", "inspect", "--format={{range .Mounts}}{{.Destination}} {{end}}", spawner)
		if strings.Contains(mounts, cell.SocketDir) {
			p.t.Errorf("a spawner shares a folder with its worker, and so needs no tunnel: %s", mounts)
		}
		found = found || (isCell && strings.Contains(mounts, cell.RunscDir) == (runtime == "gvisor"))
	}
	if !found {
		p.t.Errorf("there is no %s cell", runtime)
	}
}

func TestCompose(t *testing.T) {
	t.Parallel()
	testenv.Image(t, "bash")
	deployment, standIns := testenv.Deployment(t), testenv.StandIns(t)
	p := newProject(t, deployment)
	if said, err := p.command(p.compose[0], append(p.compose[1:], "config")...).CombinedOutput(); err == nil || !strings.Contains(string(said), "make-env.sh") {
		t.Fatalf("with no passwords, Compose gave %v: %s", err, said)
	}

	image, base := "sandpit-test:"+deployment, standIns["SANDPIT_BASE_IMAGE"]
	context := t.TempDir()
	p.run("cp", testenv.Sandpit(t), testenv.Guest(t), "deploy/Dockerfile", context)
	// The first stage gets a name too, so that it can be removed.
	for _, stage := range [][]string{{image + "-programs", "--target=programs"}, {image}} {
		p.run("docker", append([]string{
			"build", context, "--force-rm", "--build-arg=GO_IMAGE=" + base, "--build-arg=BASE_IMAGE=" + base, "--build-arg=PACKAGES=", "--tag",
		}, stage...)...)
		t.Cleanup(func() { p.run("docker", "rmi", stage[0]) })
	}

	settings := fmt.Sprintf("SANDPIT_IMAGE=%s\nSANDPIT_DEPLOYMENT=%s\nSANDPIT_SLOTS=1\nSANDPIT_RUNTIME=docker\nSANDPIT_RUNTIMES=docker\nSANDPIT_WARM=bash\n", image, deployment)
	for name, ref := range standIns {
		settings += name + "=" + ref + "\n"
	}
	write(t, p.envFile, settings+"SANDPIT_NATS_PORT=\nSANDPIT_POSTGRES_PORT=\nSANDPIT_HTTP_PORT=")
	p.run("deploy/compose/make-env.sh", p.envFile)
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(p.do("logs", "--tail", "20"))
		}
		p.do("down", "--volumes", "--timeout", "1")
	})
	p.up(3)

	bound := p.inspect("{{range .NetworkSettings.Ports}}{{range .}}{{.HostIp}} {{end}}{{end}}")
	if got := strings.Join(strings.Fields(bound), " "); got != "127.0.0.1 127.0.0.1 127.0.0.1" {
		t.Errorf("ports are open on %s", got)
	}
	stranger := p.command(testenv.Sandpit(t), "get", "any")
	stranger.Env = append(stranger.Env, "SANDPIT_NATS_URL=nats://"+p.do("port", "nats", "4222"))
	if said, err := stranger.CombinedOutput(); err == nil || !strings.Contains(string(said), "refuses the login") {
		t.Errorf("with no password, NATS gave %v: %s", err, said)
	}

	token := p.do("exec", "-T", "gateway", "sandpit", "token", "create", "test")
	const job = `{"id": "kept", "language": "bash", "code": "echo $SRANDOM"}`
	first := p.post(token, job)

	p.wantCell(token, "docker")

	p.do("down")
	if left, err := testenv.Remains(deployment); err != nil || len(left) > 0 {
		t.Errorf("down left %s: %v", left, err)
	}
	// Making the passwords again must not lock the data away.
	p.run("deploy/compose/make-env.sh", p.envFile)
	p.env = []string{"SANDPIT_RUNTIMES=docker,gvisor"}
	p.up(1)
	p.wantCell(token, "gvisor")
	if again := p.post(token, job); again.Stdout != first.Stdout {
		t.Errorf("the job ran again, so the history did not last: %q, then %q", first.Stdout, again.Stdout)
	}
	if info, err := os.Stat(p.envFile); err != nil || info.Mode().Perm()&0o077 != 0 {
		t.Errorf("others can read the passwords: %v", err)
	}
}

// The stand-in's server may be too old to show this.
func TestComposeNATSSyncsEveryWrite(t *testing.T) {
	t.Setenv("PASSWORD", `"123e4"`)
	options, err := server.ProcessConfigFile("compose/nats.conf")
	if err != nil {
		t.Fatal(err)
	}
	if !options.SyncAlways || options.Password != "123e4" {
		t.Errorf("sync is %t, and the password %q", options.SyncAlways, options.Password)
	}
}
