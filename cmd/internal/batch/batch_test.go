package batch

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/cmd/internal/jobfile"
	"github.com/sandpit-run/sandpit/cmd/internal/terminal"
	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// notes receives what a batch writes to stderr.
type notes func(line string)

func (n notes) Write(data []byte) (int, error) {
	n(string(data))
	return len(data), nil
}

func newRun(t *testing.T, topology broker.Topology, stderr notes) (*run, *broker.Broker) {
	conn, err := broker.Dial(testenv.NATS(t))
	must.Succeed(t, err)
	t.Cleanup(conn.Close)
	b, err := broker.New(conn)
	must.Succeed(t, err)
	must.Succeed(t, b.Ensure(t.Context(), jobs.DefaultQueue, topology))
	batch := Batch{Broker: b, Amend: func(*jobs.Job) {}, Progress: NewProgress(terminal.Console{Stderr: stderr}, -1)}
	return &run{Batch: batch, stops: newStops(b), reached: map[string]bool{}}, b
}

func submission(code string) jobfile.Submission {
	return jobfile.New(jobs.Job{Language: "bash", Code: code})
}

func TestPublishWaitsForAFullQueue(t *testing.T) {
	var onNote func()
	r, b := newRun(t, broker.Topology{MaxJobs: 1}, func(string) { onNote() })
	_, err := b.Publish(t.Context(), submission("first").Message)
	must.Succeed(t, err)

	interrupted := errors.New("interrupted")
	ctx, stop := context.WithCancelCause(t.Context())
	onNote = func() { stop(interrupted) }
	if _, err := r.publish(ctx, submission("second")); !errors.Is(err, interrupted) {
		t.Errorf("an interrupted wait gives %v", err)
	}

	r.lastCause = ""
	onNote = func() { must.Succeed(t, b.Ensure(t.Context(), jobs.DefaultQueue, broker.Topology{MaxJobs: 2})) }
	pending, err := r.publish(t.Context(), submission("second"))
	must.Succeed(t, err)
	pending.Close()
}

func TestPublishRefusesAJobThatDoesNotFitAnEmptyQueue(t *testing.T) {
	var said []string
	r, _ := newRun(t, broker.Topology{MaxBytes: 4096}, func(line string) { said = append(said, line) })
	_, err := r.publish(t.Context(), submission(strings.Repeat("#", 8192)))
	if !errors.As(err, new(refusal)) || !strings.Contains(err.Error(), "does not fit") || len(said) != 1 {
		t.Errorf("got %v, with the notes %q", err, said)
	}
}
