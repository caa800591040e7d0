package jobs

import (
	"path"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"

	"github.com/sandpit-run/sandpit/jobs/internal/strictjson"
)

const (
	maxPathBytes    = 1024
	maxSegmentBytes = 255
	// maxAlternatives bounds matching, which tries each in turn. Stars only backtrack to the latest one, so do not multiply.
	maxAlternatives = 256
)

// checkRelative is what paths and globs have in common.
func checkRelative(field, name string) error {
	if err := checkText(field, name, maxPathBytes); err != nil {
		return err
	}
	switch {
	case name == "":
		return invalid(field, "is empty, and must be a path relative to /workspace")
	case path.IsAbs(name):
		return invalid(field, "%.200q is absolute, and must be a path relative to /workspace", name)
	case slices.Contains(strings.Split(name, "/"), ".."):
		return invalid(field, `%.200q has "..", which could climb out of /workspace`, name)
	}
	return nil
}

func checkPath(field, name string) error {
	if err := checkRelative(field, name); err != nil {
		return err
	}
	switch {
	case strings.Contains(name, `\`):
		return invalid(field, "%.200q has a backslash; separate folders with /", name)
	case path.Clean(name) == ".":
		return invalid(field, "%.200q is the workspace itself, not a path in it", name)
	case slices.ContainsFunc(strings.Split(name, "/"), func(segment string) bool { return len(segment) > maxSegmentBytes }):
		return invalid(field, "has a name longer than %d bytes", maxSegmentBytes)
	}
	return nil
}

func checkGlob(field, glob string) error {
	if err := checkRelative(field, glob); err != nil {
		return err
	}
	if !doublestar.ValidatePattern(glob) {
		return invalid(field, "%.200q is not a valid glob", glob)
	}
	if hasTooManyAlternatives(glob) {
		return invalid(field, "%.200q has braces that multiply to more than %d alternatives; split it into several globs", glob, maxAlternatives)
	}
	return nil
}

// hasTooManyAlternatives gives each comma to the last opening brace. That can count too many but,
// whatever the nesting and the character classes, never too few.
func hasTooManyAlternatives(glob string) bool {
	before, choices := 1, 0
	for i := 0; i < len(glob) && before*choices <= maxAlternatives; i++ {
		switch {
		case glob[i] == '\\':
			i++
		case glob[i] == '{':
			before, choices = before*max(choices, 1), 1
		case glob[i] == ',' && choices > 0:
			choices++
		}
	}
	return before*choices > maxAlternatives
}

func checkFile(field string, file File) error {
	if err := checkPath(field+".path", file.Path); err != nil {
		return err
	}
	if strings.HasSuffix(file.Path, "/") {
		return invalid(field+".path", "%.200q names a folder; folders are made for the files in them", file.Path)
	}
	if file.Content != "" && len(file.Base64) > 0 {
		return invalid(field, "has both content and base64")
	}
	return checkUTF8(field+".content", file.Content)
}

// checkFiles also refuses files that could not exist side by side.
func checkFiles(files []File) error {
	if err := checkEach("files", files, maxEntries, checkFile); err != nil {
		return err
	}
	// With a slash at its end, a path sorts just before its twins and all that lies below it.
	paths := make([]string, len(files))
	order := make([]int, len(files))
	for i, file := range files {
		paths[i], order[i] = path.Clean(file.Path)+"/", i
	}
	slices.SortStableFunc(order, func(a, b int) int { return strings.Compare(paths[a], paths[b]) })
	for i := 1; i < len(order); i++ {
		first, second := order[i-1], order[i]
		field := strictjson.Element("files", second) + ".path"
		if paths[second] == paths[first] {
			return invalid(field, "%.200q is also the path of files[%d]", files[second].Path, first)
		}
		if strings.HasPrefix(paths[second], paths[first]) {
			return invalid(field, "%.200q lies below files[%d], which is a file", files[second].Path, first)
		}
	}
	return nil
}
