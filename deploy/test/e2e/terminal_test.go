package e2e

import (
	"os/exec"
	"strings"
	"testing"
)

func TestATerminalGetsABarAndObeysNoJob(t *testing.T) {
	t.Parallel()
	shell := client(t)
	shell.Write("title.sh", `printf '\e]0;title\a\n'`)
	shell.Write("jobs.jsonl", bashLine(`printf '\xc2\x9b'`))
	sandpit := shell.Command()
	cmd := exec.Command("script", "--quiet", "--return", "--command", `"$PROGRAM" run title.sh && "$PROGRAM" batch jobs.jsonl`, "/dev/null")
	cmd.Dir, cmd.Env = sandpit.Dir, append(sandpit.Env, "PROGRAM="+sandpit.Path, "SHELL=/bin/sh")
	screen, err := cmd.Output()
	for _, want := range []string{`\x1b]0;title\a` + "\r\n", `"stdout":"\u009b"`, "100% |", "1/1 jobs"} {
		if err != nil || !strings.Contains(string(screen), want) || strings.ContainsAny(string(screen), "\a\u009b") {
			t.Errorf("the screen has %q, %v; want %q and nothing of the job's that acts", screen, err, want)
		}
	}
}
