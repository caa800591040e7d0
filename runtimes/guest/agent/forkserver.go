//go:build linux

package agent

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// forkServer is a Python that has finished starting, and forks an interpreter for each job of a
// reused sandbox. It runs as a user of its own, so no job can signal, trace or change it.
type forkServer struct {
	control *os.File
	fd      int
}

// forkedExit is the server's report on an interpreter, which is its child and not the guest's.
type forkedExit struct {
	pid             int
	status          unix.WaitStatus
	maxRSSKilobytes int64
}

func (c *children) relayExits(control io.Reader) {
	for reports := bufio.NewReader(control); ; {
		var exit forkedExit
		if _, err := fmt.Fscanln(reports, &exit.pid, &exit.status, &exit.maxRSSKilobytes); err != nil {
			return
		}
		c.forkedExit.Store(&exit)
		c.reapSoon()
	}
}

// startForkServer makes one attempt in a sandbox's life. Without a server, each interpreter starts anew.
func (a *agent) startForkServer() error {
	ahead := a.setup.Ahead
	if a.triedForkServer || !a.startsAhead() || ahead.Interpreter != "python" || a.setup.Kernel != wire.Linux {
		return nil
	}
	a.triedForkServer = true
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("make the fork server's socket: %w", err)
	}
	defer func() { _ = unix.Close(ends[1]) }()
	if err := unix.SetNonblock(ends[0], true); err != nil {
		return err
	}
	a.forkServer = &forkServer{control: os.NewFile(uintptr(ends[0]), "fork server"), fd: ends[0]}
	go a.children.relayExits(a.forkServer.control)
	// Python chooses its buffering by what its standard streams are, so it gets ones like a job's.
	streams, err := a.openStreams(false)
	if err != nil {
		return err
	}
	defer streams.close()
	env := append(hooks["python"].addTo(ahead.Env), "SANDPIT_FORK_SERVER="+strings.Join(ahead.Preload, " "))
	dir := a.storage.workspace.path
	path, err := lookPath(ahead.Argv[0], env, dir)
	if err == nil {
		// The fifth keeps what the server receives clear of the numbers that it will move them to.
		err = a.children.spawnServer(path, ahead.Argv, env, dir, slices.Concat(streams.childEnds, []int{ends[1], streams.childEnds[0]}))
	}
	if err != nil {
		return a.stopForkServer()
	}
	return nil
}

func (a *agent) stopForkServer() error {
	_ = a.forkServer.control.Close()
	a.children.mutex.Lock()
	a.forkServer, a.children.server = nil, 0
	a.children.mutex.Unlock()
	return a.children.kill(everyTree)
}

// fork has the server start the process, which tells its own id, or else closes its streams.
func (s *forkServer) fork(p *process, extra ...int) {
	defer p.handedOver()
	_ = unix.Sendmsg(s.fd, []byte{0}, unix.UnixRights(slices.Concat(p.childEnds, extra)...), nil, unix.MSG_NOSIGNAL)
}

// checkUnprivileged makes sure that a forked interpreter has given up all that the server holds.
func checkUnprivileged(pid int) error {
	status, err := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/status")
	if err != nil {
		return err
	}
	const none = "\t0000000000000000\n"
	for _, line := range []string{"\nUid:" + strings.Repeat("\t"+strconv.Itoa(runtimes.UID), 4) + "\n", "\nCapInh:" + none, "\nCapPrm:" + none} {
		if !strings.Contains(string(status), line) {
			return errors.New("a forked interpreter kept a privilege")
		}
	}
	return nil
}
