package docker_test

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"path"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/docker/docker/api/types/system"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/docker"
	"github.com/sandpit-run/sandpit/runtimes/native"
)

// describedHost is a daemon that answers pings and describes its host, and refuses all else.
type describedHost struct {
	runtimes.Runtime
	engine    *docker.Engine
	info      atomic.Pointer[system.Info]
	described atomic.Int64
	away      atomic.Bool
}

func newDescribedHost(t *testing.T) *describedHost {
	h := &describedHost{}
	h.become(func(*system.Info) {})
	daemon := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		switch asked := path.Base(request.URL.Path); {
		case h.away.Load() || (asked != "info" && asked != "_ping"):
			http.Error(w, "operation not permitted", http.StatusServiceUnavailable)
		case asked == "info":
			h.described.Add(1)
			_ = json.NewEncoder(w).Encode(h.info.Load())
		}
	}))
	t.Cleanup(daemon.Close)
	h.engine = newEngine(t, docker.Config{Host: "tcp://" + daemon.Listener.Addr().String()})
	h.Runtime = h.engine.Runtime(runtimes.GVisor)
	return h
}

// become makes it a sound host but for one change.
func (h *describedHost) become(change func(*system.Info)) {
	info := system.Info{
		OSType: "linux", MemoryLimit: true, SwapLimit: true, PidsLimit: true, CPUCfsQuota: true, CPUCfsPeriod: true,
		SecurityOptions: []string{"name=seccomp,profile=builtin"}, Runtimes: map[string]system.RuntimeWithStatus{"runsc": {}},
	}
	change(&info)
	h.info.Store(&info)
}

func TestAHostThatCannotEnforceALimitIsRefused(t *testing.T) {
	t.Parallel()
	for want, weaken := range map[string]func(*system.Info){
		"memory cgroup": func(info *system.Info) { info.MemoryLimit = false },
		"swapping":      func(info *system.Info) { info.SwapLimit = false },
		"pids":          func(info *system.Info) { info.PidsLimit = false },
		"cpus":          func(info *system.Info) { info.CPUCfsQuota = false },
		"seccomp":       func(info *system.Info) { info.SecurityOptions = nil },
		"runsc":         func(info *system.Info) { info.Runtimes = nil },
	} {
		host := newDescribedHost(t)
		host.become(weaken)
		_, checkErr := host.Check(t.Context())
		_, startErr := host.Start(t.Context(), runtimes.Spec{Image: "any", Size: small})
		for _, err := range []error{checkErr, startErr} {
			if err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("%s: %v", want, err)
			}
		}
	}
}

func TestTheHostIsDescribedAgainOnlyAfterAFailure(t *testing.T) {
	t.Parallel()
	for name, fail := range map[string]func(*describedHost) error{
		"an outage": func(host *describedHost) error {
			host.away.Store(true)
			defer host.away.Store(false)
			_, err := host.Check(t.Context())
			return err
		},
		"a failed start": func(host *describedHost) error {
			_, err := host.Start(t.Context(), runtimes.Spec{Image: "any", Size: small})
			return err
		},
	} {
		host := newDescribedHost(t)
		check := func() error { _, err := host.Check(t.Context()); return err }
		must.Succeed(t, check(), check(), check())
		if described := host.described.Load(); described != 1 {
			t.Errorf("three checks asked for %d descriptions", described)
		}
		host.become(func(info *system.Info) { info.Runtimes = nil })
		if fail(host) == nil {
			t.Fatalf("%s gave no error", name)
		}
		if err := check(); err == nil || !strings.Contains(err.Error(), "runsc") {
			t.Errorf("after %s: %v", name, err)
		}
		host.become(func(*system.Info) {})
		must.Succeed(t, check())
	}
}

func TestASnapIsNamedAsTheCause(t *testing.T) {
	t.Parallel()
	for root, named := range map[string]bool{"/var/snap/docker/common/var-lib-docker": true, "/var/lib/docker": false} {
		host := newDescribedHost(t)
		host.become(func(info *system.Info) { info.DockerRootDir = root })
		_, err := host.Start(t.Context(), runtimes.Spec{Image: "any", Size: small})
		if err == nil || strings.Contains(err.Error(), "is a snap") != named {
			t.Errorf("%s: %v", root, err)
		}
	}
}

func TestRuntimesOnOneMachineReportOneHost(t *testing.T) {
	t.Parallel()
	hostOf := func(runtime runtimes.Runtime) string {
		host, err := runtime.Check(t.Context())
		must.Succeed(t, err)
		return host.ID
	}
	engine, local := testenv.Engine(t), native.Runtime{GuestPath: testenv.Guest(t)}
	// Workers of earlier releases report the daemon's id too.
	want := dockerCLI(t, "info", "--format", "{{.ID}}")
	for _, runtime := range []runtimes.Runtime{engine.Runtime(runtimes.Docker), engine.Runtime(runtimes.GVisor), engine.Beside(local)} {
		if got := hostOf(runtime); got != want {
			t.Errorf("%s is on %s, not %s", runtime.Name(), got, want)
		}
	}

	var here system.Info
	must.Succeed(t, json.Unmarshal([]byte(dockerCLI(t, "info", "--format", "{{json .}}")), &here))
	for name, c := range map[string]struct {
		kernel string
		memory int64
		want   string
	}{
		"this machine":   {here.KernelVersion, here.MemTotal, "daemon"},
		"another kernel": {"5.10.0", here.MemTotal, hostOf(local)},
		"another size":   {here.KernelVersion, here.MemTotal / 2, hostOf(local)},
	} {
		daemon := newDescribedHost(t)
		daemon.become(func(info *system.Info) { info.ID, info.KernelVersion, info.MemTotal = "daemon", c.kernel, c.memory })
		before := hostOf(daemon.engine.Beside(local))
		daemon.away.Store(true)
		if during := hostOf(daemon.engine.Beside(local)); before != c.want || during != c.want {
			t.Errorf("%s: got %s, and %s in an outage; want %s", name, before, during, c.want)
		}
	}
}
