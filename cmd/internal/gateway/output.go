package gateway

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/access"
	"github.com/sandpit-run/sandpit/jobs"
)

const eventStreamType = "text/event-stream"

// output sends a job's frames as server-sent events. It reads the stored stream at the caller's own pace.
func (g *Gateway) output(c *call) error {
	lastSeen := cmp.Or(c.request.Header.Get("Last-Event-ID"), c.query.Get("after"), "0")
	after, err := strconv.ParseUint(lastSeen, 10, 63)
	if err != nil {
		return refuse(http.StatusBadRequest, "after", "it, or Last-Event-ID, must be the id of an event, not %.32q", lastSeen)
	}
	queue, id, err := c.address()
	if err != nil {
		return err
	}
	if _, err := g.state(c.request.Context(), queue, id); err != nil {
		return err
	}
	c.Header().Set("Content-Type", eventStreamType)
	c.Header().Set("X-Accel-Buffering", "no")
	c.WriteHeader(http.StatusOK)
	events := &eventStream{call: c}
	if err := c.FlushError(); err != nil {
		return err
	}

	var group sync.WaitGroup
	defer group.Wait()
	ctx, stop := context.WithCancel(c.request.Context())
	defer stop()
	group.Go(func() {
		defer stop()
		g.keepAlive(ctx, events)
	})
	return g.config.Broker.Follow(ctx, queue, id, after, c.answer.load, events.send)
}

// keepAlive stops proxies from closing a quiet stream. It returns once the caller, or the caller's token, is gone.
func (g *Gateway) keepAlive(ctx context.Context, events *eventStream) {
	ticker := time.NewTicker(g.config.Patience / 2)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		_, err := g.auth.Authenticate(ctx, events.call.secret)
		if errors.Is(err, access.ErrBadToken) || events.write([]byte(":\n\n")) != nil {
			return
		}
	}
}

type eventStream struct {
	mutex sync.Mutex
	call  *call
}

func (s *eventStream) send(frame jobs.Frame) error {
	// As JSON the output is one line, so it cannot forge an event.
	data, err := json.Marshal(frame)
	if err != nil {
		return err
	}
	var event []byte
	if frame.Seq > 0 {
		event = fmt.Appendf(event, "id: %d\n", frame.Seq)
	}
	return s.write(fmt.Appendf(event, "event: %s\ndata: %s\n\n", frame.Type, data))
}

func (s *eventStream) write(event []byte) error {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if _, err := s.call.Write(event); err != nil {
		return err
	}
	return s.call.FlushError()
}
