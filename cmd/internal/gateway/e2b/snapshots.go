package e2b

import (
	"context"
	"errors"
	"maps"
	"net/http"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
)

const maxForks = 100

type snapshotInfo struct {
	SnapshotID string   `json:"snapshotID"`
	Names      []string `json:"names"`
}

func describeSnapshot(snapshot jobs.Snapshot) snapshotInfo {
	return snapshotInfo{snapshot.ID, []string{snapshot.ID}}
}

// snapshotID drops the tag that E2B gives every name.
func snapshotID(name string) string { return strings.TrimSuffix(name, ":"+defaultTag) }

func (a *API) snapshot(c call) error {
	var request struct {
		Name string `json:"name"`
	}
	if err := c.decode(&request); err != nil {
		return err
	}
	state, err := a.findRunning(c)
	if err != nil {
		return err
	}
	name := snapshotID(request.Name)
	if name != "" {
		if jobs.CheckID(name) != nil {
			return invalid("a snapshot's name must be 1 to 128 of A-Z a-z 0-9 _ -, with no tag")
		}
		// Sandpit would answer with the earlier snapshot, where E2B's callers expect a new one.
		if _, err := a.Store.Snapshot(c.Context(), c.queue, name); err == nil {
			return refuse(http.StatusConflict, "a snapshot named %s exists; delete it first", name)
		} else if !errors.Is(err, store.ErrNotFound) {
			return err
		}
	}
	snapshot, err := a.Sandboxes.Snapshot(c.Context(), c.queue, state.ID, name)
	if err != nil {
		return err
	}
	return c.Reply(http.StatusCreated, describeSnapshot(snapshot))
}

func (a *API) listSnapshots(c call) error {
	p, err := readPage(c.Query)
	if err != nil {
		return err
	}
	all, err := a.Store.Snapshots(c.Context(), c.queue, c.Query.Get("sandboxID"), store.MaxSnapshots)
	if err != nil {
		return err
	}
	var last jobs.Snapshot
	found, name := []snapshotInfo{}, snapshotID(c.Query.Get("name"))
	for _, snapshot := range all {
		if name != "" && snapshot.ID != name || !p.before.IsZero() && !snapshot.CreatedAt.Before(p.before) {
			continue
		}
		if len(found) == p.limit {
			c.offerNextPage(last.CreatedAt, last.ID)
			break
		}
		found, last = append(found, describeSnapshot(snapshot)), snapshot
	}
	return c.Reply(http.StatusOK, found)
}

type forkResult struct {
	Sandbox *connection `json:"sandbox,omitempty"`
	Error   *apiError   `json:"error,omitempty"`
}

// fork goes by way of a snapshot, which the copies no longer need once they exist.
func (a *API) fork(c call) error {
	request := struct {
		Count   int      `json:"count"`
		Timeout *float64 `json:"timeout"`
	}{Count: 1}
	if err := c.decode(&request); err != nil {
		return err
	}
	if request.Count < 1 || request.Count > maxForks {
		return invalid("count must be from 1 to %d", maxForks)
	}
	lifeS, err := life(request.Timeout, shortLifeS)
	if err != nil {
		return err
	}
	state, err := a.findRunning(c)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(c.Context(), a.patience())
	defer cancel()
	snapshot, err := a.Sandboxes.Snapshot(ctx, c.queue, state.ID, "")
	if err != nil {
		return err
	}
	results := make([]forkResult, request.Count)
	var group errgroup.Group
	group.SetLimit(8)
	for i := range results {
		group.Go(func() error {
			sandbox := jobs.Sandbox{Queue: c.queue, From: snapshot.ID, TTLS: lifeS, OnTTL: state.OnTTL, Labels: map[string]string{}}
			maps.Copy(sandbox.Labels, state.Labels)
			if started, err := a.start(ctx, sandbox, templateSettings{}); err != nil {
				results[i].Error = a.explain(ctx, err)
			} else {
				results[i].Sandbox = &started
			}
			return nil
		})
	}
	_ = group.Wait() // Each failure is in its result.
	tidying, stop := afterwards(ctx)
	defer stop()
	_ = a.Sandboxes.RemoveSnapshot(tidying, c.queue, snapshot.ID) // Otherwise it expires.
	return c.Reply(http.StatusCreated, results)
}
