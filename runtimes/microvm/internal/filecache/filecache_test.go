package filecache

import (
	"context"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
)

func item(family, version string) Item {
	return Item{Family: family, Version: version, Build: func(_ context.Context, file *os.File) error {
		_, err := file.WriteString(version)
		return err
	}}
}

func needed(t *testing.T, cache Cache) map[string]bool {
	t.Helper()
	entries, err := cache.Entries()
	must.Succeed(t, err)
	found := map[string]bool{}
	for _, entry := range entries {
		found[entry.Name] = entry.Needed
	}
	return found
}

// The callers share only the folder, and each opens the lock anew, as processes do.
func TestManyCallersBuildOnce(t *testing.T) {
	dir, links := t.TempDir(), t.TempDir()
	var builds atomic.Int32
	slow := Item{Family: "../odd/name", Version: "1", Build: func(_ context.Context, file *os.File) error {
		builds.Add(1)
		time.Sleep(50 * time.Millisecond)
		_, err := file.WriteString("whole")
		return err
	}}
	var callers sync.WaitGroup
	for _, name := range strings.Split("abcdefgh", "") {
		callers.Go(func() {
			link := filepath.Join(links, name)
			err := Cache{dir}.Link(t.Context(), slow, link)
			if content, _ := os.ReadFile(link); err != nil || string(content) != "whole" {
				t.Errorf("got %q, %v", content, err)
			}
		})
	}
	callers.Wait()
	if entries := needed(t, Cache{dir}); builds.Load() != 1 || len(entries) != 1 {
		t.Errorf("%d builds left %v", builds.Load(), entries)
	}
}

func TestFailedAndDeadBuildersLeaveNoHalfFile(t *testing.T) {
	cache, good := Cache{t.TempDir()}, item("disk", "1")
	cause := errors.New("the export broke")
	bad := Item{Family: "disk", Version: "1", Build: func(ctx context.Context, file *os.File) error {
		return errors.Join(good.Build(ctx, file), cause)
	}}
	if _, err := cache.Path(t.Context(), bad); !errors.Is(err, cause) || len(needed(t, cache)) != 0 {
		t.Fatalf("got %v, and left %v", err, needed(t, cache))
	}

	part := good.fileName() + partSuffix
	must.Succeed(t, os.WriteFile(filepath.Join(cache.Dir, part), []byte("what a dead builder wrote"), 0o600))
	if got := needed(t, cache); !maps.Equal(got, map[string]bool{part: false}) {
		t.Errorf("a dead builder's file shows as %v", got)
	}
	path, err := cache.Path(t.Context(), good)
	if content, _ := os.ReadFile(path); err != nil || string(content) != "1" {
		t.Errorf("got %q, %v", content, err)
	}
}

func TestABuildIsNotRemovedAndItsWaitersCanLeave(t *testing.T) {
	cache, same := Cache{t.TempDir()}, item("disk", "1")
	part := same.fileName() + partSuffix
	_, err := cache.Path(t.Context(), Item{Family: "disk", Version: "1", Build: func(ctx context.Context, _ *os.File) error {
		if !needed(t, cache)[part] || cache.Remove(part) == nil {
			t.Error("a janitor could take a file that is being built")
		}
		ctx, cancel := context.WithCancel(ctx)
		cancel()
		if _, err := cache.Path(ctx, same); !errors.Is(err, context.Canceled) {
			t.Errorf("a cancelled waiter got %v", err)
		}
		return nil
	}})
	must.Succeed(t, err)
}

func TestOnlySupersededAndForgottenFilesAreUnneeded(t *testing.T) {
	cache, link := Cache{t.TempDir()}, filepath.Join(t.TempDir(), "link")
	superseded, linked, newest, forgotten := item("a", "1"), item("a", "2"), item("a", "3"), item("b", "1")
	for i, item := range []Item{superseded, linked, newest, forgotten} {
		path, err := cache.Path(t.Context(), item)
		must.Succeed(t, err, os.Chtimes(path, time.Now().Add(-maxUnused-time.Hour), time.Unix(int64(1000+i), 0)))
	}
	_, err := cache.Path(t.Context(), newest)
	must.Succeed(t, err, cache.Link(t.Context(), linked, link))
	want := map[string]bool{superseded.fileName(): false, linked.fileName(): true, newest.fileName(): true, forgotten.fileName(): false}
	if got := needed(t, cache); !maps.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}

	must.Succeed(t, cache.Remove(linked.fileName()), cache.Remove(linked.fileName()))
	if content, err := os.ReadFile(link); string(content) != "2" || len(needed(t, cache)) != 3 {
		t.Errorf("after the removal the link holds %q (%v), and the cache %v", content, err, needed(t, cache))
	}
}
