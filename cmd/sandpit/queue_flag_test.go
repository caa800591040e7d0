package main

import (
	"context"
	"errors"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

func TestALookupThatFailedIsNotTakenForAMissingJob(t *testing.T) {
	opened := &servers{}
	defer opened.Close()
	var err error
	if opened.broker, err = (serverSettings{NATSURL: testenv.NATS(t)}).openBroker(logSettings{}.logger(t.Output())); err != nil {
		t.Fatal(err)
	}
	if err := opened.broker.Ensure(t.Context(), "other", broker.Topology{}); err != nil {
		t.Fatal(err)
	}
	away := errors.New("the database is away")
	opened.get = func(_ context.Context, queue, _ string) (jobs.Result, error) {
		return jobs.Result{}, map[string]error{jobs.DefaultQueue: broker.ErrUnknownQueue, "other": away}[queue]
	}
	if _, err := (queueFlag{}).find(t.Context(), opened, "job"); !errors.Is(err, away) {
		t.Errorf("got %v", err)
	}
}
