package monitor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"

	"github.com/sandpit-run/sandpit/runtimes/microvm/internal/jail"
	"github.com/sandpit-run/sandpit/runtimes/microvm/vminit"
)

// The sockets' names in the jail.
const (
	apiSocket   = "api.sock"
	vsockSocket = "vsock.sock"
)

// Firecracker is Firecracker under its jailer. The stream is a vsock connection that init makes to
// the host, so nothing listens inside the machine, and after that one connection nothing outside.
type Firecracker struct {
	// Program must be no symbolic link, because the jailer names the jail after the real file.
	Program, Jailer string
}

// Drivers is part of Monitor.
func (Firecracker) Drivers() []string { return driversWith("vmw_vsock_virtio_transport") }

// Launch is part of Monitor.
func (f Firecracker) Launch(ctx context.Context, machine Machine) (*jail.Process, net.Conn, error) {
	root, err := f.makeJail(machine)
	if err != nil {
		return nil, nil, fmt.Errorf("make Firecracker's jail: %w", err)
	}
	defer func() { _ = root.Close() }()
	// A socket's path may have 107 bytes, and the jail's alone can be longer.
	shortRoot := fmt.Sprintf("/proc/self/fd/%d/", root.Fd())

	address := fmt.Sprint(shortRoot, vsockSocket, "_", vminit.VsockPort)
	listener, err := net.Listen("unix", address)
	if err != nil {
		return nil, nil, fmt.Errorf("listen for the machine: %w", err)
	}
	defer func() { _ = listener.Close() }()
	if err := os.Lchown(address, machine.UID, machine.UID); err != nil {
		return nil, nil, err
	}
	process, err := jail.Start(jail.Command{Argv: f.argv(machine), Cgroup: machine.Cgroup})
	if err != nil {
		return nil, nil, err
	}
	stream, err := boot(ctx, process, machine, shortRoot+apiSocket, listener)
	if err != nil {
		return nil, nil, process.Abort(err)
	}
	return process, stream, nil
}

// makeJail moves the machine's files to where the jailer will take its root.
func (f Firecracker) makeJail(machine Machine) (*os.File, error) {
	root := filepath.Join(machine.Dir, filepath.Base(f.Program), machine.ID, "root")
	if err := errors.Join(os.MkdirAll(filepath.Dir(root), 0o700), os.Rename(machine.FilesDir(), root)); err != nil {
		return nil, err
	}
	return os.Open(root)
}

// argv asks for no cgroup or namespace: the jailer starts in those that every monitor gets.
func (f Firecracker) argv(machine Machine) []string {
	uid := strconv.Itoa(machine.UID)
	return []string{
		f.Jailer, "--id", machine.ID, "--exec-file", f.Program, "--uid", uid, "--gid", uid, "--chroot-base-dir", machine.Dir,
		"--resource-limit", "fsize=1048576", "--resource-limit", "no-file=1024",
		"--", "--api-sock", "/" + apiSocket, "--level", "Error",
	}
}

func boot(ctx context.Context, process *jail.Process, machine Machine, apiPath string, listener net.Listener) (net.Conn, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		select {
		case <-process.Done():
			cancel(jail.ErrEnded)
		case <-ctx.Done():
		}
	}()
	if err := send(ctx, apiPath, requestsFor(machine)); err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
	stream, err := listener.Accept()
	if err != nil {
		if ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		return nil, fmt.Errorf("wait for the machine to connect: %w", err)
	}
	return stream, nil
}
