package runner

import (
	"io"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/worker/internal/builds"
	"github.com/sandpit-run/sandpit/worker/plan"
)

func TestABuildsKeyHoldsAllThatCanAffectItAndNoMore(t *testing.T) {
	origin := func(content string) *io.SectionReader {
		return io.NewSectionReader(strings.NewReader(content), 0, int64(len(content)))
	}
	keyAfter := func(change func(*Request)) builds.Key {
		request := Request{
			Plan: plan.Plan{
				Runtime: runtimes.Docker, Steps: []plan.Step{{Kind: jobs.KindBuild, Argv: []string{"cc", "a"}}, {Kind: jobs.KindRun}},
				Files: []runtimes.File{{Path: "a", Content: []byte("xy")}, {Path: "b"}},
			},
			Origin: origin("kept"), CacheMounts: []runtimes.Cache{{Name: "pip", Version: "1"}},
		}
		change(&request)
		key, err := request.buildKey("digest")
		must.Succeed(t, err)
		return key
	}
	plain := keyAfter(func(*Request) {})
	seen := map[builds.Key]string{plain: "nothing"}
	for name, change := range map[string]func(*Request){
		"runtime":          func(r *Request) { r.Runtime = runtimes.GVisor },
		"command":          func(r *Request) { r.Steps[0].Argv = []string{"cc a"} },
		"environment":      func(r *Request) { r.Steps[0].Env = []string{"A=1"} },
		"stdin":            func(r *Request) { r.Steps[0].Stdin = []byte("in") },
		"time limit":       func(r *Request) { r.Steps[0].Limits.TimeoutS = 1 },
		"memory limit":     func(r *Request) { r.Steps[0].Limits.MemoryMB = 1 },
		"output limit":     func(r *Request) { r.Steps[0].Limits.OutputBytes = 1 },
		"file name":        func(r *Request) { r.Files[0].Path = "c" },
		"file content":     func(r *Request) { r.Files[0].Content = []byte("xz") },
		"file boundary":    func(r *Request) { r.Files[0].Content, r.Files[1].Content = []byte("x"), []byte("y") },
		"file mode":        func(r *Request) { r.Files[0].Executable = true },
		"origin":           func(r *Request) { r.Origin = origin("kepT") },
		"no origin":        func(r *Request) { r.Origin = nil },
		"remove":           func(r *Request) { r.Remove = []string{"old"} },
		"user":             func(r *Request) { r.User = "root" },
		"working folder":   func(r *Request) { r.Steps[0].Dir = "/testbed" },
		"root layer":       func(r *Request) { r.Storage.Root = []runtimes.Layer{{Key: "a"}} },
		"other root layer": func(r *Request) { r.Storage.Root = []runtimes.Layer{{Key: "b"}} },
		"writable root":    func(r *Request) { r.Storage.WritableRoot = true },
		"cache version":    func(r *Request) { r.CacheMounts[0].Version = "2" },
		"cache settings":   func(r *Request) { r.CacheEnv = func(_, _ []string) []string { return []string{"B=1"} } },
	} {
		key := keyAfter(change)
		if other, same := seen[key]; same {
			t.Errorf("changing %s gives the same key as changing %s", name, other)
		}
		seen[key] = name
	}
	asked := Request{Plan: plan.Plan{Steps: []plan.Step{{}}}}
	one, errOne := asked.buildKey("one image")
	if other, err := asked.buildKey("another"); one == other || err != nil || errOne != nil {
		t.Errorf("two images have one key (%v, %v)", errOne, err)
	}
	for name, change := range map[string]func(*Request){
		"the run's input":  func(r *Request) { r.Steps[1].Stdin = make([]byte, runtimes.SmallStdinMB<<20+1) },
		"the run's limits": func(r *Request) { r.Steps[1].Limits.MemoryMB = 1 },
		"no run":           func(r *Request) { r.Steps = r.Steps[:1] },
		"what is returned": func(r *Request) { r.Artifacts, r.KeepWorkspace = []string{"*"}, true },
	} {
		if keyAfter(change) != plain {
			t.Errorf("%s changes the key", name)
		}
	}
}
