package remote

import (
	"cmp"
	"context"
	"io"
	"net"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandpit-run/sandpit/runtimes/poll"
)

const (
	// maxForwarded is the most connections at once through one port. Further ones wait.
	maxForwarded = 128
	// watchPause is the time between two looks at whether the sandbox has ended.
	watchPause = 2 * time.Second
)

// Forwarding leads a local listener's connections to a port inside.
type Forwarding struct {
	Listener net.Listener
	Port     uint16
}

// Forward calls ready, and serves until ctx or the sandbox ends. A connection resumes a paused sandbox.
func (s Sandbox) Forward(ctx context.Context, forwardings []Forwarding, ready func() error) error {
	if _, err := s.state(ctx); err != nil {
		return err
	}
	if err := ready(); err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		return poll.Every(ctx, watchPause, func() (bool, error) {
			if _, err := s.state(ctx); gone(err) {
				return true, err
			}
			return false, nil
		})
	})
	for _, forwarding := range forwardings {
		group.Go(func() error { return s.accept(ctx, forwarding) })
	}
	return group.Wait()
}

func (s Sandbox) accept(ctx context.Context, forwarding Forwarding) error {
	defer context.AfterFunc(ctx, func() { _ = forwarding.Listener.Close() })()
	var carriers sync.WaitGroup
	defer carriers.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	for slots := make(chan struct{}, maxForwarded); ; {
		slots <- struct{}{}
		local, err := forwarding.Listener.Accept()
		if err != nil {
			return cmp.Or(context.Cause(ctx), err)
		}
		carriers.Go(func() {
			defer func() { <-slots }()
			s.carry(ctx, local, forwarding.Port)
		})
	}
}

// carry passes bytes both ways, and each side's end of writing to the other.
func (s Sandbox) carry(ctx context.Context, local net.Conn, port uint16) {
	defer local.Close()
	inside, err := s.waking().Port(ctx, port)
	if err != nil {
		if ctx.Err() == nil {
			s.Console.Note("port %d: %v", port, err)
		}
		return
	}
	defer inside.Close()
	cut := func() {
		// A reset keeps the local side from taking a part for the whole.
		if tcp, ok := local.(*net.TCPConn); ok {
			_ = tcp.SetLinger(0)
		}
		_, _ = local.Close(), inside.Close()
	}
	defer context.AfterFunc(ctx, cut)()
	pass := func(to, from net.Conn) {
		if _, err := io.Copy(to, from); err != nil {
			cut()
		} else if half, ok := to.(interface{ CloseWrite() error }); ok {
			_ = half.CloseWrite() // If that side has gone, the other direction finds out.
		}
	}
	var sending sync.WaitGroup
	sending.Go(func() { pass(inside, local) })
	pass(local, inside)
	sending.Wait()
}
