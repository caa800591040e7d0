package remote

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
)

func TestTheEscapeWorksWhileInputIsBlocked(t *testing.T) {
	screen, err := os.Create(filepath.Join(t.TempDir(), "screen"))
	must.Succeed(t, err)
	defer screen.Close()
	c := &session{screen: screen}
	c.Console.Stdin = iotest.OneByteReader(strings.NewReader("nobody takes this\r~."))
	ctx, stop := context.WithCancelCause(t.Context())
	defer stop(nil)
	c.readInput(ctx, make(chan []byte, 1), stop)
	shown, err := os.ReadFile(screen.Name())
	must.Succeed(t, err)
	if !errors.Is(context.Cause(ctx), errLeft) || strings.Count(string(shown), "keys are dropped") != 1 {
		t.Errorf("it ended with %v, and showed %q", context.Cause(ctx), shown)
	}
}

func TestOnlyATildeAtTheStartOfALineEscapes(t *testing.T) {
	for typed, want := range map[string]string{"~.": "(left)", "ls\r~.x": "ls\r(left)", "cd ~.\r": "cd ~.\r", "~~.": "~.", "~/bin\r~\r~.": "~/bin\r~\r(left)"} {
		var escape escapeKeys
		var got string
		for _, key := range []byte(typed) {
			passed, leave := escape.scan([]byte{key})
			if got += string(passed); leave {
				got += "(left)"
				break
			}
		}
		if got != want {
			t.Errorf("%q gives %q, want %q", typed, got, want)
		}
	}
}

func TestACopyGoesWhereCpWouldPutIt(t *testing.T) {
	for _, c := range []struct {
		source, target                 string
		sourceIsFolder, targetIsFolder bool
		want                           string
	}{
		{"a/f", "g", false, false, "g"},
		{"a/f", "g/", false, false, "g/f"},
		{"a/f", "/", false, true, "/f"},
		{"src/", "new/", true, false, "new/"},
		{"src/", "old", true, true, "old/src"},
		{"src/.", "old", true, true, "old"},
		{"..", "old", true, true, "old"},
		{"~", "old", true, true, "old"},
	} {
		if got := destination(c.source, c.target, c.sourceIsFolder, c.targetIsFolder); got != c.want {
			t.Errorf("%+v: got %q", c, got)
		}
	}
}
