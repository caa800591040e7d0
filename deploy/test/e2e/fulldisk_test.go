package e2e

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
)

// It needs root, to mount a small disk.
func TestDevRecoversFromAFullDisk(t *testing.T) {
	t.Parallel()
	testenv.Image(t, "bash")
	dev := &Dev{Dir: t.TempDir(), shell: NewShell(t, append(slices.Clone(Frugal), "SANDPIT_DEPLOYMENT="+testenv.Deployment(t))...)}
	must.Succeed(t, syscall.Mount("tmpfs", dev.Dir, "tmpfs", 0, "size=200m,mode=700"))
	t.Cleanup(func() { must.Succeed(t, syscall.Unmount(dev.Dir, syscall.MNT_DETACH)) })
	dev.Start()
	call := func(path string, args ...string) string {
		return curl(t, dev.Env["SANDPIT_TOKEN"], append(args, dev.Env["SANDPIT_URL"]+path)...)
	}
	run := func(id string) string {
		return call("/v1/jobs?wait=true", "-d", `{"id":"`+id+`","language":"bash","code":"echo `+id+`"}`)
	}
	wantRun := func(id string) {
		t.Helper()
		if answer := run(id); !strings.Contains(answer, `"stdout":"`+id+`\n"`) {
			t.Fatalf("got %s", answer)
		}
	}
	wantRun("before")

	filler := filepath.Join(dev.Dir, "filler")
	if err := os.WriteFile(filler, make([]byte, 200<<20), 0o600); err == nil {
		t.Fatal("the disk did not fill")
	}
	// It is too large for the room that is left in the stream's last page.
	if answer := call("/v1/jobs", "-d", `{"language":"bash","code":":","stdin":"`+strings.Repeat("x", 50000)+`"}`); !strings.HasSuffix(answer, "503") {
		t.Fatalf("on a full disk: %s", answer)
	}
	testenv.Eventually(t, "it is not ready, and says why", func() bool {
		answer := call("/readyz")
		return strings.HasSuffix(answer, "503") && strings.Contains(answer, "no space left on device")
	})

	must.Succeed(t, os.Remove(filler))
	testenv.Eventually(t, "it is ready", func() bool { return call("/readyz") == "ok\n200" })
	wantRun("after")
	if answer := call("/v1/jobs/before"); !strings.Contains(answer, `"stdout":"before\n"`) {
		t.Errorf("the earlier job is now %s", answer)
	}
}
