package microvm_test

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes"
)

func TestALiveMachineKeepsItsSizeAndMayLastForDays(t *testing.T) {
	runtime := newRuntime(t, emulated(t))
	live := start(t, runtime, runtimes.Spec{Image: testenv.Image(t, "bash"), Size: size, Live: true}).(runtimes.Live)
	larger := size
	larger.MemoryMB *= 2
	if err := live.SetLimits(t.Context(), larger); !errors.Is(err, runtimes.ErrFixedSize) {
		t.Errorf("growing gave %v", err)
	}
	must.Succeed(t, live.SetLimits(t.Context(), size), live.Freeze(t.Context()), live.Thaw(t.Context()))
	process, err := live.Start(t.Context(), runtimes.Command{Exec: shell("echo runs")})
	must.Succeed(t, err)
	if outcome, err := process.Wait(t.Context()); err != nil || string(outcome.Stdout.Data) != "runs\n" {
		t.Errorf("a command gave %+v, %v", outcome, err)
	}
	if usage, err := live.Usage(t.Context()); err != nil || usage.CPU <= 0 {
		t.Errorf("it has used %+v, %v", usage, err)
	}
	live.SetDeadline(time.Now().Add(72 * time.Hour))
	testenv.Eventually(t, "janitors see the deadline", func() bool {
		resources, err := runtime.Resources(t.Context())
		must.Succeed(t, err)
		return slices.ContainsFunc(resources, func(r runtimes.Resource) bool { return r.ID == live.ID() && time.Until(r.Deadline) > 71*time.Hour })
	})
}
