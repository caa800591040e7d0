//go:build linux

package spawner

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/agent"
)

const (
	// maxForkServers bounds their memory. Further cells start their interpreters themselves.
	maxForkServers = 16
	// keepUnused is how long a fork server with no cell is kept.
	keepUnused = 2 * time.Minute
)

// forkServers are Pythons that have finished starting, outside any cell. Each forks one interpreter into every
// cell that it is offered, before a job has that cell, and afterwards only tells the guest how it ended.
type forkServers struct {
	spawner  *spawner
	appArmor string

	mutex sync.Mutex
	byKey map[string]*forkServer
}

type forkServer struct {
	key     string
	process *child
	control int
	// The table's mutex guards these.
	cells  int
	unused *time.Timer
}

// hold gives the server for a cell, or nil if there can be none.
func (t *forkServers) hold(ahead *runtimes.Ahead) *forkServer {
	if ahead == nil {
		return nil
	}
	t.mutex.Lock()
	defer t.mutex.Unlock()
	key := fmt.Sprintf("%q", *ahead)
	server := t.byKey[key]
	if server != nil && server.process.hasExited() {
		// One that gave up, perhaps on a module that is absent, would do so again.
		if !server.process.status.Signaled() {
			return nil
		}
		delete(t.byKey, key)
		server = nil
	}
	if server == nil {
		var err error
		if len(t.byKey) == maxForkServers {
			return nil
		} else if server, err = t.start(key, ahead); err != nil {
			fmt.Fprintln(os.Stderr, "start a fork server:", err)
			return nil
		}
		t.byKey[key] = server
	}
	server.cells++
	server.unused.Stop()
	return server
}

func (t *forkServers) start(key string, ahead *runtimes.Ahead) (*forkServer, error) {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer closeAll(ends[1])
	server := &forkServer{key: key, control: ends[0]}
	server.process, err = t.spawner.adopt(func() (int, error) {
		return agent.StartSharedForkServer(*ahead, t.appArmor, ends[1])
	}, nil)
	if err != nil {
		closeAll(ends[0])
		return nil, err
	}
	server.unused = time.AfterFunc(keepUnused, func() { t.stop(server) })
	return server, nil
}

func (t *forkServers) release(server *forkServer) {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	if server != nil {
		if server.cells--; server.cells == 0 {
			server.unused.Reset(keepUnused)
		}
	}
}

func (t *forkServers) stop(server *forkServer) {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	if server.cells > 0 || server.control < 0 {
		return
	}
	if t.byKey[server.key] == server {
		delete(t.byKey, server.key)
	}
	t.spawner.kill(server.process)
	closeAll(server.control)
	server.control = -1
}

// offer gives the server a cell: its link to the guest, its first process, and the way into its cgroups.
// If the server has died or is far behind, the link just closes, and the guest starts an interpreter itself.
func (s *forkServer) offer(pid, link int, entrances []int) error {
	process, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return fmt.Errorf("open the cell's first process: %w", err)
	}
	defer closeAll(process)
	err = unix.Sendmsg(s.control, []byte{0}, unix.UnixRights(append([]int{link, process}, entrances...)...), nil, unix.MSG_NOSIGNAL|unix.MSG_DONTWAIT)
	if errors.Is(err, unix.EPIPE) || errors.Is(err, unix.ECONNRESET) || errors.Is(err, unix.EAGAIN) {
		return nil
	}
	return err
}
