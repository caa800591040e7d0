package worker

import "sync"

// registry holds the tasks in hand, so that a cancel can reach them.
type registry struct {
	mutex sync.Mutex
	tasks map[*task]struct{}
}

func (r *registry) add(t *task) (remove func()) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if r.tasks == nil {
		r.tasks = map[*task]struct{}{}
	}
	r.tasks[t] = struct{}{}
	return func() {
		r.mutex.Lock()
		defer r.mutex.Unlock()
		delete(r.tasks, t)
	}
}

func (r *registry) cancel(queue, id string) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	for t := range r.tasks {
		if t.delivery.Queue == queue && t.delivery.ID == id {
			t.stop(errCancelled)
		}
	}
}

func (r *registry) claimed(queue, id string) bool {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	for t := range r.tasks {
		if t.delivery.Queue == queue && t.delivery.ID == id && t.claim.Load() != nil {
			return true
		}
	}
	return false
}

func (r *registry) count() int {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	return len(r.tasks)
}
