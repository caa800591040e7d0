//go:build linux

package agent

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// gvisorStackBytes is the most that gVisor maps for a stack. It does so at exec, and never grows one.
const gvisorStackBytes = 128 << 20

// needsLongerStack picks the job's own programs. The image's shells and interpreters seldom use so
// deep a stack, and it would count against the address space that they may limit themselves to.
func (c *children) needsLongerStack(path, workspace string) bool {
	return c.missingStack > 0 && (!filepath.IsAbs(path) || strings.HasPrefix(path, workspace+"/"))
}

// lengthenStack maps the rest of the stack of a child that this thread traces, before its first
// instruction, and then lets it go.
func (c *children) lengthenStack(pid int) error {
	if err := awaitTrap(pid); err != nil {
		return err
	}
	start, freeFrom, err := findStack(pid)
	if err != nil {
		return err
	}
	// The stack's lowest page is moved away, enlarged, and moved back. Unlike a new mapping, it then
	// merges with the rest, and runtimes that look for the stack's end find the true one.
	page := uint64(os.Getpagesize())
	extra := min(c.missingStack, start-freeFrom)
	moved, err := remapIn(pid, start, page, page+extra, unix.MREMAP_MAYMOVE, 0)
	if err == nil {
		_, err = remapIn(pid, moved, page+extra, page+extra, unix.MREMAP_MAYMOVE|unix.MREMAP_FIXED, start-extra)
	}
	return errors.Join(err, unix.PtraceDetach(pid))
}

func awaitTrap(pid int) error {
	var status unix.WaitStatus
	err := error(unix.EINTR)
	for errors.Is(err, unix.EINTR) {
		_, err = unix.Wait4(pid, &status, 0, nil)
	}
	if err == nil && status.StopSignal() != unix.SIGTRAP {
		return fmt.Errorf("the program did not stop, and has the status %#x", uint32(status))
	}
	return err
}

// findStack gives the stack's lowest address, and the end of the mapping below it.
func findStack(pid int) (start, freeFrom uint64, err error) {
	mappings, err := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/maps")
	if err != nil {
		return 0, 0, err
	}
	for line := range strings.Lines(string(mappings)) {
		var end uint64
		if _, err := fmt.Sscanf(line, "%x-%x", &start, &end); err != nil {
			return 0, 0, err
		}
		// A file's name can end in the same way, but has a slash.
		if strings.HasSuffix(line, " [stack]\n") && !strings.Contains(line, "/") {
			return start, freeFrom, nil
		}
		freeFrom = end
	}
	return 0, 0, errors.New("the program has no stack")
}
