package docker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/cell"
	"github.com/sandpit-run/sandpit/runtimes/guest/client"
)

// longestRestore has room for a spawner to fill a whole disk with a checkpoint's files.
const longestRestore = 15 * time.Minute

// savesMemory reports whether a cell of the spec can be checkpointed.
func (r runtime) savesMemory(spec runtimes.Spec) bool { return r.name == runtimes.GVisor && spec.Live }

// identify names all that a checkpoint relies on, apart from what only the spawner knows: runsc and the processor.
func (m makings) identify() string {
	spec := m.guest.Spec
	spec.Image, spec.Size, spec.Memory, spec.Ahead = m.image.id, runtimes.Size{}, nil, nil
	return m.guestDigest + " " + spec.Key()
}

// restore never falls back on a container, and holds no failure against the host.
func (r runtime) restore(ctx context.Context, s *sandbox, made makings) error {
	if spec := made.guest.Spec; !r.savesMemory(spec) || !r.usesCells(spec.Image) {
		return fmt.Errorf("%w: only a live cell on gVisor can go on from a checkpoint", runtimes.ErrStaleMemory)
	}
	err := r.startCell(ctx, s, made)
	if errors.Is(err, errGivenUp) {
		err = r.startCell(ctx, s, made)
	}
	return err
}

// explainRestore blames the checkpoint if runsc has given up by itself, as it does when a file of an operator's mount has gone.
func explainRestore(lost error, end *ending) error {
	if end == nil || end.oomKilled || end.exitCode == exitKilled {
		return explain(lost, end)
	}
	return fmt.Errorf("%w: %w", runtimes.ErrStaleMemory, explain(lost, end))
}

// CanCheckpoint is part of runtimes.Checkpointing.
func (s *liveSandbox) CanCheckpoint() bool {
	_, isCell := s.enclosure.(*cellEnclosure)
	return isCell && s.gvisor
}

// Checkpoint is part of runtimes.Checkpointing. The sandbox stands still only until the checkpoint is on the host's disk.
func (s *liveSandbox) Checkpoint(ctx context.Context, to io.Writer) error {
	if !s.CanCheckpoint() {
		return errors.New("only a cell on gVisor can be checkpointed")
	}
	resume, err := s.Suspend(ctx)
	if err != nil {
		return fmt.Errorf("prepare the guest for a checkpoint: %w", err)
	}
	saved := make(chan error)
	var conn net.Conn
	// The guest cannot answer until the spawner has finished, so that part goes on if ctx ends.
	go func() {
		var err error
		conn, err = s.save(context.WithoutCancel(ctx))
		select {
		case saved <- errors.Join(err, resume()):
		case <-ctx.Done():
			if conn != nil {
				_ = conn.Close()
			}
		}
	}()
	select {
	case err = <-saved:
	case <-ctx.Done():
		return ctx.Err()
	}
	if conn == nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if err != nil {
		return err
	}
	if written, err := io.Copy(to, io.LimitReader(cell.ReadBody(conn), maxLayerBytes)); err != nil {
		return fmt.Errorf("read the checkpoint: %w", cmp.Or(ctx.Err(), err))
	} else if written == maxLayerBytes {
		return runtimes.ErrTooLarge
	}
	return nil
}

// save gives the connection on which the checkpoint comes.
func (s *liveSandbox) save(ctx context.Context) (net.Conn, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() {
		select {
		case <-s.Done():
			cancel()
		case <-ctx.Done():
		}
	}()
	c := s.enclosure.(*cellEnclosure)
	conn, reply, err := exchange(ctx, c.spawner.dial, cell.Request{Operation: cell.Checkpoint, Cell: c.name})
	switch {
	case strings.Contains(reply.Error, "deleted and invalidated dentries"):
		return nil, errors.New("a program holds a file or folder that has been deleted, which runsc can save only from its release of mid-2025 on")
	case reply.Error != "":
		return nil, fmt.Errorf("save the sandbox: %s", client.Printable(reply.Error))
	}
	return conn, err
}
