//go:build linux

package agent

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// readAtStart are the beginnings of names that an interpreter, its libraries or the loader read early.
var readAtStart = []string{
	"PYTHON", "_PYTHON", "__PYVENV", "VIRTUAL_ENV", "SETUPTOOLS_", "COVERAGE_", "COV_CORE_", "MIMALLOC_",
	"NODE_", "UV_", "V8_", "ICU_", "OPENSSL_", "SSL_", "FORCE_COLOR", "NO_COLOR",
	"LD_", "GLIBC_", "MALLOC_", "GCONV_", "LC_", "LANG", "LOCPATH", "NLSPATH", "TZ",
}

// readAtImport are those that preloaded modules and their libraries read.
var readAtImport = []string{"NPY_", "NUMPY_", "NUMEXPR_", "PANDAS_", "OPENBLAS_", "GOTO", "OMP_", "GOMP_", "MKL_", "BLIS_", "ARROW_", "PYTZ_"}

// interpreter is a process that waits in its hook.
type interpreter struct {
	process *process
	pid     int
	// preloaded are the top-level modules that a plain start would not have imported yet.
	preloaded []string
	env       []string
	hook      hook
	// gate is the pipe that the hook reads up to its end.
	gate *os.File
	// startCPU is what it used before any job.
	startCPU time.Duration
}

func (a *agent) startsAhead() bool {
	ahead, workspace := a.setup.Ahead, a.storage.workspace.path
	if ahead == nil || !a.children.confined || searchesWorkspace(ahead.Env, workspace) {
		return false
	}
	// A workspace's layers are there already, and the job may yet change or remove what the start would read.
	return !a.setup.Layered || !(&interpreter{env: ahead.Env, hook: hooks[ahead.Interpreter]}).missedFiles(workspace)
}

// startAhead leaves a.ahead unset if the interpreter does not reach its hook. Commands then start plainly.
func (a *agent) startAhead() error {
	if !a.startsAhead() {
		return nil
	}
	server := a.forkServer
	if server == nil || server.shared {
		a.aheadMemoryMB = a.setup.Size.MemoryMB
	}
	pid, err := a.launchAhead()
	if server != nil && server.shared {
		server.releaseGroup()
		a.forkServer = nil // It forks once for a sandbox.
	}
	switch {
	case err != nil:
		return err
	case pid == 0 && server != nil:
		if err := errors.Join(a.stopForkServer(server), a.dropAhead()); err != nil {
			return err
		}
		return a.startAhead()
	case pid == 0:
		return a.dropAhead()
	case server != nil:
		return a.adoptForked(server, pid)
	}
	a.ahead.startCPU = processStat(pid).cpu
	return nil
}

// launchAhead sets a.ahead, and gives the id that the hook reports, or 0.
func (a *agent) launchAhead() (pid int, err error) {
	ahead := a.setup.Ahead
	hook, known := hooks[ahead.Interpreter]
	if !known {
		return 0, fmt.Errorf("%q cannot be started ahead: only python and node can", ahead.Interpreter)
	}
	if err := InstallHooks(); err != nil {
		return 0, err
	}
	gate, gateEnd, err := a.pipe(a.children.user, true)
	if err != nil {
		return 0, err
	}
	ready, readyEnd, err := a.pipe(a.children.user, false)
	if err != nil {
		return 0, err
	}
	defer func() { _ = ready.Close() }()
	started, err := a.openStreams(a.children.user, false)
	if err != nil {
		return 0, err
	}
	if a.forkServer != nil {
		a.forkServer.fork(started, gateEnd, readyEnd)
	} else {
		err = a.start(started, program{user: a.children.user, argv: ahead.Argv, env: hook.addTo(ahead.Env), dir: a.storage.workspace.path, files: []int{gateEnd, readyEnd}})
	}
	closeAll([]int{gateEnd, readyEnd})
	if err := errors.Join(err, ready.SetReadDeadline(time.Now().Add(a.setup.AheadWait))); err != nil {
		return 0, err
	}
	a.ahead = &interpreter{process: started, env: ahead.Env, hook: hook, gate: gate}
	if report, err := io.ReadAll(ready); err == nil {
		id, modules, _ := strings.Cut(string(report), " ")
		a.ahead.pid, _ = strconv.Atoi(id)
		a.ahead.preloaded = strings.Fields(modules)
	}
	return a.ahead.pid, nil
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
func (a *agent) takeAhead(request wire.Start, dir string) (*interpreter, error) {
	if !request.Step {
		return nil, nil
	}
	a.exclusive.Lock()
	defer a.exclusive.Unlock()
	waiting := a.ahead
	if waiting == nil {
		return nil, nil
	}
	a.children.reap()
	if waiting.process.first.hasEnded() || dir != a.storage.workspace.path || !slices.Equal(request.Argv, a.setup.Ahead.Argv) ||
		!waiting.canTakeOn(request.Env) || waiting.missedFiles(dir) {
		return nil, a.dropAhead()
	}
	a.ahead = nil
	return waiting, nil
}

func (a *agent) dropAhead() error {
	waiting := a.ahead
	if waiting == nil {
		return nil
	}
	a.ahead = nil
	// Killed first, as the gate's end would let it go on to the script.
	err := a.children.kill(everyTree)
	a.children.forget(waiting.process.first)
	waiting.process.close()
	return errors.Join(err, waiting.gate.Close())
}

// canTakeOn allows only added variables, and only as many as fit in the gate's pipe.
func (i *interpreter) canTakeOn(env []string) bool {
	added := i.added(env)
	return len(env)-len(added) == len(i.env) && len(strings.Join(added, " ")) < 4<<10 &&
		!slices.ContainsFunc(added, func(entry string) bool {
			named := func(prefix string) bool { return strings.HasPrefix(entry, prefix) }
			return slices.ContainsFunc(readAtStart, named) || (len(i.preloaded) > 0 && slices.ContainsFunc(readAtImport, named))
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
	if len(i.preloaded) > 0 {
		// The job's own module of the same name must win.
		entries, err := os.ReadDir(workspace)
		if err != nil || slices.ContainsFunc(entries, func(entry os.DirEntry) bool {
			module, _, _ := strings.Cut(entry.Name(), ".")
			return slices.Contains(i.preloaded, module)
		}) {
			return true
		}
	}
	return slices.ContainsFunc(i.hook.looksFor, func(name string) bool { return exists(filepath.Join(workspace, name)) })
}

// release lets the interpreter go on to its script.
func (i *interpreter) release(env []string) error {
	var err error
	if added := i.added(env); len(added) > 0 {
		_, err = i.gate.WriteString(strings.Join(added, "\x00") + "\x00")
	}
	return errors.Join(err, i.gate.Close())
}
