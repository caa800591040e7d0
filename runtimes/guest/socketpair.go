package guest

import (
	"errors"
	"net"
	"os"
	"syscall"
)

// SocketPair makes two connected sockets that no child inherits.
func SocketPair() (first, second *net.UnixConn, err error) {
	syscall.ForkLock.RLock()
	fds, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
	if err != nil {
		syscall.ForkLock.RUnlock()
		return nil, nil, err
	}
	syscall.CloseOnExec(fds[0])
	syscall.CloseOnExec(fds[1])
	syscall.ForkLock.RUnlock()
	first, firstErr := unixConn(fds[0])
	second, secondErr := unixConn(fds[1])
	if err := errors.Join(firstErr, secondErr); err != nil {
		for _, conn := range []*net.UnixConn{first, second} {
			if conn != nil {
				_ = conn.Close()
			}
		}
		return nil, nil, err
	}
	return first, second, nil
}

func unixConn(fd int) (*net.UnixConn, error) {
	file := os.NewFile(uintptr(fd), "socket")
	defer func() { _ = file.Close() }()
	conn, err := net.FileConn(file)
	socket, _ := conn.(*net.UnixConn)
	return socket, err
}
