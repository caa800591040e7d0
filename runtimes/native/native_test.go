package native_test

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/native"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestNothingOutlivesACommandOrItsSandbox(t *testing.T) {
	t.Setenv("WORKER_SECRET", "secret")
	sandbox, err := native.Runtime{GuestPath: testenv.Guest(t)}.Start(t.Context(), runtimes.Spec{})
	if err != nil {
		t.Fatal(err)
	}
	if err := sandbox.Load(t.Context(), runtimes.Load{Files: []runtimes.File{{Path: "in", Content: []byte("loaded ")}}}); err != nil {
		t.Fatal(err)
	}
	detach := func(ctx context.Context, then string, onOutput func(bool, []byte)) (words []string) {
		outcome, _ := sandbox.Exec(ctx, runtimes.Exec{
			Argv:    []string{"sh", "-c", `setsid sleep 600 & echo $(cat /workspace/in) /proc/$! $PWD $WORKER_SECRET; ` + then},
			Timeout: time.Minute, OutputBytes: 1 << 10, OnOutput: onOutput,
		})
		if words = strings.Fields(string(outcome.Stdout.Data)); len(words) != 3 || words[0] != "loaded" {
			t.Fatalf("%q, %q", outcome.Stdout.Data, outcome.Stderr.Data)
		}
		return words[1:]
	}
	wantGone := func(paths ...string) {
		for _, path := range paths {
			if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
				t.Errorf("%s is still there: %v", path, err)
			}
		}
	}
	wantGone(detach(t.Context(), "", nil)[0])

	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	left := detach(ctx, "wait", func(bool, []byte) { cancel() })
	if err := sandbox.Destroy(t.Context()); err != nil {
		t.Fatal(err)
	}
	wantGone(left...)
}
