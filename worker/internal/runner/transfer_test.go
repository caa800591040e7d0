package runner

import (
	"testing"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/worker/plan"
)

func TestTheReservationCoversWhatStepsCarry(t *testing.T) {
	build := plan.Step{Kind: jobs.KindBuild, Limits: jobs.Limits{MemoryMB: 2048, DiskMB: 1024}}
	run := plan.Step{Kind: jobs.KindRun, Limits: jobs.Limits{MemoryMB: 256, DiskMB: 128}}
	loud := run
	run.Limits.OutputBytes, loud.Limits.OutputBytes = 1<<20, 16<<20
	for want, steps := range map[int][]plan.Step{
		389: {run, run, run}, 485: {loud}, 3077: {build, run}, 3205: {run, build}, 4362: {build, run, build, run},
	} {
		if got := (Request{Plan: plan.Plan{Steps: steps}, InputBytes: 5 << 20}).PeakMB(); got != want {
			t.Errorf("got %d MB, want %d", got, want)
		}
	}
}
