package janitor

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
)

func (s deployment) addLayer(holder store.Holder, id string) store.Layer {
	must.Succeed(s.t, s.Store.AddLayer(s.t.Context(), holder, store.Layer{ID: id}))
	must.Succeed(s.t, s.Broker.Layers(queue).Put(s.t.Context(), id+".0", strings.NewReader(id)))
	return store.Layer{ID: id}
}

func (s deployment) keep(claim store.Claim, list ...store.Layer) {
	name, err := s.Store.SaveWorkspace(s.t.Context(), claim, store.Workspace{Layers: list})
	must.Succeed(s.t, err)
	result := broker.NewResult(queue, claim.ID, jobs.StatusSucceeded, nil)
	result.Workspace = &jobs.Workspace{Kept: true, ExpiresAt: new(time.Now().Add(time.Hour))}
	must.Succeed(s.t, s.Store.Commit(s.t.Context(), claim, result, name))
}

func (s deployment) sweepLeaves(want string) {
	s.t.Helper()
	s.sweep(Config{})
	objects, err := s.Broker.Layers(queue).List(s.t.Context())
	must.Succeed(s.t, err)
	var names []string
	for _, object := range objects {
		names = append(names, strings.TrimSuffix(object.Name, ".0"))
	}
	if got := strings.Join(names, " "); got != want {
		s.t.Fatalf("the sweep left %q, want %q", got, want)
	}
}

func TestALayerLastsWhileAnythingHoldsIt(t *testing.T) {
	t.Parallel()
	s, ctx := newDeployment(t), t.Context()
	parent, child, template := s.claim("parent", time.Hour), s.claim("child", time.Hour), store.Holder{Queue: queue, Name: "template/t/1"}
	base := s.addLayer(parent.Holder(), "base")
	s.addLayer(parent.Holder(), "abandoned")
	s.addLayer(template, "tools")
	must.Succeed(t, s.Broker.Layers(queue).Put(ctx, "stray.0", strings.NewReader("no row")))
	s.sweepLeaves("base abandoned tools")

	s.keep(parent, base)
	must.Succeed(t, s.Store.HoldLayers(ctx, child.Holder(), []store.Layer{base}))
	must.Succeed(t, s.Ledger.ReleaseWorkspace(ctx, queue, "parent"))
	s.sweepLeaves("base tools")
	s.keep(child, base, s.addLayer(child.Holder(), "change"))
	must.Succeed(t, s.Store.ReleaseLayers(ctx, queue, template.Name))
	s.sweepLeaves("base change")

	must.Succeed(t, s.Ledger.ReleaseWorkspace(ctx, queue, "child"))
	s.sweepLeaves("")
	if err := s.Store.HoldLayers(ctx, template, []store.Layer{base}); !errors.Is(err, store.ErrLayerGone) {
		t.Errorf("holding a removed layer gave %v", err)
	}
}

func TestAHoldThatSucceedsBesideASweepLasts(t *testing.T) {
	t.Parallel()
	s, ctx := newDeployment(t), t.Context()
	for round := range 100 {
		layer, first := store.Layer{ID: fmt.Sprint(round)}, store.Holder{Queue: queue, Name: "first", Job: "gone"}
		must.Succeed(t, errors.Join(s.Store.AddLayer(ctx, first, layer), s.Store.ReleaseLayers(ctx, queue, first.Name)))
		var held, swept error
		var race sync.WaitGroup
		race.Go(func() {
			held = s.Store.HoldLayers(ctx, store.Holder{Queue: queue, Name: "second", Job: "any"}, []store.Layer{layer})
		})
		race.Go(func() { _, swept = s.Store.DeleteOlder(ctx, store.AgingLayers, 0, batchSize) })
		race.Wait()
		known, err := s.Store.KnownLayers(ctx, queue, []string{layer.ID})
		if must.Succeed(t, errors.Join(err, swept)); (held == nil) != (len(known) == 1) || (held != nil && !errors.Is(held, store.ErrLayerGone)) {
			t.Fatalf("the hold gave %v, and %d layers are left", held, len(known))
		}
	}
}
