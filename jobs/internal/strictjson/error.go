package strictjson

import (
	"fmt"
	"regexp"
)

// Error converts to a jobs.InvalidError.
type Error struct{ Field, Problem string }

func (e *Error) Error() string { return e.Field + ": " + e.Problem }

func invalid(field, format string, args ...any) error {
	return &Error{Field: field, Problem: fmt.Sprintf(format, args...)}
}

var (
	plainKey = regexp.MustCompile(`^[\w-]{1,64}$`)
	// A key written as NAME=value must not bring the value into a message.
	assignedValue = regexp.MustCompile(`(?s)=.+`)
)

// Member is the path of an object's key. Keys are the caller's text, so odd ones are quoted and cut.
func Member(field, key string) string {
	if !plainKey.MatchString(key) {
		key = fmt.Sprintf("%.64q", assignedValue.ReplaceAllString(key, "=..."))
	}
	if field == "" {
		return key
	}
	return field + "." + key
}

// Element is the path of an array's value.
func Element(field string, index int) string { return fmt.Sprintf("%s[%d]", field, index) }
