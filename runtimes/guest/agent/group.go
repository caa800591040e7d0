//go:build linux

package agent

import (
	"errors"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// newGroup makes a process group that a program can join without leading it, as setsid is refused to
// a leader. The child that made the group has already exited, and holds it open until release reaps it.
func newGroup() (id int, release func(), err error) {
	id = createGroup()
	if id < 0 {
		return 0, nil, unix.Errno(-id)
	}
	return id, func() {
		for err := error(unix.EINTR); errors.Is(err, unix.EINTR); {
			_, err = unix.Wait4(id, nil, 0, nil)
		}
	}, nil
}

// createGroup starts a child that calls setpgid and exits, and gives its id or a negated error number.
// It is in assembly because the child shares the guest's memory and stack, which makes it nearly
// free. Starting a program for this would take tens of milliseconds on gVisor.
func createGroup() int

// wantsToLead is true of a shell that may signal its group as -$$, which works only for the leader.
// Other shell commands do not lead, since the shell may replace itself with a program that calls setsid.
func wantsToLead(argv []string) bool {
	if !slices.Contains([]string{"sh", "bash"}, filepath.Base(argv[0])) {
		return false
	}
	return !slices.Contains(argv, "-c") || strings.Contains(strings.Join(argv, " "), "$$")
}
