package e2e

import (
	"fmt"
	"os"
	"slices"
	"sync"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
)

var shared struct {
	once     sync.Once
	dev      *Dev
	cleanups []func()
	failed   bool
}

// SharedDev gives one `sandpit dev` for all the tests of a binary, whose TestMain must call Main.
// It has the queues default and other, and 8 slots. Tests give their jobs ids and labels of their own, and never stop it.
func SharedDev(t testing.TB) *Dev {
	t.Helper()
	shared.once.Do(func() {
		shared.dev = StartDev(lasting{t}, "SANDPIT_QUEUES=default,other", "SANDPIT_SLOTS=8", "SANDPIT_DRAIN=0s")
	})
	if shared.dev == nil {
		t.Fatal("the shared sandpit dev did not start")
	}
	return shared.dev
}

// Main is testenv.Main for tests that use SharedDev.
func Main(m *testing.M) {
	code := testenv.Run(m)
	shared.failed = code != 0
	for _, cleanup := range slices.Backward(shared.cleanups) {
		cleanup()
	}
	if shared.failed {
		code = 1
	}
	os.Exit(code)
}

// lasting is a test whose clean-up waits for the end of all tests.
type lasting struct{ testing.TB }

func (lasting) Cleanup(cleanup func()) { shared.cleanups = append(shared.cleanups, cleanup) }
func (lasting) Failed() bool           { return shared.failed }

func (lasting) Logf(format string, args ...any) { fmt.Fprintf(os.Stderr, format+"\n", args...) }

func (l lasting) Errorf(format string, args ...any) {
	shared.failed = true
	l.Logf(format, args...)
}

func (l lasting) TempDir() string {
	dir, err := os.MkdirTemp("", "sandpit-e2e-")
	must.Succeed(l, err)
	l.Cleanup(func() { _ = os.RemoveAll(dir) }) // it is under the temporary folder
	return dir
}
