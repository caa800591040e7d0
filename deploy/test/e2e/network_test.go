package e2e

import (
	"fmt"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/localregistry"
	"github.com/sandpit-run/sandpit/jobs"
)

func TestNetworkAndCachesAsAnOperatorSetsThemUp(t *testing.T) {
	t.Parallel()
	var registry localregistry.Registry
	registry.AddWheel(localregistry.Package{Name: "greeting", Version: "1.0", Files: map[string]string{"greeting.py": "print('hello')"}})
	server := httptest.NewServer(&registry)
	defer server.Close()
	host := server.Listener.Addr().String()
	settings := []string{"SANDPIT_EGRESS_ALLOW=" + host, "SANDPIT_EGRESS_PRIVATE=127.0.0.1", "SANDPIT_RUNTIME=docker", "SANDPIT_WARM=none"}
	shell := StartDev(t, settings...).Shell(t).With(settings...)
	run := func(format string, args ...any) jobs.Result {
		job := `{"limits": {"timeout_s": 300}, ` + fmt.Sprintf(format, args...) + "}"
		return JSON[jobs.Result](shell.Run("run", "--json", "--job", shell.Write("job.json", job)))
	}

	fetch := "curl -fsS " + server.URL + "/pip/greeting/"
	result := run(`"language": "bash", "steps": [{"command": %q, "network": {"allow": [%q]}}, {"command": %[1]q}]`, fetch, host)
	if len(result.Steps) != 2 || !strings.Contains(result.Steps[0].Stdout, "greeting-1.0") || result.Status != jobs.StatusFailed ||
		len(result.Egress) != 1 || result.Egress[0].Count != 1 || result.Egress[0].BytesReceived == 0 {
		t.Errorf("only the first step has network, but got %+v", result)
	}
	for _, entry := range []string{"*", "other.test", "https://other.test/"} {
		result := run(`"language": "bash", "code": "true", "network": {"allow": [%q]}`, entry)
		if result.Status != jobs.StatusRejected || !strings.Contains(result.Message, entry) {
			t.Errorf("%s gave %s: %s", entry, result.Status, result.Message)
		}
	}

	fill := []string{"cache", "fill", "deps", shell.Write("requirements.txt", "\ufeffgreeting\r\n"), "--registry"}
	shell.Run(append(fill, "http://other.test/")...).Want(1, "other.test:80 is not in SANDPIT_EGRESS_ALLOW")
	filled := strings.TrimSpace(shell.Run(append(fill, server.URL+localregistry.PipPath)...).Want(0, "greeting").Stdout)
	listed := JSON[struct {
		Name, Version, Tool string
		Current             bool
	}](shell.Run("cache", "list", "--json").Want(0))
	if filled != "deps@"+listed.Version || listed.Name != "deps" || listed.Tool != "pip" || !listed.Current {
		t.Errorf("filled %s, and listed %+v", filled, listed)
	}

	const install = `"language": "python", "caches": ["deps"], "steps": [{"command": "pip install greeting"}, {"command": "python3 -m greeting"}]`
	if result := run(install); result.Stdout != "hello\n" || result.Caches["deps"] != listed.Version || len(result.Egress) > 0 {
		t.Errorf("got %+v", result)
	}
	shell.Run("cache", "remove", "deps").Want(0, "removed "+filled)
	if result := run(install); result.Status != jobs.StatusRejected || !strings.Contains(result.Message, `no cache "deps"`) {
		t.Errorf("after the removal: %s: %s", result.Status, result.Message)
	}
}
