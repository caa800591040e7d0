package e2e

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
)

// Frugal are settings that spare a test what it does not ask for: checking gVisor, and warming sandboxes.
// Its own settings override them; an empty value gives the product's default back.
var Frugal = []string{"SANDPIT_RUNTIMES=docker", "SANDPIT_WARM=none"}

// Dev is a running `sandpit dev`.
type Dev struct {
	*Call
	// Dir is its data directory.
	Dir string
	// Env is the file env that it wrote: SANDPIT_NATS_URL, SANDPIT_DATABASE_URL, SANDPIT_URL, SANDPIT_TOKEN and SANDPIT_DEPLOYMENT.
	Env map[string]string

	shell *Shell
}

// StartDev returns once a new `sandpit dev` is ready. It has Frugal and then env as its settings,
// and is stopped and removed when the test ends.
func StartDev(t testing.TB, env ...string) *Dev {
	t.Helper()
	testenv.Image(t, "bash")
	d := &Dev{Dir: t.TempDir()}
	d.shell = NewShell(t, slices.Concat(Frugal, []string{"SANDPIT_DEPLOYMENT=" + testenv.Deployment(t)}, env)...)
	d.Start()
	return d
}

// Start starts it again after Stop, on the same data and with more flags.
func (d *Dev) Start(flags ...string) {
	t := d.shell.t
	t.Helper()
	// One that was killed has left its file.
	must.Succeed(t, os.RemoveAll(filepath.Join(d.Dir, "env")))
	call := d.shell.Start(nil, append([]string{"dev", "--dir", d.Dir, "--listen", "127.0.0.1:0"}, flags...)...)
	t.Cleanup(func() {
		call.Signal(syscall.SIGTERM)
		select {
		case <-call.exited:
		case <-time.After(testenv.Patience):
		}
		if log := call.Log(); t.Failed() {
			t.Logf("the end of the log of sandpit dev:\n%s", log[max(0, len(log)-6000):])
		}
	})
	var text []byte
	call.await(t, "it writes the file env", func() bool {
		text, _ = os.ReadFile(filepath.Join(d.Dir, "env"))
		return text != nil
	})
	d.Call, d.Env = call, map[string]string{}
	for _, line := range strings.Fields(string(text)) {
		name, value, _ := strings.Cut(line, "=")
		d.Env[name] = value
	}
}

// Stop drains it, and fails the test unless it then exits with 0.
func (d *Dev) Stop() {
	d.t.Helper()
	d.Signal(syscall.SIGTERM)
	d.Wait().Want(0)
}

// Shell gives a shell that has the variables of the file env.
func (d *Dev) Shell(t testing.TB) *Shell {
	shell := NewShell(t)
	for name, value := range d.Env {
		shell.Env = append(shell.Env, name+"="+value)
	}
	return shell
}
