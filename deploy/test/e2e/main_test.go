package e2e

import (
	"testing"

	"github.com/sandpit-run/sandpit/jobs"
)

func TestMain(m *testing.M) { Main(m) }

// client is a shell on the shared deployment that knows only of NATS.
func client(t *testing.T) *Shell {
	return SharedDev(t).Shell(t).With("SANDPIT_DATABASE_URL=", "SANDPIT_URL=", "SANDPIT_TOKEN=")
}

// operator is a shell on the shared deployment that has the database too.
func operator(t *testing.T) *Shell { return SharedDev(t).Shell(t) }

func resultOf(o Outcome) jobs.Result {
	o.t.Helper()
	return JSON[jobs.Result](o)
}
