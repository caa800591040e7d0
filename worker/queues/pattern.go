package queues

import (
	"fmt"
	"path"
	"regexp"
	"strings"

	"github.com/sandpit-run/sandpit/jobs"
)

var patternForm = regexp.MustCompile(`^([\w*?-]|\[\^?[\w-]+\]){1,128}$`)

// IsPattern tells a glob from a queue's name.
func IsPattern(text string) bool { return strings.ContainsAny(text, "*?[") }

// CheckPattern fails unless text is a queue's name, or a glob of such names.
func CheckPattern(text string) error {
	if !IsPattern(text) {
		return jobs.CheckQueue(text)
	}
	if _, err := path.Match(text, ""); err != nil || !patternForm.MatchString(text) {
		return fmt.Errorf("%.140q is no pattern of queues: one has up to 128 of A-Z a-z 0-9 _ -, * for any text, ? for one character, and sets such as [a-m] or [^0-9]", text)
	}
	return nil
}

// Matches reports whether a name or a glob stands for the queue.
func Matches(pattern, queue string) bool {
	matches, _ := path.Match(pattern, queue) // A malformed one matches nothing.
	return matches
}
