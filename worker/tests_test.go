package worker_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
)

func verdicts(result jobs.Result) string {
	var all []string
	for _, test := range result.Tests {
		all = append(all, fmt.Sprintf("%s:%s:%s", test.Name, test.Status, test.Reason))
	}
	return strings.Join(all, " ")
}

func TestEachTestStartsFromTheBuildAndHasItsOwnVerdict(t *testing.T) {
	r := working(t)
	const untouched = `ls -A . /tmp/home /dev/shm; cat built; echo changed | tee built ~/left /dev/shm/left >left; sleep 300 >/dev/null &`
	const found = ".:\nbuilt\n\n/dev/shm:\n\n/tmp/home:\nonce\n"
	result := r.Run(t, jobs.Job{
		ID: "a", Language: "bash", Artifacts: []string{"built"}, Limits: jobs.Limits{TimeoutS: testenv.Patience.Seconds()},
		Steps: []jobs.Step{{Kind: jobs.KindBuild, Command: shell("echo once >>built; echo made")}, {Command: shell(`eval "$(cat)"; : "$@"`)}},
		Tests: []jobs.Test{
			{Stdin: untouched, Expect: new(found)},
			{Name: "wrong", Stdin: "echo $1; echo why >&2", Args: []string{"a b"}, Expect: new("a c")},
			{Name: "slow", Stdin: "sleep 300", Limits: jobs.Limits{TimeoutS: 0.1}},
			{Name: "greedy", Stdin: "tail /dev/zero", Limits: jobs.Limits{MemoryMB: 16}},
			{Name: "crash", Stdin: "echo 1; exit 3", Expect: new("1")},
			{Name: "silent", Stdin: "echo 1", Expect: new("")},
			{Name: "bytes", Stdin: `printf '\377'`, ExpectBase64: []byte{0xff}},
			{Stdin: untouched, Expect: new(found)},
		},
	})
	want(t, result, jobs.StatusFailed, jobs.ReasonWrongAnswer, `Test "wrong" did not pass. The output is wrong: line 1 differs.`)
	if got := verdicts(result); got != "test-1:succeeded: wrong:failed:wrong_answer slow:timeout:time_limit greedy:out_of_memory:memory_limit "+
		"crash:failed:exit silent:failed:wrong_answer bytes:succeeded: test-8:succeeded:" {
		t.Fatalf("got %s, and the first printed %q", got, result.Tests[0].Stdout)
	}
	if *result.TestsPassed != 3 || result.Stdout != "a b\n" || result.Tests[1].Stderr != "why\n" || *result.Tests[4].ExitCode != 3 || result.Tests[2].WallMS < 100 ||
		len(result.Steps) != 2 || result.Steps[0].Stdout != "made\n" || string(result.Artifacts[0].Base64) != "once\n" {
		t.Errorf("got %+v", result)
	}
	rows, err := r.Store.Answer(t.Context(), store.Recipe{SQL: `
		SELECT tests, tests_passed, test, name, t.reason, t.exit_code FROM job_history JOIN job_tests t USING (queue, id) WHERE test IN (2, 5) ORDER BY test`})
	if got := strings.Join(rows, " | "); err != nil || got != "8 3 2 wrong wrong_answer 0 | 8 3 5 crash exit 3" {
		t.Errorf("history has %s: %v", got, err)
	}

	failed := r.Run(t, jobs.Job{Language: "bash", Steps: []jobs.Step{{Command: shell("make nothing")}, {Command: shell(":")}}, Tests: []jobs.Test{{}}})
	if want(t, failed, jobs.StatusFailed, jobs.ReasonBuildFailed, ""); verdicts(failed) != "test-1:cancelled:skipped" || *failed.TestsPassed != 0 {
		t.Errorf("after a failed build: %+v", failed)
	}
}

func TestOutputIsComparedWholeThoughLittleIsKept(t *testing.T) {
	r := working(t)
	kept := bash("kept", "seq 400000 >numbers")
	kept.KeepWorkspace = true
	want(t, r.Run(t, kept), jobs.StatusSucceeded, "", "")
	var numbers strings.Builder
	for i := range 400000 {
		fmt.Fprintln(&numbers, i+1)
	}
	job := bash("a", `sed "$1" numbers; head -c "$2" /dev/zero | tr '\0' ' '`)
	job.From, job.Limits = "kept", jobs.Limits{OutputBytes: 10, TimeoutS: testenv.Patience.Seconds()}
	job.Tests = []jobs.Test{
		{Args: []string{"", "0"}, Expect: new(numbers.String())},
		{Args: []string{"200000s/2/3/", "0"}, Expect: new(numbers.String())},
		{Args: []string{"1q", "2000000"}, Expect: new("1")},
	}
	result := r.Run(t, job)
	want(t, result, jobs.StatusFailed, jobs.ReasonWrongAnswer, "line 200000 differs")
	if first := result.Tests[0]; !first.Passed || first.Stdout != "1\n2\n30000\n" || first.StdoutDropped != int64(numbers.Len()-10) ||
		!strings.Contains(result.Tests[2].Message, "far longer") || result.Steps[0].Limits.OutputBytes != 10 {
		t.Errorf("got %+v", result)
	}
}

func TestManyTestsShareTheRoomInAResult(t *testing.T) {
	r := working(t)
	job := bash("a", `cat; head -c 500000 /dev/zero | tr '\0' x >&2`)
	job.Reuse, job.Limits.TimeoutS, job.StopOnFailure = "k", 15, true
	for i := range 1000 {
		job.Tests = append(job.Tests, jobs.Test{Stdin: fmt.Sprint(i), Expect: new(fmt.Sprint(min(i, 9)))})
	}
	result := r.Run(t, job)
	want(t, result, jobs.StatusFailed, jobs.ReasonWrongAnswer, `"test-11"`)
	recorded, err := r.Store.Record(t.Context(), queue, "a")
	must.Succeed(t, err)
	if len(recorded.Result.Tests) != 1000 || *result.TestsPassed != 10 || result.Tests[999].Reason != jobs.ReasonSkipped ||
		len(result.Tests[0].Stderr) != 8<<20/1000 || len(result.Stderr) != 500000 {
		t.Errorf("%d passed, and the first kept %d bytes", *result.TestsPassed, len(result.Tests[0].Stderr))
	}
}
