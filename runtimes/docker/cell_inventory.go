package docker

import (
	"context"
	"errors"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/docker/docker/api/types/container"
	"github.com/hashicorp/yamux"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/cell"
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
	if errors.Is(err, context.DeadlineExceeded) {
		// Docker may have stalled, or this process may have been frozen. So it is asked once more, when Docker answers.
		if _, away := e.client.ContainerInspect(ctx, found.ID); away != nil {
			return nil
		}
		again, cancel := context.WithTimeout(ctx, answerTimeout/3)
		defer cancel()
		reply, err = e.askSpawner(again, found.ID, cell.Request{Operation: cell.List})
	}
	if err != nil {
		// One that is just ending does not answer either. Nor does any while Docker is away.
		if state, inspectErr := e.client.ContainerInspect(ctx, found.ID); inspectErr != nil || !state.State.Running || !silent(found, err) {
			return nil
		}
		whole.Deadline = asked
		return []runtimes.Resource{whole}
	}
	for _, entry := range reply.Cells {
		cells = append(cells, runtimes.Resource{
			Kind: runtimes.KindSandbox, ID: found.ID + "/" + entry.Cell, Name: entry.Cell, Created: entry.Created, Deadline: entry.Deadline, InUse: true,
		})
	}
	return cells
}

// silent tells a spawner that has had its time to answer from a tunnel that broke.
func silent(found container.Summary, failure error) bool {
	return errors.Is(failure, context.DeadlineExceeded) || found.State == container.StatePaused
}

// removeCell removes the whole container if the spawner does not answer.
func (e *Engine) removeCell(ctx context.Context, spawnerID, name string) error {
	_, err := e.askSpawner(ctx, spawnerID, cell.Request{Operation: cell.Remove, Cell: name})
	if err == nil || errors.Is(err, errAnswered) || ctx.Err() != nil {
		return err
	}
	return e.removeContainer(ctx, spawnerID)
}

// askSpawner keeps a tunnel to another worker's spawner for the next sweep, as Docker starts two programs to make one.
func (e *Engine) askSpawner(ctx context.Context, id string, request cell.Request) (reply cell.Reply, err error) {
	patience := answerTimeout
	if request.Operation == cell.Remove {
		patience *= 2 // It waits for the cell's processes.
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for each := range e.running.Range {
		if own := each.(*spawner); own.id == id {
			return ask(ctx, own.dial, request)
		}
	}
	// A tunnel that was kept may have broken since.
	for range 2 {
		reply, err = ask(ctx, func(ctx context.Context) (net.Conn, error) {
			session, err := e.tunnels.get(ctx, id, func() (*yamux.Session, error) { return e.openTunnel(ctx, id) })
			if err != nil {
				return nil, err
			}
			return tunnelRoute{session}.dial(ctx)
		}, request)
		if err == nil || errors.Is(err, errAnswered) {
			break
		}
		e.closeTunnels(func(other string) bool { return other == id })
	}
	return reply, err
}

func (e *Engine) closeTunnels(match func(id string) bool) {
	for _, session := range e.tunnels.forgetIf(func(id string, _ *yamux.Session) bool { return match(id) }) {
		_ = session.Close()
	}
}
