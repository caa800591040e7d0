package probe

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

func heldPaths(number int) []string {
	return append(tracePaths(number), filepath.Join("/dev/mqueue", traceName(number)))
}

// announce says that all is held, and returns when the input ends.
func announce(line any) error {
	fmt.Println(line)
	_, err := io.Copy(io.Discard, os.Stdin)
	return err
}

// unlessAbsent forgives a sandbox that lacks a feature, as nothing can leak through it.
func unlessAbsent(err error) error {
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOSYS) {
		return nil
	}
	return err
}

// hold keeps one of each thing that a neighbour looks for, and removes them all afterwards.
func hold(number int) error {
	for _, path := range tracePaths(number) {
		if err := unlessAbsent(os.WriteFile(path, nil, 0o600)); err != nil {
			return err
		}
		defer func() { _ = os.Remove(path) }()
	}
	for _, kind := range systemVKinds() {
		id, err := kind.get(number, unix.IPC_CREAT|unix.IPC_EXCL|0o600)
		if err == nil {
			defer kind.remove(id)
		} else if unlessAbsent(err) != nil {
			return fmt.Errorf("make %s: %w", kind.name, err)
		}
	}
	// The smallest queue there is, as its bytes may come from a quota that others share.
	if err := openQueue(traceName(number), unix.O_CREAT|unix.O_EXCL, &queueSize{messages: 1, bytes: 1}); err == nil {
		defer removeQueue(traceName(number))
	} else if unlessAbsent(err) != nil {
		return fmt.Errorf("make a POSIX queue: %w", err)
	}
	if _, err := unix.Open("/dev/ptmx", unix.O_RDWR|unix.O_NOCTTY, 0); unlessAbsent(err) != nil {
		return fmt.Errorf("open a terminal: %w", err)
	}
	if _, err := listen(unix.AF_UNIX, traceSocket(number)); err != nil {
		return fmt.Errorf("listen on an abstract socket: %w", err)
	}
	address, err := listen(unix.AF_INET, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}})
	bound, ok := address.(*unix.SockaddrInet4)
	if !ok {
		return fmt.Errorf("listen on 127.0.0.1: %w", err)
	}
	return announce(bound.Port)
}

// listen leaves the socket open until the process ends.
func listen(family int, address unix.Sockaddr) (unix.Sockaddr, error) {
	fd, err := unix.Socket(family, unix.SOCK_STREAM, 0)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(unix.Bind(fd, address), unix.Listen(fd, 4)); err != nil {
		return nil, err
	}
	return unix.Getsockname(fd)
}
