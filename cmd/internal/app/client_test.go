package app

import (
	"context"
	"errors"
	"testing"

	"github.com/sandpit-run/sandpit/cmd/internal/terminal"
	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestALookupThatFailedIsNotTakenForAMissingJob(t *testing.T) {
	p := NewProcess(terminal.Console{Stderr: t.Output()}, LogSettings{}, "")
	defer p.Close()
	opened, err := ServerSettings{NATSURL: testenv.NATS(t)}.connect(t.Context(), p, Needs{NATS: true})
	if err != nil {
		t.Fatal(err)
	}
	if err := opened.Broker.Ensure(t.Context(), "other", broker.Topology{}); err != nil {
		t.Fatal(err)
	}
	away := errors.New("the database is away")
	opened.Get = func(_ context.Context, queue, _ string) (jobs.Result, error) {
		return jobs.Result{}, map[string]error{jobs.DefaultQueue: broker.ErrUnknownQueue, "other": away}[queue]
	}
	if _, err := opened.Find(t.Context(), "", "job"); !errors.Is(err, away) {
		t.Errorf("got %v", err)
	}
}
