package main

import (
	"context"
	"crypto/rand"
	"slices"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/worker/janitor"
)

// openScratch makes up a deployment for one call, so that all that is left at its end is its to remove.
func (s backendSettings) openScratch(command string, console *console) (*backends, error) {
	return s.open(command+"-"+strings.ToLower(rand.Text()[:12]), console)
}

// ownInventory leaves out images, which deployments share.
type ownInventory struct{ runtimes.Inventory }

func (i ownInventory) Resources(ctx context.Context) ([]runtimes.Resource, error) {
	all, err := i.Inventory.Resources(ctx)
	return slices.DeleteFunc(all, func(r runtimes.Resource) bool { return r.Kind == runtimes.KindImage }), err
}

func removeLeftovers(ctx context.Context, console *console, backends *backends) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Minute)
	defer cancel()
	sweeper := janitor.New(janitor.Config{Inventories: []runtimes.Inventory{ownInventory{backends.engine}}, Grace: time.Nanosecond})
	if _, err := sweeper.Sweep(ctx); err != nil {
		console.note("%v; to clean up, run: sandpit janitor --deployment %s", err, backends.deployment)
	}
}
