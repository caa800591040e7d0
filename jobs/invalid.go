package jobs

import (
	"fmt"
	"regexp"
)

// InvalidError says why a job is refused. It never holds the value of an environment variable.
type InvalidError struct {
	// Field is a path such as steps[2].limits.cpus. It is empty if the job as a whole is at fault.
	Field   string
	Problem string
}

func (e *InvalidError) Error() string {
	if e.Field == "" {
		return e.Problem
	}
	return e.Field + ": " + e.Problem
}

func invalid(field, format string, args ...any) error {
	return &InvalidError{Field: field, Problem: fmt.Sprintf(format, args...)}
}

var (
	plainKey = regexp.MustCompile(`^[\w-]{1,64}$`)
	// A key written as NAME=value must not bring the value into a message.
	assignedValue = regexp.MustCompile(`(?s)=.+`)
)

// member is the path of an object's key. Keys are the caller's text, so odd ones are quoted and cut.
func member(field, key string) string {
	if !plainKey.MatchString(key) {
		key = fmt.Sprintf("%.64q", assignedValue.ReplaceAllString(key, "=..."))
	}
	if field == "" {
		return key
	}
	return field + "." + key
}

func element(field string, index int) string { return fmt.Sprintf("%s[%d]", field, index) }

func firstError(errs ...error) error {
	for _, err := range errs {
		if err != nil {
			return err
		}
	}
	return nil
}
