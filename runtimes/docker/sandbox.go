package docker

import (
	"context"
	"fmt"
	"time"

	"github.com/docker/docker/api/types/container"

	"github.com/sandpit-run/sandpit/runtimes/guest"
)

type sandbox struct {
	*guest.Client
	engine                *Engine
	id, name, digest      string
	gvisor, unifiedCgroup bool
	cpus                  float64
	stream                *attachStream
	deadline              deadlineNotice
}

func (s *sandbox) ID() string          { return s.id }
func (s *sandbox) ImageDigest() string { return s.digest }

func (s *sandbox) boot(ctx context.Context, config guest.Config) error {
	attached, err := s.engine.attach(ctx, s.id)
	if err != nil {
		return s.engine.failed("attach to a container", err)
	}
	s.stream = newAttachStream(attached)
	if err := s.engine.client.ContainerStart(ctx, s.id, container.StartOptions{}); err != nil {
		attached.Close()
		return s.engine.failed("start a container", err)
	}
	s.Client, err = guest.Connect(ctx, s.stream, config)
	return s.withComplaints(err)
}

// withComplaints may be called once nothing reads the stream any more.
func (s *sandbox) withComplaints(err error) error {
	if err == nil || len(s.stream.complaints) == 0 {
		return err
	}
	return fmt.Errorf("%w; its last words: %s", err, guest.Printable(string(s.stream.complaints)))
}

func (s *sandbox) awaitExit(ctx context.Context) error {
	exited, failed := s.engine.client.ContainerWait(ctx, s.id, container.WaitConditionNotRunning)
	select {
	case <-exited:
		return nil
	case err := <-failed:
		return err
	}
}

func (s *sandbox) Destroy(ctx context.Context) error {
	s.deadline.stop()
	s.Close()
	// The guest now exits by itself, which spares Docker the process that it starts to kill one.
	const exitGrace = time.Second
	brief, cancel := context.WithTimeout(ctx, exitGrace)
	defer cancel()
	_ = s.awaitExit(brief)
	return s.engine.removeContainer(ctx, s.id)
}
