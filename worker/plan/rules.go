package plan

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
)

// Rule recognises a build command.
type Rule struct {
	// Name is what results show. Empty means Command.
	Name    string  `json:"name,omitempty"`
	Command Pattern `json:"command"`
	// AlsoRuns is for commands such as `go test`, which run what they build.
	AlsoRuns bool `json:"also_runs,omitempty"`
}

// Pattern matches the start of a command. Its first word stands for the program's name, and the
// others for the arguments that are not options. A word is one or more globs with | between them.
// "..." stands for any arguments, and "$" for their end.
type Pattern string

// Check reports a pattern that could never match.
func (p Pattern) Check() error {
	words := strings.Fields(string(p))
	if len(words) == 0 {
		return errors.New("is empty")
	}
	for i, word := range words {
		for glob := range strings.SplitSeq(word, "|") {
			if _, err := path.Match(glob, ""); err != nil || glob == "" {
				return fmt.Errorf("%q is not a valid glob", word)
			}
			if isOption(glob) {
				return fmt.Errorf("%q is an option, and options are skipped: leave it out", glob)
			}
			if i == 0 && strings.Contains(glob, "/") {
				return fmt.Errorf("%q has a folder, and a program is matched by its name alone", glob)
			}
		}
	}
	return nil
}

func (p Pattern) matches(argv []string) bool {
	program, rest, _ := strings.Cut(strings.TrimSpace(string(p)), " ")
	return matchesWord(program, path.Base(argv[0])) && matchesArguments(strings.Fields(rest), argv[1:])
}

func matchesArguments(words, args []string) bool {
	var skipAny, afterOption, skipped bool
	for _, arg := range args {
		for len(words) > 0 && words[0] == "..." {
			skipAny, words = true, words[1:]
		}
		// Among any arguments, `--target=test` counts as `--target test` does.
		if _, value, joined := strings.Cut(arg, "="); skipAny && joined && strings.HasPrefix(arg, "--") {
			arg = value
		}
		switch {
		case len(words) == 0:
			return true
		case isOption(arg):
			afterOption = arg[0] == '-' && !strings.Contains(arg, "=")
			continue
		case matchesWord(words[0], arg):
			skipAny, skipped, words = false, false, words[1:]
		case skipAny || afterOption:
			// After an option, as in `npm --prefix app install`, it may be the option's value.
			skipped = true
		default:
			return false
		}
		afterOption = false
	}
	if len(words) == 0 || words[0] == "..." && len(words) == 1 {
		return true
	}
	// What was skipped may have been no value: `yarn --silent test` is not a bare `yarn`.
	return !skipped && slices.Contains(strings.Split(words[0], "|"), "$")
}

// isOption counts cargo's +toolchain too.
func isOption(arg string) bool { return len(arg) > 1 && (arg[0] == '-' || arg[0] == '+') }

func matchesWord(word, text string) bool {
	for glob := range strings.SplitSeq(word, "|") {
		if matched, _ := path.Match(glob, text); matched {
			return true
		}
	}
	return false
}
