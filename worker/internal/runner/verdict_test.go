package runner

import (
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/worker/plan"
)

func TestOnlyAStepThatOnlyBuildsIsCalledTheBuild(t *testing.T) {
	for _, outcome := range []runtimes.Outcome{
		{ExitCode: 1}, {Signal: "SIGSEGV"}, {Limit: runtimes.LimitTime}, {Limit: runtimes.LimitMemory},
		{ExitCode: 1, Limit: runtimes.LimitDisk}, {ExitCode: 1, Limit: runtimes.LimitProcesses},
	} {
		for alsoRuns, subject := range map[bool]string{false: "The build ", true: "The program "} {
			verdict := judge(plan.Step{Kind: jobs.KindBuild, AlsoRuns: alsoRuns}, outcome, false)
			if !strings.HasPrefix(verdict.message, subject) || (alsoRuns && verdict.reason == jobs.ReasonBuildFailed) {
				t.Errorf("%+v: got %+v, want it to start with %q", outcome, verdict, subject)
			}
			if want := !alsoRuns && outcome.Limit != ""; strings.Contains(verdict.message, "build_limits") != want {
				t.Errorf("%+v: got %q, and naming build_limits should be %t", outcome, verdict.message, want)
			}
		}
	}
}
