package layers_test

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/nats-io/nats.go"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/rig"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/layer"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/internal/layers"
)

const queue = jobs.DefaultQueue

var holder = store.Holder{Queue: queue, Name: "test", Job: "test"}

func TestMain(m *testing.M) { testenv.Main(m) }

func newStore(t *testing.T, r *rig.Rig, cacheBytes int64) *layers.Store {
	s := &layers.Store{Records: r.Store, Buckets: r.Broker, Dir: t.TempDir(), CacheBytes: cacheBytes}
	t.Cleanup(s.Close)
	return s
}

// extend adds a layer with one file, or with its deletion if the content is nil.
func extend(t *testing.T, s *layers.Store, list []store.Layer, name string, content []byte) []store.Layer {
	t.Helper()
	draft, err := s.Draft(func(to io.Writer) error {
		archive, header := tar.NewWriter(to), &tar.Header{Name: name, Size: int64(len(content))}
		if content == nil {
			header.Typeflag = tar.TypeChar
		}
		must.Succeed(t, archive.WriteHeader(header))
		_, err := archive.Write(content)
		return errors.Join(err, archive.Close())
	})
	must.Succeed(t, err)
	defer draft.Close()
	list, err = s.Extend(t.Context(), holder, runtimes.TreeWorkspace, list, draft)
	must.Succeed(t, err)
	return list
}

func files(t *testing.T, s *layers.Store, list []store.Layer) (map[string]string, error) {
	var flat bytes.Buffer
	if _, err := s.Flatten(t.Context(), &flat, queue, list); err != nil {
		return nil, err
	}
	for found, entries := map[string]string{}, tar.NewReader(&flat); ; {
		header, err := entries.Next()
		if err != nil {
			return found, nil
		}
		content, _ := io.ReadAll(entries)
		found[header.Name] = string(content)
	}
}

func noise(seed byte, size int) []byte {
	content := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(content)
	return content
}

func TestALongLineOfWorkspacesKeepsItsFilesAndItsBase(t *testing.T) {
	t.Parallel()
	r, random := rig.New(t), rand.New(rand.NewPCG(1, 2))
	s, want := newStore(t, r, 1<<30), map[string]string{"large": string(noise(0, 17<<20)), "file0": "first"}
	list := extend(t, s, extend(t, s, nil, "large", []byte(want["large"])), "file0", []byte("first"))
	base := list[0]
	for generation := range 60 {
		name, content := fmt.Sprint("file", random.IntN(8)), fmt.Append(nil, generation)
		if want[name] = string(content); random.IntN(3) == 0 {
			delete(want, name)
			content = nil
		}
		list = extend(t, s, list, name, content)
	}
	if len(list) > 16 || list[0] != base {
		t.Errorf("the list has %d layers, and begins with %+v", len(list), list[0])
	}
	if got, err := files(t, newStore(t, r, 1<<30), list); err != nil || !maps.Equal(got, want) {
		delete(got, "large")
		t.Errorf("another worker reads %v (%v)", got, err)
	}
}

func TestALayerIsFetchedOnceWhileTheBudgetHasRoom(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	writer := newStore(t, r, 1<<20)
	a, b := extend(t, writer, nil, "a", noise(1, 100<<10)), extend(t, writer, nil, "b", noise(2, 100<<10))
	var requests atomic.Int64
	watch, err := r.Conn.Subscribe("$JS.API.STREAM.MSG.GET.OBJ_sandpit_layers-"+queue, func(*nats.Msg) { requests.Add(1) })
	must.Succeed(t, err)
	fetches := func(s *layers.Store, list []store.Layer) int64 {
		var readers sync.WaitGroup
		for range 4 {
			readers.Go(func() {
				if _, err := files(t, s, list); err != nil {
					t.Error(err)
				}
			})
		}
		readers.Wait()
		must.Succeed(t, r.Conn.Flush())
		testenv.Eventually(t, "the requests are counted", func() bool { pending, _, _ := watch.Pending(); return pending == 0 })
		return requests.Swap(0) / 2 // One is for the object's metadata, and one for its chunk.
	}
	small := newStore(t, r, 150<<10)
	got := fmt.Sprint(fetches(writer, a), fetches(small, a), fetches(small, a), fetches(small, b), fetches(small, a))
	if got != "0 1 0 1 1" {
		t.Errorf("fetched %s times", got)
	}
}

func TestALayerThatIsNotWhatWasStoredIsLost(t *testing.T) {
	t.Parallel()
	r := rig.New(t, "other")
	list, bucket := extend(t, newStore(t, r, 0), nil, "a", []byte("content")), r.Broker.Layers(queue)
	name, reader := list[0].ID+".0", newStore(t, r, 1<<20)
	if _, err := reader.Flatten(t.Context(), io.Discard, "other", list); !errors.Is(err, layers.ErrLost) {
		t.Errorf("from another queue, got %v", err)
	}
	for cause, damage := range map[string]func() error{
		"hash":      func() error { return bucket.Put(t.Context(), name, bytes.NewReader(make([]byte, list[0].StoredBytes))) },
		"damaged":   func() error { return bucket.Put(t.Context(), name, bytes.NewReader(make([]byte, 1<<20))) },
		"not found": func() error { return bucket.Delete(t.Context(), name) },
	} {
		must.Succeed(t, damage())
		if _, err := files(t, reader, list); !errors.Is(err, layers.ErrLost) || !strings.Contains(err.Error(), cause) {
			t.Errorf("got %v, want %s", err, cause)
		}
	}
	_, err := reader.Draft(func(to io.Writer) error { _, err := to.Write(noise(3, 1<<20)); return err })
	if !errors.Is(err, layer.ErrDamaged) {
		t.Errorf("a draft that is no layer gave %v", err)
	}
}
