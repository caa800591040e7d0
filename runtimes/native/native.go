// Package native runs commands as plain child processes, as a baseline for benchmarks. It is no
// sandbox: a program has the worker's user, files and network, and only time and output are limited.
//
// The limit on CPU time holds too, but misses processes that nobody waited for. The workspace is a temporary folder: /workspace, /caches
// and /tmp/home are rewritten in arguments and variables, but not inside files.
package native

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest"
	"github.com/sandpit-run/sandpit/runtimes/guest/client"
	"github.com/sandpit-run/sandpit/runtimes/guest/tree"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// Runtime is a runtimes.Runtime. It ignores a spec's image and size, and starts nothing ahead.
type Runtime struct {
	// GuestPath is the sandpit-guest binary.
	GuestPath string
}

// Name is runtimes.Native.
func (Runtime) Name() string { return runtimes.Native }

// Check describes this machine.
func (r Runtime) Check(context.Context) (runtimes.Host, error) {
	if err := guest.CheckBinary(r.GuestPath); err != nil {
		return runtimes.Host{}, err
	}
	return runtimes.LocalHost()
}

// Start starts a guest in a new temporary folder.
func (r Runtime) Start(ctx context.Context, spec runtimes.Spec) (runtimes.Sandbox, error) {
	if spec.Storage.Layered() {
		return nil, fmt.Errorf("%w: the native runtime has no layers and no disks", runtimes.ErrNoStorage)
	}
	if spec.Live {
		return nil, errors.New("the native runtime has no live sandboxes")
	}
	root, err := os.MkdirTemp("", "sandpit-native-")
	if err != nil {
		return nil, err
	}
	s := &sandbox{root: root}
	if err := s.boot(ctx, r.GuestPath, spec); err != nil {
		return nil, errors.Join(err, tree.RemoveAll(root))
	}
	return s, nil
}

func (s *sandbox) boot(ctx context.Context, guestPath string, spec runtimes.Spec) (err error) {
	if s.root, err = filepath.EvalSymlinks(s.root); err != nil {
		return err
	}
	if err := s.furnish(ctx, spec); err != nil {
		return err
	}
	stream, theirs, err := guest.SocketPair()
	if err != nil {
		return err
	}
	file, err := theirs.File()
	if err == nil {
		// The guest is not killed with ctx: it ends with the stream, once it has killed its children.
		s.process = exec.CommandContext(context.WithoutCancel(ctx), guestPath, wire.ServeArg)
		s.process.Stdin, s.process.Stdout, s.process.Env = file, file, []string{}
		s.process.SysProcAttr = &syscall.SysProcAttr{Setsid: true} // Or Ctrl-C would kill it before that.
		err = errors.Join(s.process.Start(), file.Close())
	}
	if err := errors.Join(err, theirs.Close()); err != nil {
		return errors.Join(fmt.Errorf("start the guest: %w", err), stream.Close())
	}
	s.exited = make(chan struct{})
	go func() {
		defer close(s.exited)
		_ = s.process.Wait() // The stream tells of a failure.
	}()
	s.Client, err = client.Connect(ctx, stream, client.Config{
		Kernel: wire.Unconfined, Spec: spec, Root: s.root, ImageEnv: []string{"TMPDIR=" + s.root + "/tmp"},
	})
	if err != nil {
		return errors.Join(err, s.awaitExit(ctx))
	}
	return nil
}

func (s *sandbox) furnish(ctx context.Context, spec runtimes.Spec) error {
	for _, shared := range spec.Mounts {
		if filepath.Clean(shared.Source) != filepath.Clean(shared.Target) {
			return fmt.Errorf("the native runtime cannot show %s at another path, %s", shared.Source, shared.Target)
		}
	}
	if err := errors.Join(
		os.Mkdir(s.root+runtimes.WorkspaceDir, 0o755), os.Mkdir(s.root+"/tmp", 0o755),
		os.WriteFile(s.root+nodeHookPath, []byte(nodeHook), 0o600),
	); err != nil {
		return err
	}
	for _, cache := range spec.Caches {
		if err := unpackCache(ctx, filepath.Join(s.root, runtimes.CachesDir, cache.Name), cache); err != nil {
			return fmt.Errorf("unpack the cache %s: %w", cache.Name, err)
		}
	}
	return nil
}

// unpackCache gives each sandbox a copy of its own, since nothing could keep a shared one unchanged.
func unpackCache(ctx context.Context, dir string, cache runtimes.Cache) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	content, err := cache.Open(ctx)
	if err == nil {
		err = errors.Join(tree.Writer{Root: root, Owner: tree.KeepOwner}.Unpack(content), content.Close())
	}
	return errors.Join(err, root.Close())
}
