package docker

import (
	"context"
	"net"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/client"
)

// SpawnerCalls are the system calls that a spawner may make and a cell may not.
var SpawnerCalls = spawnerCalls

// SetPatience shortens the time that a spawner has to answer. Call it before the engine is used.
func (e *Engine) SetPatience(patience time.Duration) { e.patience = patience }

// StopIdleSpawners does now what the engine would do in a minute.
func (e *Engine) StopIdleSpawners() {
	for each := range e.running.Range {
		each.(*spawner).stopIfIdle()
	}
}

func spawnerOf(cell runtimes.Sandbox) *spawner {
	if layered, isLayered := cell.(layeredSandbox); isLayered {
		return layered.cell.spawner
	}
	return cell.(*sandbox).enclosure.(*cellEnclosure).spawner
}

// GuestOf gives the client of a live sandbox that has no layers.
func GuestOf(live runtimes.Live) *client.Client { return live.(*liveSandbox).Client }

// IsTunnelled reports whether a cell's bytes pass through Docker.
func IsTunnelled(cell runtimes.Sandbox) bool {
	_, tunnelled := spawnerOf(cell).route.(tunnelRoute)
	return tunnelled
}

// FailDials makes the next connections to a cell's spawner fail.
func FailDials(cell runtimes.Sandbox, count int64) {
	s := spawnerOf(cell)
	s.mutex.Lock()
	defer s.mutex.Unlock()
	failing := &failingRoute{route: s.route}
	failing.left.Store(count)
	s.route = failing
}

type failingRoute struct {
	route
	left atomic.Int64
}

func (r *failingRoute) dial(ctx context.Context) (net.Conn, error) {
	if r.left.Add(-1) >= 0 {
		return nil, syscall.EMFILE
	}
	return r.route.dial(ctx)
}
