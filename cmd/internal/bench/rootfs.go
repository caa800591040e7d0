package bench

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/worker/plan"
)

// Images gives the files of images to the baselines that run without Docker.
type Images interface {
	Image(ctx context.Context, ref string) (digest string, env []string, err error)
	ExportImage(ctx context.Context, digest string, rootfsTar io.Writer) error
}

// unpack puts the workload's image in a folder, once, and gives the image's environment.
func (s *stack) unpack(ctx context.Context, work workload) (root string, env []string, err error) {
	if os.Geteuid() != 0 {
		return "", nil, errors.New("running an image without Docker needs root")
	}
	made, err := s.plan(work(0))
	if err != nil {
		return "", nil, err
	}
	digest, env, err := s.Images.Image(ctx, made.Image)
	if err != nil {
		return "", nil, err
	}
	root = filepath.Join(s.dir, "images", filepath.Base(digest))
	if _, err := os.Stat(root); err == nil {
		return root, env, nil
	}
	partial := root + ".partial"
	if err := os.MkdirAll(filepath.Join(partial, runtimes.WorkspaceDir), 0o755); err != nil {
		return "", nil, err
	}
	tar := exec.CommandContext(ctx, "tar", "-x", "-C", partial)
	input, err := tar.StdinPipe()
	if err = cmp.Or(err, tar.Start()); err != nil {
		return "", nil, err
	}
	if err := errors.Join(s.Images.ExportImage(ctx, digest, input), input.Close(), tar.Wait()); err != nil {
		return "", nil, fmt.Errorf("unpack %s: %w", made.Image, err)
	}
	// Otherwise the writing would go on while the baseline is measured.
	syscall.Sync()
	return root, env, os.Rename(partial, root)
}

// fromImage runs the image's own tools as plain processes, for a host that lacks them. It changes only their root folder.
func (s *stack) fromImage(ctx context.Context, work workload) (trial, error) {
	root, env, err := s.unpack(ctx, work)
	if err != nil {
		return nil, err
	}
	return s.inFolder(filepath.Join(root, runtimes.WorkspaceDir), work, func(ctx context.Context, _ plan.Plan, step plan.Step, dir string) (*exec.Cmd, error) {
		for _, folder := range filepath.SplitList(systemPath) {
			program := filepath.Join(folder, step.Argv[0])
			if _, err := os.Lstat(filepath.Join(root, program)); err == nil {
				command := exec.CommandContext(ctx, program, step.Argv[1:]...)
				command.Dir, command.Env = filepath.Join(runtimes.WorkspaceDir, filepath.Base(dir)), slices.Concat(env, step.Env)
				command.SysProcAttr = &syscall.SysProcAttr{Chroot: root}
				return command, nil
			}
		}
		return nil, fmt.Errorf("the image has no %s", step.Argv[0])
	}), nil
}

// runscCommand gives the program and the flags that cells use.
func (s *stack) runscCommand(ctx context.Context) (program string, flags []string, err error) {
	described, err := output(s.docker(ctx, "info", "--format", "{{json .Runtimes}}"))
	if err != nil {
		return "", nil, err
	}
	var registered map[string]struct {
		Path        string
		RuntimeArgs []string
	}
	if err := json.Unmarshal([]byte(described), &registered); err != nil {
		return "", nil, err
	}
	program, flags = s.Docker.Runsc, registered["runsc"].RuntimeArgs
	if s.Docker.RunscOnlyFound {
		program = cmp.Or(registered["runsc"].Path, program)
	}
	if s.Docker.RunscPlatform != "" {
		flags = append(flags, "--platform="+s.Docker.RunscPlatform)
	}
	return cmp.Or(program, "runsc"), flags, nil
}

// runscRun starts a new gVisor kernel for each step, with no Docker and no cgroup. That is the least that a fresh one can cost.
func (s *stack) runscRun(ctx context.Context, work workload) (launch launcher, stop func(), err error) {
	if len(s.Jobs) > 0 {
		return nil, nil, errors.New("it runs only the benchmark's own programs")
	}
	program, flags, err := s.runscCommand(ctx)
	if err != nil {
		return nil, nil, err
	}
	root, env, err := s.unpack(ctx, work)
	if err != nil {
		return nil, nil, err
	}
	state := filepath.Join(s.dir, "runsc")
	flags = append(flags, "--root="+state, "--network=none", "--ignore-cgroups", "run", "--bundle")
	// Some releases keep a network namespace mounted among their state.
	stop = func() { _ = syscall.Unmount(filepath.Join(state, "null-netns"), syscall.MNT_DETACH) }
	return func(ctx context.Context, _ plan.Plan, step plan.Step, dir string) (*exec.Cmd, error) {
		type object = map[string]any
		config, err := json.Marshal(object{
			"ociVersion": "1.0.0", "root": object{"path": root, "readonly": true},
			"process": object{"args": step.Argv, "env": slices.Concat([]string{"PATH=" + systemPath}, env, step.Env), "cwd": runtimes.WorkspaceDir},
			"mounts":  []object{{"destination": runtimes.WorkspaceDir, "type": "bind", "source": dir}, {"destination": "/tmp", "type": "tmpfs", "source": "tmpfs"}},
			"linux":   object{"namespaces": []object{{"type": "pid"}, {"type": "network"}, {"type": "ipc"}, {"type": "uts"}, {"type": "mount"}}},
		})
		// The command is not cancelled with ctx, as a killed runsc would leave its kernel behind.
		command := exec.CommandContext(context.WithoutCancel(ctx), program, slices.Concat(flags, []string{dir, "bench-" + filepath.Base(dir)})...)
		return command, cmp.Or(err, os.WriteFile(filepath.Join(dir, "config.json"), config, 0o600))
	}, stop, nil
}
