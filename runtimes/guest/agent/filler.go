//go:build linux

package agent

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// filler is a nameless file that takes the part of Size.CarryMB which Load left unused, so that programs do not get it.
type filler struct {
	// fd is the file's, or if it is hidden, that of a socket in which the file's descriptor waits.
	fd     int
	hidden bool
}

// newFiller can hide the file, as gVisor lets root open the guest's files through /proc. No name opens a socket.
func newFiller(dir string, hidden bool) (filler, error) {
	file, err := os.CreateTemp(dir, "")
	if err != nil {
		return filler{}, err
	}
	defer func() { _ = file.Close() }()
	if err := os.Remove(file.Name()); err != nil {
		return filler{}, err
	}
	if !hidden {
		fd, err := unix.FcntlInt(file.Fd(), unix.F_DUPFD_CLOEXEC, 0)
		return filler{fd: fd}, err
	}
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return filler{}, err
	}
	err = unix.Sendmsg(ends[1], []byte{0}, unix.UnixRights(int(file.Fd())), nil, 0)
	return filler{fd: ends[0], hidden: true}, errors.Join(err, unix.Close(ends[1]))
}

func (f filler) resize(from, to int64) (err error) {
	fd := f.fd
	if f.hidden {
		if fd, err = peekDescriptor(f.fd); err != nil {
			return err
		}
		defer func() { _ = unix.Close(fd) }()
	}
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		if to < from {
			err = unix.Ftruncate(fd, to)
		} else {
			err = unix.Fallocate(fd, 0, from, to-from)
		}
	}
	return err
}

// peekDescriptor gives a copy of the one that waits in a socket, and leaves it there.
func peekDescriptor(socket int) (int, error) {
	const descriptorBytes = 4
	control := make([]byte, unix.CmsgSpace(descriptorBytes))
	if _, _, _, _, err := unix.Recvmsg(socket, make([]byte, 1), control, unix.MSG_PEEK|unix.MSG_DONTWAIT|unix.MSG_CMSG_CLOEXEC); err != nil {
		return 0, err
	}
	header, data, _, err := unix.ParseOneSocketControlMessage(control)
	if err != nil {
		return 0, err
	}
	fds, err := unix.ParseUnixRights(&unix.SocketControlMessage{Header: header, Data: data})
	if len(fds) != 1 {
		return 0, errors.Join(errors.New("no descriptor came"), err)
	}
	return fds[0], nil
}
