package jobfile

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/cmd/internal/terminal"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes/languages"
)

// withTests makes the job of a project whose folder holds its tests. A content that starts with -> is a link's target.
func withTests(t *testing.T, files map[string]string) (job jobs.Job, notes string, err error) {
	t.Helper()
	project := t.TempDir()
	files["../main.py"] = "pass"
	for name, content := range files {
		path := filepath.Join(project, "tests", name)
		if err = os.MkdirAll(filepath.Join(project, "tests", "group"), 0o755); err != nil {
			t.Fatal(err)
		}
		if target, isLink := strings.CutPrefix(content, "->"); isLink {
			err = os.Symlink(target, path)
		} else {
			err = os.WriteFile(path, []byte(content), 0o644)
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	var stderr strings.Builder
	draft := Draft{
		Console: terminal.Console{Stdin: strings.NewReader("piped"), Stderr: &stderr}, Profiles: languages.BuiltIn(),
		Tests: filepath.Join(project, "tests"), Amend: func(*jobs.Job) {},
	}
	if err := draft.Load(t.Context(), []string{project}); err != nil {
		return job, stderr.String(), err
	}
	submission, err := draft.Submission(t.Context())
	return submission.Job, stderr.String(), err
}

func TestAFolderOfTestsIsReadAsPeopleSaveIt(t *testing.T) {
	job, notes, err := withTests(t, map[string]string{
		"10.in": "\ufeff1 2\r\n3\r\n\x1a", "10.out": "6\r\r\n",
		"2.IN": "\xff\xfe1\x00\r\x00\n\x00", "2.Ans": "caf\xe9\r", "2.out": "stale",
		"group/1.in": "\x00\r\n", "group/1.out": "",
		"link.in": "->10.in", "link.ans": "->group/1.out",
		"._10.in": "junk", "a.out": "a program", "../copy": "->tests/10.out",
	})
	if err != nil || !strings.Contains(notes, "a.out is no test") {
		t.Fatalf("%v, with the notes %q", err, notes)
	}
	var got []string
	for _, test := range job.Tests {
		expect := string(test.ExpectBase64)
		if test.Expect != nil {
			expect = *test.Expect + "."
		}
		got = append(got, fmt.Sprintf("%s %q %q", test.Name, test.Stdin, expect))
	}
	if want := `2 "1\n" "caf\xe9\n" | 10 "1 2\n3\n" "6\n." | group/1 "\x00\r\n" "." | link "1 2\n3\n" "."`; strings.Join(got, " | ") != want {
		t.Errorf("got  %s\nwant %s", strings.Join(got, " | "), want)
	}
	if len(job.Files) != 2 || job.Files[0].Path != "main.py" || job.Files[1].Path != "tests/._10.in" {
		t.Errorf("the workspace must hold no test, but has %+v", job.Files)
	}
}

func TestAFolderThatWouldGiveAWrongScoreIsRefused(t *testing.T) {
	for problem, files := range map[string]map[string]string{
		"holds no tests":                 {"input.txt": "1"},
		"2.in has no answer":             {"1.in": "", "1.out": "", "2.in": ""},
		"are for the same test":          {"1.in": "", "1.IN": ""},
		"1.out is neither a plain file,": {"1.in": "", "1.out": "->../main.py"},
	} {
		if _, _, err := withTests(t, files); err == nil || !strings.Contains(err.Error(), problem) {
			t.Errorf("got %v, want %q", err, problem)
		}
	}
	if job, notes, err := withTests(t, map[string]string{"1.in": "1"}); err != nil || job.Tests[0].Expect != nil || !strings.Contains(notes, "holds no answers") {
		t.Errorf("with no answers: %+v, %q, %v", job.Tests, notes, err)
	}
}
