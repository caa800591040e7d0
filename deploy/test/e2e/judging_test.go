package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
)

func TestTheJudgingGuidePrintsWhatItShows(t *testing.T) {
	t.Parallel()
	root, shell := testenv.Root(t), operator(t)
	var script, shown string
	for _, block := range regexp.MustCompile("(?s)```(sh|text)\n(.*?)```").FindAllStringSubmatch(page(t, filepath.Join(root, "docs/judging.md")), -1) {
		if block[1] == "sh" {
			script += block[2]
		} else {
			shown += block[2]
		}
	}
	// However busy the machine, the endless program must reach its CPU limit first.
	script = strings.Replace(script, `"timeout_s": 10`, `"timeout_s": 200`, 1)
	testenv.Image(t, "python")
	testenv.Image(t, "c")
	command := exec.CommandContext(t.Context(), "bash", "-euc", script)
	command.Dir, command.Env = shell.Dir, testenv.Environ(slices.Concat(shell.Env, []string{
		// Only the system's Python is sure to have httpx.
		"PATH=" + filepath.Dir(testenv.Sandpit(t)) + ":/usr/bin:" + os.Getenv("PATH"),
		"PYTHONPATH=" + filepath.Join(root, "jobs/python/src"), "PYTHONDONTWRITEBYTECODE=1", "no_proxy=*",
	})...)
	printed, err := command.CombinedOutput()
	measurements := regexp.MustCompile(` +\d+ +\d+ +\d+\.\d *`)
	if got := measurements.ReplaceAllString(string(printed), " "); err != nil || !strings.Contains(shown, "accepted") || got != measurements.ReplaceAllString(shown, " ") {
		t.Fatalf("%v; the commands printed:\n%s\nbut the guide shows:\n%s", err, printed, shown)
	}
}
