package layers

import (
	"context"
	"io"
	"slices"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/layer"
	"github.com/sandpit-run/sandpit/store"
)

const (
	// mergeCount is how many layers of like sizes lie on top of a list before they are merged.
	mergeCount = 8
	// mostLayers bounds a list whatever its layers' sizes. It leaves room for drafts on top of it.
	mostLayers = runtimes.MaxLayers / 2
)

// Extend lays drafts on a list, stores what is new, and has the holder hold it. The list must be held already.
// A draft that changes nothing is left out. A tree with too many entries is a *runtimes.ExportError.
// After an error it may be called again.
func (s *Store) Extend(ctx context.Context, holder store.Holder, tree runtimes.Tree, list []store.Layer, drafts ...*Draft) ([]store.Layer, error) {
	isEmpty := func(draft *Draft) bool { return draft == nil || draft.Entries == 0 }
	drafts = slices.DeleteFunc(slices.Clone(drafts), isEmpty)
	whole, readable := slices.Clone(list), s.Mountable(holder.Queue, list)
	for _, draft := range drafts {
		whole, readable = append(whole, draft.Layer), append(readable, draft.Mountable(holder.Queue))
	}
	if from := min(mergeFrom(whole), len(list)); len(drafts) > 0 && mergeFrom(whole) < len(whole) {
		deletions, content, err := s.merge(ctx, tree, readable[from:], from > 0 || tree == runtimes.TreeRoot)
		defer deletions.Close() //nolint:staticcheck // After an error, one may be open and the other nil.
		defer content.Close()
		if err != nil {
			return nil, err
		}
		if from > 0 {
			content.Growth = 0
			for _, merged := range whole[from:] {
				content.Growth += merged.Growth
			}
		}
		list, drafts = list[:from], slices.DeleteFunc([]*Draft{deletions, content}, isEmpty)
	}
	list = slices.Clone(list)
	for _, draft := range drafts {
		if err := s.Put(ctx, holder, draft); err != nil {
			return nil, err
		}
		list = append(list, draft.Layer)
	}
	return list, nil
}

// mergeFrom gives the first of the layers to merge, or the list's length if none are. A layer is only merged with others
// that together have half its weight. So a byte is stored again a logarithmic number of times, and a list grows as slowly.
func mergeFrom(list []store.Layer) int {
	weight := func(stored store.Layer) int64 {
		const ofLayer, ofEntry = 64 << 10, 1 << 10
		return ofLayer + stored.Bytes + int64(stored.Entries)*ofEntry
	}
	entries := 0
	for _, stored := range list {
		entries += stored.Entries
	}
	if entries > layer.DefaultMaxEntries {
		return 0 // Only a merge of all can tell whether the tree itself has too many, and it fails if so.
	}
	least := 1
	if len(list) > mostLayers {
		least = mostLayers / 2
	}
	from, above := len(list), int64(0)
	for ; from > 0 && (len(list)-from < least || weight(list[from-1]) <= 2*above); from-- {
		above += weight(list[from-1])
	}
	if len(list)-from < mergeCount {
		return len(list)
	}
	if Bytes(list) < Unpacked(list)/4 {
		return 0 // Most of what the list holds has been deleted or replaced.
	}
	return from
}

func (s *Store) merge(ctx context.Context, tree runtimes.Tree, layers []runtimes.Layer, overOthers bool) (deletions, content *Draft, err error) {
	merge := func(forDeletions io.Writer) (err error) {
		content, err = s.Draft(func(to io.Writer) error {
			_, err := layer.Merge(to, forDeletions, sources(ctx, layers), s.Checked(tree))
			return err
		})
		return err
	}
	if overOthers {
		deletions, err = s.Draft(merge)
	} else {
		err = merge(nil)
	}
	return deletions, content, err
}
