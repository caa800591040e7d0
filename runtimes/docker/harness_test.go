package docker_test

import (
	"context"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/docker"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const patient = 3 * time.Minute

var small = runtimes.Size{MemoryMB: 128, CPUs: 1, Pids: 32, DiskMB: 16, CarryMB: 1}

// newEngine makes no deployment and builds no image, so it also suits a daemon that is not the machine's.
func newEngine(t *testing.T, config docker.Config) *docker.Engine {
	config.GuestPath, config.LongestJob = testenv.Guest(t), time.Hour
	engine, err := docker.New(config)
	must.Succeed(t, err)
	t.Cleanup(func() { _ = engine.Close() })
	return engine
}

func specFor(t *testing.T, language string) runtimes.Spec {
	return runtimes.Spec{Image: testenv.Image(t, language), Size: small}
}

func start(t *testing.T, runtime runtimes.Runtime, spec runtimes.Spec) runtimes.Sandbox {
	t.Helper()
	sandbox, err := runtime.Start(t.Context(), spec)
	must.Succeed(t, err)
	t.Cleanup(func() { must.Succeed(t, sandbox.Destroy(context.WithoutCancel(t.Context()))) })
	return sandbox
}

// onBoth runs a test under runc and under gVisor.
func onBoth(t *testing.T, test func(t *testing.T, runtime runtimes.Runtime)) {
	t.Parallel()
	engine := testenv.Engine(t)
	for _, name := range []string{runtimes.Docker, runtimes.GVisor} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, engine.Runtime(name))
		})
	}
}

// inCellsAndContainers runs a test with the settings of an engine of each kind.
func inCellsAndContainers(t *testing.T, test func(t *testing.T, config docker.Config)) {
	t.Parallel()
	for name, noCells := range map[string]bool{"cells": false, "containers": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, docker.Config{Deployment: testenv.Deployment(t), NoCells: noCells})
		})
	}
}

// containerOf gives a sandbox's own container, or its spawner's.
func containerOf(sandbox runtimes.Sandbox) string {
	container, _, _ := strings.Cut(sandbox.ID(), "/")
	return container
}

func command(argv ...string) runtimes.Exec {
	return runtimes.Exec{Argv: argv, Timeout: patient, OutputBytes: 1 << 20}
}

func run(t *testing.T, sandbox runtimes.Sandbox, exec runtimes.Exec) runtimes.Outcome {
	t.Helper()
	outcome, err := sandbox.Exec(t.Context(), exec)
	must.Succeed(t, err)
	return outcome
}

// wantOutput runs a shell script that must succeed.
func wantOutput(t *testing.T, sandbox runtimes.Sandbox, script, want string) {
	t.Helper()
	got := run(t, sandbox, command("sh", "-c", script))
	if got.ExitCode != 0 || got.Signal != "" || string(got.Stdout.Data) != want {
		t.Errorf("%s\nended with %d %s %s, stdout %q, stderr %q\nwant %q", script, got.ExitCode, got.Signal, got.Limit, got.Stdout.Data, got.Stderr.Data, want)
	}
}

func dockerCLI(t *testing.T, args ...string) string {
	t.Helper()
	output, err := exec.CommandContext(context.WithoutCancel(t.Context()), "docker", args...).CombinedOutput()
	if err != nil {
		t.Fatalf("docker %s: %v: %s", args, err, output)
	}
	return strings.TrimSpace(string(output))
}
