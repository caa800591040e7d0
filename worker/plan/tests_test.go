package plan_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/worker/plan"
)

func TestATestsArgumentsReachItsProgram(t *testing.T) {
	for fields, want := range map[string]string{
		`"code":"1"`:                     `["python3" "main.py" "a b"]`,
		`"command":["./solve","-v"]`:     `["./solve" "-v" "a b"]`,
		`"command":"python3 solve.py\n"`: `["bash" "-c" "python3 solve.py \"$@\"" "bash" "a b"]`,
		`"command":"cat ${1} | wc"`:      `["bash" "-c" "cat ${1} | wc" "bash" "a b"]`,
	} {
		made := mustMake(t, decode(t, `{"language":"python",`+fields+`,"tests":[{"args":["a b"]},{}]}`), offer())
		if got := fmt.Sprintf("%q", made.Tests[0].Step.Argv); got != want || !slices.Equal(made.Tests[1].Step.Argv, made.Steps[0].Argv) {
			t.Errorf("%s: got %s, want %s", fields, got, want)
		}
	}
}

func TestATestHasItsOwnLimitsAndItsStepKnowsNoAnswer(t *testing.T) {
	made := mustMake(t, decode(t, `{"language":"go","code":"1","limits":{"timeout_s":2,"memory_mb":100},
		"tests":[{"stdin":"in","expect":"secret","limits":{"memory_mb":64}},{"name":"n","expect":""},{}]}`), offer())
	first, second := made.Tests[0], made.Tests[1]
	if first.Name != "test-1" || first.Step.Limits.TimeoutS != 2 || first.Step.Limits.MemoryMB != 64 || !slices.Contains(first.Step.Env, "GOMEMLIMIT=64000000") ||
		second.Step.Limits.MemoryMB != 100 || second.Step.Stdin != nil || second.Expect == nil || made.Tests[2].Expect != nil {
		t.Errorf("got %+v", made.Tests)
	}
	if given := fmt.Sprintf("%q", []any{first.Step.Argv, first.Step.Env, first.Step.Stdin, made.Files}); strings.Contains(given, "secret") {
		t.Errorf("the sandbox is given %s", given)
	}
}

func TestTestsAreHeldToTheOperatorsCeilings(t *testing.T) {
	job := jobs.Job{Language: "cpp", Code: "1", Tests: make([]jobs.Test, 1000)}
	mustMake(t, job, offer())
	job.Tests[7].Limits.MemoryMB = 1 << 20
	if _, err := plan.Make(job, offer()); err == nil || !strings.HasPrefix(err.Error(), "tests[7].limits.memory_mb: ") {
		t.Errorf("got %v", err)
	}
	job.Tests = make([]jobs.Test, 2000)
	if _, err := plan.Make(job, offer()); err == nil || !strings.Contains(err.Error(), "come to 30300") {
		t.Errorf("got %v", err)
	}
	job.Limits.TimeoutS = 10
	mustMake(t, job, offer())
}
