package verify

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/client"
	"github.com/sandpit-run/sandpit/runtimes/verify/probe"
)

// neighbour is a sandbox that holds things open while another looks for them.
type neighbour struct{ session }

func (n neighbour) tryReach(ctx context.Context, s session) error {
	number := newTraces()
	return n.holding(ctx, probe.Hold, number, func(said string) error {
		port, err := strconv.ParseUint(said, 10, 16)
		if err != nil {
			return fmt.Errorf("the probe %q named no port: %s", probe.Hold, said)
		}
		findings, err := s.findings(ctx, probe.Look, number, port)
		for _, c := range neighbourClaims {
			s.recordFinding(c.probe, findings[c.probe])
		}
		return err
	})
}

// tryQuotas does nothing where quotas are known to be shared, as it would take them from the host's other programs.
func (n neighbour) tryQuotas(ctx context.Context, s session) error {
	if n.sharesQuotas() || s.sharesQuotas() {
		return nil
	}
	return n.holding(ctx, probe.Hoard, newTraces(), func(took string) error {
		findings, err := s.findings(ctx, probe.Share, newTraces())
		finding := findings[probe.Share]
		if finding.Seen != "" {
			finding.Seen = fmt.Sprintf("the neighbour took %s, and this sandbox %s", took, finding.Seen)
		}
		s.recordFinding(quotas, finding)
		return err
	})
}

func (s session) sharesQuotas() bool {
	sandbox, tells := s.sandbox.(interface{ SharesQuotas() bool })
	return s.Runtime.Name() == runtimes.Native || tells && sandbox.SharesQuotas()
}

// holding starts an action that holds things until its input ends, and gives look the line that it prints when ready.
// It fails unless the action lasted until look had returned, since finding nothing would then prove nothing.
func (n neighbour) holding(ctx context.Context, action string, number traces, look func(said string) error) error {
	var printed []byte
	ready := make(chan string, 1)
	start := runtimes.Command{Exec: command(action, number), OpenStdin: true}
	start.OnOutput = func(stderr bool, data []byte) {
		if stderr || bytes.ContainsRune(printed, '\n') {
			return
		}
		printed = append(printed, data...)
		if line, _, whole := bytes.Cut(printed, []byte("\n")); whole {
			ready <- client.Printable(string(line))
		}
	}
	process, err := n.sandbox.Start(ctx, start)
	if err != nil {
		return err
	}
	// Even a cancelled run lets the action remove what it made: with no isolation, that is on the host.
	lasting, cancel := context.WithTimeout(context.WithoutCancel(ctx), probeTimeout+cleanUpTimeout)
	defer cancel()
	ended := make(chan error, 1)
	go func() {
		outcome, err := process.Wait(lasting)
		if err == nil && !succeeded(outcome) {
			err = fmt.Errorf("the probe %q %s", action, describeExit(outcome))
		}
		ended <- err
	}()
	tooEarly := fmt.Errorf("the probe %q ended before its neighbour had looked", action)
	select {
	case said := <-ready:
		err = look(said)
	case err := <-ended:
		return errors.Join(tooEarly, err)
	case <-ctx.Done():
		err = ctx.Err()
	}
	closed := process.CloseInput(lasting)
	if errors.Is(closed, os.ErrProcessDone) {
		closed = tooEarly
	}
	return errors.Join(err, closed, <-ended)
}
