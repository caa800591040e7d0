package broker_test

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

func follow(t *testing.T, b *broker.Broker, after uint64, state jobs.Result, each func(jobs.Frame)) (transcript string, seqs []uint64) {
	t.Helper()
	var seen []string
	lookup := func(context.Context, string, string) (jobs.Result, error) { return state, nil }
	must.Succeed(t, b.Follow(t.Context(), "q", "a", after, lookup, func(frame jobs.Frame) error {
		seen, seqs = append(seen, frame.Type+":"+frame.Data+string(frame.Status)), append(seqs, frame.Seq)
		each(frame)
		return nil
	}))
	return strings.Join(seen, " "), seqs
}

func TestOutputIsFollowedLiveAndResumed(t *testing.T) {
	b, _ := connect(t, "q")
	script := []jobs.Frame{
		{Type: jobs.FrameStart, Epoch: 1}, {Type: jobs.FrameStdout, Epoch: 1, Data: "first"},
		{Type: jobs.FrameStart, Epoch: 2}, {Type: jobs.FrameStderr, Epoch: 2, Data: "second"},
		{Type: jobs.FrameEnd, Epoch: 2, Status: jobs.StatusFailed},
	}
	must.Succeed(t, b.PublishFrame("q", "a", script[0]))
	// Each frame is published only when the one before has been read.
	live, seqs := follow(t, b, 0, jobs.Result{Status: jobs.StatusRunning}, func(frame jobs.Frame) {
		if frame.Epoch == 2 {
			must.Succeed(t, b.PublishFrame("q", "a", jobs.Frame{Type: jobs.FrameEnd, Epoch: 1}))
		}
		if script = script[1:]; len(script) > 0 {
			must.Succeed(t, b.PublishFrame("q", "a", script[0]))
		}
	})
	if want := "start: stdout:first start: stderr:second end:failed"; live != want {
		t.Fatalf("got %q, want %q", live, want)
	}
	failed := jobs.Result{Status: jobs.StatusFailed}
	if got, _ := follow(t, b, seqs[2], failed, func(jobs.Frame) {}); got != "stderr:second end:failed" {
		t.Fatalf("resumed: %q", got)
	}
	if got, _ := follow(t, b, seqs[4]+1, failed, func(jobs.Frame) {}); got != "end:failed" {
		t.Fatalf("resumed after the end: %q", got)
	}
}

func TestExpiredOutputComesFromTheResult(t *testing.T) {
	b, _ := connect(t, "q")
	result := jobs.Result{Status: jobs.StatusSucceeded, Output: jobs.Output{Stdout: "kept"}}
	if got, _ := follow(t, b, 0, result, func(jobs.Frame) {}); got != "stdout:kept end:succeeded" {
		t.Fatalf("got %q", got)
	}
	if err := b.Follow(t.Context(), "q", "unknown", 0, b.Get, nil); !errors.Is(err, broker.ErrNotFound) {
		t.Fatalf("an unknown job: %v", err)
	}
}

func TestLongExpiredOutputComesInFramesOfWholeCharacters(t *testing.T) {
	b, _ := connect(t, "q")
	result := jobs.Result{Status: jobs.StatusSucceeded, Output: jobs.Output{Stdout: strings.Repeat("€", broker.MaxFrameBytes)}}
	var got string
	follow(t, b, 0, result, func(frame jobs.Frame) {
		if got += frame.Data; len(frame.Data) > broker.MaxFrameBytes {
			t.Errorf("a frame has %d bytes", len(frame.Data))
		}
	})
	if got != result.Stdout {
		t.Fatalf("got %d bytes of text, want %d", len(got), len(result.Stdout))
	}
}
