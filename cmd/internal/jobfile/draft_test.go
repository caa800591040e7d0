package jobfile

import (
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes/languages"
)

func TestALaterLanguageIsGuessedOnlyAlone(t *testing.T) {
	draft := Draft{Profiles: languages.BuiltIn(), Command: "make"}
	for names, want := range map[string]string{"a.py brew.rb": "python", "main.go main.R": "go", "A.java run.sh": "java", "a.rb A.java": ""} {
		var job jobs.Job
		for _, name := range strings.Fields(names) {
			job.Files = append(job.Files, jobs.File{Path: name})
		}
		if got, err := draft.guessLanguage(&job); got != want || (err == nil) != (want != "") {
			t.Errorf("%s: got %q, %v; want %q", names, got, err, want)
		}
	}
}
