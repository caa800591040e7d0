package runner

import (
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/sandpit-run/sandpit/jobs"
)

func TestOutputIsComparedAsTheModeSays(t *testing.T) {
	lines, tokens, exact := jobs.Check{}, jobs.Check{Mode: jobs.CheckTokens}, jobs.Check{Mode: jobs.CheckExact}
	nearLines, nearTokens := jobs.Check{Tolerance: 1e-6}, jobs.Check{Mode: jobs.CheckTokens, Tolerance: 1e-6}
	for _, c := range []struct {
		check                 jobs.Check
		got, want, difference string
	}{
		{lines, "1 2 \t\r\n3\r\n\r\n \n", "1 2\n3", ""},
		{lines, "\n \n", "", ""},
		{lines, "a\n\n\xff\n", "a \n \n\xff", ""},
		{lines, " 1\n", "1\n", "line 1 differs"},
		{lines, "1  2", "1 2", "line 1 differs"},
		{lines, "1\n\n2", "1\n2", "line 2 differs"},
		{lines, "\n1", "1", "line 1 differs"},
		{lines, "1\u00a0", "1", "line 1 differs"},
		{lines, "1\x00", "1", "line 1 differs"},
		{lines, "YES", "yes", "line 1 differs"},
		{lines, "1.0", "1", "line 1 differs"},
		{lines, "", "0", "it ends where line 1 is expected"},
		{lines, "1\n2\n", "1\n\n", "it goes on past the expected end, with line 2"},
		{tokens, "\n 1\n2\t3", "1 2 3\n", ""},
		{tokens, "12 3", "1 23", "token 1 differs"},
		{tokens, "1 2", "1 2 3", "it ends where token 3 is expected"},
		{tokens, "1", "", "it goes on past the expected end, with token 1"},
		{exact, "", "", ""},
		{exact, "1\r\n", "1\n", "byte 2 differs"},
		{exact, "1", "1\n", "it ends where byte 2 is expected"},
		{nearLines, "x 0.3333333 -0.0\n1e3", "x 0.333333333 0\n1000", ""},
		{nearLines, "1.000001 2000001", "1 2000000", ""},
		{nearLines, "1.0000011", "1", "line 1 differs"},
		{nearLines, "1\n2", "1 2", "line 1 differs"},
		{nearTokens, "1\n+2.", "1 2", ""},
		{nearTokens, "nan", "nan", ""},
		{nearTokens, "nan", "1", "token 1 differs"},
		{nearTokens, "1", "inf", "token 1 differs"},
		{nearTokens, "1", "1e999", "token 1 differs"},
		{nearTokens, "0x10", "16", "token 1 differs"},
		{nearTokens, "1_0", "10", "token 1 differs"},
		{nearTokens, "-", "0", "token 1 differs"},
		{nearTokens, "", "0", "it ends where token 1 is expected"},
	} {
		if got := difference(c.check, []byte(c.got), []byte(c.want)); got != c.difference {
			t.Errorf("%+v, %q against %q: got %q, want %q", c.check, c.got, c.want, got, c.difference)
		}
	}
}

func TestTheModesAgreeWithTheirPlainDefinitions(t *testing.T) {
	text := rapid.StringOfN(rapid.SampledFrom([]rune("ab \n\n\r\t")), 0, 5, -1)
	trimmed := func(text string) string {
		lines := strings.Split(text, "\n")
		for i := range lines {
			lines[i] = strings.TrimRight(lines[i], " \t\r")
		}
		return strings.TrimRight(strings.Join(lines, "\n"), "\n")
	}
	rapid.Check(t, func(t *rapid.T) {
		start := text.Draw(t, "start")
		got, want := start+text.Draw(t, "got"), start+text.Draw(t, "want")
		for mode, same := range map[jobs.CheckMode]bool{
			jobs.CheckExact: got == want, jobs.CheckLines: trimmed(got) == trimmed(want),
			jobs.CheckTokens: strings.Join(strings.Fields(got), " ") == strings.Join(strings.Fields(want), " "),
		} {
			if found := difference(jobs.Check{Mode: mode}, []byte(got), []byte(want)); (found == "") != same {
				t.Fatalf("%s: %q against %q gave %q", mode, got, want, found)
			}
		}
	})
}
