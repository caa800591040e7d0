//go:build linux

package spawner

import (
	"errors"
	"os"
	"path"
	"slices"
	"testing"
	"time"
)

func newTestStore(t *testing.T, budget int64) *store {
	s, err := openStore(t.TempDir(), budget)
	if err != nil {
		t.Fatal(err)
	}
	s.spare = 0
	return s
}

func wantEntries(t *testing.T, dir string, want ...string) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	var names []string
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	if err != nil || !slices.Equal(names, want) {
		t.Errorf("%s has %q, not %q (%v)", dir, names, want, err)
	}
}

func TestTheLeastRecentlyUsedLayersGoUnlessInUse(t *testing.T) {
	s := newTestStore(t, 30)
	for i, name := range []string{"held", "used-again", "oldest", "older", "new"} {
		mark, err := s.obtain(name, func(string) (int64, error) { return 10, nil })
		then := time.Unix(int64(i+1), 0)
		if err := errors.Join(err, os.Chtimes(path.Join(s.ready, name), then, then)); err != nil {
			t.Fatal(err)
		}
		if name == "held" {
			defer closeAll(mark)
		} else {
			closeAll(mark)
		}
	}
	mark, err := s.use("used-again")
	if closeAll(mark); err != nil {
		t.Fatal(err)
	}
	s.tidy()
	wantEntries(t, s.ready, "held", "new", "used-again")
	s.budget = 0
	if s.tidy() {
		t.Error("a layer in use fits no budget")
	}
	wantEntries(t, s.ready, "held")
	wantEntries(t, s.partial)
	if _, err := s.use("new"); !errors.Is(err, errMissing) {
		t.Errorf("a layer that has gone: %v", err)
	}
}

func TestLayersAlsoGoWhenTheyAreManyOrTheHostIsFull(t *testing.T) {
	s := newTestStore(t, 1<<40)
	s.mostLayers = 2
	for i, name := range []string{"old", "newer", "newest"} {
		mark, err := s.obtain(name, func(string) (int64, error) { return 10, nil })
		closeAll(mark)
		then := time.Unix(int64(i+1), 0)
		if err := errors.Join(err, os.Chtimes(path.Join(s.ready, name), then, then)); err != nil {
			t.Fatal(err)
		}
	}
	if !s.tidy() {
		t.Error("the store does not fit")
	}
	wantEntries(t, s.ready, "newer", "newest")
	s.spare = 1 << 60
	s.tidy()
	wantEntries(t, s.ready)
}

func TestWhatACrashLeftIsNeverUsed(t *testing.T) {
	s := newTestStore(t, 100)
	for _, dir := range []string{s.partial + "/layer/files/half", s.partial + "/other/files", s.layers + "/earlier-boot/ready/layer/files"} {
		if err := os.MkdirAll(dir, 0o755); err != nil {
			t.Fatal(err)
		}
	}
	mark, err := s.obtain("layer", func(dir string) (int64, error) {
		s.tidy()
		if _, err := s.use("layer"); !errors.Is(err, errMissing) {
			t.Errorf("a layer that is being unpacked: %v", err)
		}
		return 1, os.Mkdir(dir+"/whole", 0o755)
	})
	if closeAll(mark); err != nil {
		t.Fatal(err)
	}
	wantEntries(t, s.ready+"/layer/files", "whole")
	wantEntries(t, s.partial)
	wantEntries(t, s.layers, path.Base(path.Dir(s.ready)))
}

func TestAnAccountIsAddedBesideTheImages(t *testing.T) {
	const root, node, ours = "root:x:0:0\n", "node:x:1000:1000\n", "sandpit:*:1000:1000\n"
	for _, c := range []struct {
		text string
		last bool
		want string
	}{
		{"", false, ours},
		{"root:x:0:0", false, root + ours},
		{root + node, false, root + ours + node},
		{root + node, true, root + node + ours},
		{"\n#\n" + node, false, "\n#\n" + ours + node},
		{node + ours, false, node + ours},
	} {
		if got := withAccount(c.text, ours, c.last); got != c.want {
			t.Errorf("%+v gave %q", c, got)
		}
	}
}
