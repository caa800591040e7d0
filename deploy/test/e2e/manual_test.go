package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
)

func page(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Error(err)
	}
	return string(text)
}

func TestTheREADMEsPublisherWorks(t *testing.T) {
	t.Parallel()
	root := testenv.Root(t)
	_, shown, _ := strings.Cut(page(t, filepath.Join(root, "README.md")), "```go\n")
	shown, _, _ = strings.Cut(shown, "```")
	source := strings.ReplaceAll(page(t, filepath.Join(root, "deploy/examples/publisher/main.go")), "\t", "")
	if !strings.Contains(source, "func main() {\n"+shown+"}") {
		t.Fatalf("the README does not show the example's main, but:\n%s", shown)
	}
	// Built as the programs are, whose packages are then already compiled.
	publisher := exec.CommandContext(t.Context(), "go", "run", "-trimpath", "./deploy/examples/publisher")
	publisher.Dir, publisher.Env = root, append(os.Environ(), "CGO_ENABLED=0", "SANDPIT_NATS_URL="+SharedDev(t).Env["SANDPIT_NATS_URL"])
	if output, err := publisher.CombinedOutput(); err != nil || !strings.Contains(string(output), `"stdout":"42\n"`) {
		t.Fatalf("%v\n%s", err, output)
	}
}

func TestTheManualsLinksLeadSomewhere(t *testing.T) {
	root := testenv.Root(t)
	readme := filepath.Join(root, "README.md")
	pages, _ := filepath.Glob(filepath.Join(root, "docs", "*.md"))
	link, heading, punctuation := regexp.MustCompile(`\]\(([\w./-]*)(?:#([\w-]+))?\)`), regexp.MustCompile(`(?m)^#+ (.*)`), regexp.MustCompile(`[^\w -]`)
	for _, path := range append(pages, readme) {
		if path != readme && !strings.Contains(page(t, readme), "(docs/"+filepath.Base(path)+")") {
			t.Errorf("the README does not list %s", filepath.Base(path))
		}
		for _, found := range link.FindAllStringSubmatch(page(t, path), -1) {
			target, anchor := path, found[2]
			if found[1] != "" {
				target = filepath.Join(filepath.Dir(path), found[1])
			}
			for _, title := range heading.FindAllStringSubmatch(page(t, target), -1) {
				if strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(title[1]), ""), " ", "-") == anchor {
					anchor = ""
				}
			}
			if anchor != "" {
				t.Errorf("%s: %s has no such heading", filepath.Base(path), found[0])
			}
		}
	}
}

// Words are counted as wc -w counts them. What is too much for the manual belongs in help texts, examples or the code.
func TestTheManualsLengthIsBounded(t *testing.T) {
	const most = 27000
	root := testenv.Root(t)
	pages, _ := filepath.Glob(filepath.Join(root, "docs", "*.md"))
	words := 0
	for _, path := range append(pages, filepath.Join(root, "README.md")) {
		if name := filepath.Base(path); name != "flags.md" && name != "settings.md" {
			words += len(strings.Fields(page(t, path)))
		}
	}
	if len(pages) == 0 || words > most {
		t.Errorf("the hand-written pages have %d words, and may have %d", words, most)
	}
}

func TestTheManualsPathsExist(t *testing.T) {
	root := testenv.Root(t)
	pages, _ := filepath.Glob(filepath.Join(root, "docs", "*.md"))
	// A path of the repository starts with one of its top folders, and is not the end of a longer path or URL.
	path := regexp.MustCompile("(?m)(?:^|[ `(\\[])(?:\\./)?((?:\\.ci|cmd|deploy|docs|jobs|migrations|runtimes|store|worker)/[\\w./@-]*)")
	checked := 0
	for _, name := range append(pages, filepath.Join(root, "README.md")) {
		for _, found := range path.FindAllStringSubmatch(page(t, name), -1) {
			checked++
			if _, err := os.Stat(filepath.Join(root, strings.TrimRight(found[1], "."))); err != nil {
				t.Errorf("%s names %s, which does not exist", filepath.Base(name), found[1])
			}
		}
	}
	if checked == 0 {
		t.Error("no path was found in the manual")
	}
}

// Each numbered section of the walk names a file in its heading, and that file's functions and types in its text.
func TestTheWalkOfAJobNamesWhatItsFilesHold(t *testing.T) {
	root := testenv.Root(t)
	heading, name := regexp.MustCompile("^## \\d\\. .*`(.*\\.go)`"), regexp.MustCompile("`(?:\\w+\\.)?([A-Za-z]+)`")
	files := 0
	for section := range strings.SplitSeq(page(t, filepath.Join(root, "docs/architecture.md")), "\n#") {
		file := heading.FindStringSubmatch(section)
		if file == nil {
			continue
		}
		files++
		source := page(t, filepath.Join(root, file[1]))
		for _, found := range name.FindAllStringSubmatch(strings.TrimPrefix(section, file[0]), -1) {
			if !regexp.MustCompile(`\b` + found[1] + `\b`).MatchString(source) {
				t.Errorf("%s is not in %s", found[0], file[1])
			}
		}
	}
	if files == 0 || files > 8 {
		t.Errorf("the walk has %d files, want 1 to 8", files)
	}
}
