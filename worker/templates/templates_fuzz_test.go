package templates

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/fuzzing"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/worker/internal/spool"
)

func blamesSender(t *testing.T, err error) {
	t.Helper()
	if _, invalid := errors.AsType[*jobs.InvalidError](err); !invalid || len(err.Error()) > 4096 {
		t.Fatalf("unfit error %q", err)
	}
}

// FuzzDockerfile holds that a refusal blames the file, that steps are within their limits, and that CRLF and a BOM change none.
func FuzzDockerfile(f *testing.F) {
	f.Add("ARG B=python\nFROM ${B:-x} AS a\nENV A=\"b c\" D=$A\nWORKDIR /$D\nUSER root\nRUN a \\\n b\nCOPY --chmod=755 a/* e ./\n")
	f.Add("# escape=`\nFROM a\nARG C\nRUN <<E\n#!/bin/sh\nE\nCOPY --chown=root <<-'F' /g\n\t$C\n\tF\nRUN [\"a\"]")
	f.Fuzz(func(t *testing.T, text string) {
		var contents spool.Spool
		files, err := readContext(t.Context(), bytes.NewReader(fuzzing.Archive(fuzzing.Scripts[0])), &contents)
		must.Succeed(t, err)
		digests := func(text string) (all string) {
			var steps []step
			parsed, err := Parse(text, map[string]string{"C": "given"})
			if err == nil {
				steps, _, err = parsed.steps(t.Context(), baseImage{dir: "/workspace"}, settings{}, files)
			}
			if err != nil {
				blamesSender(t, err)
				return "refused"
			}
			for _, s := range steps {
				if len(steps) > maxSteps || strings.Contains(fmt.Sprint(s.argv, s.env, s.dir, s.user), "\x00") || s.copy != nil && !path.IsAbs(s.copy.to) {
					t.Fatalf("got the step %+v", s)
				}
				all += fmt.Sprintf("%d %x\n", s.line, s.digest)
			}
			return all
		}
		plain := digests(text)
		if utf8.ValidString(text) && !strings.ContainsAny(text, "\r\ufeff") && len(text) < maxDockerfileBytes/2 {
			if windows := digests("\ufeff" + strings.ReplaceAll(text, "\n", "\r\n")); windows != plain {
				t.Fatalf("got %q, but as Windows saves it %q", plain, windows)
			}
		}
	})
}

// FuzzContext holds that the shortcuts in pruning keep just the files that the ignore file's patterns do, and that COPY finds only those.
func FuzzContext(f *testing.F) {
	for _, script := range fuzzing.Scripts {
		f.Add(script, "a\n!a/b\n**/e\n# c", "*/?")
	}
	f.Fuzz(func(t *testing.T, script, ignore, pattern string) {
		var contents spool.Spool
		defer contents.Close()
		root, err := readContext(t.Context(), bytes.NewReader(fuzzing.Archive(script)), &contents)
		var ignored ignoreList
		if err == nil {
			ignored, err = parseIgnored(ignore)
		}
		if err != nil {
			blamesSender(t, err)
			return
		}
		kept := map[string]bool{}
		must.Succeed(t, root.walk("", func(name string, below *entry) error {
			if skip, _ := ignored.MatchesOrParentMatches(name); !skip && !below.isFolder() {
				kept[name] = true
			}
			return nil
		}))
		must.Succeed(t, root.prune(t.Context(), "", ignored), root.walk("", func(name string, below *entry) error {
			if !fs.ValidPath(strings.ToValidUTF8(name, "?")) || !below.isFolder() && !kept[name] {
				return fmt.Errorf("%q is kept", name)
			}
			delete(kept, name)
			return nil
		}))
		if len(kept) > 0 {
			t.Fatalf("%v are left out", kept)
		}
		sources, _ := root.find(t.Context(), pattern)
		_ = (&copying{sources: sources}).each(func(header *tar.Header, _ *entry) error {
			if path.IsAbs(header.Name) || within(path.Clean(header.Name), "..") {
				t.Fatalf("COPY takes %q", header.Name)
			}
			return nil
		})
	})
}
