package docker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/docker/docker/api/types"
	"github.com/docker/docker/api/types/container"
	"github.com/hashicorp/yamux"
	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes/cell"
	"github.com/sandpit-run/sandpit/runtimes/guest"
)

var (
	// errAnswered marks a failure that a working spawner has reported.
	errAnswered = errors.New("the spawner says")
	// errSilent marks a request for which a spawner has had all its time.
	errSilent = errors.New("the spawner is silent")
)

// route leads to a spawner.
type route interface {
	dial(ctx context.Context) (net.Conn, error)
	Close() error
}

// routeTo prefers the socket in socketDir, as Docker relays a tunnel's bytes through three more processes.
func (e *Engine) routeTo(ctx context.Context, id, socketDir string) (route, error) {
	if socket, err := os.OpenFile(filepath.Join(socketDir, cell.SocketName), unix.O_PATH, 0); socketDir != "" && err == nil {
		direct := socketRoute{socket}
		if conn, err := direct.dial(ctx); err == nil {
			return direct, conn.Close()
		}
		_ = socket.Close()
	}
	session, err := e.openTunnel(ctx, id)
	return tunnelRoute{session}, err
}

// socketRoute holds the socket's file open, so that it needs no name, and a worker that is killed leaves none behind.
type socketRoute struct{ *os.File }

func (r socketRoute) dial(ctx context.Context) (conn net.Conn, err error) {
	raw, err := r.SyscallConn()
	if err != nil {
		return nil, err
	}
	closed := raw.Control(func(fd uintptr) {
		conn, err = new(net.Dialer).DialContext(ctx, "unix", fmt.Sprint("/proc/self/fd/", fd))
	})
	return conn, errors.Join(closed, err)
}

type tunnelRoute struct{ *yamux.Session }

func (r tunnelRoute) dial(context.Context) (net.Conn, error) {
	stream, err := r.OpenStream()
	if err != nil {
		return nil, err
	}
	return tunnelStream{stream}, nil
}

// tunnelStream closes like a socket. yamux would let a read go on waiting.
type tunnelStream struct{ *yamux.Stream }

func (s tunnelStream) Close() error {
	_ = s.SetDeadline(time.Now())
	// It waits for as long as Docker takes no bytes.
	go func() { _ = s.Stream.Close() }()
	return nil
}

// openTunnel returns once the far end answers. Docker says that it has started a program before it has.
func (e *Engine) openTunnel(ctx context.Context, id string) (*yamux.Session, error) {
	const nobody = "65534:65534"
	created, err := e.client.ContainerExecCreate(ctx, id, container.ExecOptions{
		Cmd: []string{guest.Path, cell.TunnelArg}, User: nobody, AttachStdin: true, AttachStdout: true, AttachStderr: true,
	})
	if err != nil {
		return nil, e.failed("make a tunnel to a spawner", err)
	}
	attached, err := e.attach(ctx, func() (types.HijackedResponse, error) {
		return e.client.ContainerExecAttach(ctx, created.ID, container.ExecAttachOptions{})
	})
	if err != nil {
		return nil, e.failed("start a tunnel to a spawner", err)
	}
	session, err := yamux.Client(newAttachStream(attached), cell.TunnelConfig())
	if err != nil {
		attached.Close()
		return nil, err
	}
	unwatch := context.AfterFunc(ctx, func() { _ = session.Close() })
	if _, err := session.Ping(); !unwatch() || err != nil {
		_ = session.Close()
		return nil, fmt.Errorf("start a tunnel to a spawner: %w", cmp.Or(ctx.Err(), err))
	}
	return session, nil
}

// exchange sends a request and reads the reply. Unless it fails, the connection stays open.
func exchange(ctx context.Context, dial func(context.Context) (net.Conn, error), request cell.Request) (_ net.Conn, reply cell.Reply, err error) {
	conn, err := dial(ctx)
	if err != nil {
		return nil, reply, fmt.Errorf("reach the spawner: %w", err)
	}
	unwatch := context.AfterFunc(ctx, func() { _ = conn.Close() })
	if err = cell.Send(conn, request); err == nil {
		err = cell.Receive(conn, &reply)
	}
	switch {
	case !unwatch():
		err = fmt.Errorf("the spawner did not answer: %w", ctx.Err())
	case err != nil:
		err = fmt.Errorf("the spawner was lost: %w", err)
	case reply.Error != "":
		err = fmt.Errorf("%w: %s", errAnswered, reply.Error)
	default:
		return conn, reply, nil
	}
	_ = conn.Close()
	return nil, reply, err
}

func ask(ctx context.Context, dial func(context.Context) (net.Conn, error), request cell.Request) (cell.Reply, error) {
	conn, reply, err := exchange(ctx, dial, request)
	if err == nil {
		_ = conn.Close()
	}
	return reply, err
}

// askPatiently fails with errSilent if the spawner's own time runs out, and not if ctx ends.
func (e *Engine) askPatiently(ctx context.Context, dial func(context.Context) (net.Conn, error), request cell.Request) (cell.Reply, error) {
	patience := e.patience
	if request.Operation == cell.Remove {
		patience *= 2 // It waits for the cell's processes.
	}
	ctx, cancel := context.WithTimeoutCause(ctx, patience, errSilent)
	defer cancel()
	reply, err := ask(ctx, dial, request)
	if err != nil && ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	return reply, err
}
