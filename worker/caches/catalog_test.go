package caches

import (
	"errors"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/store"
)

func add(t *testing.T, catalog *Catalog, name, tool, content string) store.Cache {
	t.Helper()
	cache, err := catalog.add(t.Context(), store.Cache{Name: name, Tool: tool}, workspaceOf(t, file("cache/package", content)))
	must.Succeed(t, err)
	return cache
}

func contentOf(t *testing.T, catalog *Catalog, reference string) (string, error) {
	t.Helper()
	mounts, _, err := catalog.Resolve(t.Context(), []string{reference})
	if err != nil {
		return "", err
	}
	tree, err := mounts[0].Open(t.Context())
	if err != nil {
		return "", err
	}
	defer func() { _ = tree.Close() }()
	entries, err := readTree(tree)
	if err != nil {
		return "", err
	}
	return entries[0].content, nil
}

func TestVersionsAreImmutableAndReachEveryReplica(t *testing.T) {
	t.Parallel()
	here, there := twoReplicas(t)
	expect := func(reference, want string) {
		t.Helper()
		if got, err := contentOf(t, there, reference); got != want {
			t.Errorf("%s holds %.20q, want %.20q: %v", reference, got, want, err)
		}
	}
	large := strings.Repeat("several chunks ", 200_000)
	first, second := add(t, here, "deps", "pip", large), add(t, here, "deps", "pip", "second")
	add(t, here, "deps-2", "pip", "second")
	expect("deps", "second")
	expect("deps@"+first.Version, large)

	if again := add(t, here, "deps", "pip", large); again.Version != first.Version {
		t.Errorf("the same tree is %s and %s", first.Version, again.Version)
	}
	expect("deps", large)
	listed, err := there.List(t.Context())
	if err != nil || len(listed) != 3 || listed[0].Version != first.Version || listed[1].Version != second.Version || listed[0].Bytes < int64(len(large)) {
		t.Errorf("the list is %+v, %v", listed, err)
	}

	for _, removal := range [][2]string{{"deps@" + first.Version, first.Version}, {"deps", second.Version}} {
		expect("deps@"+second.Version, "second")
		if versions, err := here.Remove(t.Context(), removal[0]); err != nil || !slices.Equal(versions, removal[1:]) {
			t.Errorf("removing %s gave %q, %v", removal[0], versions, err)
		}
	}
	_, err = here.Remove(t.Context(), "deps")
	wantError(t, err, `there is no cache "deps"`)
	expect("deps-2", "second")
	objects, err := here.archives.js.ObjectStore(t.Context(), bucket)
	must.Succeed(t, err)
	if left, err := objects.List(t.Context()); err != nil || len(left) != 1 {
		t.Errorf("%d objects are left, %v", len(left), err)
	}
}

func TestResolveBlamesTheJobOnlyForItsOwnFaults(t *testing.T) {
	t.Parallel()
	catalog, _ := twoReplicas(t)
	old := add(t, catalog, "web", "npm", "1")
	current := add(t, catalog, "web", "npm", "2")
	add(t, catalog, "tools", "npm", "3")
	add(t, catalog, "future", "maven", "4")
	for names, want := range map[string]string{
		"missing":                `there is no cache "missing"`,
		"web@0123456789abcdef":   "there is no cache",
		"web@latest":             "no valid version",
		"web@":                   "no valid version",
		"../web":                 "1 to 64 of",
		"web\x00":                "1 to 64 of",
		"web tools":              "reads only one cache",
		"web web@" + old.Version: "two versions",
		"future":                 "does not know",
	} {
		_, _, err := catalog.Resolve(t.Context(), strings.Fields(names))
		wantError(t, err, want)
		if refusal, ok := errors.AsType[*jobs.InvalidError](err); !ok || refusal.Field != "caches" {
			t.Errorf("%q gave a %T", names, err)
		}
	}
	if mounts, _, err := catalog.Resolve(t.Context(), []string{"web", "web@" + current.Version}); err != nil || len(mounts) != 1 {
		t.Errorf("one version named twice gave %+v, %v", mounts, err)
	}

	catalog.store.(*store.Store).Close()
	_, _, err := catalog.Resolve(t.Context(), []string{"web"})
	if _, blamed := errors.AsType[*jobs.InvalidError](err); err == nil || blamed {
		t.Errorf("with no database: %v", err)
	}
	if mounts, env, err := catalog.Resolve(t.Context(), nil); err != nil || mounts != nil || env(nil, nil) != nil {
		t.Errorf("no names gave %+v, %v", mounts, err)
	}
}

func TestAChangedTreeIsNeverReadWhole(t *testing.T) {
	t.Parallel()
	catalog, _ := twoReplicas(t)
	cache := add(t, catalog, "deps", "pip", "good")
	objects, err := catalog.archives.js.ObjectStore(t.Context(), bucket)
	must.Succeed(t, err)
	for _, other := range []io.Reader{workspaceOf(t, file("package", "evil")), strings.NewReader("")} {
		_, err = objects.Put(t.Context(), jetstream.ObjectMeta{Name: objectName(cache.Name, cache.Version)}, other)
		must.Succeed(t, err)
		_, err = contentOf(t, catalog, "deps")
		wantError(t, err, "is damaged")
	}
	add(t, catalog, "deps", "pip", "good")
	if content, err := contentOf(t, catalog, "deps"); content != "good" {
		t.Errorf("after a new fill: %q, %v", content, err)
	}
}

func TestAnExportThatFailsLateStoresNothing(t *testing.T) {
	t.Parallel()
	catalog, _ := twoReplicas(t)
	workspace := io.MultiReader(workspaceOf(t, file("cache/package", "x")), iotest.ErrReader(runtimes.ErrTooLarge))
	if _, err := catalog.add(t.Context(), store.Cache{Name: "deps", Tool: "pip"}, workspace); !errors.Is(err, runtimes.ErrTooLarge) {
		t.Errorf("got %v", err)
	}
	if listed, err := catalog.List(t.Context()); err != nil || len(listed) > 0 {
		t.Errorf("the list is %+v, %v", listed, err)
	}
}

func TestAToolIsOfflineUnlessTheStepMayReachItsRegistry(t *testing.T) {
	mirror := []string{"mirror.test:443"}
	caches := []store.Cache{
		{Name: "a", Tool: "pip", Hosts: []string{"wheels.test:443"}},
		{Name: "b", Tool: "pip", Hosts: []string{"wheels.test:443"}},
		{Name: "c", Tool: "go", Hosts: mirror, Registry: "https://mirror.test/go"},
		{Name: "d", Tool: "cargo", Hosts: mirror, Registry: "https://mirror.test/cargo"},
	}
	const pip, cargo = "PIP_FIND_LINKS=/caches/a /caches/b;PIP_NO_INDEX=1;", "CARGO_HOME=/caches/d/home;CARGO_NET_OFFLINE=true;"
	for allow, want := range map[string]string{
		"":            pip + cargo + "GOPROXY=file:///caches/c;GOSUMDB=off",
		"api.test":    pip + cargo + "GOPROXY=file:///caches/c;GOSUMDB=off",
		"wheels.test": cargo + "GOPROXY=file:///caches/c;GOSUMDB=off",
		"mirror.test": pip + cargo + "GOPROXY=https://mirror.test/go;GOSUMDB=off",
	} {
		if got := strings.Join(stepEnv(caches, strings.Fields(allow), nil), ";"); got != want {
			t.Errorf("with %q: got %s", allow, got)
		}
	}
}
