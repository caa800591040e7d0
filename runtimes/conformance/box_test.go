package conformance_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes"
)

const patient = 3 * time.Minute

// box is a sandbox that is called directly, with no worker.
type box struct{ runtimes.Sandbox }

// newBox gives the sandbox its size as the pool and the runner do.
func newBox(t *testing.T, runtime runtimes.Runtime, size runtimes.Size, ahead *runtimes.Ahead) box {
	spec := runtimes.Spec{Image: testenv.Image(t, "python"), Size: size, Ahead: ahead}
	if resizing, resizes := runtime.(runtimes.Resizing); resizes {
		spec = resizing.Generalize(spec)
	}
	sandbox, err := runtime.Start(t.Context(), spec)
	must.Succeed(t, err)
	t.Cleanup(func() { must.Succeed(t, sandbox.Destroy(context.WithoutCancel(t.Context()))) })
	must.Succeed(t, sandbox.Resize(t.Context(), size))
	return box{sandbox}
}

func shell(script string) runtimes.Exec {
	return runtimes.Exec{Argv: []string{"sh", "-c", script}, Timeout: patient, OutputBytes: 1 << 20}
}

// step runs a script as a job's step, and checks its output.
func (b box) step(t *testing.T, script, want string) {
	t.Helper()
	got, err := b.Exec(t.Context(), shell(script))
	if err != nil || string(got.Stdout.Data) != want {
		t.Fatalf("%s\ngave %q, stderr %q, limit %q, %v\nwant %q", script, got.Stdout.Data, got.Stderr.Data, got.Limit, err, want)
	}
}

// started is a command whose output can be awaited.
type started struct {
	runtimes.Process
	mutex  sync.Mutex
	output []byte
}

func (b box) start(t *testing.T, command runtimes.Command) *started {
	t.Helper()
	s := &started{}
	command.OnOutput = func(_ bool, data []byte) {
		s.mutex.Lock()
		defer s.mutex.Unlock()
		s.output = append(s.output, data...)
	}
	// The command must outlive this context.
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var err error
	s.Process, err = b.Start(ctx, command)
	must.Succeed(t, err)
	t.Cleanup(func() {
		must.Succeed(t, s.Kill(context.WithoutCancel(t.Context())))
		_, _ = s.Wait(context.WithoutCancel(t.Context()))
	})
	return s
}

func (b box) startShell(t *testing.T, script string) *started {
	t.Helper()
	return b.start(t, runtimes.Command{Exec: shell(script), OpenStdin: true})
}

// await takes the output up to a text, and returns what came before it.
func (s *started) await(t *testing.T, text string) string {
	t.Helper()
	for deadline := time.Now().Add(patient); ; {
		brief, cancel := context.WithTimeout(t.Context(), 5*time.Millisecond)
		_, err := s.Wait(brief)
		cancel()
		s.mutex.Lock()
		before, after, found := bytes.Cut(s.output, []byte(text))
		if found {
			s.output = after
		}
		s.mutex.Unlock()
		if found {
			return string(before)
		}
		if !errors.Is(err, context.DeadlineExceeded) || time.Now().After(deadline) {
			t.Fatalf("no %q in %q (%v)", text, before, err)
		}
	}
}

func (s *started) send(t *testing.T, text string) {
	t.Helper()
	must.Succeed(t, s.Input(t.Context(), strings.NewReader(text)))
}

func (s *started) wait(t *testing.T) runtimes.Outcome {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patient)
	defer cancel()
	outcome, err := s.Wait(ctx)
	must.Succeed(t, err)
	return outcome
}

// wantAlive checks how many of the processes exist.
func (b box) wantAlive(t *testing.T, pids string, want int) {
	t.Helper()
	b.step(t, `n=0; for pid in `+pids+`; do kill -0 $pid && n=$((n+1)); done; echo $n`, fmt.Sprintln(want))
}
