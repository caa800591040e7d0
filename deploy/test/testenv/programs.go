package testenv

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/sandpit-run/sandpit"

// prebuilt names a directory that already holds the programs, built with the tag faults. `make test` sets it, so that
// they are linked once and not once for each package.
const prebuilt = "TESTENV_PROGRAMS"

var (
	guest      = once(func() (string, error) { return build("sandpit-guest", module+"/cmd/sandpit-guest") })
	sandpit    = once(func() (string, error) { return build("sandpit", module+"/cmd/sandpit") })
	natsServer = once(func() (string, error) { return build("nats-server", "github.com/nats-io/nats-server/v2") })
)

// Guest gives the path of a static sandpit-guest, built from this tree.
func Guest(t testing.TB) (path string) {
	t.Helper()
	return guest(t)
}

// Sandpit gives the path of sandpit, built from this tree with the tag faults. The guest lies beside it.
func Sandpit(t testing.TB) (path string) {
	t.Helper()
	guest(t)
	return sandpit(t)
}

// NATSServer gives the path of nats-server, in the version that is embedded, for tests that must kill one.
func NATSServer(t testing.TB) (path string) {
	t.Helper()
	return natsServer(t)
}

// Root gives the top of the checkout.
func Root(t testing.TB) (dir string) {
	t.Helper()
	goMod, err := exec.Command("go", "env", "GOMOD").Output()
	if err != nil {
		t.Fatalf("testenv: find go.mod: %v", err)
	}
	return filepath.Dir(string(goMod))
}

// Environ is the environment for a program: ours without Sandpit's settings, which could name real servers, and then env.
func Environ(env ...string) []string {
	return append(slices.DeleteFunc(os.Environ(), func(entry string) bool { return strings.HasPrefix(entry, "SANDPIT_") }), env...)
}

func build(program, pkg string) (string, error) {
	if dir := os.Getenv(prebuilt); dir != "" {
		return exec.LookPath(filepath.Join(dir, program))
	}
	path := filepath.Join(shared.dir, "bin", program)
	cmd := exec.Command("go", "build", "-tags=faults", "-trimpath", "-buildvcs=false", "-ldflags=-s", "-o", path, pkg)
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
	if output, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("build %s: %w\n%s", program, err, output)
	}
	return path, nil
}
