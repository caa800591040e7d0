package tree_test

import (
	"bytes"
	"os"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/fuzzing"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes/guest/tree"
)

// FuzzUnpackAndMatch holds that nothing is written outside the folder, and that a glob then takes only what it matches, from inside.
func FuzzUnpackAndMatch(f *testing.F) {
	for i, script := range fuzzing.Scripts {
		f.Add(script, []string{"**", "a/*", "{a,c}/secret", "a"}[i%4])
	}
	f.Fuzz(func(t *testing.T, script, glob string) {
		globs := []string{glob}
		if (jobs.Job{Language: "bash", Code: ":", Artifacts: globs}).Validate() != nil {
			globs = []string{"**"}
		}
		var matches bytes.Buffer
		fuzzing.Confined(t, func(folder string) {
			root, err := os.OpenRoot(folder)
			if err == nil {
				defer root.Close()
				// Whatever a refused archive leaves is matched too.
				_ = tree.Writer{Root: root, Owner: tree.Owner{UID: 1000, GID: 1000}}.Unpack(bytes.NewReader(fuzzing.Archive(script)))
				_, err = tree.PackMatches(&matches, folder, globs, 3, 1<<20)
			}
			if err != nil {
				t.Error(err)
			}
		})
		headers, contents := fuzzing.Entries(t, matches.Bytes())
		for name, content := range contents {
			if len(headers) > 3 || !tree.Matches(globs, name) || strings.Contains(content, fuzzing.Secret) {
				t.Fatalf("%q took %q", globs, contents)
			}
		}
	})
}
