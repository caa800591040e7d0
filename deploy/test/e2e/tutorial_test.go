package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
)

// TestTheTutorialPrintsWhatItShows runs the page's sh blocks in one shell. Each must print the text block
// that follows it, or nothing if there is none.
func TestTheTutorialPrintsWhatItShows(t *testing.T) {
	t.Parallel()
	root := testenv.Root(t)
	// The installation has been done by `make test`.
	_, text, _ := strings.Cut(page(t, filepath.Join(root, "docs/tutorial.md")), "\n## Start Sandpit\n")
	blocks := regexp.MustCompile("(?s)```sh\n(.*?)```\n(?:\n```text\n(.*?)```)?").FindAllStringSubmatch(text, -1)
	if len(blocks) == 0 || 2*(len(blocks)+strings.Count(text, "```\n\n```text\n")) != strings.Count(text, "```") {
		t.Fatal("the tutorial must consist of sh blocks, each with at most one text block right after it")
	}

	const separator = "--- end of block ---"
	// The trap stops sandpit dev if a command fails.
	script := "set -euo pipefail\ntrap 'jobs -p | xargs -r kill; wait' EXIT\n"
	for _, block := range blocks {
		script += block[1] + "echo '" + separator + "'\n"
	}

	// The commands start in a checkout in which the programs have been built.
	checkout := t.TempDir()
	must.Succeed(t, os.Symlink(filepath.Dir(testenv.Sandpit(t)), filepath.Join(checkout, "bin")))
	must.Succeed(t, os.Symlink(filepath.Join(root, "jobs"), filepath.Join(checkout, "jobs")))
	testenv.Image(t, "python")
	shell := exec.Command("timeout", fmt.Sprint(2*testenv.Patience.Seconds()), "bash", "-c", script)
	shell.Dir, shell.Env = checkout, testenv.Environ(slices.Concat(Frugal, []string{
		"TMPDIR=" + t.TempDir(), "SANDPIT_DEPLOYMENT=" + testenv.Deployment(t), "no_proxy=*", "PSQLRC=/dev/null", "LC_ALL=C.UTF-8",
		// Only the system's Python is sure to have httpx.
		"PATH=/usr/bin:" + os.Getenv("PATH"), "PYTHONDONTWRITEBYTECODE=1",
	})...)
	output, err := shell.CombinedOutput()

	// psql pads its lines with spaces, and ends with an empty one.
	padding := regexp.MustCompile(`(?m) +$`)
	printed := strings.Split(padding.ReplaceAllString(string(output), ""), separator+"\n")
	for i, block := range blocks[:min(len(blocks), len(printed))] {
		if got, want := strings.TrimRight(printed[i], "\n"), strings.TrimRight(block[2], "\n"); got != want {
			t.Errorf("these commands:\n%s\nprinted:\n%s\n\nbut the tutorial shows:\n%s", block[1], got, want)
		}
	}
	if err != nil || len(printed) != len(blocks)+1 {
		t.Fatalf("the shell ended after %d of %d blocks: %v", len(printed)-1, len(blocks), err)
	}
}
