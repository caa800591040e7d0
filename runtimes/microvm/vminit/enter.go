package vminit

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// IsInit reports whether this process was started as a machine's init.
func IsInit() bool { return os.Getpid() == 1 && os.Args[0] == Path }

// Enter sets the machine up as the host asks, and gives the stream to the host. The guest must then give up its capabilities.
func Enter() (io.ReadWriteCloser, error) {
	err := errors.Join(os.MkdirAll("/dev", 0o755), mount("devtmpfs", "/dev", "devtmpfs", 0, ""))
	if err == nil {
		err = loadModules()
	}
	if err != nil {
		return nil, err
	}
	stream, err := connect()
	if err != nil {
		return nil, fmt.Errorf("reach the host: %w", err)
	}
	os.Clearenv()
	var plan Plan
	if err := writeLine(stream, report{}); err != nil {
		return nil, err
	}
	if err := readLine(stream, 4096, maxPlanBytes, &plan); err != nil {
		return nil, fmt.Errorf("read the plan: %w", err)
	}
	if err := plan.carryOut(); err != nil {
		return nil, errors.Join(err, writeLine(stream, report{Problem: err.Error()}))
	}
	return stream, writeLine(stream, report{})
}

func (p Plan) carryOut() error {
	for _, step := range []func() error{p.setClock, p.mountAll, p.tuneKernel, startLoopback, p.limit, protectKernel} {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

func (p Plan) setClock() error {
	now := unix.NsecToTimespec(p.Now.UnixNano())
	return os.NewSyscallError("set the clock", unix.ClockSettime(unix.CLOCK_REALTIME, &now))
}

func loadModules() error {
	modules, err := os.ReadDir(ModulesDir)
	if err != nil {
		return err
	}
	for _, module := range modules {
		content, err := os.ReadFile(filepath.Join(ModulesDir, module.Name()))
		if err == nil {
			err = unix.InitModule(content, "")
		}
		if err != nil {
			return fmt.Errorf("load the module %s: %w", module.Name(), err)
		}
	}
	return nil
}

func connect() (*os.File, error) {
	if os.Getenv(vsockVariable) != "" {
		return dialHost()
	}
	// The port's file, the port and its link to the host each come a moment after the one before.
	for deadline := time.Now().Add(30 * time.Second); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		paths, _ := filepath.Glob("/dev/vport*p1") // The pattern is well formed.
		if len(paths) == 0 {
			continue
		}
		if port, err := unix.Open(paths[0], unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0); err == nil {
			for !isLinked(port) {
				time.Sleep(time.Millisecond)
			}
			return os.NewFile(uintptr(port), paths[0]), nil
		}
	}
	return nil, errors.New("there is no virtio port: the kernel needs virtio_mmio and virtio_console")
}

// isLinked is false while the port would read as closed.
func isLinked(port int) bool {
	state := []unix.PollFd{{Fd: int32(port), Events: unix.POLLOUT}}
	_, err := unix.Poll(state, 0)
	return err == nil && state[0].Revents == unix.POLLOUT
}

func dialHost() (*os.File, error) {
	socket, err := unix.Socket(unix.AF_VSOCK, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("the kernel needs vmw_vsock_virtio_transport: %w", err)
	}
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Connect(socket, &unix.SockaddrVM{CID: unix.VMADDR_CID_HOST, Port: VsockPort})
	}
	if err == nil {
		err = unix.SetNonblock(socket, true)
	}
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(socket), "vsock"), nil
}
