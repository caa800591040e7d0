//go:build linux

package agent

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// forkServer is a Python that has finished starting, and forks interpreters. There are two kinds.
// A reused sandbox has one of its own, which runs as another user, so that no job can signal, trace or change it.
// A new cell gets its first interpreter from one that cells share, outside them all.
type forkServer struct {
	control *os.File
	fd      int
	reports *bufio.Reader
	// reported is closed once the report on its latest child has been read.
	reported chan struct{}
	// pid is that of a sandbox's own.
	pid    int
	shared bool
	// group is the process group for a shared server's child, which releaseGroup stops holding open.
	group        int
	releaseGroup func()
}

func newForkServer(fd int) (*forkServer, error) {
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, fmt.Errorf("prepare the fork server's socket: %w", err)
	}
	control := os.NewFile(uintptr(fd), "fork server")
	return &forkServer{control: control, fd: fd, reports: bufio.NewReaderSize(control, 64)}, nil
}

// sharedForkServer must be called before the guest leaves the spawner's session. The server's children are in that
// session, and a group that one is to join without leading it must be there too.
func sharedForkServer() (*forkServer, error) {
	const fromSpawner = 3
	unix.CloseOnExec(fromSpawner)
	server, err := newForkServer(fromSpawner)
	if err == nil {
		server.shared = true
		server.group, server.releaseGroup, err = newGroup()
	}
	return server, err
}

// serverEnv has the hook serve forks. With a filter, it does so for cells.
func serverEnv(ahead runtimes.Ahead, filter []byte, appArmor string) []string {
	return append(hooks["python"].addTo(ahead.Env), fmt.Sprintf("SANDPIT_FORK_SERVER=%s:%x:%s", strings.Join(ahead.Preload, " "), filter, appArmor))
}

// StartSharedForkServer runs the image's Python with the caller's privileges, so the image must be the operator's.
// control is the socket on which the caller offers it cells.
func StartSharedForkServer(ahead runtimes.Ahead, appArmor string, control int) (pid int, err error) {
	if ahead.Interpreter != "python" || searchesWorkspace(ahead.Env, runtimes.WorkspaceDir) {
		return 0, errors.New("this interpreter cannot be forked")
	}
	filter, err := binary.Append(nil, binary.NativeEndian, buildFilter(nil))
	if err != nil {
		return 0, err
	}
	env := serverEnv(ahead, filter, appArmor)
	path, err := lookPath(ahead.Argv[0], env, runtimes.WorkspaceDir)
	if err != nil {
		return 0, err
	}
	// Python chooses its buffering by what its standard streams are, so it gets ones like a job's.
	streams, err := (&agent{children: &children{}}).openStreams(account{}, false)
	if err != nil {
		return 0, err
	}
	defer streams.close()
	// It lays its memory out, and sizes its threads' stacks, by this limit.
	var stack unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_STACK, &stack); err != nil {
		return 0, err
	}
	stack.Cur = min(runtimes.UsualMemoryMB<<20, stack.Max)
	if err := unix.Setrlimit(unix.RLIMIT_STACK, &stack); err != nil {
		return 0, err
	}
	return syscall.ForkExec(path, ahead.Argv, processAttributes(env, runtimes.WorkspaceDir, serverFiles(streams, control)))
}

// serverFiles has a fifth, which keeps what the server receives clear of the numbers that it will move them to.
func serverFiles(streams *process, control int) []int {
	return slices.Concat(streams.childEnds, []int{control, streams.childEnds[0]})
}

// startForkServer makes one attempt in a sandbox's life. Without a server, each interpreter starts anew.
func (a *agent) startForkServer() error {
	ahead := a.setup.Ahead
	if a.triedForkServer || !a.startsAhead() || ahead.Interpreter != "python" {
		return nil
	}
	a.triedForkServer, a.aheadMemoryMB = true, a.setup.Size.MemoryMB
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("make the fork server's socket: %w", err)
	}
	defer func() { _ = unix.Close(ends[1]) }()
	if a.forkServer, err = newForkServer(ends[0]); err != nil {
		return err
	}
	streams, err := a.openStreams(a.children.user, false)
	if err != nil {
		return err
	}
	defer streams.close()
	env, dir := serverEnv(*ahead, nil, ""), a.storage.workspace.path
	path, err := lookPath(ahead.Argv[0], env, dir)
	if err == nil {
		a.forkServer.pid, err = a.children.spawnServer(path, ahead.Argv, env, dir, serverFiles(streams, ends[1]))
	}
	if err != nil {
		return a.stopForkServer(a.forkServer)
	}
	return nil
}

// awaitReport takes the server's one line on how an interpreter has ended, as that is its child and not the guest's.
func (c *children) awaitReport(server *forkServer, first *firstProcess) error {
	var status unix.WaitStatus
	var maxRSSKilobytes int64
	if _, err := fmt.Fscanln(server.reports, &status, &maxRSSKilobytes); err != nil {
		return err
	}
	c.mutex.Lock()
	// One that was killed unused must not count towards the next step.
	if c.firsts[first.pid] == first {
		c.recordEnd(first.pid, status, reapedUsage{largestRSS: maxRSSKilobytes << 10})
	}
	c.mutex.Unlock()
	c.reap()
	return nil
}

func (a *agent) stopForkServer(server *forkServer) error {
	if server == nil {
		return nil
	}
	_ = server.control.Close()
	a.children.mutex.Lock()
	a.forkServer, a.children.server = nil, 0
	// A shared server's child may have been made, and have failed.
	a.children.hasStranger = a.children.hasStranger || server.shared
	a.children.mutex.Unlock()
	return a.children.kill(everyTree)
}

// fork has the server start the process, which tells its own id, or else closes its streams.
func (s *forkServer) fork(p *process, extra ...int) {
	defer p.handedOver()
	_ = unix.Sendmsg(s.fd, []byte(strconv.Itoa(s.group)), unix.UnixRights(slices.Concat(p.childEnds, extra)...), nil, unix.MSG_NOSIGNAL)
}

// adoptForked takes a server's child as the waiting interpreter, once it is seen to be confined like any program.
func (a *agent) adoptForked(server *forkServer, pid int) error {
	first := a.children.followForked(pid, server.shared)
	a.ahead.process.first = first
	// The server has reported on its last child before it forked this one, and that line is read first.
	earlier, reported := server.reported, make(chan struct{})
	server.reported = reported
	go func() {
		defer close(reported)
		if earlier != nil {
			<-earlier
		}
		err := a.children.awaitReport(server, first)
		if server.shared {
			_ = server.control.Close()
		}
		// Nobody else can tell how the program ends, so the sandbox is lost.
		if err != nil && server.shared {
			fmt.Fprintln(os.Stderr, "sandpit-guest: the fork server has died")
			a.session.Load().Close()
		}
	}()
	if err := checkUnprivileged(pid, a.setup.Kernel); err != nil || !server.shared {
		return err
	}
	return errors.Join(checkWithinWalls(pid), passLimitsOn(pid))
}

func readProc(pid int, file string) []byte {
	text, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/" + file)
	return text
}

// checkUnprivileged makes sure that a forked interpreter has given up all that the server holds.
func checkUnprivileged(pid int, kernel wire.Kernel) error {
	const none = "\t0000000000000000\n"
	ids := strings.Repeat("\t"+strconv.Itoa(runtimes.UID), 4) + "\n"
	lines := []string{"\nUid:" + ids, "\nGid:" + ids, "\nCapInh:" + none, "\nCapPrm:" + none, "\nCapBnd:" + none}
	if kernel == wire.Linux {
		lines = append(lines, "\nNoNewPrivs:\t1\n")
	}
	status := readProc(pid, "status")
	for _, line := range lines {
		if !bytes.Contains(status, []byte(line)) {
			return errors.New("a forked interpreter kept a privilege")
		}
	}
	return nil
}

// checkWithinWalls makes sure that a shared server's child has the guest's filters, cgroups, users and AppArmor profile.
// It joins all its namespaces in one call.
func checkWithinWalls(pid int) error {
	walls := func(pid int) []string {
		_, filters, _ := bytes.Cut(readProc(pid, "status"), []byte("\nSeccomp_filters:"))
		filters, _, _ = bytes.Cut(filters, []byte("\n"))
		return []string{string(filters), string(readProc(pid, "cgroup")), string(readProc(pid, "uid_map")), string(readProc(pid, "attr/apparmor/current"))}
	}
	if own := walls(os.Getpid()); own[0] == "" || !slices.Equal(own, walls(pid)) {
		return errors.New("a forked interpreter is not confined as the guest is")
	}
	return nil
}
