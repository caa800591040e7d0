package docker

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/client"
)

// sandbox is a guest, with the cell or the container around it.
type sandbox struct {
	*client.Client
	enclosure enclosure
	digest    string
	gvisor    bool
	// sharedUser is set if its programs have their own user id on the host too, even in a cell.
	sharedUser bool
	size       runtimes.Size
	deadline   deadlineNotice
}

// enclosure is a cell or a container.
type enclosure interface {
	id() string
	// showDeadline puts a deadline where janitors find it. The zero time takes it back.
	showDeadline(ctx context.Context, deadline time.Time) error
	// ending waits for its end. It is nil if that cannot be learned.
	ending(ctx context.Context) *ending
	cpuUsed(ctx context.Context) (time.Duration, error)
	// setLimits changes memory, CPUs and processes while programs run. It is unsettled if more memory is in use than that allows.
	setLimits(ctx context.Context, size runtimes.Size) (unsettled bool, err error)
	remove(ctx context.Context) error
}

func (s *sandbox) ID() string          { return s.enclosure.id() }
func (s *sandbox) ImageDigest() string { return s.digest }

// SharesQuotas tells verify that the kernel's allowances for the programs' user are not this sandbox's alone.
func (s *sandbox) SharesQuotas() bool {
	_, isContainer := s.enclosure.(*ownContainer)
	return (isContainer || s.sharedUser) && !s.gvisor
}

// Meter implements runtimes.Metered.
func (s *sandbox) Meter() runtimes.Meter {
	if cell, isCell := s.enclosure.(*cellEnclosure); isCell {
		return cell.cpuUsed
	}
	return nil
}

func (s *sandbox) Resize(ctx context.Context, size runtimes.Size) error {
	err := s.Client.Resize(ctx, size)
	if err == nil {
		s.size = size
	}
	return err
}

// explain adds what is known of a sandbox's end to the error of its lost guest.
func explain(err error, end *ending) error {
	if end == nil {
		return err
	}
	err = fmt.Errorf("%w; it exited with %d (killed for memory: %t)", err, end.exitCode, end.oomKilled)
	if len(end.lastWords) > 0 {
		err = fmt.Errorf("%w; its last words: %s", err, client.Printable(string(end.lastWords)))
	}
	return err
}

// explainLoss is for the error of client.Connect.
func (s *sandbox) explainLoss(ctx context.Context, err error) error {
	if errors.Is(err, client.ErrLost) {
		return explain(err, s.inquest(ctx))
	}
	return err
}

func (s *sandbox) Destroy(ctx context.Context) error {
	s.deadline.stop()
	s.Close()
	return s.enclosure.remove(ctx)
}
