package vminit

import (
	"fmt"
	"io"
	"strings"
	"testing"
)

func TestTheHostReadsOneBoundedLine(t *testing.T) {
	for sent, want := range map[string]string{
		"{}\nguest":                         "<nil>",
		`{"Problem":"no\u001bdisk"}` + "\n": `init says "no\x1bdisk"`,
		"garbage\n":                         "invalid character",
		"":                                  "EOF",
		strings.Repeat("x", 1<<20):          "overlong",
	} {
		stream := strings.NewReader(sent)
		err := AwaitBoot(stream)
		if !strings.Contains(fmt.Sprint(err), want) || len(sent)-stream.Len() > maxReportBytes {
			t.Errorf("%.20q: got %v after %d bytes, want %s", sent, err, len(sent)-stream.Len(), want)
		}
		if rest, _ := io.ReadAll(stream); err == nil && string(rest) != "guest" {
			t.Errorf("the guest's first words became %q", rest)
		}
	}
}
