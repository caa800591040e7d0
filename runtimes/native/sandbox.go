package native

import (
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/client"
	"github.com/sandpit-run/sandpit/runtimes/guest/tree"
)

// sandboxPath finds a sandbox's own folders where a path begins, as in -I/caches/x or PATH=/bin:/workspace/bin.
var sandboxPath = regexp.MustCompile(`((?:^|[\s=:,'"(<>]|://)(?:-\w)?)(` +
	runtimes.WorkspaceDir + `|` + runtimes.CachesDir + `|` + runtimes.HomeDir + `)\b`)

// The host's Node loads nodeHook, as it would otherwise drop at process.exit what a pipe has not yet taken.
const (
	nodeHookPath = "/blocking.cjs"
	nodeHook     = "for (const stream of [process.stdout, process.stderr]) stream._handle?.setBlocking?.(true);\n"
)

type sandbox struct {
	*client.Client
	root    string
	process *exec.Cmd
	exited  chan struct{}
}

func (s *sandbox) ID() string { return filepath.Base(s.root) }

// ImageDigest is empty: programs use the host's own files.
func (s *sandbox) ImageDigest() string { return "" }

// SetDeadline has nothing to tell: no janitor watches processes, and the guest ends with its worker.
func (s *sandbox) SetDeadline(time.Time) {}

func (s *sandbox) Exec(ctx context.Context, exec runtimes.Exec) (runtimes.Outcome, error) {
	return s.Client.Exec(ctx, s.adapt(exec))
}

func (s *sandbox) Start(ctx context.Context, command runtimes.Command) (runtimes.Process, error) {
	command.Exec = s.adapt(command.Exec)
	return s.Client.Start(ctx, command)
}

// adapt points the sandbox's usual paths, in arguments and variables, into the temporary folder.
func (s *sandbox) adapt(exec runtimes.Exec) runtimes.Exec {
	exec.Argv, exec.Env = s.relocate(exec.Argv), s.relocate(exec.Env)
	for i, entry := range exec.Env {
		if options, found := strings.CutPrefix(entry, "NODE_OPTIONS="); found {
			exec.Env[i] = fmt.Sprintf("NODE_OPTIONS=--require=%q %s", s.root+nodeHookPath, options)
		}
	}
	return exec
}

func (s *sandbox) relocate(texts []string) []string {
	moved := make([]string, len(texts))
	for i, text := range texts {
		moved[i] = sandboxPath.ReplaceAllString(text, "${1}"+strings.ReplaceAll(s.root, "$", "$$")+"${2}")
	}
	return moved
}

func (s *sandbox) Destroy(ctx context.Context) error {
	s.Close()
	if err := s.awaitExit(ctx); err != nil {
		return err
	}
	return tree.RemoveAll(s.root)
}

// awaitExit kills a guest that does not end by itself, as one that a program has stopped.
func (s *sandbox) awaitExit(ctx context.Context) error {
	const exitGrace = 10 * time.Second
	kill := time.AfterFunc(exitGrace, func() { _ = s.process.Process.Kill() })
	defer kill.Stop()
	select {
	case <-s.exited:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
