package store_test

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/store"
)

// looseLayer is stored, and held by nothing.
func looseLayer(t *testing.T, s *store.Store, id string, size int64) []store.Layer {
	t.Helper()
	layer := store.Layer{ID: id, StoredBytes: size}
	must.Succeed(t, errors.Join(s.AddLayer(t.Context(), store.Holder{Queue: "q", Name: "test"}, layer), s.ReleaseLayers(t.Context(), "q", "test")))
	return []store.Layer{layer}
}

func wantLayersLeft(t *testing.T, s *store.Store, want ...string) {
	t.Helper()
	_, err := s.DeleteOlder(t.Context(), store.AgingLayers, 0, 100)
	must.Succeed(t, err)
	left, err := s.KnownLayers(t.Context(), "q", []string{"a", "b", "c"})
	if slices.Sort(left); err != nil || !slices.Equal(left, want) {
		t.Errorf("the layers left are %v, want %v (%v)", left, want, err)
	}
}

func TestVersionsCountUpAndHoldTheirLayers(t *testing.T) {
	t.Parallel()
	s, ctx := migrated(t), t.Context()
	first := claimed(t, s, "first")
	oldest := store.Template{Name: "app", Root: looseLayer(t, s, "a", 1), Workspace: looseLayer(t, s, "b", 2), Env: []string{"A=b"}}
	for range 2 {
		if version, err := s.AddTemplate(ctx, first, oldest); version != 1 || err != nil {
			t.Fatalf("one job recorded version %d: %v", version, err)
		}
	}
	if found, err := s.Template(ctx, "q", "app", 0); err != nil || found.Bytes != 3 || !slices.Equal(found.Workspace, oldest.Workspace) || found.Env[0] != "A=b" {
		t.Errorf("got %+v, %v", found, err)
	}
	wantLayersLeft(t, s, "a", "b")

	var builds sync.WaitGroup
	for i := range store.KeptVersions {
		claim := claimed(t, s, fmt.Sprint("build", i))
		builds.Go(func() {
			if _, err := s.AddTemplate(ctx, claim, store.Template{Name: "app", Root: oldest.Root}); err != nil {
				t.Error(err)
			}
		})
	}
	builds.Wait()
	listed, err := s.Templates(ctx, "q")
	if err != nil || len(listed) != 1 || listed[0].Version != 21 || len(listed[0].Versions) != 20 || listed[0].Versions[0] != 2 {
		t.Fatalf("got %+v, %v", listed, err)
	}
	wantLayersLeft(t, s, "a")
	_, lookupErr := s.Template(ctx, "other", "app", 0)
	if _, err := s.RemoveTemplate(ctx, "other", "app", 0); !errors.Is(err, store.ErrNotFound) || !errors.Is(lookupErr, store.ErrNotFound) {
		t.Errorf("another queue got %v and %v", lookupErr, err)
	}
	_, err = s.RemoveTemplate(ctx, "q", "app", 0)
	must.Succeed(t, err)
	wantLayersLeft(t, s)

	last := claimed(t, s, "last")
	if _, err := s.AddTemplate(ctx, last, oldest); !errors.Is(err, store.ErrLayerGone) {
		t.Errorf("with layers that are gone: %v", err)
	}
	if _, err := s.AddTemplate(ctx, store.Claim{Queue: "q", ID: last.ID, Epoch: last.Epoch - 1}, store.Template{Name: "app"}); !errors.Is(err, store.ErrFenced) {
		t.Errorf("with a lost claim: %v", err)
	}
	if version, err := s.AddTemplate(ctx, last, store.Template{Name: "app"}); version != 22 || err != nil {
		t.Errorf("after the removal came version %d: %v", version, err)
	}
}

func TestCachedStepsAreBoundedAndLetTheirLayersGo(t *testing.T) {
	t.Parallel()
	s, ctx := migrated(t), t.Context()
	save := func(key, layer string) {
		must.Succeed(t, s.SaveTemplateStep(ctx, "q", key, store.Workspace{}, store.Workspace{Root: looseLayer(t, s, layer, 8<<30)}))
	}
	save("one", "a")
	save("two", "b")
	claim := claimed(t, s, "build")
	if left, err := s.TemplateStep(ctx, claim, "one"); err != nil || left.Root[0].ID != "a" {
		t.Errorf("got %+v, %v", left, err)
	}
	if _, err := s.TemplateStep(ctx, store.Claim{Queue: "other", ID: "build"}, "one"); !errors.Is(err, store.ErrNotFound) {
		t.Errorf("another queue got %v", err)
	}
	save("three", "c")
	wantLayersLeft(t, s, "a", "c")
	save("three", "b")
	wantLayersLeft(t, s, "a", "b")
	_, err := s.DeleteOlder(ctx, store.AgingTemplateSteps, 0, 100)
	must.Succeed(t, err)
	// The build that took it is still running.
	wantLayersLeft(t, s, "a")
}
