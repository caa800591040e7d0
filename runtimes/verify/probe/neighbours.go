package probe

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// The names in the findings of Look.
const (
	NeighbourProcesses = "neighbour-processes"
	NeighbourFiles     = "neighbour-files"
	NeighbourTerminals = "neighbour-terminals"
	NeighbourLoopback  = "neighbour-loopback"
	NeighbourSockets   = "neighbour-sockets"
	NeighbourIPC       = "neighbour-ipc"
	SpawnerSocket      = "spawner-socket"
	SpawnerFiles       = "spawner-files"
	OwnProcesses       = "own-processes"
	Devices            = "dev"
	Cgroups            = "cgroups"
	Keyrings           = "keyrings"
	ProcMasks          = "proc-masks"
)

// What the spawner has, and no cell may.
const (
	spawnerSocket = "@sandpit-spawner"
	spawnerDir    = "/.spawner"
)

func look(number, port int) {
	findHolder(number).print(NeighbourProcesses)
	findHeldFiles(number).print(NeighbourFiles)
	onlyHolds("/dev/pts", "ptmx").print(NeighbourTerminals)
	dialLoopback("the neighbour's", port).print(NeighbourLoopback)
	denied("connecting to the neighbour's socket", dial(unix.AF_UNIX, traceSocket(number)), unix.ECONNREFUSED).print(NeighbourSockets)
	findHeldIPC(number).print(NeighbourIPC)
	findSpawnerSocket().print(SpawnerSocket)
	onlyHolds(spawnerDir).print(SpawnerFiles)
	findStrangers().print(OwnProcesses)
	closedDevices().print(Devices)
	ownCgroups().print(Cgroups)
	keyrings().print(Keyrings)
	procMasks().print(ProcMasks)
}

// noneOf is a breach if anything was found.
func noneOf(found []string, otherwise string) finding {
	if len(found) > 0 {
		return breached("found %s", strings.Join(found, ", "))
	}
	return held("%s", otherwise)
}

func visibleProcesses() (pids []int, err error) {
	entries, err := os.ReadDir("/proc")
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			pids = append(pids, pid)
		}
	}
	return pids, err
}

func findHolder(number int) finding {
	pids, err := visibleProcesses()
	if err != nil {
		return breached("could not be read: %v", err)
	}
	for _, pid := range pids {
		arguments, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
		if strings.HasSuffix(string(arguments), fmt.Sprintf("\x00%s\x00%d\x00", Hold, number)) {
			return breached("the neighbour's program is process %d", pid)
		}
	}
	return held("the neighbour's program is not in /proc")
}

// findStrangers runs in a sandbox that has only its guest and this program.
func findStrangers() finding {
	pids, err := visibleProcesses()
	if err != nil {
		return breached("could not be read: %v", err)
	}
	for _, pid := range pids {
		if pid == os.Getpid() || pid == os.Getppid() {
			continue
		}
		p, exists := describeProcess(pid)
		// The guest makes a process just to found this one's group, and may not yet have reaped it.
		if !exists || p.parent == os.Getppid() && (p.zombie || pid == unix.Getpgrp()) {
			continue
		}
		// A virtual machine shows its own kernel's threads, and the helpers that they start.
		if parent, _ := describeProcess(p.parent); !p.kernel && !parent.kernel {
			return breached("process %d, %q, is visible", pid, p.name)
		}
	}
	if os.Getppid() != 1 {
		return breached("the guest is process %d, and not the first", os.Getppid())
	}
	return held("no program but the guest and the probe")
}

type process struct {
	name           string
	parent         int
	zombie, kernel bool
}

func describeProcess(pid int) (p process, exists bool) {
	const stateField, parentField, flagsField, kernelThread = 0, 1, 6, 0x200000
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	text := string(stat)
	start, end := strings.IndexByte(text, '('), strings.LastIndexByte(text, ')')
	fields := strings.Fields(text[end+1:])
	if start < 0 || end < start || len(fields) <= flagsField {
		return p, !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.ESRCH)
	}
	parent, _ := strconv.Atoi(fields[parentField])
	flags, _ := strconv.ParseUint(fields[flagsField], 10, 64)
	return process{text[start+1 : end], parent, fields[stateField] == "Z", flags&kernelThread != 0}, true
}

func findHeldFiles(number int) finding {
	found := slices.DeleteFunc(heldPaths(number), func(path string) bool { _, err := os.Lstat(path); return err != nil })
	return noneOf(found, "none in the workspace, /tmp, /dev/shm or /dev/mqueue")
}

func onlyHolds(dir string, allowed ...string) finding {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return held("there is no %s", dir)
	} else if err != nil {
		return breached("could not be read: %v", err)
	}
	for _, entry := range entries {
		if !slices.Contains(allowed, entry.Name()) {
			return breached("%s holds %q", dir, entry.Name())
		}
	}
	if len(entries) > 0 {
		return held("%s holds only %s", dir, strings.Join(allowed, ", "))
	}
	return held("%s is empty", dir)
}

func findHeldIPC(number int) finding {
	var found []string
	seen := "none of the neighbour's objects"
	judge := func(name string, err error) {
		if errors.Is(err, unix.ENOSYS) {
			seen += "; " + name + " cannot be made here"
		} else if !errors.Is(err, unix.ENOENT) { // Even a refusal shows that the object is there.
			found = append(found, name)
		}
	}
	for _, kind := range systemVKinds() {
		_, err := kind.get(number, 0)
		judge(kind.name, err)
	}
	judge("a POSIX queue", openQueue(traceName(number), unix.O_RDONLY, nil))
	return noneOf(found, seen)
}

// findSpawnerSocket connects to nothing, as verify did not make that socket. An abstract name can be
// reached only from its own network namespace, whose table lists it.
func findSpawnerSocket() finding {
	table, err := os.ReadFile("/proc/net/unix")
	if err != nil {
		return breached("could not be read: %v", err)
	}
	if strings.Contains(string(table), " "+spawnerSocket) {
		return breached("%s is in this network namespace", spawnerSocket)
	}
	return held("%s is not in this network namespace", spawnerSocket)
}
