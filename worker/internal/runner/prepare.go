package runner

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
)

// preparedFor is how long a host is trusted to have a layer. It may drop one, and a sandbox's start has no time to unpack a large one.
const preparedFor = time.Minute

// preparations are the layers that a worker has had its host unpack. The zero value has none.
type preparations struct {
	mutex sync.Mutex
	// done has the time when the host last had each layer, which spares a job the question.
	done map[string]time.Time
	// stops has an entry for each preparation that runs in the background.
	stops   map[*runtimes.Spec]context.CancelFunc
	running sync.WaitGroup
}

// lacking reports whether any of the layers may not be on the host.
func (p *preparations) lacking(layers []runtimes.Layer) bool {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	return slices.ContainsFunc(layers, func(one runtimes.Layer) bool { return time.Since(p.done[one.Key]) > preparedFor })
}

func (p *preparations) note(layers []runtimes.Layer) {
	const mostNoted = 1 << 14
	p.mutex.Lock()
	defer p.mutex.Unlock()
	if p.done == nil || len(p.done) > mostNoted {
		p.done = map[string]time.Time{}
	}
	for _, one := range layers {
		p.done[one.Key] = time.Now()
	}
}

func (r *Runner) prepare(ctx context.Context, runtime string, spec runtimes.Spec) error {
	all := slices.Concat(spec.Storage.Root, spec.Storage.Workspace)
	for _, offered := range r.Runtimes {
		if layering, ok := offered.(runtimes.Layering); ok && offered.Name() == runtime && r.prepared.lacking(all) {
			if err := layering.Prepare(ctx, spec); err != nil {
				return err
			}
			r.prepared.note(all)
		}
	}
	return nil
}

// prepareLater saves a job's child the wait, without delaying the job's result. It does nothing while many others are under way.
func (r *Runner) prepareLater(runtime string, spec runtimes.Spec, timeout time.Duration) {
	p := &r.prepared
	p.mutex.Lock()
	defer p.mutex.Unlock()
	if len(p.stops) >= r.Slots {
		return
	}
	if p.stops == nil {
		p.stops = map[*runtimes.Spec]context.CancelFunc{}
	}
	ctx, stop := context.WithTimeout(context.Background(), timeout)
	p.stops[&spec] = stop
	p.running.Go(func() {
		defer stop()
		_ = r.prepare(ctx, runtime, spec) // The child meets the same failure, and reports it.
		p.mutex.Lock()
		defer p.mutex.Unlock()
		delete(p.stops, &spec)
	})
}

// Close ends the work in the background. No job may be running.
func (r *Runner) Close() {
	r.prepared.mutex.Lock()
	for _, stop := range r.prepared.stops {
		stop()
	}
	r.prepared.mutex.Unlock()
	r.prepared.running.Wait()
}
