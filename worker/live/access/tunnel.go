package access

import (
	"context"
	"errors"
	"io"
	"net"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/sandpit-run/sandpit/jobs/queue/broker/sandboxio"
	"github.com/sandpit-run/sandpit/runtimes"
)

func (s *server) tunnel(c *call) error {
	port, err := strconv.ParseUint(c.request.PathValue("port"), 10, 16)
	if err != nil || port == 0 {
		return refuse(sandboxio.KindInvalid, "a port is a number from 1 to 65535, not %.32q", c.request.PathValue("port"))
	}
	if !strings.EqualFold(c.request.Header.Get("Upgrade"), "tcp") {
		return refuse(sandboxio.KindInvalid, "a tunnel needs the header Upgrade: tcp")
	}
	inner, err := s.Sandbox.Dial(c.ctx, uint16(port))
	if _, refused := errors.AsType[*runtimes.RefusedError](err); refused && !errors.Is(err, syscall.EAGAIN) {
		return refuse(sandboxio.KindPortClosed, "nothing in the sandbox takes connections on port %d: %s", port, err.Error())
	} else if err != nil {
		return err
	}
	defer func() { _ = inner.Close() }()
	outer, buffered, err := c.control.Hijack()
	if err != nil {
		return err
	}
	defer func() { _ = outer.Close() }()
	if _, err := io.WriteString(outer, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n\r\n"); err == nil {
		early, _ := buffered.Peek(buffered.Reader.Buffered())
		s.splice(outer, early, inner)
	}
	return nil
}

// splice passes on each side's half-close. Anything else that ends a tunnel aborts it, so that the caller reads no clean end.
func (s *server) splice(outer net.Conn, early []byte, inner net.Conn) {
	// linger is how long a server has to take the last bytes of a caller that has left.
	const linger = 10 * time.Second
	abort := func() {
		if link, ok := outer.(interface{ Abort() }); ok {
			link.Abort()
		}
		_, _ = outer.Close(), inner.Close()
	}
	defer context.AfterFunc(s.ctx, abort)()
	sent, received := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(sent)
		_, err := io.Copy(touching{inner, s.Touch}, io.MultiReader(strings.NewReader(string(early)), struct{ io.Reader }{outer}))
		if err == nil {
			closeWrite(inner)
		}
	}()
	go func() {
		defer close(received)
		_, err := io.Copy(touching{outer, s.Touch}, struct{ io.Reader }{inner})
		// A reset says only that the server left some of its input unread.
		if err == nil || errors.Is(err, syscall.ECONNRESET) {
			// A sandbox that dies closes its connections just as a server does, so it has to show that it lives.
			_, err = s.Sandbox.FilesAs("").Stat(s.ctx, "/")
		}
		if err == nil {
			closeWrite(outer)
		} else if !errors.Is(err, io.ErrClosedPipe) {
			abort()
		}
	}()
	select {
	case <-received:
	case <-gone(outer):
	}
	select {
	case <-sent:
	case <-gone(outer):
		_ = inner.SetWriteDeadline(time.Now().Add(linger))
		<-sent
	}
	_ = inner.Close()
	<-received
}

func closeWrite(conn net.Conn) {
	if half, ok := conn.(interface{ CloseWrite() error }); ok {
		// If the other side has gone, reading says so.
		_ = half.CloseWrite()
	}
}

// touching counts each write as activity.
type touching struct {
	to    io.Writer
	touch func()
}

func (t touching) Write(p []byte) (int, error) {
	t.touch()
	return t.to.Write(p)
}
