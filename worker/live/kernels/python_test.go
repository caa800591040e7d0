package kernels_test

import (
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/worker/live/kernels"
)

// shows checks one media type of each display.
func shows(t *testing.T, got kernels.Outcome, mediaType string, contents ...string) {
	t.Helper()
	if len(got.Displays) != len(contents) {
		t.Fatalf("got the displays %.100q and stderr %q, want %d", got.Displays, got.Stderr.Data, len(contents))
	}
	for i, content := range contents {
		if !strings.Contains(got.Displays[i][mediaType], content) {
			t.Errorf("display %d is %.100q, want %s with %q", i, got.Displays[i], mediaType, content)
		}
	}
}

const png = "iVBORw0KGgo"

// basics holds with IPython and without it.
func basics(t *testing.T, python notebook) {
	python.want(t, "import asyncio, os, sys\nx = 41\nprint('a')\nx + 1", "a\n42")
	python.want(t, "x;", "")
	python.want(t, "    if x:\n        print(__name__)", "__main__\n")
	python.want(t, "y = await asyncio.sleep(0, 'slept')\ny", "'slept'")
	python.want(t, "asyncio.run(asyncio.sleep(0, 1))", "1")
	python.want(t, "import ctypes\nos.system('echo child')\nctypes.CDLL(None).puts(b'C');", "child\nC\n")
	python.want(t, "open('mine.py', 'w').write('z = 3')\nos.chdir('/')\nimport mine\nmine.z", "3")
	python.ends(t, "sys.exit(3)", 3, "", "")
	python.want(t, "sys.stdout.close()\nos.close(1)", "")
	python.want(t, "print('open')", "open\n")
	python.ends(t, "1 +", 1, "", "SyntaxError")
	python.ends(t, "input()", 1, "", "EOFError")
	python.with(kernels.Cell{Stdin: []byte("é\n"), Env: []string{"BASE=lent"}, Dir: "/tmp"}).want(t, "input(), os.getenv('BASE')", "('é', 'lent')")
	python.want(t, "os.getcwd(), os.getenv('BASE')", "('/tmp', 'base')")
	python.with(kernels.Cell{Dir: "/absent"}).refuses(t, "cwd")
	shows(t, python.run(t, "display(1)\ndisplay({'text/plain': 'raw'}, raw=True)\n3"), "text/plain", "1", "raw", "3")

	got := python.ends(t, "def f():\n    raise KeyError('k')\nsys.stderr.write('before')\nf()", 1, "", "before\nTraceback")
	traceback := string(got.Stderr.Data[len(got.Stderr.Data)-got.Cell.TracebackBytes:])
	if got.Cell.ErrorName != "KeyError" || got.Cell.ErrorValue != "'k'" || !strings.HasPrefix(traceback, "Traceback") ||
		strings.Count(traceback, "File ") != 2 || !strings.HasSuffix(traceback, "raise KeyError('k')\nKeyError: 'k'\n") {
		t.Errorf("got %+v, with the traceback %q", got.Cell, traceback)
	}

	python.want(t, "import subprocess\nserver = subprocess.Popen(['sleep', '1001'])", "")
	python.timesOut(t, "while True: pass")
	python.cancels(t, "while True: print(1)")
	python.cancels(t, "os.system('echo; sleep 1003')")
	python.cancels(t, "await asyncio.sleep(0)\nprint()\nawait asyncio.sleep(1000)\nx = 0")
	python.want(t, "await asyncio.sleep(0)\nx, server.poll()", "(41, None)")
}

func TestPython(t *testing.T) {
	t.Parallel()
	python := start(t, runtimes.Docker, "python")
	shell := python.with(kernels.Cell{Language: "bash"})
	shell.want(t, `mkdir /tmp/plain; echo 'raise ImportError' >/tmp/plain/IPython.py; echo 'raise SystemExit' >json.py`, "")

	t.Run("with IPython", func(t *testing.T) { basics(t, python) })
	t.Run("without IPython", func(t *testing.T) {
		plain := python.in("plain").with(kernels.Cell{BaseEnv: []string{"PYTHONPATH=/tmp/plain"}})
		basics(t, plain)
		plain.ends(t, "!pwd", 1, "", "SyntaxError")
	})

	t.Run("has IPython's syntax", func(t *testing.T) {
		python.want(t, "%cd -q /usr\n!pwd; echo {x}\nlines = !echo a\nlines", "/usr\n41\n['a']")
		python.want(t, "%%bash\necho cell", "cell\n")
		python.ends(t, "%%time\n1 / 0", 1, "", "ZeroDivisionError")
		python.ends(t, "type('A', (), {'_repr_html_': lambda _: 1 / 0, '__repr__': lambda _: 'a'})()", 0, "a", "ZeroDivisionError")
		python.ends(t, "%absent", 1, "", "UsageError")
	})

	t.Run("shows tables and pictures", func(t *testing.T) {
		shows(t, python.run(t, "import pandas\npandas.DataFrame({'a': [1]})"), "text/html", "<table")
		shows(t, python.run(t, "from PIL import Image\nimage = Image.new('RGB', (2, 2))\nimage.show()\nimage"), "image/png", png, png)
		const plot = "plt.figure(figsize=(1, 1)).text(0, 0, 'a')\n"
		shows(t, python.want(t, "import matplotlib.pyplot as plt\n"+plot+"plt.show()\n"+plot+"pass", ""), "image/png", png, png)
		shows(t, python.run(t, plot+"plt.gcf()"), "image/png", png)
		shows(t, python.want(t, "%matplotlib inline\nplt.plot([1])\nplt.show()", ""), "image/png", png)
	})

	t.Run("limits displays", func(t *testing.T) {
		if got := python.run(t, "for i in range(300): display({'text/plain': 'a'}, raw=True)"); len(got.Displays) != 256 || got.Cell.DisplaysDropped != 44 {
			t.Errorf("got %d displays and %+v", len(got.Displays), got.Cell)
		}
		got := python.run(t, "for mb in 5, 4: display({'text/plain': 'é' * (mb << 19)}, raw=True)\n1")
		if len(got.Displays) != 2 || got.Displays[0]["text/plain"] != strings.Repeat("é", 5<<19) || got.Cell.DisplaysDropped != 1 || said(got) != "1" {
			t.Errorf("got %d displays and %+v", len(got.Displays), got.Cell)
		}
	})

	t.Run("reseeds", func(t *testing.T) {
		python.forks(t, "import random; random.seed(1)", "random.random()")
		python.forks(t, "import numpy; numpy.random.seed(1)", "numpy.random.rand()")
	})

	t.Run("is lost", func(t *testing.T) {
		plain := python.in("plain").with(kernels.Cell{BaseEnv: []string{"PYTHONPATH=/tmp/plain"}})
		if got := plain.stubborn().cancels(t, "import signal, time\nsignal.signal(2, signal.SIG_IGN)\nprint()\ntime.sleep(1000)"); !got.Cell.Lost {
			t.Error("an interpreter that ignores an interrupt was not lost")
		}
		if got := plain.run(t, "import os\nprint('last')\nos._exit(4)"); !got.Cell.Lost || got.Cell.Count != 1 || got.ExitCode != 4 || said(got) != "last\n" {
			t.Errorf("got %+v", got)
		}
		if got := python.run(t, "hog = [b'x' * (1 << 20) for _ in range(2000)]"); !got.Cell.Lost || got.Limit != runtimes.LimitMemory {
			t.Errorf("got %q and %+v", got.Limit, got.Cell)
		}
		python.want(t, "'x' in dir()", "False")
		// If the kernel is quicker than the guest, it kills only the command.
		if got := shell.run(t, "python3 -c \"hog = [b'x' * (1 << 20) for _ in range(2000)]\""); got.Limit != runtimes.LimitMemory && got.ExitCode != 137 {
			t.Errorf("in a shell, got %d %q %q and %+v", got.ExitCode, got.Signal, got.Limit, got.Cell)
		}
	})
}
