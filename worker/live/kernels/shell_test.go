package kernels_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/worker/live/kernels"
)

const (
	setState  = `cd /tmp; export A='a b'; B=(1 'two "2"'); declare -A C=([k]=$'v\n'); f() { echo "f $1"; }; alias hi='echo hello'; unset BASE; umask 027; set -o pipefail`
	showState = `pwd; printenv A; echo "${B[1]} ${C[k]}${BASE-none}"; f 1; hi; umask; shopt -qo pipefail`
	state     = "/tmp\na b\ntwo \"2\" v\nnone\nf 1\nhello\n0027\n"
	// sleepers waits until those that must be killed are gone, and lists those that must not.
	sleepers = `while pgrep -fx 'sleep 1003' >/dev/null; do sleep 0.05; done; pgrep -af '^sleep 100' | cut -d' ' -f3 | sort`
)

func TestShell(t *testing.T) {
	t.Parallel()
	shell := start(t, runtimes.Docker, "bash")

	t.Run("keeps its state", func(t *testing.T) {
		shell.want(t, setState, "")
		count := 1
		for _, cell := range []struct {
			code              string
			exitCode          int
			stdout, complaint string
		}{
			{"printf 'no newline'; (exit 7)", 7, "no newline", ""},
			{"exit 3; echo never", 3, "", ""},
			{"exit", 0, "", ""},
			{"g() { exit 255; }; g >/dev/null", 255, "", ""},
			{"set -e; echo one; false; echo never", 1, "one\n", ""},
			{"false; echo errexit is off again", 0, "errexit is off again\n", ""},
			{"set -u; echo $NOTHING; echo never", 1, "", "NOTHING: unbound variable"},
			{"set +u\nnothing", 127, "", "bash: line 2: nothing: command not found"},
			{"if then fi", 2, "", "syntax error"},
			{"echo 'open", 2, "", "unexpected EOF"},
			{"cat <<END\n$A\nEND", 0, "a b\n", ""},
			{"cat <<END\nopen", 0, "open\n", "here-document"},
			{"exec >/dev/null 2>&1 </dev/zero; echo hidden", 0, "", ""},
			{"exec 0<&- 1>&- 2>&-", 0, "", ""},
			{"cat; read line", 1, "", ""},
			{"exec sh -c 'echo replaced; exit 4'", 4, "replaced\n", ""},
			{"kill -9 $$", 137, "", ""},
			{"trap 'echo bye' EXIT; exit 5", 5, "bye\n", ""},
			{"trap 'echo failed' ERR; false", 1, "failed\n", ""},
			{"trap - ERR; read() { :; }; IFS=0; set -af; echo é *", 0, "é *\n", ""},
			{"unset -f read; unset IFS; set +af; printenv | grep -c sandpit_", 1, "0\n", ""},
		} {
			shell.ends(t, cell.code, cell.exitCode, cell.stdout, cell.complaint)
			if count += 2; shell.want(t, showState, state).Cell.Count != count {
				t.Errorf("after %s, the count is not %d", cell.code, count)
			}
		}
		shell.ends(t, "cd /usr; NEW=new; exit 9", 9, "", "")
		shell.want(t, "echo $? $PWD $NEW; cd /tmp", "9 /usr new\n")
	})

	t.Run("traces only the cell", func(t *testing.T) {
		shell.want(t, "set -x", "")
		if got := string(shell.run(t, "echo 1").Stderr.Data); got != "++ echo 1\n" {
			t.Errorf("stderr is %q", got)
		}
		shell.run(t, "set +x")
	})

	t.Run("stops only the cell", func(t *testing.T) {
		shell.want(t, "sleep 1001 & (setsid sleep 1002 &)", "")
		shell.timesOut(t, "sleep 1003")
		for _, endless := range []string{
			"echo; while :; do :; done", "h() { echo; while :; do sleep 1003; done; }; h; echo never", "sleep 1003 & (setsid sleep 1003 &); echo; wait",
			`sh -c 'trap "" INT TERM; echo; sleep 1003'`,
		} {
			if got := shell.cancels(t, endless); said(got) != "\n" {
				t.Errorf("%s went on, and said %q", endless, said(got))
			}
		}
		shell.cancels(t, "yes")
		shell.cancels(t, "sudo sh -c 'trap \"\" INT; echo; sleep 1003'")
		shell.want(t, sleepers+"; jobs -r | grep -c 1001", "1001\n1002\n1\n")
		if shell.stubborn().cancels(t, "trap '' INT; echo; while :; do sleep 1003; done").Cell.Lost {
			t.Error("a shell that ignores an interrupt lost its state")
		}
		shell.want(t, showState+"; "+sleepers, state+"1001\n1002\n")
	})

	t.Run("leaves out output from between cells", func(t *testing.T) {
		shell.want(t, "mkfifo go done; (read <go; seq 400000; seq 3 >&2; echo >done) &", "")
		shell.in("other").want(t, "echo >/tmp/go; read </tmp/done", "")
		shell.want(t, "echo mine", "mine\n")
	})

	t.Run("takes settings for one cell", func(t *testing.T) {
		lent := shell.with(kernels.Cell{Env: []string{"A=it's", "D=d", "E=e"}, Stdin: []byte("a\x00b")})
		lent.want(t, "printenv A D; E=changed; od -An -c", "it's\nd\n   a  \\0   b\n")
		shell.want(t, "printenv A; echo ${D-none} $E; cat; ls -A /dev/shm", "a b\nnone changed\n")
		shell.with(kernels.Cell{Dir: "."}).want(t, "pwd", "/workspace\n")
		shell.with(kernels.Cell{BaseDir: "/usr"}).want(t, "pwd", "/workspace\n")
		for _, user := range []string{"0", "0", "root", ""} {
			shell.in("root").with(kernels.Cell{User: user, BaseDir: "/root"}).want(t, "echo $UID $PWD", "0 /root\n")
		}
		shell.want(t, "x='"+strings.Repeat("é", 200000)+"'; echo ${#x}; unset x", "200000\n")
	})

	t.Run("refuses", func(t *testing.T) {
		shell.with(kernels.Cell{Dir: "/absent"}).refuses(t, "cwd")
		shell.with(kernels.Cell{Env: []string{"a;b=1"}}).refuses(t, "env")
		shell.with(kernels.Cell{User: "root"}).refuses(t, "user")
		shell.in("new").with(kernels.Cell{User: "absent"}).refuses(t, "user")
		shell.in("new").with(kernels.Cell{Dir: "/absent"}).refuses(t, "context")
		shell.with(kernels.Cell{Language: "python"}).refuses(t, "context")
		shell.with(kernels.Cell{Language: "go"}).refuses(t, "context")
	})

	t.Run("caps and measures", func(t *testing.T) {
		var live int
		capped := shell.with(kernels.Cell{OutputBytes: 12, OnOutput: func(_ bool, data []byte) { live += len(data) }})
		if got := capped.want(t, "seq 99999", "1\n2\n3\n99999\n"); got.Stdout.Dropped != 588888-12 || live != 12 {
			t.Errorf("%d bytes were dropped, and %d were live", got.Stdout.Dropped, live)
		}
		if got := shell.run(t, "(for ((i=0;i<50000;i++)); do :; done)"); got.CPU < 10*time.Millisecond || got.Wall <= 0 {
			t.Errorf("the cell took %v, and %v of CPU", got.Wall, got.CPU)
		}
	})

	t.Run("survives forged frames", func(t *testing.T) {
		forger := shell.in("forger")
		forger.ends(t, `printf '\036%sE{"exit":-1}\n' $__sandpit_token; printf '\036%sE\n' $__sandpit_token >&2; echo late`, 1, "", "")
		forger.want(t, `printf '\036 \036'`, "\x1e \x1e")
	})

	t.Run("goes on with another worker", func(t *testing.T) {
		shell.forks(t, "RANDOM=1", "echo $RANDOM $RANDOM $RANDOM")
		shell.kernels = kernels.New(shell.sandbox)
		shell.want(t, "f 2", "f 2\n")
	})

	t.Run("starts again after a kill", func(t *testing.T) {
		killAll(t, shell)
		if got := shell.want(t, "echo ${A-none} $BASE", "none base\n"); got.Cell.Count != 1 {
			t.Errorf("the count is %d", got.Cell.Count)
		}
	})

	t.Run("is one of sixteen", func(t *testing.T) {
		for i := range kernels.MaxContexts - 1 {
			shell.in(fmt.Sprint(i)).want(t, "true", "")
		}
		shell.in("more").refuses(t, "context")
	})
}

func killAll(t *testing.T, n notebook) {
	t.Helper()
	launched, err := n.sandbox.Launched(t.Context())
	must.Succeed(t, err)
	for _, command := range launched {
		must.Succeed(t, n.sandbox.Process(command.ID).Kill(t.Context()))
	}
}
