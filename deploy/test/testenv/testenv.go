// Package testenv gives tests real servers, programs and images. What is costly is made once for a test binary,
// on first use; a package that uses any of it calls Main from its TestMain.
package testenv

import (
	"fmt"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/cenkalti/backoff/v7"
)

// shared is what the tests of one binary have in common.
var shared struct {
	sync.Mutex
	dir   string
	stops []func() error
}

// Main runs the tests, stops whatever they shared, and exits.
func Main(m *testing.M) { os.Exit(Run(m)) }

// Run is Main without the exit, for a TestMain that has more to do.
func Run(m *testing.M) int {
	dir, err := os.MkdirTemp("", "sandpit-test-")
	if err != nil {
		fmt.Fprintln(os.Stderr, "testenv:", err)
		return 1
	}
	shared.dir = dir
	atExit(func() error { return os.RemoveAll(dir) })
	code := m.Run()
	for _, stop := range slices.Backward(shared.stops) {
		if err := stop(); err != nil {
			fmt.Fprintln(os.Stderr, "testenv:", err)
			code = 1
		}
	}
	return code
}

func atExit(stop func() error) {
	shared.Lock()
	defer shared.Unlock()
	shared.stops = append(shared.stops, stop)
}

// once wraps the making of something shared. If that fails, so does every test that asks for it.
func once[T any](create func() (T, error)) func(testing.TB) T {
	get := sync.OnceValues(create)
	return func(t testing.TB) T {
		t.Helper()
		if shared.dir == "" {
			t.Fatal("testenv: call testenv.Main from this package's TestMain")
		}
		value, err := get()
		if err != nil {
			t.Fatalf("testenv: %v", err)
		}
		return value
	}
}

// Patience bounds every wait for something that must happen. It is long so that a loaded machine passes too.
const Patience = 6 * time.Minute

// Eventually waits until holds is true, and fails the test if that takes longer than Patience.
func Eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	pauses := backoff.ExponentialBackOff{InitialInterval: 10 * time.Millisecond, Multiplier: 2, MaxInterval: 400 * time.Millisecond}
	for deadline := time.Now().Add(Patience); !holds(); time.Sleep(pauses.NextBackOff()) {
		if time.Now().After(deadline) {
			t.Fatalf("waited %s in vain until %s", Patience, what)
		}
	}
}

// Await is Eventually for a channel that is closed.
func Await(t testing.TB, what string, done <-chan struct{}) {
	t.Helper()
	select {
	case <-done:
	case <-time.After(Patience):
		t.Fatalf("waited %s in vain until %s", Patience, what)
	}
}
