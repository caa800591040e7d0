package docker

import (
	"bufio"
	"context"
	"encoding/binary"
	"io"
	"net"

	"github.com/docker/docker/api/types"
	"github.com/docker/docker/api/types/container"
)

// attachStream is a container's or a tunnel's standard input and output. Docker frames what comes out.
type attachStream struct {
	net.Conn
	from *bufio.Reader
	// left counts the bytes of output that remain in the current frame.
	left int
	// complaints are the first bytes from its standard error, or from the daemon.
	complaints []byte
}

func newAttachStream(response types.HijackedResponse) *attachStream {
	return &attachStream{Conn: response.Conn, from: response.Reader}
}

func (s *attachStream) Read(into []byte) (int, error) {
	const stdout, maxComplaints = 1, 1 << 10
	for s.left == 0 {
		var header [8]byte
		if _, err := io.ReadFull(s.from, header[:]); err != nil {
			return 0, err
		}
		length := int(binary.BigEndian.Uint32(header[4:]))
		if header[0] == stdout {
			s.left = length
			continue
		}
		kept, _ := s.from.Peek(min(length, maxComplaints-len(s.complaints)))
		s.complaints = append(s.complaints, kept...)
		if _, err := s.from.Discard(length); err != nil {
			return 0, err
		}
	}
	n, err := s.from.Read(into[:min(len(into), s.left)])
	s.left -= n
	return n, err
}

// startAttached starts a container, and gives its standard streams.
func (e *Engine) startAttached(ctx context.Context, id string) (*attachStream, error) {
	attached, err := e.attach(ctx, func() (types.HijackedResponse, error) {
		return e.client.ContainerAttach(ctx, id, container.AttachOptions{Stream: true, Stdin: true, Stdout: true, Stderr: true})
	})
	if err != nil {
		return nil, e.failed("attach to a container", err)
	}
	if err := e.client.ContainerStart(ctx, id, container.StartOptions{}); err != nil {
		attached.Close()
		return nil, e.failed("start a container", err)
	}
	return newAttachStream(attached), nil
}

// attach gives up when ctx ends, which the client does not do while it waits for the daemon's answer.
func (e *Engine) attach(ctx context.Context, hijack func() (types.HijackedResponse, error)) (types.HijackedResponse, error) {
	type result struct {
		response types.HijackedResponse
		err      error
	}
	answered := make(chan result)
	go func() {
		response, err := hijack()
		select {
		case answered <- result{response, err}:
		case <-ctx.Done():
			if err == nil {
				response.Close()
			}
		}
	}()
	select {
	case answer := <-answered:
		return answer.response, answer.err
	case <-ctx.Done():
		return types.HijackedResponse{}, ctx.Err()
	}
}
