package fusion

import (
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
)

func TestAJobIsShedBeforeVerlGivesUp(t *testing.T) {
	job, call, err := Read([]byte(`{"language":"python","code":"1","run_timeout":30,"compile_timeout":null}`))
	if err != nil || job.Limits.TimeoutS != 30 || job.BuildLimits.TimeoutS != 10 || job.StartWithinS != 17 || call.Patience != 48*time.Second {
		t.Fatalf("got %+v, %+v, %v", job, call, err)
	}
}

// A trainer must not take a fault of ours for a wrong answer.
func TestOnlyTheProgramsOwnEndIsAVerdict(t *testing.T) {
	for _, status := range []jobs.Status{jobs.StatusError, jobs.StatusCancelled, jobs.StatusRejected} {
		response := Respond(jobs.Result{Status: status, Message: "why", Steps: []jobs.StepResult{{Kind: jobs.KindRun, ExitCode: new(1)}}})
		if response.Status != "SandboxError" || response.Message != "why" || response.RunResult != nil {
			t.Errorf("%s gave %+v", status, response)
		}
	}
}

func TestOutOfMemoryIsNeverCodeZero(t *testing.T) {
	response := Respond(jobs.Result{Status: jobs.StatusOutOfMemory, Steps: []jobs.StepResult{{Kind: jobs.KindRun, Status: jobs.StatusOutOfMemory, ExitCode: new(0)}}})
	if step := response.RunResult; response.Status != "Failed" || step.Status != "Finished" || *step.ReturnCode != 137 {
		t.Errorf("got %+v, %+v", response, step)
	}
}
