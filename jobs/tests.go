package jobs

const (
	maxTests = 2000
	// maxExpectBytes bounds one expected output, as a worker holds the program's beside it.
	maxExpectBytes = 32 << 20
)

// Test is one run of a job's last step, in a sandbox of its own.
type Test struct {
	Name        string `json:"name,omitempty"`
	Stdin       string `json:"stdin,omitempty"`
	StdinBase64 []byte `json:"stdin_base64,omitempty"`
	// Args follow the command's own. A string command gets them as $1, $2 and so on. If it reads none of those, they are added
	// to the simple command that it ends in: `./solve < in` runs as `./solve "$@" < in`, and in `./solve | sort` they go to sort.
	// If it ends in anything else, such as done, fi or an eval, the job is rejected: write "$@" where they belong.
	Args []string `json:"args,omitempty"`
	// Expect or ExpectBase64 is compared with stdout, outside the sandbox. With neither, an exit code of 0 passes.
	// The whole output is compared. It is wrong unread only if it is longer than the limit on output, than 1 MiB,
	// and than 8 times the expected one, or twice for one above 2 MiB.
	Expect       *string `json:"expect,omitempty"`
	ExpectBase64 []byte  `json:"expect_base64,omitzero"`
	// Limits are laid over the step's, key by key.
	Limits Limits `json:"limits,omitzero"`
}

// Check says how a test's output is compared with what it expects.
type Check struct {
	Mode CheckMode `json:"mode,omitempty"`
	// Tolerance is how far a number may be off, absolutely or relative to the expected one.
	Tolerance float64 `json:"tolerance,omitempty" zero:"allowed"`
}

// CheckMode says which differences of white space count.
type CheckMode string

// The modes.
const (
	// CheckLines, the default, ignores white space at the ends of lines, and blank lines at the end.
	CheckLines CheckMode = "lines"
	// CheckTokens ignores the kind and amount of all white space.
	CheckTokens CheckMode = "tokens"
	CheckExact  CheckMode = "exact"
)

// TestResult is the outcome of one test. One that did not run is cancelled, with ReasonSkipped.
type TestResult struct {
	Name   string `json:"name"`
	Passed bool   `json:"passed"`
	Status Status `json:"status"`
	Reason string `json:"reason"`
	// Message says why a test that ran did not pass.
	Message  string  `json:"message,omitempty"`
	ExitCode *int    `json:"exit_code"`
	Signal   *string `json:"signal"`
	Output
	WallMS       float64 `json:"wall_ms"`
	CPUMS        float64 `json:"cpu_ms"`
	StarvedMS    float64 `json:"starved_ms"`
	PeakMemoryMB float64 `json:"peak_memory_mb"`
}

func (j Job) checkTests() error {
	hasStdin := j.Stdin != "" || len(j.StdinBase64) > 0 || len(j.Steps) > 0 && j.Steps[len(j.Steps)-1].Stdin != ""
	switch {
	case j.Tests == nil && j.Check != Check{}:
		return invalid("check", "needs tests, whose output it compares")
	case j.Tests == nil && j.StopOnFailure:
		return invalid("stop_on_failure", "needs tests")
	case j.Tests == nil:
		return nil
	case len(j.Tests) == 0:
		// Such a job would succeed, and so pass for a right answer.
		return invalid("tests", "is empty; leave it out to run the program once")
	case j.BuildOnly:
		return invalid("tests", "cannot be used with build_only, which runs no program")
	case hasStdin:
		return invalid("tests", "cannot be used with a stdin for the last step; give each test its own")
	}
	return firstError(j.Check.check(), checkEach("tests", j.Tests, maxTests, checkTest))
}

func (c Check) check() error {
	switch {
	case c.Mode != "" && c.Mode != CheckLines && c.Mode != CheckTokens && c.Mode != CheckExact:
		return invalid("check.mode", `must be "lines", "tokens" or "exact", not %.32q`, c.Mode)
	case c.Mode == CheckExact && c.Tolerance != 0:
		return invalid("check.tolerance", `cannot be used with the mode "exact"`)
	}
	return checkRange("check.tolerance", c.Tolerance, 0, 1)
}

func checkTest(field string, test Test) error {
	argsBytes := 0
	for _, word := range test.Args {
		argsBytes += len(word) + 1
	}
	switch {
	case test.Stdin != "" && len(test.StdinBase64) > 0:
		return invalid(field+".stdin_base64", "cannot be used with stdin")
	case test.Expect != nil && test.ExpectBase64 != nil:
		return invalid(field+".expect_base64", "cannot be used with expect")
	case argsBytes > maxWordsBytes:
		return invalid(field+".args", "is %d bytes, and the limit is %d", argsBytes, maxWordsBytes)
	case len(test.expectedText())+len(test.ExpectBase64) > maxExpectBytes:
		return invalid(field+".expect", "is %d bytes, and the limit is %d MiB", len(test.expectedText())+len(test.ExpectBase64), maxExpectBytes>>20)
	}
	return firstError(
		checkText(field+".name", test.Name, maxNameBytes),
		checkUTF8(field+".stdin", test.Stdin),
		checkUTF8(field+".expect", test.expectedText()),
		checkEach(field+".args", test.Args, maxEntries, checkWord),
		test.Limits.check(field+".limits"),
	)
}

func (t Test) expectedText() string {
	if t.Expect == nil {
		return ""
	}
	return *t.Expect
}

func (t Test) inputBytes() int {
	return len(t.Stdin) + len(t.StdinBase64) + len(t.expectedText()) + len(t.ExpectBase64)
}
