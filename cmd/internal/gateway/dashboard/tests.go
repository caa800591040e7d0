package dashboard

import "github.com/sandpit-run/sandpit/jobs"

// viewTests cuts the tests' output short, as the whole page is held in memory after escaping.
// Those that did not pass share the room first.
func viewTests(result jobs.Result) []jobs.TestResult {
	const allBytes, mostBytes = 256 << 10, 4 << 10
	views, left := make([]jobs.TestResult, len(result.Tests)), allBytes
	for _, passed := range []bool{false, true} {
		for i, test := range result.Tests {
			if test.Passed != passed {
				continue
			}
			test.Stdout, test.Stderr = clip(mostBytes, test.Stdout), clip(mostBytes, test.Stderr)
			if left -= len(test.Stdout) + len(test.Stderr); left < 0 {
				test.Output = jobs.Output{}
			}
			views[i] = test
		}
	}
	return views
}
