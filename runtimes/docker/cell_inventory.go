package docker

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/containerd/errdefs"
	"github.com/docker/docker/api/types/container"
	"github.com/hashicorp/yamux"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/cell"
)

// tunnelTimeout keeps one spawner from taking all of a sweep's time.
const tunnelTimeout = 20 * time.Second

var (
	errHung  = errors.New("the spawner is paused, or has been silent twice")
	errEnded = errors.New("the spawner has ended")
)

// cellResources asks all of the deployment's spawners at once, so that one which hangs holds up no other.
func (e *Engine) cellResources(ctx context.Context, spawners []container.Summary) []runtimes.Resource {
	e.closeTunnels(func(id string) bool {
		return !slices.ContainsFunc(spawners, func(found container.Summary) bool { return found.ID == id })
	})
	lists := make([][]runtimes.Resource, len(spawners))
	var asking sync.WaitGroup
	for i, found := range spawners {
		asking.Go(func() { lists[i] = e.cellsOf(ctx, found) })
	}
	asking.Wait()
	return slices.Concat(lists...)
}

// cellsOf gives the container itself in place of its cells if it does not run, or as overdue if it does not answer.
func (e *Engine) cellsOf(ctx context.Context, found container.Summary) (cells []runtimes.Resource) {
	whole := sandboxResource(found)
	whole.Deadline = time.Time{}
	if found.State != container.StateRunning && found.State != container.StatePaused {
		return []runtimes.Resource{whole}
	}
	asked := time.Now()
	reply, err := e.askSpawner(ctx, found.ID, cell.Request{Operation: cell.List})
	if err != nil {
		reply, err = e.listAfter(ctx, found.ID, err)
	}
	if errors.Is(err, errHung) {
		whole.Deadline = asked
		return []runtimes.Resource{whole}
	}
	if err != nil && !errors.Is(err, errEnded) && !errors.Is(err, context.Canceled) {
		e.config.Log.Warn("a spawner cannot be reached through Docker, so its cells are left for the next sweep", "spawner", whole.Name, "error", err)
	}
	for _, entry := range reply.Cells {
		cells = append(cells, runtimes.Resource{
			Kind: runtimes.KindSandbox, ID: found.ID + "/" + entry.Cell, Name: entry.Cell, Created: entry.Created, Deadline: entry.Deadline, InUse: true,
		})
	}
	return cells
}

// removeCell removes the whole container if the spawner answers nothing.
func (e *Engine) removeCell(ctx context.Context, spawnerID, name string) error {
	removal := cell.Request{Operation: cell.Remove, Cell: name}
	_, err := e.askSpawner(ctx, spawnerID, removal)
	if err == nil || errors.Is(err, errAnswered) || ctx.Err() != nil {
		return err
	}
	switch _, err = e.listAfter(ctx, spawnerID, err); {
	case errors.Is(err, errHung), errors.Is(err, errEnded):
		return e.removeContainer(ctx, spawnerID)
	case err == nil:
		_, err = e.askThroughTunnel(ctx, spawnerID, removal)
	}
	return err
}

// listAfter finds out what a request's failure means. One silence proves little: Docker may have held the bytes up,
// or this process may have been paused. So it asks again, through a tunnel that has just answered.
func (e *Engine) listAfter(ctx context.Context, id string, failure error) (none cell.Reply, err error) {
	switch found, err := e.client.ContainerInspect(ctx, id); {
	case errdefs.IsNotFound(err):
		return none, errEnded
	case err != nil:
		return none, e.failed("inspect a spawner", err)
	case !found.State.Running:
		return none, errEnded
	case found.State.Paused:
		return none, errHung
	}
	reply, err := e.askThroughTunnel(ctx, id, cell.Request{Operation: cell.List})
	if errors.Is(failure, errSilent) && errors.Is(err, errSilent) {
		return none, errHung
	}
	return reply, err
}

func (e *Engine) askSpawner(ctx context.Context, id string, request cell.Request) (cell.Reply, error) {
	for each := range e.running.Range {
		if own := each.(*spawner); own.id == id {
			return e.askPatiently(ctx, own.dial, request)
		}
	}
	return e.askThroughTunnel(ctx, id, request)
}

// askThroughTunnel keeps a tunnel that works for the next sweep, as Docker starts two programs to make one.
// The time that this takes is not the spawner's.
func (e *Engine) askThroughTunnel(ctx context.Context, id string, request cell.Request) (cell.Reply, error) {
	opening, cancel := context.WithTimeout(ctx, tunnelTimeout)
	defer cancel()
	session, err := e.tunnels.get(opening, id, func() (*yamux.Session, error) { return e.openTunnel(opening, id) })
	if err != nil {
		return cell.Reply{}, err
	}
	reply, err := e.askPatiently(ctx, tunnelRoute{session}.dial, request)
	if err != nil && !errors.Is(err, errAnswered) {
		e.tunnels.forgetIf(func(_ string, kept *yamux.Session) bool { return kept == session })
		_ = session.Close()
	}
	return reply, err
}

func (e *Engine) closeTunnels(match func(id string) bool) {
	for _, session := range e.tunnels.forgetIf(func(id string, _ *yamux.Session) bool { return match(id) }) {
		_ = session.Close()
	}
}
