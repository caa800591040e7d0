package docker_test

import (
	"encoding/pem"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes/docker"
)

// withoutContexts gives the test a config folder of its own, and no choice of daemon.
func withoutContexts(t *testing.T) (dir string) {
	dir = t.TempDir()
	t.Setenv("DOCKER_CONFIG", dir)
	t.Setenv("DOCKER_HOST", "")
	t.Setenv("DOCKER_CONTEXT", "")
	return dir
}

func TestTheDaemonIsTheOneThatTheDockerCommandUses(t *testing.T) {
	socket := "unix://" + withoutContexts(t) + "/"
	for _, name := range []string{"current", "named"} {
		dockerCLI(t, "context", "create", name, "--docker", "host="+socket+name)
	}
	dockerCLI(t, "context", "use", "current")
	for _, c := range []struct{ host, context, want string }{
		{"", "", socket + "current"},
		{"", "named", socket + "named"},
		{"", "default", "unix:///var/run/docker.sock"},
		{socket + "host", "", socket + "host"},
		{socket + "host", "named", socket + "host"},
	} {
		for name, value := range map[string]string{"DOCKER_HOST": c.host, "DOCKER_CONTEXT": c.context} {
			// Docker 20.10 takes an empty variable for one that is set.
			if t.Setenv(name, value); value == "" {
				must.Succeed(t, os.Unsetenv(name))
			}
		}
		theirs := dockerCLI(t, "context", "inspect", "--format", "{{.Endpoints.docker.Host}}")
		if ours := newEngine(t, docker.Config{}).Address(); ours != c.want || theirs != c.want {
			t.Errorf("%+v: we use %s, and docker uses %s", c, ours, theirs)
		}
		if got := newEngine(t, docker.Config{Host: socket + "setting"}).Address(); got != socket+"setting" {
			t.Errorf("%+v: the setting gave %s", c, got)
		}
	}
}

func TestAContextBringsItsCertificates(t *testing.T) {
	ca := filepath.Join(withoutContexts(t), "ca.pem")
	daemon := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = w.Write([]byte(`{"Runtimes": {"runsc": {}}}`))
	}))
	defer daemon.Close()
	must.Succeed(t, os.WriteFile(ca, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: daemon.Certificate().Raw}), 0o600))
	dockerCLI(t, "context", "create", "tls", "--docker", "host=tcp://"+daemon.Listener.Addr().String()+",ca="+ca)
	t.Setenv("DOCKER_CONTEXT", "tls")
	if found, err := newEngine(t, docker.Config{}).HasGVisor(t.Context()); !found {
		t.Errorf("got %v", err)
	}
}

func TestAContextThatCannotBeUsedIsNamed(t *testing.T) {
	withoutContexts(t)
	dockerCLI(t, "context", "create", "ssh", "--docker", "host=ssh://daemon.invalid")
	dockerCLI(t, "context", "create", "unverified", "--docker", "host=tcp://daemon.invalid:2376,skip-tls-verify=true")
	for name, want := range map[string]string{"missing": "docker context ls", "ssh": "forward", "unverified": "skip-tls-verify"} {
		t.Setenv("DOCKER_CONTEXT", name)
		if _, err := docker.New(docker.Config{}); err == nil || !strings.Contains(err.Error(), "context "+name) || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: %v", name, err)
		}
	}
}
