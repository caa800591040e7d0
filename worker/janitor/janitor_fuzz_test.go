package janitor

import (
	"testing"
	"time"
)

// FuzzParseSchedule holds that an accepted schedule has a next time.
func FuzzParseSchedule(f *testing.F) {
	for _, text := range []string{DefaultSchedule, "90s", "@hourly", "TZ=UTC */5 1-3 * JAN ?", "0 0 30 2 *", "TZ=UTC"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		now := time.Now()
		if schedule, err := ParseSchedule(text); err == nil && !schedule.Next(now).After(now) {
			t.Fatalf("its next time is %s", schedule.Next(now))
		}
	})
}
