package plan

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"

	"github.com/sandpit-run/sandpit/jobs"
)

// Test is what one run of the last step has of its own. Expect is for the worker alone, and no part of the step.
type Test struct {
	Name string
	// Limits are all set.
	Limits jobs.Limits
	Stdin  []byte
	// Expect is nil if any output will do.
	Expect []byte
	args   []string
}

// testBase is what all the tests' steps are made from, besides the last step.
type testBase struct {
	planner planner
	// env holds the last step's own variables.
	env map[string]string
	// argv is the command that a test's arguments follow.
	argv []string
}

// TestStep gives the last step as one of the plan's tests runs it. Call it as the test starts: a step
// can hold its own copy of a large environment, and a job can have thousands of tests.
func (p Plan) TestStep(test Test) Step {
	step := p.Steps[len(p.Steps)-1]
	if test.Limits != step.Limits {
		step = p.testBase.planner.withLimits(step, test.Limits, p.testBase.env)
	}
	if len(test.args) > 0 {
		step.Argv = slices.Concat(p.testBase.argv, test.args)
	}
	step.Stdin = test.Stdin
	return step
}

// tests checks each of the job's tests against the last of its steps.
func (p planner) tests(steps []Step) ([]Test, *testBase, error) {
	if len(p.job.Tests) == 0 {
		return nil, nil, nil
	}
	drafts, err := p.drafts()
	if err != nil {
		return nil, nil, err
	}
	last, lastDraft := steps[len(steps)-1], drafts[len(drafts)-1]
	base := &testBase{planner: p, env: lastDraft.Env, argv: last.Argv}
	// The plan must not keep a second copy of the job's input alive.
	base.planner.job = jobs.Job{Env: p.job.Env, User: p.job.User, WritableRoot: p.job.WritableRoot}
	if i := slices.IndexFunc(p.job.Tests, func(test jobs.Test) bool { return len(test.Args) > 0 }); i >= 0 && p.lastIsShell(lastDraft) {
		if base.argv, err = shellForArguments(last.Argv); err != nil {
			return nil, nil, invalid(fmt.Sprintf("tests[%d].args", i), "cannot be added to the command, as %v", err)
		}
	}
	var seconds float64
	for _, step := range steps[:len(steps)-1] {
		seconds += step.Limits.TimeoutS
	}
	tests := make([]Test, len(p.job.Tests))
	for i, test := range p.job.Tests {
		made := Test{Name: cmp.Or(test.Name, "test-"+strconv.Itoa(i+1)), Limits: last.Limits, Stdin: test.StdinBase64, Expect: test.ExpectBase64, args: test.Args}
		if test.Limits != (jobs.Limits{}) {
			d := lastDraft
			d.field, d.Limits = fmt.Sprintf("tests[%d]", i), Overlay(d.Limits, test.Limits)
			if made.Limits, err = p.limits(last, d); err != nil {
				return nil, nil, err
			}
		}
		if test.Stdin != "" {
			made.Stdin = []byte(test.Stdin)
		}
		if test.Expect != nil {
			made.Expect = append([]byte{}, *test.Expect...)
		}
		tests[i] = made
		seconds += made.Limits.TimeoutS
	}
	if seconds > p.offer.MaxJobS {
		return nil, nil, notOffered("tests", "the timeout_s of all steps and tests come to %s, and the operator's ceiling for one job is %s; lower limits.timeout_s",
			number(seconds), number(p.offer.MaxJobS))
	}
	return tests, base, nil
}

// lastIsShell looks at a profile's own command, as its draft may have it wrapped in another.
func (p planner) lastIsShell(last draft) bool {
	if p.job.Command.IsZero() && len(p.job.Steps) == 0 {
		return p.profile.Run.Argv == nil
	}
	return last.Command.Argv == nil
}
