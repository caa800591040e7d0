package project

import (
	"bytes"
	"io/fs"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/fuzzing"
)

// FuzzExtract holds that nothing is written outside the folder, and that it gets no link that leads out, .git, device or setuid bit.
func FuzzExtract(f *testing.F) {
	for _, script := range fuzzing.Scripts {
		f.Add(script)
	}
	f.Fuzz(func(t *testing.T, script string) {
		fuzzing.Confined(t, func(folder string) {
			extractor := Extractor{MaxBytes: 1 << 20, Skipped: func(string, string) {}}
			// What a refused archive leaves must be safe too.
			_ = extractor.Extract(folder, bytes.NewReader(fuzzing.Archive(script)))
			_ = filepath.Walk(folder, func(name string, info fs.FileInfo, err error) error {
				if err != nil {
					return nil // Its path is too long to name.
				}
				target, err := filepath.EvalSymlinks(name)
				if err == nil && !strings.HasPrefix(target+"/", folder+"/") || strings.EqualFold(info.Name(), ".git") ||
					info.Mode()&^(fs.ModePerm|fs.ModeDir|fs.ModeSymlink) != 0 {
					t.Errorf("%q, of mode %s, leads to %q", name, info.Mode(), target)
				}
				return nil
			})
		})
	})
}

// FuzzGitignore holds that how the file was saved changes nothing, and that a last line which spells out a name decides for it.
func FuzzGitignore(f *testing.F) {
	f.Add("*.log\n!keep.log\n/build/\na/**\n# b\nc\\ \n{d,e}", "keep.log", false)
	f.Add("[a-c]?\n**/x", "{a,b} ", true)
	special := regexp.MustCompile(`[\\*?\[!# ]`)
	f.Fuzz(func(t *testing.T, text, name string, isFolder bool) {
		if !fs.ValidPath(name) || name == "." || strings.ContainsAny(name, "\r\n") || !utf8.ValidString(text) || strings.HasPrefix(text, "\ufeff") || len(text) > 200 {
			return
		}
		ignored := func(text string) bool {
			var list rules
			list.add("/base", []byte(text))
			return list.ignore("/base/"+name, isFolder)
		}
		if ignored(text) != ignored("\ufeff"+strings.ReplaceAll(text, "\n", "\r\n")+"\r\n") {
			t.Fatal("it means something else as Windows saves it")
		}
		if line := "/" + special.ReplaceAllString(name, `\$0`); !ignored(text+"\n"+line) || ignored(text+"\n!"+line) {
			t.Fatalf("the line %q does not decide", line)
		}
	})
}
