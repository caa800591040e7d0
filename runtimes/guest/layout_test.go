package guest_test

import (
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/runtimes/guest"
)

func TestPasswdHasTheProgramsUserOnce(t *testing.T) {
	const root, ours = "root:x:0:0:root:/root:/bin/sh", "sandpit:x:1000:1000::/tmp/home:/bin/sh\n"
	const fitting = "sandpit:x:1000:1000:Sandpit:/tmp/home:/bin/bash\n"
	for original, want := range map[string]string{
		"":      ours,
		root:    root + "\n" + ours,
		fitting: fitting,
		"node:x:1000:1000::/home/node:/bin/bash\n" + root + "\n": root + "\n" + ours,
	} {
		if got := guest.Passwd(original); got != want {
			t.Errorf("Passwd(%q) = %q, want %q", original, got, want)
		}
	}
}

func TestAGuestThatWouldNotStartIsRefusedWithTheCure(t *testing.T) {
	for path, want := range map[string]string{"/bin/bash": "dynamically linked", "layout.go": "cannot use", "absent": "cannot use"} {
		if err := guest.CheckBinary(path); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "CGO_ENABLED=0 go install") {
			t.Errorf("%s: %v", path, err)
		}
	}
}
