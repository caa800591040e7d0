//go:build linux

package agent

import (
	_ "embed" // For the hooks.
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// hooksDir is on the one file system that the guest can write to and programs cannot.
const hooksDir = "/dev/.sandpit"

var (
	//go:embed hooks/sitecustomize.py
	pythonHook []byte
	//go:embed hooks/hold.cjs
	nodeHook []byte
)

// hook is a file that an interpreter runs before its script, because a variable begins with value.
// It writes a byte to descriptor 4, and reads further variables from descriptor 3 up to its end.
type hook struct {
	file                       string
	source                     []byte
	variable, value, separator string
}

var hooks = map[string]hook{
	"python": {"sitecustomize.py", pythonHook, "PYTHONPATH", hooksDir, ":"},
	"node":   {"hold.cjs", nodeHook, "NODE_OPTIONS", "--require=" + hooksDir + "/hold.cjs", " "},
}

// readAtStart are the beginnings of names that an interpreter, its libraries or the loader read early.
var readAtStart = []string{
	"PYTHON", "_PYTHON", "__PYVENV", "VIRTUAL_ENV", "SETUPTOOLS_", "COVERAGE_", "COV_CORE_", "MIMALLOC_",
	"NODE_", "UV_", "V8_", "ICU_", "OPENSSL_", "SSL_", "FORCE_COLOR", "NO_COLOR",
	"LD_", "GLIBC_", "MALLOC_", "GCONV_", "LC_", "LANG", "LOCPATH", "NLSPATH", "TZ",
}

// interpreter is a process that waits in its hook.
type interpreter struct {
	process *process
	env     []string
	gate    *os.File
	// startCPU is what it used before any job.
	startCPU time.Duration
}

// startAhead leaves a.waiting unset if the interpreter does not reach its hook. Commands then start plainly.
func (a *agent) startAhead() error {
	ahead := a.setup.Ahead
	if ahead == nil || !a.children.confined || searchesWorkspace(ahead.Env, a.storage.workspace.path) {
		return nil
	}
	hook, known := hooks[ahead.Interpreter]
	if !known {
		return fmt.Errorf("%q cannot be started ahead: only python and node can", ahead.Interpreter)
	}
	if err := hook.install(); err != nil {
		return err
	}
	gate, gateEnd, err := a.pipe(true)
	if err != nil {
		return err
	}
	ready, readyEnd, err := a.pipe(false)
	if err != nil {
		return err
	}
	defer func() { _ = ready.Close() }()
	started, err := a.startProcess(ahead.Argv, hook.addTo(ahead.Env), uintptr(gateEnd), uintptr(readyEnd))
	if err := errors.Join(err, unix.Close(gateEnd), unix.Close(readyEnd), ready.SetReadDeadline(time.Now().Add(a.setup.AheadWait))); err != nil {
		return err
	}
	a.waiting = &interpreter{process: started, env: ahead.Env, gate: gate}
	if n, _ := ready.Read(make([]byte, 1)); n == 0 {
		a.dropAhead()
		return nil
	}
	_, a.waiting.startCPU = processStat(started.pid)
	return nil
}

func (h hook) install() error {
	path := filepath.Join(hooksDir, h.file)
	if exists(path) {
		return nil
	}
	return errors.Join(os.MkdirAll(hooksDir, 0o755), os.WriteFile(path, h.source, 0o644))
}

func (h hook) addTo(env []string) []string {
	env = slices.Clone(env)
	for i, entry := range env {
		if original, found := strings.CutPrefix(entry, h.variable+"="); found {
			env[i] = h.variable + "=" + h.value + h.separator + original
			return env
		}
	}
	return append(env, h.variable+"="+h.value)
}

// searchesWorkspace is true if any file of a job could take part in Python's start.
func searchesWorkspace(env []string, workspace string) bool {
	return slices.ContainsFunc(env, func(entry string) bool {
		paths, found := strings.CutPrefix(entry, "PYTHONPATH=")
		return found && slices.ContainsFunc(strings.Split(paths, ":"), func(path string) bool {
			return !filepath.IsAbs(path) || filepath.Clean(path) == workspace
		})
	})
}

// takeAhead gives the waiting interpreter if the command would behave the same in it, and otherwise kills it.
func (a *agent) takeAhead(request wire.Exec) *interpreter {
	waiting := a.waiting
	if waiting == nil {
		return nil
	}
	died, _ := a.children.reap(waiting.process.pid)
	if died != nil || !slices.Equal(request.Argv, a.setup.Ahead.Argv) || !waiting.canTakeOn(request.Env) || waiting.missedFiles(a.storage.workspace.path) {
		a.dropAhead()
		return nil
	}
	a.waiting = nil
	return waiting
}

func (a *agent) dropAhead() {
	a.children.killAll()
	if a.waiting != nil {
		a.waiting.process.close()
		_ = a.waiting.gate.Close()
		a.waiting = nil
	}
}

// canTakeOn allows only added variables, and only as many as fit in the gate's pipe.
func (i *interpreter) canTakeOn(env []string) bool {
	added := i.added(env)
	return len(env)-len(added) == len(i.env) && len(strings.Join(added, " ")) < 4<<10 &&
		!slices.ContainsFunc(added, func(entry string) bool {
			return slices.ContainsFunc(readAtStart, func(prefix string) bool { return strings.HasPrefix(entry, prefix) })
		})
}

func (i *interpreter) added(env []string) []string {
	return slices.DeleteFunc(slices.Clone(env), func(entry string) bool { return slices.Contains(i.env, entry) })
}

// missedFiles is true if a place that the environment names, such as a folder of installed packages,
// has come with the job. The interpreter looked when it was not there.
func (i *interpreter) missedFiles(workspace string) bool {
	for _, entry := range i.env {
		for _, word := range strings.FieldsFunc(entry, func(r rune) bool { return r == '=' || r == ':' || r == ' ' }) {
			if strings.HasPrefix(word, workspace+"/") && exists(word) {
				return true
			}
		}
	}
	return false
}

// release lets the interpreter go on to its script.
func (i *interpreter) release(env []string) (*process, error) {
	var err error
	if added := i.added(env); len(added) > 0 {
		_, err = i.gate.WriteString(strings.Join(added, "\x00") + "\x00")
	}
	return i.process, errors.Join(err, i.gate.Close())
}
