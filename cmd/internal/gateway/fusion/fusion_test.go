package fusion

import (
	"bytes"
	"encoding/json"
	"io"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
)

func TestAJobIsDroppedBeforeVerlGivesUp(t *testing.T) {
	job, options, err := readRequest(strings.NewReader(`{"language":"python","code":"1","run_timeout":30,"compile_timeout":null}`))
	if err != nil || job.Limits.TimeoutS != 30 || job.BuildLimits.TimeoutS != 10 || job.StartWithinS != 17 || options.timeout != 48*time.Second {
		t.Fatalf("got %+v, %+v, %v", job, options, err)
	}
}

// A trainer must not take a fault of ours for a wrong answer.
func TestOnlyTheProgramsOwnEndIsAVerdict(t *testing.T) {
	for _, status := range []jobs.Status{jobs.StatusError, jobs.StatusCancelled, jobs.StatusRejected} {
		response := newResponse(jobs.Result{Status: status, Message: "why", Steps: []jobs.StepResult{{Kind: jobs.KindRun, ExitCode: new(1)}}})
		if response.Status != "SandboxError" || response.Message != "why" || response.RunResult != nil {
			t.Errorf("%s gave %+v", status, response)
		}
	}
}

func TestOutOfMemoryIsNeverCodeZero(t *testing.T) {
	response := newResponse(jobs.Result{Status: jobs.StatusOutOfMemory, Steps: []jobs.StepResult{{Kind: jobs.KindRun, Status: jobs.StatusOutOfMemory, ExitCode: new(0)}}})
	if step := response.RunResult; response.Status != "Failed" || step.Status != "Finished" || *step.ReturnCode != 137 {
		t.Errorf("got %+v, %+v", response, step)
	}
}

func TestFilesAreStreamedAndABrokenOneSpoilsTheAnswer(t *testing.T) {
	var out bytes.Buffer
	var got RunCodeResponse
	response := newResponse(jobs.Result{Status: jobs.StatusSucceeded})
	err := response.writeWithFiles(&out, map[string]io.Reader{`"}}`: strings.NewReader("\xff"), "empty": strings.NewReader("")})
	if err != nil || json.Unmarshal(out.Bytes(), &got) != nil || len(got.Files) != 2 || string(got.Files[`"}}`]) != "\xff" {
		t.Errorf("got %s, %v", &out, err)
	}
	out.Reset()
	broken := io.MultiReader(bytes.NewReader(make([]byte, 100<<10)), iotest.ErrReader(io.ErrUnexpectedEOF))
	if err := response.writeWithFiles(&out, map[string]io.Reader{"a": broken}); err == nil || out.Len() == 0 || json.Valid(out.Bytes()) {
		t.Errorf("got %d bytes, %v", out.Len(), err)
	}
}
