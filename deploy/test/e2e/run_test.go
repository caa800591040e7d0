package e2e

import (
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
)

func TestRunExitsAsTheProgramDid(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		code   string
		flags  []string
		exit   int
		stderr string
	}{
		"success":       {"echo warning >&2", nil, 0, "warning\n"},
		"exit code":     {"exit 3", nil, 3, ""},
		"signal":        {"kill -SEGV $$", nil, 139, "sandpit: failed: The program was killed by SIGSEGV.\n"},
		"timeout":       {"sleep 600", []string{"--timeout", "0.2"}, 124, "sandpit: timeout: The program ran past its time limit, timeout_s, of 0.2 s.\n"},
		"out of memory": {"tail /dev/zero", []string{"--memory-mb", "32", "--timeout", "2m"}, 137, "memory_mb, of 32 MB.\n"},
		"not offered":   {"true", []string{"--runtime", "native"}, 125, "docker\n"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			got := client(t).Run(append([]string{"run", "-l", "bash", "-c", c.code}, c.flags...)...).Want(c.exit).Prints("")
			if !strings.HasSuffix(got.Stderr, c.stderr) || (c.stderr == "") != (got.Stderr == "") {
				t.Errorf("stderr is %q, want it to end with %q", got.Stderr, c.stderr)
			}
		})
	}
}

func TestRunTakesASourceFileAsWindowsSavesIt(t *testing.T) {
	t.Parallel()
	testenv.Image(t, "python")
	shell := client(t).With("GREETING=héllo")
	source := "\xff\xfe"
	for _, c := range "import os, sys\r\nprint(os.environ['GREETING'], os.environ['B'], open('data.csv', 'rb').read(), sys.stdin.buffer.read())\r\n" {
		source += string([]byte{byte(c), 0})
	}
	shell.Write("data.csv", "\ufeffa\r\n")
	shell.Pipe("\x00\xff\r\n", "run", shell.Write("Main.PY", source), "data.csv", "-e", "GREETING", "-e", "B=x,y=z", "--timeout", "2m").
		Want(0).Prints(`héllo x,y=z b'\xef\xbb\xbfa\r\n' b'\x00\xff\r\n'` + "\n")
}

func TestRunPrintsOutputWhileTheJobRunsAndCancelsOnCtrlC(t *testing.T) {
	t.Parallel()
	shell, id := client(t), jobs.NewID()
	call := shell.Start(nil, "run", "--id", id, "-l", "bash", "-c", "echo early; sleep 280", "--timeout", "290")
	call.Await("early\n")
	call.Signal(syscall.SIGINT)
	call.Wait().Want(130).Prints("early\n")
	if got := resultOf(shell.Run("get", "--wait", id).Want(0)); got.Status != jobs.StatusCancelled {
		t.Errorf("the job is %s", got.Status)
	}
}

func TestRunCancelsWhenItsReaderHasGone(t *testing.T) {
	t.Parallel()
	shell, id := client(t), jobs.NewID()
	reader, writer, err := os.Pipe()
	must.Succeed(t, err)
	must.Succeed(t, reader.Close())
	defer writer.Close()
	cmd := shell.Command("run", "--id", id, "-l", "bash", "-c", "echo unread; sleep 280", "--timeout", "290")
	cmd.Stdout = writer
	if err := cmd.Run(); cmd.ProcessState.ExitCode() != 141 {
		t.Errorf("it ended with %v, want the code of SIGPIPE", err)
	}
	if got := resultOf(shell.Run("get", "--wait", id).Want(0)); got.Status != jobs.StatusCancelled {
		t.Errorf("the job is %s", got.Status)
	}
}

func TestRunPrintsTheEndOfOutputThatPassedItsLimit(t *testing.T) {
	t.Parallel()
	client(t).Run("run", "-l", "bash", "-c", "printf 0123456789abcdefghijklmnopqrstuvwxyz", "--output-bytes", "10").
		Want(0, "21 bytes of stdout are left out").Prints("0123456789vwxyz")
}

func TestRunTakesAProjectInAndArtifactsOut(t *testing.T) {
	t.Parallel()
	shell := client(t)
	large := make([]byte, 3<<20)
	_, _ = rand.Read(large)
	shell.Write("app/.gitignore", ".env\nbuild/\n")
	shell.Write("app/.env", "secret")
	shell.Write("app/build/old", "old")
	shell.Write("app/main.sh", "echo not this one")
	shell.Write("app/data/large", string(large))
	shell.Write("app/tools/go.sh", "find . -type f | sort\r\nmkdir out; cp data/large out/; ln -s /etc/passwd out/link; mkfifo out/fifo; exit 4\r\n")
	shell.Run("run", "--project", "app", "tools/go.sh", "--artifact", "out/**", "--out", "saved", "--timeout", "2m").
		Want(4, "artifacts saved in saved: 1").Prints("./.gitignore\n./data/large\n./main.sh\n./tools/go.sh\n")
	saved, err := os.ReadFile(filepath.Join(shell.Dir, "saved/out/large"))
	must.Succeed(t, err)
	if sha256.Sum256(saved) != sha256.Sum256(large) {
		t.Errorf("the artifact has changed, and has %d bytes", len(saved))
	}
	shell.Run("run", "app").Want(0).Prints("not this one\n")
}

func TestRunOfAKnownIDRunsNothingAndShowsNoOtherJobsOutput(t *testing.T) {
	t.Parallel()
	shell, id := client(t), jobs.NewID()
	job := shell.Write("job.json", fmt.Sprintf("\ufeff{\r\n \"id\": %q,\r\n \"language\": \"Bash\",\r\n \"code\": \"echo $SRANDOM\"\r\n}\r\n", id))
	first := shell.Run("run", "--job", job).Want(0)
	shell.Run("run", job).Want(0).Prints(first.Stdout)
	shell.Run("get", "--follow", id).Want(0).Prints(first.Stdout)
	shell.Run("run", "--id", id, "-l", "bash", "-c", "echo other").Want(125, "belongs to another job").Prints("")
	shell.Run("submit", job).Want(0).Prints(id + "\n")
	shell.Run("submit", "--id", id, "-l", "bash", "-c", "echo other").Want(1, jobs.ReasonIDConflict).Prints("")
}

func TestAKeptWorkspaceServesUntilItIsReleased(t *testing.T) {
	t.Parallel()
	shell, id := client(t), jobs.NewID()
	shell.Run("run", "--id", id, "--command", "echo kept > note", "--keep-workspace").Want(0, "--from "+id)
	again := []string{"run", "--from", id, "-l", "bash", "--command", "cat note"}
	shell.Run(again...).Want(0).Prints("kept\n")
	shell.Run("release", id).Want(0).Prints(id + " released\n")
	shell.Run(again...).Want(125, "rejected: from")
}

func TestRunEditsAKeptProjectAndSavesAFolder(t *testing.T) {
	t.Parallel()
	shell, id := client(t), jobs.NewID()
	shell.Write("app/go.sh", "echo one")
	shell.Run("run", "app", "--id", id, "-l", "bash", "--command", "chmod +x go.sh", "--keep-workspace").Want(0)
	shell.Write("app/go.sh", "mkdir -p out/sub; echo two | tee out/sub/a")
	got := shell.Run("run", "app", "--from", id, "-l", "bash", "--command", "./go.sh", "--artifact", "out", "--artifact", "otu").
		Want(0, "artifacts saved in artifacts: 1", `matches the artifact "otu"`).Prints("two\n")
	if strings.Contains(got.Stderr, `"out"`) {
		t.Errorf("stderr is %q", got.Stderr)
	}
}
