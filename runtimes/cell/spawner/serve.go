//go:build linux

package spawner

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/signal"
	"path"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes/cell"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

type spawner struct {
	config         cell.Config
	cgroups        *cgroupTree
	kernel         kernel
	lastCapability int
	// store is nil unless the spawner makes cells with a Storage.
	store *store
	// idle ends the spawner once it has had no cell for long.
	idle *time.Timer

	// mutex is held to start, reap or signal a child, so that its id is not reused meanwhile. It guards all below.
	mutex    sync.Mutex
	cells    map[string]*sandbox
	children map[int]*child
	// holds counts the connections that hold a layer.
	holds int
}

// kernel is what differs between a cell on the host's kernel and one on gVisor.
type kernel interface {
	name() wire.Kernel
	// start runs the cell's first process, whose standard input and output are conn. If it fails, release is still called.
	start(c *sandbox, request cell.Request, conn, stderr int) (cell.Reply, error)
	// release frees what start has taken, once the cell's processes are gone.
	release(c *sandbox) error
}

// Run serves until the standard input ends. config is a cell.Config in JSON.
func Run(config string) error {
	var settings cell.Config
	if err := json.Unmarshal([]byte(config), &settings); err != nil {
		return err
	}
	if os.Getpid() != 1 {
		return errors.New("the spawner is not its container's first process")
	}
	// Its work is system calls, and more threads would only wake each other.
	runtime.GOMAXPROCS(max(1, runtime.NumCPU()/8))
	ended := make(chan error, 4)
	s := &spawner{cells: map[string]*sandbox{}, children: map[int]*child{}, idle: time.AfterFunc(cell.LongestIdle, func() { ended <- nil })}
	if err := s.prepare(settings); err != nil {
		return err
	}
	exits := make(chan os.Signal, 1)
	signal.Notify(exits, unix.SIGCHLD)
	go func() {
		for range exits {
			s.reap()
		}
	}()
	listener, err := net.Listen("unix", cell.AbstractSocket)
	if err != nil {
		return err
	}
	go func() { ended <- s.accept(listener) }()
	// The worker's folder may be absent, or shared into a virtual machine. The worker then uses a tunnel.
	socket := path.Join(cell.SocketDir, cell.SocketName)
	if listener, err := net.Listen("unix", socket); err == nil && os.Chmod(socket, 0o666) == nil {
		go func() { ended <- s.accept(listener) }()
	}
	fmt.Println("ready")
	go func() {
		_, err := io.Copy(io.Discard, os.Stdin)
		ended <- err
	}()
	return <-ended
}

func (s *spawner) prepare(config cell.Config) (err error) {
	unix.Umask(0o022)
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return fmt.Errorf("the spawner may not mount: %w", err)
	}
	if s.cgroups, err = openCgroupTree(); err != nil {
		return fmt.Errorf("take over the container's cgroup: %w", err)
	}
	last, err := os.ReadFile("/proc/sys/kernel/cap_last_cap")
	if err == nil {
		_, err = fmt.Sscan(string(last), &s.lastCapability)
	}
	if err != nil {
		return err
	}
	if s.config = config; len(config.Runsc) > 0 {
		s.kernel, err = newGVisor(s, config)
	} else {
		s.kernel, err = newHostKernel(s, config)
	}
	if err != nil || config.Store == nil {
		return err
	}
	if s.store, err = openStore(cell.StoreDir, int64(config.Store.BudgetMB)<<20); err != nil {
		return fmt.Errorf("open the host's layers: %w", err)
	}
	go s.store.keepTidy()
	return errors.Join(os.Mkdir(stageDir, 0o700), os.Mkdir(viewDir, 0o700))
}

func (s *spawner) accept(listener net.Listener) error {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		go s.serve(conn.(*net.UnixConn))
	}
}

func (s *spawner) serve(conn *net.UnixConn) {
	defer func() { _ = conn.Close() }()
	var request cell.Request
	if cell.Receive(conn, &request) != nil {
		return
	}
	switch request.Operation {
	case cell.Hold:
		s.hold(request, conn)
	case cell.Changes:
		s.changes(request, conn)
	case cell.Checkpoint:
		s.checkpoint(request, conn)
	default:
		reply, err := s.handle(request, conn)
		answer(conn, reply, err)
	}
}

func answer(conn io.Writer, reply cell.Reply, err error) {
	if err != nil {
		reply = cell.Reply{Error: err.Error(), NoRoom: errors.Is(err, errNoRoom), Missing: errors.Is(err, errMissing), Stale: errors.Is(err, errStale)}
	}
	_ = cell.Send(conn, reply) // A guest whose worker has gone exits by itself.
}

func (s *spawner) find(name string) *sandbox {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	return s.cells[name]
}

func (s *spawner) handle(request cell.Request, conn *net.UnixConn) (reply cell.Reply, err error) {
	switch request.Operation {
	case cell.Create:
		return s.create(request, conn)
	case cell.List:
		return cell.Reply{Cells: s.list()}, nil
	case cell.Check:
		return reply, s.check(request)
	}
	c := s.find(request.Cell)
	switch {
	case request.Operation == cell.Remove && c == nil:
	case c == nil:
		err = fmt.Errorf("there is no cell %q", request.Cell)
	case request.Operation == cell.Remove:
		err = s.remove(c)
	case request.Operation == cell.Resize:
		err = c.resize(request.Size, request.Used)
	case request.Operation == cell.SetLimits:
		reply.Unsettled, err = c.setLimits(request.Size)
	case request.Operation == cell.SetDeadline:
		s.mutex.Lock()
		c.deadline = request.Deadline
		s.mutex.Unlock()
		c.forgetOldKills()
	case request.Operation == cell.WatchStep:
		reply.Starved, err = c.watchStep(request.Watch)
	case request.Operation == cell.CheckCell:
		c.mutex.Lock()
		err = c.checkStorage()
		c.mutex.Unlock()
	case request.Operation == cell.Inspect:
		reply.State, err = c.inspect(request.Wait)
	default:
		err = fmt.Errorf("there is no operation %q", request.Operation)
	}
	return reply, err
}

// list gives each cell's earlier deadline. A live cell has no maximum age once it has been given one.
func (s *spawner) list() (entries []cell.Entry) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	for _, c := range s.cells {
		entry := cell.Entry{Cell: c.name, Created: c.created, Deadline: c.expires}
		if !c.deadline.IsZero() && (c.live || c.deadline.Before(c.expires)) {
			entry.Deadline = c.deadline
		}
		entries = append(entries, entry)
	}
	return entries
}
