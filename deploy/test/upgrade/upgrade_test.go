package upgrade_test

import (
	"context"
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/rig"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker"
)

// The files in testdata/first-release are what that release wrote. If this test fails, mend the code and leave them.
func TestTheFirstReleasesDataIsFoundWhole(t *testing.T) {
	const release, schema = "first-release", 5
	r := rig.Open(t, restoreStreams(t, release), restoreDatabase(t, release, schema))
	testenv.Image(t, "bash")
	ctx, cancel := context.WithTimeout(t.Context(), 3*testenv.Patience)
	defer cancel()
	equal := func(what string, got, want any) {
		t.Helper()
		if fmt.Sprint(got) != fmt.Sprint(want) {
			t.Errorf("%s: got %q, want %q", what, fmt.Sprint(got), fmt.Sprint(want))
		}
	}
	brief := func(result jobs.Result, err error) string {
		t.Helper()
		must.Succeed(t, err)
		return fmt.Sprint(result.Status, " ", result.Attempts, " ", strings.TrimSpace(result.Stdout+result.Stderr))
	}

	entries, err := r.Store.History(ctx, store.Filter{Labels: map[string]string{"release": "first"}})
	must.Succeed(t, err)
	equal("rows in history", len(entries), 4)
	for id, want := range map[string]string{
		"kept": "succeeded 1 made", "failed": "failed 1 oops", "invalid": "rejected 0 ", "interrupted": "queued 0 ", "queued": "queued 0 ",
	} {
		equal(id, brief(r.Ledger.Get(ctx, "default", id)), want)
	}
	kept, err := r.Ledger.Get(ctx, "default", "kept")
	must.Succeed(t, err)
	artifact, _, err := r.Broker.OpenArtifact(ctx, kept, "note.txt")
	must.Succeed(t, err)
	defer artifact.Close()
	content, err := io.ReadAll(artifact)
	must.Succeed(t, err)
	equal("the artifact", string(content), "from the first release\n")
	var frames []string
	must.Succeed(t, r.Broker.Follow(ctx, "default", "kept", 0, r.Ledger.Get, func(frame jobs.Frame) error {
		frames = append(frames, frame.Type+":"+frame.Data)
		return nil
	}))
	equal("stored output", frames, "[start: stdout:made\n end:]")
	results, err := r.Broker.JetStream().Stream(ctx, "SANDPIT_RESULTS_default")
	must.Succeed(t, err)
	equal("results kept for late readers", results.CachedInfo().State.Msgs, 3)

	r.Worker(t, worker.Config{Runtimes: []runtimes.Runtime{testenv.Engine(t).Runtime(runtimes.Docker)}, Slots: 2})
	for id, want := range map[string]string{
		"queued": "succeeded 1 from the first release", "stored": "succeeded 1 from the bucket", "interrupted": "succeeded 1 again", "called-off": "cancelled 0 ",
	} {
		equal(id, brief(r.Broker.Wait(ctx, "default", id, r.Ledger.Get)), want)
	}
	attempts, err := r.Store.Attempts(ctx, "default", "interrupted")
	must.Succeed(t, err)
	equal("tries of the interrupted job", len(attempts), 2)

	// The same job must still be known for the same, and another for another.
	body, err := r.Ledger.Job(ctx, "default", "failed")
	must.Succeed(t, err)
	again := r.StartMessage(t, broker.Message{Queue: "default", ID: "failed", Body: body})()
	equal("a repeat", []any{again.Status, again.Worker}, "[failed first-release]")
	equal("another job under its id", r.Run(t, jobs.Job{ID: "failed", Language: "bash", Code: ":"}).Reason, jobs.ReasonIDConflict)
	wantAgentToken(t, r, release)
}
