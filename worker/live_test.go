package worker_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/rig"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/worker/sandboxes"
)

// liveRig has a control that serves nothing, as a gateway's calls go straight to Postgres.
type liveRig struct {
	*rig.Rig
	*sandboxes.Control
}

func newLiveRig(t *testing.T) liveRig {
	t.Parallel()
	r := rig.New(t)
	return liveRig{r, &sandboxes.Control{Broker: r.Broker, Store: r.Store, Ledger: r.Ledger, Budgets: r.Budgets, Log: r.Log}}
}

func (r liveRig) ask(t *testing.T, sandbox jobs.Sandbox) string {
	t.Helper()
	if sandbox.From == "" {
		// A writable root costs each test a copy of the image.
		sandbox.Language, sandbox.WritableRoot = "bash", cmp.Or(sandbox.WritableRoot, new(false))
	}
	state, err := r.Create(t.Context(), sandbox)
	must.Succeed(t, err)
	return state.ID
}

func (r liveRig) create(t *testing.T, sandbox jobs.Sandbox) string {
	t.Helper()
	id := r.ask(t, sandbox)
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	defer cancel()
	_, err := r.Resume(ctx, queue, id)
	must.Succeed(t, err)
	return id
}

func (r liveRig) await(t *testing.T, id, state, reason string) (got jobs.SandboxState) {
	t.Helper()
	testenv.Eventually(t, fmt.Sprintf("sandbox %s to be %s (%s)", id, state, reason), func() bool {
		got, _ = r.Get(t.Context(), queue, id)
		return got.State == state && got.Reason == reason
	})
	return got
}

func in(sandbox, line string) jobs.Job {
	return jobs.Job{Sandbox: sandbox, Command: shell(line), Limits: jobs.Limits{TimeoutS: 120}}
}

func (r liveRig) prints(t *testing.T, job jobs.Job, stdout string) jobs.Result {
	t.Helper()
	result := r.Rig.Run(t, job)
	if want(t, result, jobs.StatusSucceeded, "", ""); result.Stdout != stdout {
		t.Fatalf("%v printed %q, want %q; stderr %q", job.Command, result.Stdout, stdout, result.Stderr)
	}
	return result
}

func TestCommandsInALiveSandbox(t *testing.T) {
	r, config := newLiveRig(t), onDocker(t)
	config.Slots = 1
	r.Worker(t, config)
	box := r.create(t, jobs.Sandbox{
		Env: map[string]string{"WHO": "box"}, Files: []jobs.File{{Path: "main.sh", Content: "mine"}}, Limits: jobs.Limits{MemoryMB: 64},
		WritableRoot: new(true),
	})
	r.prints(t, in(box, "sleep 1000 & echo $! >pid; echo $WHO"), "box\n")
	alive := func(t *testing.T) { r.prints(t, in(box, "kill -0 $(cat pid) && cat main.sh"), "mine") }

	t.Run("code leaves the main file alone, and runs side by side", func(t *testing.T) {
		first := r.Start(t, jobs.Job{Sandbox: box, Code: "until [ -e met ]; do sleep 0.05; done; echo 1", Limits: jobs.Limits{TimeoutS: 120}})
		r.prints(t, jobs.Job{Sandbox: box, Code: "touch met; echo 2"}, "2\n")
		if got := first(); got.Stdout != "1\n" || got.Sandbox != box {
			t.Errorf("the first printed %q in %q", got.Stdout, got.Sandbox)
		}
		r.prints(t, in(box, "ls -A"), "main.sh\nmet\npid\n")
		alive(t)
	})
	t.Run("a repeat runs once", func(t *testing.T) {
		job := in(box, "echo x >>count; wc -l <count")
		job.ID, job.Artifacts = "once", []string{"count"}
		first, second := r.Start(t, job), r.Start(t, job)
		for _, got := range []jobs.Result{first(), second(), r.Rig.Run(t, job)} {
			if got.Stdout != "1\n" || len(got.Artifacts) != 1 {
				t.Errorf("got %q and %v", got.Stdout, got.Artifacts)
			}
		}
	})
	t.Run("a limit or a cancel kills only the command", func(t *testing.T) {
		slow := in(box, "sleep 1000")
		slow.Limits.TimeoutS = 0.2
		want(t, r.Rig.Run(t, slow), jobs.StatusTimeout, jobs.ReasonTimeLimit, "")
		want(t, r.Rig.Run(t, in(box, "head -c 200000000 /dev/zero | tail")), jobs.StatusOutOfMemory, jobs.ReasonMemoryLimit, "64 MB")
		endless := in(box, "echo going; sleep 1000")
		endless.ID = "endless"
		wait := r.Start(t, endless)
		awaitOutput(t, r.Rig, "endless")
		must.Succeed(t, r.Rig.Broker.Cancel(t.Context(), queue, "endless"))
		got := wait()
		if want(t, got, jobs.StatusCancelled, jobs.ReasonCancelled, ""); got.Stdout != "going\n" {
			t.Errorf("the cancelled job shows %q", got.Stdout)
		}
		alive(t)
	})
	t.Run("a build has more memory while it runs", func(t *testing.T) {
		const hungry = "head -c 120000000 /dev/zero | tail | wc -c"
		got := r.prints(t, in(box, "make 2>/dev/null; "+hungry), "120000000\n")
		if step := got.Steps[0]; step.Kind != jobs.KindBuild || step.Limits.MemoryMB != 2048 {
			t.Errorf("the step was a %s with %+v", step.Kind, step.Limits)
		}
		want(t, r.Rig.Run(t, in(box, hungry)), jobs.StatusOutOfMemory, jobs.ReasonMemoryLimit, "")
	})
	t.Run("a context keeps its order, past a backlog", func(t *testing.T) {
		blocker := bash("blocker", "echo going; sleep 1000")
		blocker.Limits.TimeoutS = 600
		r.Start(t, blocker)
		awaitOutput(t, r.Rig, "blocker")
		waiting := r.Start(t, bash("", "true"))
		var last func() jobs.Result
		for i := range 20 {
			cell := jobs.Job{ID: fmt.Sprint("cell", i), Sandbox: box, Context: "shell", Code: fmt.Sprintf("all+=%c; echo $all", 'a'+i), Limits: jobs.Limits{TimeoutS: 120}}
			if last = r.Start(t, cell); i%5 == 0 {
				r.Start(t, cell)
			}
		}
		if got := last(); got.Stdout != "abcdefghijklmnopqrst\n" {
			t.Errorf("got %q (%s)", got.Stdout, got.Message)
		}
		// Neither a resume nor a refusal needs a slot.
		_, err := r.Pause(t.Context(), queue, box, false)
		must.Succeed(t, err)
		alive(t)
		must.Succeed(t, r.Rig.Broker.Cancel(t.Context(), queue, "blocker"))
		want(t, waiting(), jobs.StatusSucceeded, "", "")
	})
	t.Run("forks have its files, and outlive the snapshot", func(t *testing.T) {
		r.prints(t, in(box, "echo t >/tmp/t; echo h >~/h"), "")
		snapshot, err := r.Snapshot(t.Context(), queue, box, "")
		if must.Succeed(t, err); snapshot.Kept != jobs.KeptFiles {
			t.Errorf("the snapshot kept %q", snapshot.Kept)
		}
		fork := r.ask(t, jobs.Sandbox{From: snapshot.ID})
		must.Succeed(t, r.RemoveSnapshot(t.Context(), queue, snapshot.ID))
		r.prints(t, in(fork, "cat main.sh /tmp/t ~/h; echo $WHO; rm main.sh"), "minet\nh\nbox\n")
		alive(t)
	})
	t.Run("its end stops what runs, and refuses what comes", func(t *testing.T) {
		endless := in(box, "echo going; sleep 1000")
		endless.ID = "last"
		wait := r.Start(t, endless)
		awaitOutput(t, r.Rig, "last")
		_, err := r.End(t.Context(), queue, box)
		must.Succeed(t, err)
		want(t, wait(), jobs.StatusCancelled, jobs.ReasonSandboxEnded, "")
		want(t, r.Rig.Run(t, in(box, "true")), jobs.StatusRejected, jobs.ReasonSandboxEnded, "")
		want(t, r.Rig.Run(t, in("unknown", "true")), jobs.StatusRejected, jobs.ReasonInvalidJob, "unknown")
		if _, err := r.Extend(t.Context(), queue, box, 60); !errors.Is(err, broker.ErrSandboxEnded) {
			t.Errorf("extending it gave %v", err)
		}
	})
}

func TestLiveSandboxesWaitForRoomAndExpire(t *testing.T) {
	r, config := newLiveRig(t), onDocker(t)
	config.SandboxMemoryMB = 128
	_, drain := r.Worker(t, config)
	small := jobs.Limits{MemoryMB: 100}
	request := jobs.Sandbox{ID: "first", Limits: small, OnTTL: jobs.OnTTLPause}
	first, second := r.create(t, request), r.ask(t, jobs.Sandbox{Limits: small})
	waiting := r.Start(t, in(second, "echo ran"))
	r.prints(t, in(first, "echo kept >file"), "")
	if state, _ := r.Get(t.Context(), queue, second); state.State != jobs.SandboxQueued {
		t.Errorf("one with no room is %s", state.State)
	}

	r.ask(t, request)
	if _, err := r.Create(t.Context(), jobs.Sandbox{ID: "first", Language: "bash"}); !errors.Is(err, broker.ErrSandboxID) {
		t.Errorf("another request under the id gave %v", err)
	}
	if state := r.await(t, r.ask(t, jobs.Sandbox{Limits: jobs.Limits{MemoryMB: 1 << 20}}), jobs.SandboxEnded, jobs.ReasonInvalidSandbox); !strings.Contains(state.Message, "limits") {
		t.Errorf("one that is too large ended with %q", state.Message)
	}

	// The first is paused as its time is up, and then has to leave for the second.
	_, err := r.Extend(t.Context(), queue, first, 0.001)
	must.Succeed(t, err)
	r.await(t, first, jobs.SandboxPaused, jobs.ReasonExpired)
	want(t, waiting(), jobs.StatusSucceeded, "", "")
	_, err = r.Extend(t.Context(), queue, second, 0.001)
	must.Succeed(t, err)
	r.await(t, second, jobs.SandboxEnded, jobs.ReasonExpired)
	_, err = r.Extend(t.Context(), queue, first, 900)
	must.Succeed(t, err)
	r.prints(t, in(first, "cat file; echo more >>file"), "kept\n")

	drain()
	r.await(t, first, jobs.SandboxPaused, jobs.ReasonDrained)
	r.Worker(t, onDocker(t))
	r.prints(t, in(first, "cat file"), "kept\nmore\n")
	if state, _ := r.Get(t.Context(), queue, first); !strings.Contains(state.Message, "not its processes") {
		t.Errorf("after the move it says %q", state.Message)
	}
}

func TestTheLongestIdleSandboxIsPausedWhenMemoryIsShort(t *testing.T) {
	r, config := newLiveRig(t), onDocker(t)
	config.SandboxMemoryMB, config.SandboxOvercommit = 128, 4
	r.Worker(t, config)
	const hold = "{ head -c 70000000 /dev/zero; touch full; sleep 1000; } | tail >/dev/null & until [ -e full ]; do sleep 0.05; done"
	limits := jobs.Limits{MemoryMB: 128}
	older, newer := r.create(t, jobs.Sandbox{Limits: limits}), r.create(t, jobs.Sandbox{Limits: limits})
	r.prints(t, in(older, hold), "")
	r.prints(t, in(newer, hold), "")
	r.await(t, older, jobs.SandboxPaused, jobs.ReasonIdle)
	r.prints(t, in(older, "ls"), "full\n")
	if state, _ := r.Get(t.Context(), queue, newer); state.State != jobs.SandboxRunning {
		t.Errorf("the newer one is %s", state.State)
	}
}
