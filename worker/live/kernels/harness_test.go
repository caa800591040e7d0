package kernels_test

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/worker/live/kernels"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const patient = 3 * time.Minute

// notebook is one context of a sandbox.
type notebook struct {
	sandbox runtimes.Live
	kernels *kernels.Kernels
	base    kernels.Cell
	// ignoresInterrupts says so of its cells.
	ignoresInterrupts bool
}

func start(t *testing.T, runtime, language string) notebook {
	t.Helper()
	return startOn(t, testenv.Engine(t).Runtime(runtime), language, nil)
}

func startOn(t *testing.T, runtime runtimes.Runtime, language string, memory *runtimes.Layer) notebook {
	t.Helper()
	sandbox, err := runtime.Start(t.Context(), runtimes.Spec{
		Image: testenv.Image(t, language), Live: true, Memory: memory,
		// On docker, a writable root takes a copy of the image.
		Storage: runtimes.Storage{OnDisk: true, WritableRoot: language == "bash" || runtime.Name() == runtimes.GVisor},
		Size:    runtimes.Size{MemoryMB: 384, CPUs: 2, Pids: 128, DiskMB: 64},
	})
	must.Succeed(t, err)
	t.Cleanup(func() { must.Succeed(t, sandbox.Destroy(context.WithoutCancel(t.Context()))) })
	live := sandbox.(runtimes.Live)
	return notebook{sandbox: live, kernels: kernels.New(live), base: kernels.Cell{
		Language: language, Context: "main", BaseEnv: []string{"PYTHONUNBUFFERED=adaptive", "OPENBLAS_NUM_THREADS=1", "BASE=base"},
	}}
}

func (n notebook) in(name string) notebook {
	n.base.Context = name
	return n
}

func (n notebook) stubborn() notebook {
	n.ignoresInterrupts = true
	return n
}

// with gives a notebook whose cells have the settings of this one.
func (n notebook) with(cell kernels.Cell) notebook {
	cell.Language, cell.Context = cmp.Or(cell.Language, n.base.Language), n.base.Context
	cell.BaseEnv = append(cell.BaseEnv, n.base.BaseEnv...)
	n.base = cell
	return n
}

func (n notebook) try(ctx context.Context, code string) (kernels.Outcome, error) {
	cell := n.base
	cell.Code, cell.Timeout, cell.OutputBytes = code, cmp.Or(cell.Timeout, patient), cmp.Or(cell.OutputBytes, 1<<20)
	n.kernels.BePatient(n.ignoresInterrupts)
	return n.kernels.Run(ctx, cell)
}

func (n notebook) run(t *testing.T, code string) kernels.Outcome {
	t.Helper()
	outcome, err := n.try(t.Context(), code)
	if err != nil {
		t.Fatalf("%.200s\nfailed: %v", code, err)
	}
	return outcome
}

// said is stdout, and then the last value.
func said(outcome kernels.Outcome) string {
	if outcome.Cell.Value == nil {
		return string(outcome.Stdout.Data)
	}
	return string(outcome.Stdout.Data) + outcome.Displays[*outcome.Cell.Value]["text/plain"]
}

// want runs a cell that must succeed quietly.
func (n notebook) want(t *testing.T, code, want string) kernels.Outcome {
	t.Helper()
	return n.ends(t, code, 0, want, "")
}

// ends runs a cell that must leave its interpreter alive. An empty complaint stands for an empty stderr.
func (n notebook) ends(t *testing.T, code string, exitCode int, want, complaint string) kernels.Outcome {
	t.Helper()
	got := n.run(t, code)
	stderr := string(got.Stderr.Data)
	if got.ExitCode != exitCode || got.Signal != "" || got.Cell.Lost || said(got) != want || !strings.Contains(stderr, complaint) || (complaint == "" && stderr != "") {
		t.Errorf("%.300s\nended with %d %s %s %+v, said %.300q, stderr %.1000q\nwant %d, %.300q, %q", code, got.ExitCode, got.Signal, got.Limit, got.Cell, said(got), stderr, exitCode, want, complaint)
	}
	return got
}

// cancels interrupts a cell once it has printed something.
func (n notebook) cancels(t *testing.T, code string) kernels.Outcome {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	n.base.OnOutput = func(bool, []byte) { cancel() }
	got, err := n.try(ctx, code)
	if !errors.Is(err, context.Canceled) || len(got.Stdout.Data) == 0 {
		t.Errorf("%s\nended with %v, stdout %q, stderr %q; want a cancel, with output", code, err, got.Stdout.Data, got.Stderr.Data)
	}
	return got
}

func (n notebook) timesOut(t *testing.T, code string) {
	t.Helper()
	n.base.Timeout = 200 * time.Millisecond
	if got := n.run(t, code); got.Limit != runtimes.LimitTime || got.Signal == "" || got.Cell.Lost {
		t.Errorf("%s\nended with %q %q %+v, stderr %q; want a timeout", code, got.Limit, got.Signal, got.Cell, got.Stderr.Data)
	}
}

func (n notebook) refuses(t *testing.T, field string) {
	t.Helper()
	_, err := n.try(t.Context(), "1")
	if invalid, ok := errors.AsType[*jobs.InvalidError](err); !ok || invalid.Field != field {
		t.Errorf("got %v, want a refusal of %s", err, field)
	}
}

// forks checks that a seed no longer decides what comes after it.
func (n notebook) forks(t *testing.T, seed, draw string) {
	t.Helper()
	n.run(t, seed)
	first := said(n.run(t, draw))
	n.run(t, seed)
	n.want(t, draw, first)
	n.run(t, seed)
	n.kernels.Forked()
	if got := said(n.run(t, draw)); got == first || got == "" {
		t.Errorf("%s gave %q before a fork, and %q after it", draw, first, got)
	}
}
