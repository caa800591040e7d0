package vminit

import (
	"encoding/json"
	"strings"
	"testing"
)

// FuzzReport holds that only a whole line without a problem passes, and that no byte after it is taken from the guest's stream.
func FuzzReport(f *testing.F) {
	f.Add("{}\nrest")
	f.Add(`{"Problem":"\u001b"}` + "\n")
	f.Fuzz(func(t *testing.T, text string) {
		stream := strings.NewReader(text)
		err := AwaitBoot(stream)
		var want report
		line, rest, whole := strings.Cut(text, "\n")
		right := whole && len(line) < maxReportBytes && json.Unmarshal([]byte(line), &want) == nil && want.Problem == ""
		if (err == nil) != right || right && stream.Len() != len(rest) || err != nil && strings.Contains(err.Error(), "\x1b") {
			t.Fatalf("got %v, with %d bytes left", err, stream.Len())
		}
	})
}
