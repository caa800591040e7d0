package plan_test

import (
	"cmp"
	"errors"
	"fmt"
	"runtime"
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
		if got := fmt.Sprintf("%q", made.TestStep(made.Tests[0]).Argv); got != want || !slices.Equal(made.TestStep(made.Tests[1]).Argv, made.Steps[0].Argv) {
			t.Errorf("%s: got %s, want %s", fields, got, want)
		}
	}
}

func TestATestHasItsOwnLimitsAndItsStepKnowsNoAnswer(t *testing.T) {
	made := mustMake(t, decode(t, `{"language":"go","code":"1","limits":{"timeout_s":2,"memory_mb":100},
		"tests":[{"stdin":"in","expect":"secret","limits":{"memory_mb":64}},{"name":"n","expect":""},{}]}`), offer())
	first, second := made.TestStep(made.Tests[0]), made.TestStep(made.Tests[1])
	if made.Tests[0].Name != "test-1" || first.Limits.TimeoutS != 2 || first.Limits.MemoryMB != 64 || !slices.Contains(first.Env, "GOMEMLIMIT=64000000") ||
		second.Limits.MemoryMB != 100 || second.Stdin != nil || made.Tests[1].Expect == nil || made.Tests[2].Expect != nil {
		t.Errorf("got %+v", made.Tests)
	}
	if given := fmt.Sprintf("%q", []any{first.Argv, first.Env, first.Stdin, made.Files}); strings.Contains(given, "secret") {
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

func TestArgumentsGoWhereTheShellLineCanTakeThem(t *testing.T) {
	const same, noPlace = "", "nor ends in a simple command"
	lineOf := func(line string, args ...string) (string, error) {
		made, err := plan.Make(jobs.Job{Language: "bash", Command: jobs.Command{Shell: line}, Tests: []jobs.Test{{}, {Args: args}}}, offer())
		if err != nil {
			return "", err
		}
		return made.TestStep(made.Tests[1]).Argv[2], nil
	}
	for line, want := range map[string]string{
		"./a # uses $1":                 `./a "$@" # uses $1`,
		"./a é;":                        `./a é "$@";`,
		"./a -v\r\n":                    `./a -v "$@"`,
		"./a \\\n -v\n# end":            "./a \\\n -v \"$@\"\n# end",
		"awk '{print $1}'":              `awk '{print $1}' "$@"`,
		`echo \$1 $0 ${#x} ${x[@]}`:     `echo \$1 $0 ${#x} ${x[@]} "$@"`,
		"cd x && time A=1 ./a 2>&1":     `cd x && time A=1 ./a "$@" 2>&1`,
		"cat in | ./a":                  `cat in | ./a "$@"`,
		"sh -s <<'E'\necho $1\nE\n":     "sh -s \"$@\" <<'E'\necho $1\nE\n",
		"f() { echo $1; }; f":           `f() { echo $1; }; f "$@"`,
		"cat <<E\n$1\nE":                same,
		`(./a "${@:2}")`:                same,
		"echo $((${10} + 1))":           same,
		"for x; do echo $x; done":       same,
		"while getopts a o; do :; done": same,
	} {
		if got, err := lineOf(line, "x"); err != nil || got != cmp.Or(want, line) {
			t.Errorf("%q: got %q, %v", line, got, err)
		}
	}
	for line, want := range map[string]string{
		"for x in a; do ./a; done": noPlace, "if :; then ./a; fi": noPlace, "cd x && (./a)": noPlace, "{ ./a; }": noPlace,
		"./a; X=1": noPlace, "eval ./a": noPlace, "# ./a": noPlace, `./a b\`: noPlace, "./a 'b": "does not parse as bash",
	} {
		_, err := lineOf(line, "x")
		if bad, ok := errors.AsType[*jobs.InvalidError](err); !ok || bad.Field != "tests[1].args" || !strings.Contains(bad.Problem, want) {
			t.Errorf("%q: got %v", line, err)
		}
		if got, err := lineOf(line); err != nil || got != line {
			t.Errorf("%q with no arguments: got %q, %v", line, got, err)
		}
	}
}

func TestAPlanHoldsNoCommandOrEnvironmentForEachTest(t *testing.T) {
	large := strings.Repeat("x", 100<<10)
	job := jobs.Job{Language: "bash", Command: jobs.Command{Shell: "echo " + large}, Env: map[string]string{"LARGE": large}}
	for i := range 2000 {
		job.Tests = append(job.Tests, jobs.Test{Args: []string{"a"}, Limits: jobs.Limits{TimeoutS: 1, OutputBytes: i + 1}})
	}
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	made := mustMake(t, job, offer())
	runtime.ReadMemStats(&after)
	if mb := (after.TotalAlloc - before.TotalAlloc) >> 20; mb > 20 {
		t.Errorf("planning took %d MB", mb)
	}
	if step := made.TestStep(made.Tests[6]); step.Limits.OutputBytes != 7 || !slices.Contains(step.Env, "LARGE="+large) {
		t.Errorf("a test has the limits %+v and %d variables", step.Limits, len(step.Env))
	}
}
