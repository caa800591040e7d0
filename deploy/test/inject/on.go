//go:build faults

package inject

import (
	"context"
	"errors"
	"os"
	"syscall"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker"
)

// fault is a value of SANDPIT_FAULT.
type fault string

const (
	diePulled    fault = "die:pulled"
	dieClaimed   fault = "die:claimed"
	dieCommitted fault = "die:committed"
	diePublished fault = "die:published"
	// breakFencing makes a worker that has lost its claim carry on, and overwrite the newer attempt.
	breakFencing fault = "break:fencing"
	// breakAckOrder acks a job before it has run.
	breakAckOrder fault = "break:ack-order"
)

// Fault gives the worker the fault that SANDPIT_FAULT names, if any.
func Fault(config *worker.Config) {
	chosen := fault(os.Getenv("SANDPIT_FAULT"))
	config.Broker, config.Store = faultyBroker{config.Broker, chosen}, faultyStore{config.Store, chosen}
}

func (f fault) dieAt(point fault) {
	if f == point {
		_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
		select {}
	}
}

type faultyBroker struct {
	worker.Broker
	fault fault
}

func (b faultyBroker) PullJob(queue string, wait time.Duration) (*broker.Delivery, error) {
	delivery, err := b.Broker.PullJob(queue, wait)
	if delivery != nil {
		b.fault.dieAt(diePulled)
		if b.fault == breakAckOrder {
			delivery.Ack()
		}
	}
	return delivery, err
}

func (b faultyBroker) PublishResult(ctx context.Context, result jobs.Result, answers uint64) error {
	b.fault.dieAt(dieCommitted)
	err := b.Broker.PublishResult(ctx, result, answers)
	if err == nil {
		b.fault.dieAt(diePublished)
	}
	return err
}

type faultyStore struct {
	worker.Store
	fault fault
}

func (s faultyStore) Claim(ctx context.Context, request store.ClaimRequest) (store.Claim, error) {
	claim, err := s.Store.Claim(ctx, request)
	if err == nil && request.Attempt {
		s.fault.dieAt(dieClaimed)
	}
	return claim, err
}

func (s faultyStore) Renew(ctx context.Context, claim store.Claim, lease time.Duration) error {
	err := s.Store.Renew(ctx, claim, lease)
	if s.fault == breakFencing && errors.Is(err, store.ErrFenced) {
		return errors.New("the lease was not renewed")
	}
	return err
}

func (s faultyStore) Commit(ctx context.Context, claim store.Claim, result jobs.Result, workspaceObject string) error {
	if s.fault == breakFencing {
		newest, err := s.Summary(ctx, claim.Queue, claim.ID)
		if err != nil {
			return err
		}
		claim.Epoch = newest.Epoch
	}
	return s.Store.Commit(ctx, claim, result, workspaceObject)
}
