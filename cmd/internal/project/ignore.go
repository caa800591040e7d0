package project

import (
	"os"
	"path/filepath"
	"strings"

	"github.com/bmatcuk/doublestar/v4"
)

// rule is one line of a .gitignore.
type rule struct {
	// base is the absolute folder that glob is relative to, with a slash at its end.
	base, glob          string
	foldersOnly, except bool
}

// rules are in the order of Git's precedence, the strongest last.
type rules []rule

// add reads the text of a .gitignore that holds for the folder base.
func (r *rules) add(base string, text []byte) {
	for line := range strings.Lines(strings.TrimPrefix(string(text), "\ufeff")) {
		line = strings.TrimRight(line, "\r\n")
		for strings.HasSuffix(line, " ") && !strings.HasSuffix(line, `\ `) {
			line = line[:len(line)-1]
		}
		if line == "" || line[0] == '#' {
			continue
		}
		next := rule{base: strings.TrimSuffix(base, "/") + "/"}
		line, next.except = strings.CutPrefix(line, "!")
		line, next.foldersOnly = strings.CutSuffix(line, "/")
		if !strings.Contains(line, "/") {
			line = "**/" + line
		}
		// To Git, a/** is what a holds and not a itself, and braces are plain characters.
		if strings.HasSuffix(line, "/**") {
			line += "/*"
		}
		next.glob = strings.NewReplacer(`\\`, `\\`, `\{`, `\{`, `\}`, `\}`, "{", `\{`, "}", `\}`).Replace(strings.TrimPrefix(line, "/"))
		*r = append(*r, next)
	}
}

func (r rules) ignore(path string, isFolder bool) (ignored bool) {
	for _, rule := range r {
		if relative, below := strings.CutPrefix(path, rule.base); below && (isFolder || !rule.foldersOnly) {
			// As for Git, a malformed pattern matches nothing.
			if matches, _ := doublestar.Match(rule.glob, relative); matches {
				ignored = !rule.except
			}
		}
	}
	return ignored
}

// inherited gives the rules of the repository that a folder lies in, down to the folder's parent.
func inherited(folder string) (found rules, inRepository bool) {
	if _, err := os.Lstat(filepath.Join(folder, ".git")); err == nil {
		text, _ := os.ReadFile(filepath.Join(folder, ".git", "info", "exclude")) // it is optional
		found.add(folder, text)
		return found, true
	}
	parent := filepath.Dir(folder)
	if parent == folder {
		return nil, false
	}
	if found, inRepository = inherited(parent); inRepository {
		text, _ := os.ReadFile(filepath.Join(parent, ".gitignore")) // it is optional
		found.add(parent, text)
	}
	return found, inRepository
}
