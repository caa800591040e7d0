package plan

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/sandpit-run/sandpit/jobs"
)

// Test is the last step as one test runs it. Expect is for the worker alone, and no part of the step.
type Test struct {
	Name string
	Step Step
	// Expect is nil if any output will do.
	Expect []byte
}

// tests makes each of the job's tests from the last of its steps.
func (p planner) tests(steps []Step) ([]Test, error) {
	if len(p.job.Tests) == 0 {
		return nil, nil
	}
	drafts, err := p.drafts()
	if err != nil {
		return nil, err
	}
	last, lastDraft := steps[len(steps)-1], drafts[len(drafts)-1]
	var seconds float64
	for _, step := range steps[:len(steps)-1] {
		seconds += step.Limits.TimeoutS
	}
	// Most tests have the same limits, and so can share all that follows from those.
	byLimits := map[jobs.Limits]Step{{}: last}
	tests := make([]Test, len(p.job.Tests))
	for i, test := range p.job.Tests {
		step, known := byLimits[test.Limits]
		if !known {
			d := lastDraft
			d.field, d.Limits = fmt.Sprintf("tests[%d]", i), Overlay(d.Limits, test.Limits)
			if step, err = p.limitStep(last, d); err != nil {
				return nil, err
			}
			byLimits[test.Limits] = step
		}
		if step.Stdin = test.StdinBase64; test.Stdin != "" {
			step.Stdin = []byte(test.Stdin)
		}
		if len(test.Args) > 0 {
			step.Argv = withArgs(step.Argv, p.lastIsShell(lastDraft), test.Args)
		}
		tests[i] = Test{Name: cmp.Or(test.Name, "test-"+strconv.Itoa(i+1)), Step: step, Expect: test.ExpectBase64}
		if test.Expect != nil {
			tests[i].Expect = append([]byte{}, *test.Expect...)
		}
		seconds += step.Limits.TimeoutS
	}
	if seconds > p.offer.MaxJobS {
		return nil, notOffered("tests", "the timeout_s of all steps and tests come to %s, and the operator's ceiling for one job is %s; lower limits.timeout_s",
			number(seconds), number(p.offer.MaxJobS))
	}
	return tests, nil
}

// lastIsShell looks at a profile's own command, as its draft may have it wrapped in another.
func (p planner) lastIsShell(last draft) bool {
	if p.job.Command.IsZero() && len(p.job.Steps) == 0 {
		return p.profile.Run.Argv == nil
	}
	return last.Command.Argv == nil
}

var usesArguments = regexp.MustCompile(`\$\{?[1-9@*#]`)

// withArgs adds arguments to a command. A shell gets them as $1 and so on, and a line that names none has them added at its end.
func withArgs(argv []string, shell bool, args []string) []string {
	if !shell {
		return slices.Concat(argv, args)
	}
	line := argv[len(argv)-1]
	if !usesArguments.MatchString(line) {
		line = strings.TrimRight(line, " \t\r\n;") + ` "$@"`
	}
	// The word after the line is $0, which is otherwise the shell's name.
	return slices.Concat(argv[:len(argv)-1], []string{line, argv[len(argv)-3]}, args)
}
