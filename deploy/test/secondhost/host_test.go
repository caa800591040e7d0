package secondhost

import (
	"bufio"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
)

// patience only ends a command that hangs. Emulation on a busy machine is very slow.
const patience = 3 * testenv.Patience

// bootArgs leave out what only defends real processors, and the timeouts that a slow boot would meet.
const bootArgs = "root=/dev/nvme0n1 rootwait rw console=ttyS0 quiet panic=-1 mitigations=off no_timer_check nowatchdog cryptomgr.notests" +
	" systemd.default_timeout_start_sec=900 systemd.default_device_timeout_sec=900 systemd.mask=getty.target systemd.mask=timers.target"

// refusal begins Sandpit's warning that it has fallen back to containers.
const refusal = "this host refuses cells"

// host is a running machine. It runs one script at a time.
type host struct {
	port    net.Conn
	answers *bufio.Reader
}

func runHere(t *testing.T, argv ...string) {
	t.Helper()
	if output, err := exec.CommandContext(t.Context(), argv[0], argv[1:]...).CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", argv, err, output)
	}
}

// bootFiles gives the folder of the host's kernel and disk. They are built once for each version of their recipe.
func bootFiles(t *testing.T) (dir string) {
	const script = "testdata/build-disk.sh"
	recipe, err := os.ReadFile(script)
	must.Succeed(t, err)
	cache, err := os.UserCacheDir()
	must.Succeed(t, err)
	dir = filepath.Join(cache, "sandpit", "second-host", fmt.Sprintf("%.6x", sha256.Sum256(recipe)))
	runHere(t, script, dir)
	return dir
}

// payload packs what the host finds in /opt: this tree's programs and set-up script, and a small image.
func payload(t *testing.T) (archive string) {
	dir := t.TempDir()
	runHere(t, "cp", testenv.Sandpit(t), testenv.Guest(t), "../../setup.sh", "testdata/serve.sh", dir)
	runHere(t, "sh", "-c", `docker run --rm --interactive --network=none "$0" bash <testdata/pack-image.sh >"$1"/image.tar`, testenv.Image(t, "python"), dir)
	archive = filepath.Join(t.TempDir(), "payload.tar")
	runHere(t, "tar", "--create", "--file", archive, "--mode=a+rX", "--directory", dir, ".")
	return archive
}

// boot starts the host. Nothing that it writes reaches the cached disk.
func boot(t *testing.T) host {
	files := bootFiles(t)
	ends, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	must.Succeed(t, err)
	ours, theirs := os.NewFile(uintptr(ends[0]), "ours"), os.NewFile(uintptr(ends[1]), "theirs")
	port, err := net.FileConn(ours)
	must.Succeed(t, err, ours.Close())

	qemu := exec.CommandContext(t.Context(), "qemu-system-x86_64", "-nodefaults", "-no-user-config", "-no-reboot", "-display", "none",
		"-nic", "none", "-accel", "tcg", "-cpu", "Nehalem-v1,+rdrand", "-m", "3072",
		// While the host works, its clock counts instructions, 2 ns each. So load on this machine runs out none of its time limits.
		"-icount", "shift=1",
		"-kernel", files+"/kernel", "-append", bootArgs, "-serial", "stdio",
		// The kernel has this driver built in.
		"-drive", "id=root,if=none,format=raw,snapshot=on,file="+files+"/disk", "-device", "nvme,drive=root,serial=root",
		"-drive", "if=virtio,format=raw,readonly=on,file="+payload(t),
		"-chardev", "socket,id=test,fd=3", "-device", "virtio-serial", "-device", "virtserialport,chardev=test,name=test")
	var console strings.Builder
	qemu.Stdout, qemu.Stderr, qemu.ExtraFiles = &console, &console, []*os.File{theirs}
	qemu.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	must.Succeed(t, qemu.Start(), theirs.Close())
	t.Cleanup(func() {
		_, _ = qemu.Wait(), port.Close() // The end of the test has killed it.
		if t.Failed() {
			t.Logf("the host's console:\n%s", &console)
		}
	})
	h := host{port, bufio.NewReader(port)}
	h.answer(t)
	return h
}

func (h host) answer(t *testing.T) string {
	t.Helper()
	must.Succeed(t, h.port.SetDeadline(time.Now().Add(patience)))
	line, err := h.answers.ReadString('\n')
	if err != nil {
		_ = h.port.Close() // A late answer would be taken for the next script's.
		t.Fatalf("the host did not answer: %v", err)
	}
	return strings.TrimSuffix(line, "\n")
}

// try runs a bash script as that user. The script stops at the first command that fails.
// A refusal of cells on its stderr fails the test.
func (h host) try(t *testing.T, user, script string) (status int, stdout, stderr string) {
	t.Helper()
	t.Logf("%s, as %s: %.60q", time.Now().Format(time.TimeOnly), user, script)
	_, err := fmt.Fprintln(h.port, user, base64.StdEncoding.EncodeToString([]byte(script)))
	must.Succeed(t, err)
	fields := strings.Split(h.answer(t), " ")
	status, statusErr := strconv.Atoi(fields[0])
	out, outErr := base64.StdEncoding.DecodeString(fields[1])
	complaints, complaintsErr := base64.StdEncoding.DecodeString(fields[2])
	must.Succeed(t, statusErr, outErr, complaintsErr)
	if strings.Contains(string(complaints), refusal) {
		t.Errorf("%s\nfell back to containers:\n%s", script, complaints)
	}
	return status, strings.TrimSpace(string(out)), string(complaints)
}

// run is try for a script that must succeed.
func (h host) run(t *testing.T, user, script string) (stdout string) {
	t.Helper()
	status, stdout, stderr := h.try(t, user, script)
	if status != 0 {
		t.Fatalf("%s\nexited with %d\n%s\n%s", script, status, stdout, stderr)
	}
	return stdout
}
