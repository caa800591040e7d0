package layers

import (
	"math/rand/v2"
	"testing"

	"github.com/sandpit-run/sandpit/runtimes/layer"
	"github.com/sandpit-run/sandpit/store"
)

func TestListsStayShortAndLittleIsStoredAgain(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for name, sizeOf := range map[string]func(generation int) int64{
		"equal":       func(int) int64 { return 100 << 10 },
		"of any size": func(int) int64 { return 1 << (12 + random.IntN(16)) },
		"shrinking":   func(generation int) int64 { return 1 << (40 - 2*(generation%15)) },
		"growing":     func(generation int) int64 { return int64(generation+1) << 12 },
	} {
		var list []store.Layer
		var changed, stored int64
		longest := 0
		for generation := range 5000 {
			top := store.Layer{Bytes: sizeOf(generation), Entries: 1}
			top.Growth, changed = top.Bytes, changed+top.Bytes
			list = append(list, top)
			if from := mergeFrom(list); from < len(list) {
				top = store.Layer{Bytes: Bytes(list[from:]), Growth: Bytes(list[from:]), Entries: 1}
				list = append(list[:from], store.Layer{Entries: 1}, top) // The first holds the deletions.
			}
			stored, longest = stored+top.Bytes, max(longest, len(list))
		}
		if t.Logf("%s: %d layers, %.1f times the changes", name, longest, float64(stored)/float64(changed)); longest > mostLayers || stored > 12*changed {
			t.Fail()
		}
	}
}

func TestAListThatMayHaveTooManyEntriesIsMergedWhole(t *testing.T) {
	for entries, want := range map[int]int{1: 2, 2: 0} {
		if from := mergeFrom([]store.Layer{{Entries: layer.DefaultMaxEntries - 1}, {Entries: entries}}); from != want {
			t.Errorf("with %d more entries, it merges from %d", entries, from)
		}
	}
}
