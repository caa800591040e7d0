// Package alerts_test checks the alert rules with promtool.
package alerts_test

import (
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
)

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func TestEachAlertFiresOnlyWhenItShould(t *testing.T) {
	if output, err := exec.CommandContext(t.Context(), "promtool", "test", "rules", "rules_test.yml").CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
}

func TestEachAlertHasATestAndARunbookEntry(t *testing.T) {
	rules, tests, runbook := read(t, "rules.yml"), read(t, "rules_test.yml"), read(t, "../../docs/runbook.md")
	alerts := regexp.MustCompile(`- alert: (\w+)`).FindAllStringSubmatch(rules, -1)
	if len(alerts) == 0 {
		t.Fatal("no alert was found")
	}
	for _, alert := range alerts {
		name := alert[1]
		if !strings.Contains(tests, `"`+name+`"`) || !strings.Contains(runbook, "\n## "+name+"\n") || !strings.Contains(rules, "#"+strings.ToLower(name)+"\n") {
			t.Errorf("%s lacks a test, a runbook entry, or the link to it", name)
		}
	}
}
