package kernels_test

import (
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/worker/live/kernels"
)

func TestR(t *testing.T) {
	n := start(t, runtimes.GVisor, "r")
	n.want(t, `x <- 41; cat("é\n"); x + 1`, "é\n[1] 42")
	n.with(kernels.Cell{Env: []string{"BASE=lent"}, Dir: "/tmp"}).want(t, `paste(Sys.getenv("BASE"), getwd())`, `[1] "lent /tmp"`)
	n.want(t, `Sys.getenv("BASE")`, `[1] "base"`)
	if got := n.ends(t, `stop("no")`, 1, "", "simpleError: no"); got.Cell.ErrorValue != "no" {
		t.Errorf("got %+v, want the error's message", got.Cell)
	}
	if got := n.want(t, "plot(1:3)", ""); len(got.Displays) != 1 || !strings.HasPrefix(got.Displays[0]["image/png"], "iVBOR") {
		t.Errorf("got %.200v, want a picture", got.Displays)
	}
	n.cancels(t, `cat("begun\n"); repeat {}`)
	n.want(t, "x", "[1] 41")
	n.forks(t, "set.seed(1)", "runif(1)")
	n.with(kernels.Cell{Stdin: []byte("text")}).refuses(t, "stdin")
}

func TestJava(t *testing.T) {
	n := start(t, runtimes.GVisor, "java")
	n.with(kernels.Cell{Timeout: 4 * patient}).want(t, `int x = 41; int next() { return x + 1; } System.out.print("a"); next()`, "a42")
	n.with(kernels.Cell{Env: []string{"BASE=lent"}, Stdin: []byte("in")}).want(t, `System.getProperty("BASE") + new String(System.in.readAllBytes())`, `"lentin"`)
	n.want(t, `System.getProperty("BASE")`, `"base"`)
	n.ends(t, "1 / 0", 1, "", "java.lang.ArithmeticException: / by zero")
	n.ends(t, "absent", 1, "", "CompilationError: cannot find symbol")
	n.with(kernels.Cell{Dir: "/tmp"}).refuses(t, "cwd")
	n.cancels(t, `for (System.out.println("begun"); true; ) Thread.sleep(10);`)
	n.want(t, "x", "41")
}
