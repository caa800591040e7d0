package plan

import (
	"slices"
	"strings"
	"testing"

	"github.com/distribution/reference"

	"github.com/sandpit-run/sandpit/jobs"
)

// FuzzShell holds that a line is judged alike bare and within bash -c, and that passing arguments to it adds only "$@".
func FuzzShell(f *testing.F) {
	f.Add(`cd a && env A=1 timeout -s 9 5 python -um pip install "b" | tee $'c\n'; ./d # e`)
	f.Add("for a; do ${CC:-gcc} --version; done; sh -eo pipefail -c 'go test' <<E\n$(eval make)\nE\r\n")
	policy := DefaultPolicy()
	f.Fuzz(func(t *testing.T, line string) {
		detect := func(command jobs.Command) (string, bool) {
			return policy.detect(command, new(searchBudget(maxSearchedBytes)))
		}
		rule, runs := detect(jobs.Command{Shell: line})
		// A line that nests shells may reach their greatest depth sooner within another.
		if len(line) < 4096 && !isOption(line) && strings.Count(line, "eval")+strings.Count(line, "sh") < maxShellDepth {
			if inner, innerRuns := detect(jobs.Command{Argv: []string{"bash", "-c", line}}); inner != rule || innerRuns != runs {
				t.Fatalf("bare it is %q, %t, and within bash %q, %t", rule, runs, inner, innerRuns)
			}
		}
		passed, err := passArguments(line)
		if err != nil || passed == line {
			return
		}
		const added = ` "$@"`
		if _, err := parseBash(passed); err != nil || strings.TrimSpace(strings.ReplaceAll(passed, added, "")) != strings.TrimSpace(strings.ReplaceAll(line, added, "")) {
			t.Fatalf("it became %q: %v", passed, err)
		}
	})
}

// FuzzImports holds that cutting a source short adds no import, and that none is found after a statement that may do anything.
func FuzzImports(f *testing.F) {
	f.Add("\ufeff'''a\nimport b'''\nimport c as d, e.f # g\r\nfrom h import (i,\n j); k = 1\nimport \\\n l\nm()\nimport n", uint16(40))
	f.Fuzz(func(t *testing.T, source string, cut uint16) {
		all, first := leadingImports(source, false), leadingImports(source[:min(int(cut), len(source))], true)
		if len(first) > len(all) || !slices.Equal(first, all[:len(first)]) {
			t.Fatalf("whole it imports %q, and cut %q", all, first)
		}
		if late := leadingImports("run()\n"+source, false); len(late) > 0 {
			t.Fatalf("after a call it imports %q", late)
		}
	})
}

// FuzzImagePattern holds that a full name is final, and that no star stretches a pattern to another's registry.
func FuzzImagePattern(f *testing.F) {
	f.Add("*.example.com/team/*:v*", "a.example.com/team/b/c:v1")
	f.Add("python", "docker.io/library/python:3@sha256:"+strings.Repeat("a", 64))
	f.Add("example.com:*/*", "example.com:5000/a")
	f.Fuzz(func(t *testing.T, pattern, name string) {
		offer := Offer{ImageAllow: []string{pattern}}
		full, err := offer.AllowImage("image", name)
		if err != nil {
			return
		}
		if again, err := offer.AllowImage("image", full); err != nil || again != full || CheckImagePattern(pattern) != nil {
			t.Fatalf("%q became %q, %v", full, again, err)
		}
		named, _ := parseImage(full)
		if moved := "other.invalid/" + reference.Path(named); strings.Trim(pattern, "*") != "" && !strings.Contains(pattern, "invalid") {
			if _, err := offer.AllowImage("image", moved); err == nil {
				t.Fatalf("it allows %q too", moved)
			}
		}
	})
}
