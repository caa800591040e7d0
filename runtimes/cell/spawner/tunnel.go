//go:build linux

package spawner

import (
	"io"
	"net"
	"time"

	"github.com/hashicorp/yamux"

	"github.com/sandpit-run/sandpit/runtimes/cell"
)

// Tunnel joins each yamux stream of conn to the spawner in the same container, until conn ends. It needs no privilege.
func Tunnel(conn io.ReadWriteCloser) error {
	// A janitor may come before the spawner listens.
	for tries := 100; tries > 0; tries-- {
		if probe, err := net.Dial("unix", cell.AbstractSocket); err == nil {
			_ = probe.Close()
			break
		}
		time.Sleep(100 * time.Millisecond)
	}
	session, err := yamux.Server(conn, cell.TunnelConfig())
	if err != nil {
		return err
	}
	for {
		stream, err := session.Accept()
		if err != nil {
			return nil // The other end has gone, which is how a tunnel ends.
		}
		go relay(stream)
	}
}

func relay(stream net.Conn) {
	defer func() { _ = stream.Close() }()
	socket, err := net.Dial("unix", cell.AbstractSocket)
	if err != nil {
		return
	}
	go func() {
		_, _ = io.Copy(socket, stream)
		_ = socket.Close()
	}()
	_, _ = io.Copy(stream, socket)
}
