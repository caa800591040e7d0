package runner

import (
	"bytes"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/worker/plan"
)

func TestOnlyAStepThatOnlyBuildsIsCalledTheBuild(t *testing.T) {
	for _, outcome := range []runtimes.Outcome{
		{ExitCode: 1}, {Signal: "SIGSEGV"}, {Limit: runtimes.LimitTime}, {Limit: runtimes.LimitCPU}, {Limit: runtimes.LimitMemory},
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

func TestEarlierOutputFitsItsRoomAndCountsWhatIsCut(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		stream := func(name string) runtimes.Captured {
			return runtimes.Captured{Data: rapid.SliceOfN(rapid.Byte(), 0, 40).Draw(t, name), Dropped: 3}
		}
		stdout, stderr, room := stream("stdout"), stream("stderr"), rapid.IntRange(0, 90).Draw(t, "room")
		gotOut, gotErr := captures(fitOutput(newOutput(stdout, stderr), room))
		if kept := len(gotOut.Data) + len(gotErr.Data); kept != min(room, len(stdout.Data)+len(stderr.Data)) {
			t.Fatalf("kept %d bytes", kept)
		}
		half := len(gotOut.Data) / 2
		if !bytes.HasPrefix(stdout.Data, gotOut.Data[:half]) || !bytes.HasSuffix(stdout.Data, gotOut.Data[half:]) ||
			int(gotOut.Dropped)+len(gotOut.Data) != 3+len(stdout.Data) {
			t.Fatalf("stdout became %+v", gotOut)
		}
	})
}
