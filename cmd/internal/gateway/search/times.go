package search

import (
	"fmt"
	"math"
	"strings"
	"time"
)

// Moment reads an age or a time. One that names no zone is in the given one.
func Moment(text string, zone *time.Location) (time.Time, error) {
	if age, err := Duration(text); err == nil && age >= 0 {
		return time.Now().Add(-age), nil
	}
	for _, layout := range []string{time.RFC3339, "2006-01-02T15:04:05", "2006-01-02T15:04", time.DateOnly} {
		if parsed, err := time.ParseInLocation(layout, strings.Replace(text, " ", "T", 1), zone); err == nil {
			return parsed, nil
		}
	}
	return time.Time{}, fmt.Errorf("must be an age such as 90m or 7d, a date such as 2030-01-31, or a time such as 2030-01-31T12:00:00Z, not %.48q", text)
}

// Duration is time.ParseDuration with days too, as in 30d.
func Duration(text string) (time.Duration, error) {
	length, err := time.ParseDuration(text)
	if days, found := strings.CutSuffix(text, "d"); found && strings.Trim(days, "0123456789.") == "" {
		if length, err = time.ParseDuration(days + "h"); length > math.MaxInt64/24 {
			return 0, fmt.Errorf("%q is too long a time", text)
		}
		length *= 24
	}
	if err != nil {
		return 0, fmt.Errorf("expected a duration such as 90s, 12h or 30d, not %q", text)
	}
	return length, nil
}
