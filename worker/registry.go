package worker

import "sync"

// registry holds the attempts that are under way, so that a cancel can reach them.
type registry struct {
	mutex    sync.Mutex
	attempts map[*attempt]struct{}
}

func newRegistry() *registry { return &registry{attempts: map[*attempt]struct{}{}} }

func (r *registry) add(a *attempt) (remove func()) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	r.attempts[a] = struct{}{}
	return func() {
		r.mutex.Lock()
		defer r.mutex.Unlock()
		delete(r.attempts, a)
	}
}

func (r *registry) each(queue, id string, visit func(*attempt)) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	for a := range r.attempts {
		if a.delivery.Queue == queue && a.delivery.ID == id {
			visit(a)
		}
	}
}

func (r *registry) cancel(queue, id string) {
	r.each(queue, id, func(a *attempt) { a.stop(errCancelled) })
}

func (r *registry) cancelQueue(queue string) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	for a := range r.attempts {
		if a.delivery.Queue == queue {
			a.stop(errCancelled)
		}
	}
}

func (r *registry) claimed(queue, id string) (claimed bool) {
	r.each(queue, id, func(a *attempt) { claimed = claimed || a.claim.Load() != nil })
	return claimed
}

func (r *registry) count() int {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	return len(r.attempts)
}
