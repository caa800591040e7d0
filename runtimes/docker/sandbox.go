package docker

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/docker/docker/api/types/container"

	"github.com/sandpit-run/sandpit/runtimes/guest/client"
)

type sandbox struct {
	*client.Client
	engine                *Engine
	id, name, digest      string
	gvisor, unifiedCgroup bool
	cpus                  float64
	stream                *attachStream
	deadline              deadlineNotice
}

func (s *sandbox) ID() string          { return s.id }
func (s *sandbox) ImageDigest() string { return s.digest }

// SharesQuotas reports whether programs draw on the host's per-user kernel quotas for runtimes.UID.
func (s *sandbox) SharesQuotas() bool { return !s.gvisor }

func (s *sandbox) boot(ctx context.Context, config client.Config) error {
	attached, err := s.engine.attach(ctx, s.id)
	if err != nil {
		return s.engine.failed("attach to a container", err)
	}
	s.stream = newAttachStream(attached)
	if err := s.engine.client.ContainerStart(ctx, s.id, container.StartOptions{}); err != nil {
		attached.Close()
		return s.engine.failed("start a container", err)
	}
	s.Client, err = client.Connect(ctx, s.stream, config)
	if errors.Is(err, client.ErrLost) {
		return s.explain(err, s.finalState(ctx))
	}
	return err
}

// explain adds what is known of a container's end, once nothing reads its stream any more.
func (s *sandbox) explain(err error, state *container.State) error {
	if state != nil {
		err = fmt.Errorf("%w; the container exited with %d (killed for memory: %t)", err, state.ExitCode, state.OOMKilled)
	}
	if len(s.stream.complaints) > 0 {
		err = fmt.Errorf("%w; its last words: %s", err, client.Printable(string(s.stream.complaints)))
	}
	return err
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
