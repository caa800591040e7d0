package capacity

import (
	"strings"
	"testing"
)

// A use that is negative or not a number would compare as room for more jobs.
func FuzzParseCPU(f *testing.F) {
	f.Add("cpu  100 10 50 800 20 5 5 10 99 99\ncpu0 1 1 1 1\nintr 1 2 3\n", "cpu  150 10 50 850\ncpu0 1\ncpu1 1\n")
	f.Fuzz(func(t *testing.T, first, second string) {
		before, _ := parseCPU(strings.NewReader(first))
		after, err := parseCPU(strings.NewReader(second))
		if err != nil {
			return
		}
		if after.CPUs < 1 || after.CPUs > strings.Count(second, "cpu") {
			t.Fatalf("counted %d CPUs", after.CPUs)
		}
		if used := after.usedSince(before); !(used >= 0) {
			t.Fatalf("%+v after %+v gives %v CPUs in use", after, before, used)
		}
	})
}
