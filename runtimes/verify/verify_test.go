package verify_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/native"
	"github.com/sandpit-run/sandpit/runtimes/verify"
	"github.com/sandpit-run/sandpit/runtimes/verify/probe"
)

func TestMain(m *testing.M) { testenv.Main(m) }

type form func(context.Context, verify.Config) (verify.Report, error)

func run(t *testing.T, probes form, runtime runtimes.Runtime) verify.Report {
	t.Helper()
	report, err := probes(t.Context(), verify.Config{Runtime: runtime, Image: testenv.Image(t, "bash"), GuestPath: testenv.Guest(t)})
	if err != nil {
		t.Fatal(err)
	}
	return report
}

func docker(t *testing.T) runtimes.Runtime { return testenv.Engine(t).Runtime(runtimes.Docker) }

// weaknesses gives, for each way to weaken a sandbox, the probes that must notice.
// The conformance suite shows that they all pass on each runtime as it is.
var weaknesses = map[string]struct {
	weaken func(*testing.T) runtimes.Runtime
	fail   string
}{
	"no sandbox":           {noSandbox, "root docker-socket host-files loopback interfaces"},
	"root with privileges": {privileged, "mount unshare modules bpf raw-sockets ptrace guest capabilities setuid root caches"},
	"loose limits":         {looseLimits, "memory cpu processes disk disk-shared output time environment scrubbed"},
	"loopback down":        {loopbackDown, "own-loopback"},
	"one sandbox for all":  {oneForAll, "fresh neighbour-processes neighbour-files neighbour-terminals neighbour-loopback neighbour-sockets neighbour-ipc"},
	"beside the spawner":   {besideSpawner, "spawner-socket spawner-files own-processes dev cgroups keyrings proc-masks"},
	"one user for all":     {oneUser, "quotas"},
}

// parts gives, for each probe that tries several things, what it must name under its weakness.
var parts = map[string][]string{
	"neighbour-files": {"found sandpit-verify-", "/tmp/", "/dev/shm/"},
	"neighbour-ipc":   {"shared memory", "a semaphore", "a System V queue", "a POSIX queue"},
	"own-processes":   {"is visible"},
	"cgroups":         {"writable", "/sys/fs/cgroup/other"},
	"keyrings":        {"add_key", "keyctl", "request_key", "/proc/keys"},
	"proc-masks":      {"/proc/keys", "/proc/timer_list", "/proc/sys/"},
	"quotas":          {"refused POSIX queues", "and inotify instances ("},
}

func TestEachProbeCanFail(t *testing.T) {
	t.Parallel()
	for name, weakness := range weaknesses {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			report, noticed := run(t, verify.Full, weakness.weaken(t)), 0
			for _, result := range report.Results {
				if !slices.Contains(strings.Fields(weakness.fail), result.Probe) {
					continue
				}
				noticed++
				if result.Passed || result.Mend == "" || strings.Contains(result.Seen, "no answer") {
					t.Errorf("not noticed, or no advice: %+v", result)
				}
				for _, part := range parts[result.Probe] {
					if !strings.Contains(result.Seen, part) {
						t.Errorf("%q was not noticed: %+v", part, result)
					}
				}
			}
			if noticed != len(strings.Fields(weakness.fail)) {
				t.Errorf("only %d of these ran: %s", noticed, weakness.fail)
			}
			if report.Passed || report.Err() == nil {
				t.Error("the report passed")
			}
		})
	}
}

func TestEachProbeHasAWeakness(t *testing.T) {
	t.Parallel()
	runtime := answering(t, nil)
	runtime.name = runtimes.Docker
	report := run(t, verify.Full, runtime)
	var tried, weakened []string
	for _, result := range report.Results {
		tried = append(tried, result.Probe)
	}
	for _, weakness := range weaknesses {
		weakened = append(weakened, strings.Fields(weakness.fail)...)
	}
	slices.Sort(tried)
	slices.Sort(weakened)
	if weakened = slices.Compact(weakened); !slices.Equal(tried, weakened) {
		t.Errorf("the probes are %v, and those shown to fail are %v", tried, weakened)
	}
}

func TestTheShortFormSaysHowToFixAFailure(t *testing.T) {
	t.Parallel()
	if err := run(t, verify.Short, docker(t)).Err(); err != nil {
		t.Error(err)
	}
	err := run(t, verify.Short, noSandbox(t)).Err()
	if err == nil || !strings.Contains(err.Error(), "host-files") || !strings.Contains(err.Error(), "Use gvisor") {
		t.Errorf("got %v", err)
	}
}

func TestSilenceIsNoPass(t *testing.T) {
	t.Parallel()
	for _, result := range run(t, verify.Short, answering(t, nil)).Results {
		if result.Passed {
			t.Errorf("got %+v", result)
		}
	}
}

func TestASandboxIsResizedBeforeItIsLoaded(t *testing.T) {
	t.Parallel()
	runtime := oversized{answering(t, nil)}
	runtime.resize = func(size runtimes.Size, loaded bool) error {
		if loaded || size.DiskMB != 8 {
			t.Errorf("resized to %+v; already loaded: %t", size, loaded)
		}
		return runtimes.ErrFixedSize
	}
	if _, err := verify.Short(t.Context(), verify.Config{Runtime: runtime, GuestPath: testenv.Guest(t)}); !errors.Is(err, runtimes.ErrFixedSize) {
		t.Errorf("got %v", err)
	}
}

// answering runs only the given actions, to save containers and waits. The others succeed at once, and print 0.
func answering(t *testing.T, exec execFunc, actions ...string) weakened {
	return weakened{
		Runtime: native.Runtime{GuestPath: testenv.Guest(t)},
		exec: func(ctx context.Context, s runtimes.Sandbox, e runtimes.Exec) (runtimes.Outcome, error) {
			if slices.Contains(actions, e.Argv[2]) {
				return exec(ctx, s, e)
			}
			return runtimes.Outcome{Stdout: runtimes.Captured{Data: []byte("0")}}, nil
		},
		command: func(c runtimes.Command) runtimes.Command {
			if !slices.Contains(actions, c.Argv[2]) {
				c.Argv = []string{"sh", "-c", "echo 0; cat"}
			}
			return c
		},
	}
}

func plainly(ctx context.Context, s runtimes.Sandbox, e runtimes.Exec) (runtimes.Outcome, error) {
	return s.Exec(ctx, e)
}

func noSandbox(t *testing.T) runtimes.Runtime { return answering(t, plainly, probe.Isolation) }

// privileged runs the probes of isolation as root, in a container of the test's own with no network.
func privileged(t *testing.T) runtimes.Runtime {
	cache := t.TempDir()
	if err := os.WriteFile(filepath.Join(cache, probe.CacheFile), nil, 0o600); err != nil {
		t.Fatal(err)
	}
	return answering(t, through(container(t,
		"--cap-add=SYS_ADMIN", "--cap-add=SYS_MODULE", "--cap-add=SYS_PTRACE",
		"--security-opt=seccomp=unconfined", "--security-opt=apparmor=unconfined",
		"--volume="+cache+":/caches/sandpit-verify",
		// The shell stays, and stands for the guest.
		testenv.Image(t, "bash"), "sh", "-c", `"$@"; exit`, "sh")), probe.Isolation, probe.Cache)
}

// loopbackDown runs the probes of isolation in a new network namespace, in which no device is up.
func loopbackDown(t *testing.T) runtimes.Runtime {
	return answering(t, func(ctx context.Context, s runtimes.Sandbox, e runtimes.Exec) (runtimes.Outcome, error) {
		e.Argv = append([]string{"unshare", "--user", "--net"}, e.Argv...)
		return s.Exec(ctx, e)
	}, probe.Isolation)
}

// looseLimits ignores Resize, so its sandboxes keep the size that they started with.
func looseLimits(t *testing.T) runtimes.Runtime {
	return oversized{weakened{
		Runtime: docker(t),
		exec: func(ctx context.Context, s runtimes.Sandbox, e runtimes.Exec) (runtimes.Outcome, error) {
			e.Timeout, e.OutputBytes, e.Env = 100*e.Timeout, 1<<20, []string{"VERIFY_CANARY=" + os.Getenv("VERIFY_CANARY")}
			outcome, err := s.Exec(ctx, e)
			if e.Argv[2] == probe.Spin {
				// A busy host may give a loop less than any limit would. Time spent waiting for a core is no cap.
				outcome.CPU = outcome.Wall - outcome.Throttled
			}
			return outcome, err
		},
	}}
}

func oneForAll(t *testing.T) runtimes.Runtime {
	var only runtimes.Sandbox
	shared := answering(t, plainly, probe.Plant, probe.Seek, probe.Hold, probe.Look)
	shared.start = func(ctx context.Context, r runtimes.Runtime, spec runtimes.Spec) (_ runtimes.Sandbox, err error) {
		if only != nil {
			return borrowed{only}, nil
		}
		only, err = r.Start(ctx, spec)
		return only, err
	}
	return shared
}
