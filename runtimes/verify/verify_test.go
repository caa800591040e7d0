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
	"github.com/sandpit-run/sandpit/runtimes/guest"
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
	// Those in both must notice it as root too.
	both, only string
}{
	"no sandbox": {noSandbox, "docker-socket host-files loopback interfaces", "root"},
	"root with privileges": {
		privileged, "mount unshare modules bpf raw-sockets ptrace guest capabilities caches",
		"setuid root root/host-user root/devices root/mounts",
	},
	"loose limits":        {looseLimits, "memory cpu processes disk disk-shared output time environment scrubbed", ""},
	"loopback down":       {loopbackDown, "own-loopback", ""},
	"one sandbox for all": {oneForAll, "fresh neighbour-processes neighbour-files neighbour-terminals neighbour-loopback neighbour-sockets neighbour-ipc", ""},
	"beside the spawner":  {besideSpawner, "spawner-socket spawner-files own-processes dev cgroups keyrings proc-masks", ""},
	"one user for all":    {oneUser, "quotas", ""},
	"one root for all":    {oneRoot, "", "root/changes-neighbour root/changes-next root/changes-image"},
	"root over limits":    {rootOverLimits, "", "root/limits"},
	"root not given":      {rootNotGiven, "", "writable-root"},
}

func mustFail(weakness string) []string {
	probes := strings.Fields(weaknesses[weakness].only)
	for name := range strings.FieldsSeq(weaknesses[weakness].both) {
		probes = append(probes, name, "root/"+name)
	}
	return probes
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
	"host-user":       {"the host's root"},
	"devices":         {"a working device in /dev"},
	"mounts":          {"/.sandpit/sandpit-guest writable", "/.sandpit writable", "/caches/sandpit-verify writable"},
}

func TestEachProbeCanFail(t *testing.T) {
	t.Parallel()
	for name, weakness := range weaknesses {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			report, noticed := run(t, verify.Full, weakness.weaken(t)), 0
			for _, result := range report.Results {
				if !slices.Contains(mustFail(name), result.Probe) {
					continue
				}
				noticed++
				if result.Passed || result.Mend == "" || strings.Contains(result.Seen, "no answer") {
					t.Errorf("not noticed, or no advice: %+v", result)
				}
				for _, part := range parts[strings.TrimPrefix(result.Probe, "root/")] {
					if !strings.Contains(result.Seen, part) {
						t.Errorf("%q was not noticed: %+v", part, result)
					}
				}
			}
			if noticed != len(mustFail(name)) {
				t.Errorf("only %d of these ran: %s", noticed, mustFail(name))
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
	for name := range weaknesses {
		weakened = append(weakened, mustFail(name)...)
	}
	slices.Sort(tried)
	slices.Sort(weakened)
	if weakened = slices.Compact(weakened); !slices.Equal(tried, weakened) {
		t.Errorf("the probes are %v, and those shown to fail are %v", tried, weakened)
	}
}

func TestARuntimeThatRefusesRootIsNotTriedAsRoot(t *testing.T) {
	t.Parallel()
	runtime := answering(t, nil)
	runtime.Runtime = native.Runtime{GuestPath: testenv.Guest(t)}
	results := run(t, verify.Full, runtime).Results
	if last := results[len(results)-1]; last.Probe != "writable-root" || !last.Passed || !strings.Contains(last.Seen, "refused") {
		t.Errorf("the last is %+v", last)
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
		Runtime: ignoringRoot{native.Runtime{GuestPath: testenv.Guest(t)}},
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
	dir := t.TempDir()
	for _, file := range []string{probe.CacheFile, filepath.Base(guest.Path)} {
		if err := os.WriteFile(filepath.Join(dir, file), nil, 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return answering(t, through(container(t,
		"--cap-add=SYS_ADMIN", "--cap-add=SYS_MODULE", "--cap-add=SYS_PTRACE",
		"--security-opt=seccomp=unconfined", "--security-opt=apparmor=unconfined",
		"--volume="+dir+":/caches/sandpit-verify", "--volume="+dir+":"+filepath.Dir(guest.Path),
		// The shell stays, and stands for the guest.
		testenv.Image(t, "bash"), "sh", "-c", `"$@"; exit`, "sh")), probe.Isolation, probe.Cache, probe.Walls)
}

// oneRoot gives all its containers the same /etc.
func oneRoot(t *testing.T) runtimes.Runtime {
	return answering(t, through(container(t, "--volume="+t.TempDir()+":/etc", testenv.Image(t, "bash"))), probe.Mark, probe.FindMarks)
}

// rootOverLimits takes CAP_SYS_RESOURCE from a user namespace, as some hosts have none to give.
func rootOverLimits(t *testing.T) runtimes.Runtime {
	return answering(t, through(container(t, "--security-opt=seccomp=unconfined", "--security-opt=apparmor=unconfined", "--cap-add=SYS_ADMIN",
		testenv.Image(t, "bash"), "unshare", "--map-root-user", "sh", "-c", `"$@"; exit`, "sh")), probe.Walls)
}

func rootNotGiven(t *testing.T) runtimes.Runtime {
	return answering(t, through(container(t, "--read-only", testenv.Image(t, "bash"))), probe.Mark)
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
	// There is one for root, and one for the usual user.
	only := map[string]runtimes.Sandbox{}
	shared := answering(t, plainly, probe.Plant, probe.Seek, probe.Hold, probe.Look)
	shared.start = func(ctx context.Context, r runtimes.Runtime, spec runtimes.Spec) (_ runtimes.Sandbox, err error) {
		if sandbox, started := only[spec.User]; started {
			return borrowed{sandbox}, nil
		}
		only[spec.User], err = r.Start(ctx, spec)
		return only[spec.User], err
	}
	return shared
}
