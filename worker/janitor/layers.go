package janitor

import (
	"context"
	"errors"
	"slices"

	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/internal/layers"
)

// layers removes the layers that nothing holds. It needs no grace: a layer has its row and a holder before it
// has an object, Postgres deletes no row that is held, and no layer's id is ever used again.
func (s *sweep) layers(ctx context.Context, queues []string) error {
	expired, err := s.deleteOlder(ctx, store.AgingSnapshots, 0)
	if expired > 0 {
		s.report(Action{Kind: "snapshot", Reason: "expired", Detail: "their lifetime has passed", Count: expired})
	}
	for _, lapsed := range []store.Aging{store.AgingLayerHolders, store.AgingSandboxHolders} {
		if err == nil {
			_, err = s.deleteOlder(ctx, lapsed, 0)
		}
	}
	if err != nil {
		return err
	}
	count, err := s.deleteOlder(ctx, store.AgingLayers, 0)
	if count > 0 {
		s.report(Action{Kind: "layer", Reason: "unused", Detail: "no workspace, template or job holds them", Count: count})
	}
	for _, queue := range queues {
		s.addQueueError(ctx, queue, s.layerObjects(ctx, queue))
	}
	return err
}

// layerObjects deletes the objects whose layer has no row.
func (s *sweep) layerObjects(ctx context.Context, queue string) error {
	bucket := s.config.Broker.Layers(queue)
	if err := s.brokenUploads(ctx, queue, bucket); errors.Is(err, broker.ErrUnknownQueue) {
		return nil // No worker of this release has served the queue yet.
	} else if err != nil || s.config.DryRun {
		return err
	}
	objects, err := bucket.List(ctx)
	if err != nil {
		return err
	}
	for batch := range slices.Chunk(objects, batchSize) {
		ids := make([]string, len(batch))
		for i, object := range batch {
			ids[i] = layers.IDOf(object.Name)
		}
		known, err := s.config.Store.KnownLayers(ctx, queue, ids)
		for i := 0; i < len(batch) && err == nil; i++ {
			if !slices.Contains(known, ids[i]) {
				err = bucket.Delete(ctx, batch[i].Name)
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}
