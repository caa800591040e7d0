package runner

import (
	"bytes"
	"fmt"
	"math"
	"strconv"

	"github.com/sandpit-run/sandpit/jobs"
)

// whiteSpace is ASCII's alone, as output need not be UTF-8.
const whiteSpace = " \t\n\v\f\r"

// difference says where an output first differs from the expected one, or is empty if they agree.
// It quotes neither, as messages outlast output, and are shown to those who may not read it.
func difference(check jobs.Check, got, want []byte) string {
	switch {
	case bytes.Equal(got, want):
		return ""
	case check.Mode == jobs.CheckExact:
		same := 0
		for same < min(len(got), len(want)) && got[same] == want[same] {
			same++
		}
		return differsAt("byte", same+1, same == len(got), same == len(want))
	case check.Mode == jobs.CheckTokens:
		return tokensDifference(got, want, check.Tolerance)
	}
	got, want = bytes.TrimRight(got, whiteSpace), bytes.TrimRight(want, whiteSpace)
	for number := 1; len(got) > 0 || len(want) > 0; number++ {
		if len(got) == 0 || len(want) == 0 {
			return differsAt("line", number, len(got) == 0, len(want) == 0)
		}
		var gotLine, wantLine []byte
		gotLine, got, _ = bytes.Cut(got, []byte("\n"))
		wantLine, want, _ = bytes.Cut(want, []byte("\n"))
		if !bytes.Equal(gotLine, wantLine) && !sameLine(gotLine, wantLine, check.Tolerance) {
			return differsAt("line", number, false, false)
		}
	}
	return ""
}

func differsAt(unit string, number int, gotEnded, wantEnded bool) string {
	switch {
	case gotEnded:
		return fmt.Sprintf("it ends where %s %d is expected", unit, number)
	case wantEnded:
		return fmt.Sprintf("it goes on past the expected end, with %s %d", unit, number)
	}
	return fmt.Sprintf("%s %d differs", unit, number)
}

func tokensDifference(got, want []byte, tolerance float64) string {
	for number := 1; ; number++ {
		var gotToken, wantToken []byte
		_, gotToken, got = nextToken(got)
		_, wantToken, want = nextToken(want)
		switch {
		case len(gotToken) == 0 && len(wantToken) == 0:
			return ""
		case !sameToken(gotToken, wantToken, tolerance):
			return differsAt("token", number, len(gotToken) == 0, len(wantToken) == 0)
		}
	}
}

// sameLine wants the same white space before each token, so a tolerance loosens nothing but numbers.
func sameLine(got, want []byte, tolerance float64) bool {
	for {
		var gotSpace, wantSpace, gotToken, wantToken []byte
		gotSpace, gotToken, got = nextToken(got)
		wantSpace, wantToken, want = nextToken(want)
		switch {
		case len(gotToken) == 0 && len(wantToken) == 0:
			return true
		case !bytes.Equal(gotSpace, wantSpace) || !sameToken(gotToken, wantToken, tolerance):
			return false
		}
	}
}

func nextToken(text []byte) (space, token, rest []byte) {
	isSpace := func(c byte) bool { return c == ' ' || c >= '\t' && c <= '\r' }
	start := 0
	for start < len(text) && isSpace(text[start]) {
		start++
	}
	end := start
	for end < len(text) && !isSpace(text[end]) {
		end++
	}
	return text[:start], text[start:end], text[end:]
}

func sameToken(got, want []byte, tolerance float64) bool {
	if same := bytes.Equal(got, want); same || tolerance == 0 {
		return same
	}
	gotNumber, gotOne := decimal(got)
	wantNumber, wantOne := decimal(want)
	// An answer that is off by just the tolerance must not fail for how binary fractions are rounded.
	const rounding = 1e-15
	return gotOne && wantOne && math.Abs(gotNumber-wantNumber) <= (tolerance+rounding)*max(1, math.Abs(wantNumber))
}

// decimal takes none of the other forms that Go reads as numbers, such as nan, inf and 0x10.
func decimal(token []byte) (number float64, ok bool) {
	if len(bytes.Trim(token, "0123456789+-.eE")) > 0 {
		return 0, false
	}
	number, err := strconv.ParseFloat(string(token), 64)
	return number, err == nil
}
