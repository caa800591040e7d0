// Package must ends a test at an error. It lies apart from testenv, so that a small test need not link the servers.
package must

import (
	"errors"
	"testing"
)

// Succeed ends the test unless every error is nil.
func Succeed(t testing.TB, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}
