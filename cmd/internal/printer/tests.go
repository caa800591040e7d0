package printer

import (
	"fmt"
	"slices"
	"strings"

	"github.com/sandpit-run/sandpit/cmd/internal/terminal"
	"github.com/sandpit-run/sandpit/jobs"
)

// testsRan reports whether the result's last step is one of its tests.
func testsRan(result jobs.Result) bool {
	return slices.ContainsFunc(result.Tests, func(test jobs.TestResult) bool { return test.Reason != jobs.ReasonSkipped })
}

// printTests prints a row for each test, if any ran, and then the score.
func (p *Printer) printTests(result jobs.Result) {
	if p.err == nil && testsRan(result) {
		rows := make([][]string, len(result.Tests))
		for i, test := range result.Tests {
			rows[i] = testRow(test)
		}
		p.err = terminal.Table(p.Stdout, []string{"TEST", "VERDICT", "WALL MS", "CPU MS", "MEMORY MB", "MESSAGE"}, rows)
	}
	if p.err == nil && result.TestsPassed != nil {
		_, p.err = fmt.Fprintf(p.Stdout, "%d of %d tests passed\n", *result.TestsPassed, len(result.Tests))
	}
}

func testRow(test jobs.TestResult) []string {
	if test.Reason == jobs.ReasonSkipped {
		return []string{test.Name, test.Reason, "-", "-", "-", ""}
	}
	verdict := test.Reason
	if test.Passed {
		verdict = "passed"
	}
	return []string{test.Name, verdict, fmt.Sprintf("%.0f", test.WallMS), fmt.Sprintf("%.0f", test.CPUMS), fmt.Sprintf("%.1f", test.PeakMemoryMB), test.Message}
}

// ExplainFailure notes what the first test that did not pass printed, beside what the job expected of it.
func (p *Printer) ExplainFailure(job jobs.Job, result jobs.Result) {
	first := slices.IndexFunc(result.Tests, func(test jobs.TestResult) bool { return !test.Passed })
	// Under a known id, the result may be another job's.
	if first < 0 || len(job.Tests) != len(result.Tests) || result.Tests[first].Reason == jobs.ReasonSkipped || result.OutputExpired {
		return
	}
	const shownCharacters, shownLines = 200, 20
	if test := job.Tests[first]; result.Reason == jobs.ReasonWrongAnswer {
		expected := test.ExpectBase64
		if test.Expect != nil {
			expected = []byte(*test.Expect)
		}
		p.Note("it printed  %.*q", shownCharacters, exact(result.Stdout, result.StdoutBase64))
		p.Note("and expects %.*q", shownCharacters, expected)
	}
	// The end of stderr is where a crash says why.
	lines := slices.Collect(strings.Lines(result.Stderr))
	for _, line := range lines[max(len(lines)-shownLines, 0):] {
		p.Note("stderr: %.*s", shownCharacters, strings.TrimRight(line, "\r\n"))
	}
}
