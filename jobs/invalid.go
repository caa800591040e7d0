package jobs

import "fmt"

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

func firstError(errs ...error) error {
	for _, err := range errs {
		if err != nil {
			return err
		}
	}
	return nil
}
