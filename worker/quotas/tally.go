package quotas

import (
	"context"
	"errors"
	"time"
)

// TallyInterval is how often the entries of usage are added up, and the queues that had any are measured.
const TallyInterval = 5 * time.Second

// TallyStore is what a Tally needs of Postgres.
type TallyStore interface {
	TakeTurn(ctx context.Context, part string, interval time.Duration) (bool, error)
	RollUpUsage(ctx context.Context) (queues []string, err error)
	HeldBytes(ctx context.Context, queues []string) (map[string]int64, error)
	SaveStoredBytes(ctx context.Context, stored map[string]int64) error
}

// Tally keeps the view queue_usage quick to read, and its stored_bytes fresh. Workers and janitors both do, so that either is enough.
type Tally struct {
	Store  TallyStore
	Broker Buckets
}

// InTurn is Update, unless another replica has just made one. Once a minute it measures all queues.
func (t Tally) InTurn(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	// A turn a little shorter than the interval lets a lone replica take every one.
	if ours, err := t.Store.TakeTurn(ctx, "usage", TallyInterval*4/5); !ours {
		return err
	}
	all, err := t.Store.TakeTurn(ctx, "storage", time.Minute)
	if err != nil {
		return err
	}
	return t.Update(ctx, all)
}

// Update adds up the entries, and measures the queues that had any, or all.
func (t Tally) Update(ctx context.Context, all bool) error {
	queues, err := t.Store.RollUpUsage(ctx)
	if err == nil && all {
		queues, err = t.Broker.Queues(ctx)
	}
	if err != nil || len(queues) == 0 {
		return err
	}
	held, err := t.Store.HeldBytes(ctx, queues)
	if err != nil {
		return err
	}
	stored := map[string]int64{}
	for _, queue := range queues {
		// A queue whose bucket does not answer keeps its figure.
		if objects, bucketErr := t.Broker.Objects(queue).Bytes(ctx); bucketErr == nil {
			stored[queue] = objects + held[queue]
		} else if err == nil {
			err = bucketErr
		}
	}
	return errors.Join(err, t.Store.SaveStoredBytes(ctx, stored))
}
