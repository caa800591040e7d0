package worker_test

import (
	"encoding/json"
	"fmt"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/rig"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker"
	"github.com/sandpit-run/sandpit/worker/janitor"
	"github.com/sandpit-run/sandpit/worker/plan"
)

// onOwnHost gives a worker a deployment of its own, and so none of the layers that another has unpacked.
func onOwnHost(t *testing.T, name string) worker.Config {
	t.Helper()
	testenv.Image(t, "bash")
	return worker.Config{Runtimes: []runtimes.Runtime{testenv.Engine(t).Runtime(name)}, PoolMemoryMB: 1}
}

func onBothRuntimes(t *testing.T, test func(t *testing.T, r *rig.Rig, name string)) {
	t.Parallel()
	for _, name := range []string{runtimes.Docker, runtimes.GVisor} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, rig.New(t), name)
		})
	}
}

// next is a job that goes on from another, if one is named, and keeps its workspace.
func next(id, origin, line string) jobs.Job {
	job := from(origin, "set -e; "+line)
	job.ID, job.KeepWorkspace, job.Limits = id, true, jobs.Limits{TimeoutS: 120, CPUs: 1}
	return job
}

func asRoot(job jobs.Job) jobs.Job {
	job.User, job.WritableRoot = "root", true
	return job
}

func wantOutput(t *testing.T, r *rig.Rig, job jobs.Job, stdout string) jobs.Result {
	t.Helper()
	result := r.Run(t, job)
	if want(t, result, jobs.StatusSucceeded, "", ""); result.Stdout != stdout || result.Attempts != 1 || job.KeepWorkspace && !result.Workspace.Kept {
		t.Fatalf("%s: got %q in try %d with %+v, want %q", job.ID, result.Stdout, result.Attempts, result.Workspace, stdout)
	}
	return result
}

func storedBytes(t *testing.T, r *rig.Rig) int64 {
	t.Helper()
	bucket, err := r.Broker.JetStream().Stream(t.Context(), "OBJ_sandpit_layers-"+queue)
	must.Succeed(t, err)
	return int64(bucket.CachedInfo().State.Bytes)
}

// countFetches gives a function that tells how many reads of the bucket of layers there have been since it was last called.
func countFetches(t *testing.T, r *rig.Rig) func() int {
	watch, err := r.Conn.SubscribeSync("$JS.API.STREAM.MSG.GET.OBJ_sandpit_layers-" + queue)
	must.Succeed(t, err)
	return func() (count int) {
		must.Succeed(t, r.Conn.Flush())
		for {
			request, err := watch.NextMsg(0)
			if err != nil {
				return count
			}
			// Storing an object asks for its metadata too.
			if strings.Contains(string(request.Data), ".C.") {
				count++
			}
		}
	}
}

func releaseAndSweep(t *testing.T, r *rig.Rig, ids ...string) {
	t.Helper()
	for _, id := range ids {
		_, err := r.Broker.Release(t.Context(), queue, id)
		must.Succeed(t, err)
	}
	_, err := janitor.New(janitor.Config{Ledger: r.Ledger, Store: r.Store, Broker: r.Broker, Grace: time.Nanosecond}).Sweep(t.Context())
	must.Succeed(t, err)
}

func TestOnlyChangesAreStoredAndOnlyAnotherHostFetches(t *testing.T) {
	onBothRuntimes(t, func(t *testing.T, r *rig.Rig, name string) {
		_, stop := r.Worker(t, onOwnHost(t, name))
		fetches := countFetches(t, r)
		wantOutput(t, r, next("parent", "", "head -c 6M /dev/urandom > big; sha256sum big > sum; mkdir d e; echo old | tee a b d/f e/f >/dev/null"), "")
		whole := storedBytes(t, r)
		wantOutput(t, r, next("same", "parent", "ls"), "a\nb\nbig\nd\ne\nsum\n")
		if now := storedBytes(t, r); whole < 6<<20 || now != whole {
			t.Errorf("the parent stored %d bytes, and ls %d more", whole, now-whole)
		}
		edit := next("child", "same", "echo new >> a; mv d moved; mkdir d; ls -A d")
		edit.Remove, edit.Files, edit.Limits.DiskMB = []string{"b", "e"}, []jobs.File{{Path: "sent", Content: "sent\n"}}, 1
		kept := wantOutput(t, r, edit, "").Workspace
		look := next("", "child", "sha256sum -c sum; cat a sent; find . -type f | sort | xargs")
		const seen = "big: OK\nold\nnew\nsent\n./a ./big ./moved/f ./sent ./sum\n"
		wantOutput(t, r, look, seen)
		if added, fetched := storedBytes(t, r)-whole, fetches(); added > 4096 || fetched != 0 || kept.Bytes>>20 != 6 {
			t.Errorf("an edit stored %d bytes, fetched %d times, and left %d bytes", added, fetched, kept.Bytes)
		}

		// Only what a job adds counts against disk_mb.
		rewrite, grow := next("", "child", "echo >> big; head -c 900K /dev/zero > new"), next("", "child", "echo >> big; head -c 1500K /dev/zero > new")
		rewrite.Limits.DiskMB, grow.Limits.DiskMB, grow.KeepWorkspace = 1, 1, false
		wantOutput(t, r, rewrite, "")
		want(t, r.Run(t, grow), jobs.StatusFailed, jobs.ReasonDiskFull, "disk_mb, of 1 MB")

		releaseAndSweep(t, r, "parent", "same")
		stop()
		r.Worker(t, onOwnHost(t, name))
		look.KeepWorkspace = false
		for _, first := range []bool{true, false} {
			if wantOutput(t, r, look, seen); (fetches() > 0) != first {
				t.Errorf("on another host, the first job is %t, but fetching is not", first)
			}
		}
		want(t, r.Run(t, from("parent", ":")), jobs.StatusRejected, jobs.ReasonInvalidJob, "released")

		tested := from("child", "cat a - | tee b; rm a")
		tested.Limits.TimeoutS, tested.Tests = 120, []jobs.Test{{Stdin: "1"}, {Stdin: "2"}}
		if result := r.Run(t, tested); result.TestsPassed == nil || *result.TestsPassed != 2 || result.Tests[1].Stdout != "old\nnew\n2" {
			t.Errorf("tests on a mounted workspace gave %+v", result)
		}
	})
}

func TestALongLineKeepsItsRootAndItsWorkspace(t *testing.T) {
	onBothRuntimes(t, func(t *testing.T, r *rig.Rig, name string) {
		const generations = 10
		config := onOwnHost(t, name)
		config.WorkspaceMB = 2
		r.Worker(t, config)
		wantOutput(t, r, asRoot(next("0", "", "rm /usr/bin/tac; mkdir /opt/0 0; echo secret > /opt/mine; chmod 600 /opt/mine")), "")
		for i := 1; i <= generations; i++ {
			line := fmt.Sprintf("for top in /opt .; do mv $top/%d $top/%d; echo %[2]d >> $top/%[2]d/log; done", i-1, i)
			wantOutput(t, r, asRoot(next(fmt.Sprint(i), fmt.Sprint(i-1), line)), "")
			releaseAndSweep(t, r, fmt.Sprint(i-1))
		}
		last := fmt.Sprint(generations)
		record, err := r.Store.Summary(t.Context(), queue, last)
		must.Succeed(t, err)
		kept, err := r.Store.Workspace(t.Context(), queue, record.WorkspaceObject)
		if err != nil || len(kept.Root) > generations/2 || len(kept.Layers) > generations/2 {
			t.Errorf("nothing was merged in %+v (%v)", kept, err)
		}
		look := next("", last, "cat /opt/*/log */log | xargs; ls /opt | xargs; ls; test ! -e /usr/bin/tac; test ! -r /opt/mine; test ! -w /opt; touch */log")
		wantOutput(t, r, look, "1 2 3 4 5 6 7 8 9 10 1 2 3 4 5 6 7 8 9 10\n10 mine\n10\n")

		wantOutput(t, r, asRoot(next("large", last, "head -c 1500K /dev/zero > /opt/a")), "")
		larger := r.Run(t, asRoot(next("", "large", "head -c 1500K /dev/zero > /opt/b")))
		if want(t, larger, jobs.StatusSucceeded, "", ""); larger.Workspace.Kept || !strings.Contains(larger.Workspace.Reason, "root, is larger than the limit of 2 MB") {
			t.Errorf("a root that has grown past the limit gave %+v", larger.Workspace)
		}
	})
}

// This runs alone, as it counts all that the process allocates.
func TestAWorkspaceOnDiskTakesNoMemory(t *testing.T) {
	const sizeMB = 256
	for _, name := range []string{runtimes.Docker, runtimes.GVisor} {
		r, config := rig.New(t), onOwnHost(t, name)
		config.MemoryMB = sizeMB - 32
		_, stop := r.Worker(t, config)
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		fill, read := next("large", "", fmt.Sprintf("yes | head -c %dM > big", sizeMB)), next("", "large", "tail -c 2 big; stat -c %s big; echo >> big")
		fill.Limits.MemoryMB, fill.Limits.DiskMB, read.Limits.MemoryMB, read.Limits.DiskMB = 128, 2048, 128, 1
		read.KeepWorkspace = false
		wantOutput(t, r, fill, "")
		wantOutput(t, r, read, fmt.Sprintln("y\n"+fmt.Sprint(sizeMB<<20)))
		runtime.ReadMemStats(&after)
		if allocated := (after.TotalAlloc - before.TotalAlloc) >> 20; allocated > sizeMB/4 {
			t.Errorf("%s: the worker allocated %d MB for a workspace of %d MB", name, allocated, sizeMB)
		}
		stop()
	}
}

func TestArchivesAreKeptWhileAWorkerThatNeedsThemServesTheQueue(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	_, stop := r.Worker(t, onDocker(t))
	wantOutput(t, r, next("layered", "", "head -c 5M /dev/zero > big; touch gone"), "")
	stop()
	offer, err := json.Marshal(plan.Offer{JobFormat: plan.LayersFormat - 1})
	must.Succeed(t, err)
	_, err = r.Store.CheckIn(t.Context(), store.Worker{ID: "earlier", Queues: []string{queue}, State: store.WorkerReady, Offer: offer, Pools: []byte("[]")})
	must.Succeed(t, err)
	r.Worker(t, onDocker(t))
	wantOutput(t, r, next("archived", "layered", "rm gone; touch new"), "")
	if record, err := r.Store.Summary(t.Context(), queue, "archived"); err != nil || store.IsLayered(record.WorkspaceObject) {
		t.Errorf("it was kept as %q (%v)", record.WorkspaceObject, err)
	}
	wantOutput(t, r, next("", "archived", "stat -c '%n %s' *"), "big 5242880\nnew 0\n")
}

func TestABuildIsSharedOnlyWithinItsEnvironment(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	r.Worker(t, compiling(t))
	for _, id := range []string{"a", "b"} {
		wantOutput(t, r, asRoot(next(id, "", "echo "+id+" > /etc/flavour")), "")
	}
	for i, build := range []struct {
		from, user           string
		writableRoot, cached bool
	}{
		{from: "a"}, {from: "a", cached: true}, {from: "b"}, {from: "a", user: "root"}, {from: "a", writableRoot: true}, {from: "a", writableRoot: true},
	} {
		job := stamped("", "cat /etc/flavour > stamp")
		job.From, job.User, job.WritableRoot = build.from, build.user, build.writableRoot
		if cached := wantOutput(t, r, job, build.from+"\n").Steps[0].Cached; cached != build.cached {
			t.Errorf("build %d, %+v: cached is %t", i, build, cached)
		}
	}
}

func TestAFolderForLayersThatCannotBeWrittenIsNamedAtTheStart(t *testing.T) {
	t.Parallel()
	config := onDocker(t)
	config.LayerDir = t.TempDir() + "/missing"
	if _, err := worker.New(t.Context(), config); err == nil || !strings.Contains(err.Error(), "SANDPIT_LAYER_DIR: open "+config.LayerDir) {
		t.Errorf("got %v", err)
	}
}
