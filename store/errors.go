package store

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// ErrNotFound reports a missing row.
var ErrNotFound = errors.New("not found")

// ErrRefused reports a value that the database will never take.
var ErrRefused = errors.New("the database refused a value")

// SQLSTATE codes.
const (
	foreignKeyViolation = "23503"
	uniqueViolation     = "23505"
	readOnlyTransaction = "25006"
	queryCanceled       = "57014"
)

// Permanent reports whether the same call would fail again until someone changes the value, the schema or a right.
// It is false for an outage of any kind, which includes a read-only database, as that is how a failover looks.
func Permanent(err error) bool {
	if _, connecting := errors.AsType[*pgconn.ConnectError](err); connecting || err == nil {
		return false
	}
	if server, ok := errors.AsType[*pgconn.PgError](err); ok {
		// After a migration, a prepared statement can fail once in this way. It is then prepared anew.
		if server.Routine == "RevalidateCachedQuery" {
			return false
		}
		// The classes are: unsupported feature, cardinality, data, constraint, schema name, syntax or right,
		// check option, program limit, and an error raised by a trigger.
		return inClass(server, "0A", "21", "22", "23", "3F", "42", "44", "54", "P0")
	}
	_, unreadable := errors.AsType[pgx.ScanArgError](err)
	// pgx has no type for an argument that it cannot encode.
	return unreadable || errors.Is(err, ErrRefused) || errors.Is(err, ErrTooOld) || strings.Contains(err.Error(), "unable to encode")
}

// Cause says why Ready failed, in words that name no server, database or user.
func Cause(err error) string {
	if server, ok := errors.AsType[*pgconn.PgError](err); ok && server.Code == readOnlyTransaction {
		return "Postgres is read-only"
	} else if ok && Permanent(err) {
		return "Postgres cannot record jobs: " + server.Message
	}
	return "Postgres cannot be reached"
}

func inClass(err *pgconn.PgError, classes ...string) bool {
	return slices.ContainsFunc(classes, func(class string) bool { return strings.HasPrefix(err.Code, class) })
}

// refused marks the errors that a value causes: data exceptions and program limits.
func refused(err error) error {
	if server, ok := errors.AsType[*pgconn.PgError](err); ok && inClass(server, "22", "54") {
		return fmt.Errorf("%w: %w", ErrRefused, err)
	}
	return err
}

func notFound(err error) error {
	if errors.Is(err, pgx.ErrNoRows) {
		return ErrNotFound
	}
	return err
}

// oneLine folds pgx's report, which has a line for each address tried.
type oneLine struct{ error }

func (e oneLine) Error() string { return strings.Join(strings.Fields(e.error.Error()), " ") }
func (e oneLine) Unwrap() error { return e.error }
