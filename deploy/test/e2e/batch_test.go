package e2e

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
)

func bashLine(code string) string { return fmt.Sprintf(`{"language":"bash","code":%q}`, code) + "\n" }

func TestBatchRejectsBadLinesWithARowAndGoesOn(t *testing.T) {
	t.Parallel()
	shell, parent := operator(t), jobs.NewID()
	lines := []struct {
		text   string
		status jobs.Status
		says   string
	}{
		{`{"language":"bash","code":`, jobs.StatusRejected, "not valid JSON"},
		{`{"id":"` + parent + `","language":"BASH","code":"sleep 0.3; echo slow | tee f","keep_workspace":true}`, jobs.StatusSucceeded, "slow\n"},
		{`{"langauge":"bash","code":":"}`, jobs.StatusRejected, `"language"`},
		{`{"language":"cobol","code":":"}`, jobs.StatusRejected, "cobol"},
		{`{"language":"bash","code":":","limits":{"memory_mb":-1}}`, jobs.StatusRejected, "limits.memory_mb"},
		{`{"language":"bash","code":":","limits":{"memory_mb":4000000}}`, jobs.StatusRejected, "limits.memory_mb"},
		{`{"language":"bash","code":":","files":[{"path":"/etc/x","content":"x"}]}`, jobs.StatusRejected, "absolute"},
		{`{"language":"bash","code":":","files":[{"path":"../x","content":"x"}]}`, jobs.StatusRejected, "climb"},
		{`{"id":"no spaces","language":"bash","code":":"}`, jobs.StatusRejected, "id: "},
		{"{\"language\":\"bash\",\"code\":\"\xff\x00\"}", jobs.StatusRejected, "UTF-8"},
		{`{"language":"bash","code":"printf 'a\\0\\xff'; exit 2","labels":{"nul":"\u0000"}}`, jobs.StatusFailed, "a\x00\ufffd"},
		{`{"language":"sh","from":"` + parent + `","command":"cat f"}`, jobs.StatusSucceeded, "slow\n"},
	}
	text := "\ufeff"
	for _, line := range lines {
		text += line.text + "\r\n \r\n"
	}
	text += `{"queue":"missing","language":"bash","code":":"}`
	outcome := shell.Run("batch", shell.Write("jobs.jsonl", text)).Want(0, "line 5: rejected: ", "13/13 jobs", "2 succeeded, 1 failed, 10 rejected")
	results := Lines[jobs.Result](outcome)
	if len(results) != len(lines)+1 || !strings.Contains(results[len(lines)].Message, `no such queue: "missing"`) {
		t.Fatalf("got %s", outcome.Stdout)
	}
	rows := map[string]store.Entry{}
	for _, entry := range JSON[[]store.Entry](shell.Run("jobs", "--json", "--limit", "10000").Want(0)) {
		rows[entry.ID] = entry
	}
	for i, line := range lines {
		got, row := results[i], rows[results[i].ID]
		if got.Status != line.status || !strings.Contains(got.Message+got.Stdout, line.says) {
			t.Errorf("%q is %s, with %q and %q; want %s with %q", line.text, got.Status, got.Message, got.Stdout, line.status, line.says)
		}
		if row.Status != got.Status || row.Message != got.Message || row.Attempts > 1 {
			t.Errorf("%q has the row %+v", line.text, row)
		}
	}
}

func TestBatchTakesGzipOnStdinAndReusesSandboxes(t *testing.T) {
	t.Parallel()
	const count = 6
	var packed bytes.Buffer
	packer := gzip.NewWriter(&packed)
	for i := range count {
		fmt.Fprint(packer, bashLine(fmt.Sprintf("echo %d; test %[1]d != 3", i)))
	}
	must.Succeed(t, packer.Close())
	results := Lines[jobs.Result](client(t).Pipe(packed.String(), "batch", "--reuse", "--in-flight", "1", "--check", "-q", "other").Want(1, "5 succeeded, 1 failed"))
	reused := 0
	for i, result := range results {
		if result.Stdout != fmt.Sprintln(i) || result.Queue != "other" {
			t.Errorf("result %d is %q of the queue %s", i, result.Stdout, result.Queue)
		}
		if result.Reused {
			reused++
		}
	}
	if len(results) != count || reused == 0 {
		t.Errorf("%d results, of which %d reused a sandbox", len(results), reused)
	}
}

func TestBatchStopsAtOnceForAMissingQueue(t *testing.T) {
	t.Parallel()
	client(t).Pipe(bashLine(":"), "batch", "--queue", "typo").Want(1, `no such queue: "typo"`).Prints("")
}

func TestALabelOrCtrlCStopsAWholeBatch(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		stop          func(shell *Shell, batch *Call, label string)
		exit, results int
	}{
		"label":  {func(shell *Shell, _ *Call, label string) { shell.Run("cancel", "--label", label).Want(0, "cancelled") }, 0, 8},
		"Ctrl-C": {func(_ *Shell, batch *Call, _ string) { batch.Signal(syscall.SIGINT) }, 130, 1},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			shell, label := operator(t), "batch="+jobs.NewID()
			batch := shell.Start(strings.NewReader(strings.Repeat(bashLine("sleep 280"), 8)), "batch", "--in-flight", "1", "--timeout", "290", "--label", label)
			batch.await(t, "a job runs", func() bool { return strings.Contains(shell.Run("jobs", "--label", label).Stdout, "running") })
			c.stop(shell, batch, label)
			results := Lines[jobs.Result](batch.Wait().Want(c.exit))
			if len(results) != c.results {
				t.Errorf("%d results, want %d", len(results), c.results)
			}
			for _, result := range results {
				if got := resultOf(shell.Run("get", "--wait", result.ID).Want(0)); got.Status != jobs.StatusCancelled {
					t.Errorf("a job is %s", got.Status)
				}
			}
		})
	}
}
