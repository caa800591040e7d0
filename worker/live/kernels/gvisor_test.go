package kernels_test

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/worker/live/kernels"
)

// fork starts a copy from a checkpoint.
func fork(t *testing.T, runtime runtimes.Runtime, from notebook) notebook {
	t.Helper()
	var memory bytes.Buffer
	must.Succeed(t, from.sandbox.(runtimes.Checkpointing).Checkpoint(t.Context(), &memory))
	copied := startOn(t, runtime, from.base.Language, &runtimes.Layer{
		Key: fmt.Sprintf("%x", sha256.Sum256([]byte(from.sandbox.ID()))),
		Open: func(context.Context) (io.ReadCloser, error) {
			return io.NopCloser(bytes.NewReader(memory.Bytes())), nil
		},
	})
	copied.kernels.Forked()
	return copied
}

// differs checks that both have the variable x, and random numbers of their own.
func differs(t *testing.T, source, copied notebook, x, draw string) {
	t.Helper()
	source.want(t, x, "41\n")
	copied.want(t, x, "41\n")
	if one, other := said(source.run(t, draw)), said(copied.run(t, draw)); one == other {
		t.Errorf("%s gave %q in both", draw, one)
	}
}

func TestContextsGoOnInAForkOnGVisor(t *testing.T) {
	t.Parallel()
	runtime, bash := testenv.Engine(t).Runtime(runtimes.GVisor), kernels.Cell{Language: "bash"}

	t.Run("bash and python", func(t *testing.T) {
		python := startOn(t, runtime, "python", nil)
		shell := python.with(bash)
		shell.ends(t, setState+"; x=41; sleep 1001 & exit 3", 3, "", "")
		shell.cancels(t, "(setsid sleep 1003 &); echo; sleep 1003")
		shell.with(kernels.Cell{Language: "bash", Stdin: []byte("in\n")}).want(t, showState+"; cat; "+sleepers, state+"in\n1001\n")
		shell.in("root").with(kernels.Cell{Language: "bash", User: "root"}).want(t, `mkdir -p /etc/ipython/startup; cat >/etc/ipython/startup/a.py <<<\
			"get_ipython().display_formatter.mimebundle_formatter.for_type(complex, lambda c: {'x/y': [c.real]})"`, "")

		shows(t, python.run(t, "import random; x = 41; 2j + 1"), "x/y", "[1.0]")
		python.cancels(t, "print()\nwhile True: pass")
		copied := fork(t, runtime, python)
		differs(t, python, copied, "print(x)", "random.random()")
		differs(t, shell, copied.with(bash), "echo $x", "echo $RANDOM $RANDOM $RANDOM")
		copied.with(bash).ends(t, "exit 1", 1, "", "")
	})

	t.Run("node", func(t *testing.T) {
		node := startOn(t, runtime, "node", nil)
		node.with(kernels.Cell{Stdin: []byte("41")}).want(t, "const x = Number(require('fs').readFileSync(0))", "")
		node.cancels(t, "console.log(); for (;;);")
		differs(t, node, fork(t, runtime, node), "console.log(x)", "Math.random()")
	})
}
