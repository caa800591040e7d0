package fusion

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
)

const (
	// quickRun is the longest that a case runs without holding others up.
	quickRun = time.Second
	// rememberSlow outlasts a client's pauses between its tries.
	rememberSlow = time.Minute
)

// Shares divides each queue's workers among programs. A trainer sends all the cases of a program at once, and
// a queue serves them in order, so 50 cases of an endless loop would keep all later ones past their deadlines.
// The cases beyond a program's share therefore wait here. The zero value is ready, and is safe for concurrent use.
type Shares struct {
	mutex sync.Mutex
	lines map[string]*line
}

// line holds the programs of one queue.
type line struct {
	// slots and memoryMB are what the workers had when the latest case came. With no slots, no case waits.
	slots, memoryMB int
	programs        map[uint64]*program
	// sent holds the cases whose jobs are known, by id.
	sent map[string]*turn
}

// pace is how a program's latest case ended.
type pace int

const (
	untried pace = iota
	quick
	slow
	timedOut
)

type program struct {
	waiting []*turn
	// out counts the cases that were let through and have not ended, and holding those of them that do not rest.
	out, holding, memoryMB int
	pace                   pace
	// extra widens a quick program's share while its cases wait behind other jobs.
	extra int
	// used is how long its cases have held slots.
	used time.Duration
	// forget is set while the program has no case.
	forget *time.Timer
}

// turn is one case's place in a line, until end.
type turn struct {
	shares   *Shares
	queue    string
	key      uint64
	memoryMB int
	come     chan struct{}

	id             string
	since          time.Time
	holding, ended bool
}

// demand is what a case needs, and what its queue's workers have.
type demand struct {
	queue                string
	program              uint64
	memoryMB             int
	slots, totalMemoryMB int
}

// join gives a case its place. Often its turn has then come already.
func (s *Shares) join(d demand) *turn {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.lines == nil {
		s.lines = map[string]*line{}
	}
	if s.lines[d.queue] == nil {
		s.lines[d.queue] = &line{programs: map[uint64]*program{}, sent: map[string]*turn{}}
	}
	l := s.lines[d.queue]
	l.slots, l.memoryMB = d.slots, d.totalMemoryMB
	if l.programs[d.program] == nil {
		l.programs[d.program] = &program{}
	}
	p := l.programs[d.program]
	if p.forget != nil {
		p.forget.Stop()
		p.forget = nil
	}
	t := &turn{shares: s, queue: d.queue, key: d.program, memoryMB: d.memoryMB, come: make(chan struct{})}
	p.waiting = append(p.waiting, t)
	l.advance()
	return t
}

// Rested takes the news that a job only sleeps or waits, and has given its worker's slot back.
func (s *Shares) Rested(queue, id string) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if l := s.lines[queue]; l != nil && l.sent[id] != nil {
		l.sent[id].stopHolding(l)
		l.advance()
	}
}

// load is what all of a line's programs have at one moment.
type load struct {
	contenders, holding, holdingTimedOut int
	// withCases counts the programs that have or want memory.
	withCases, memoryMB int
	// workWaits is set if a program that does not linger has a case waiting.
	workWaits bool
}

// lingers is set for a program whose cases are likely to keep their memory for long.
func (p *program) lingers() bool { return p.out > p.holding || p.pace == timedOut }

// advance lets cases through while any may go. The program that holds least goes first, and then the one that has had least.
func (l *line) advance() {
	for {
		var all load
		for _, p := range l.programs {
			all.holding, all.memoryMB = all.holding+p.holding, all.memoryMB+p.memoryMB
			if p.holding+len(p.waiting) > 0 {
				all.contenders++
			}
			if p.out+len(p.waiting) > 0 {
				all.withCases++
			}
			all.workWaits = all.workWaits || (len(p.waiting) > 0 && !p.lingers())
			if p.pace == timedOut {
				all.holdingTimedOut += p.holding
			}
		}
		var next *program
		for _, p := range l.programs {
			if len(p.waiting) > 0 && l.allows(p, all) && (next == nil || cmp.Or(p.holding-next.holding, cmp.Compare(p.used, next.used)) < 0) {
				next = p
			}
		}
		if next == nil {
			return
		}
		t := next.waiting[0]
		next.waiting = next.waiting[1:]
		next.out, next.holding, next.memoryMB = next.out+1, next.holding+1, next.memoryMB+t.memoryMB
		t.since, t.holding = time.Now(), true
		close(t.come)
	}
}

// allows keeps a quarter of the slots for the programs that come next. The other slots still
// outnumber the CPUs, so none of those is idle for it.
func (l *line) allows(p *program, all load) bool {
	kept := max(l.slots/4, 1)
	shared := max(l.slots-kept, 1)
	switch {
	case l.slots == 0:
		return true
	case !l.hasMemory(p, all):
		return false
	case p.pace == quick:
		// Its next case may be the one that never ends.
		return p.holding < shared+p.extra
	case p.pace == untried && p.out == p.holding && p.holding >= max(l.slots/2, 1):
		// Nothing is known of it yet. Half the slots are a CPU for each case, and a second endless loop still leaves room.
		return false
	case all.holding < shared:
		return true
	case p.pace == timedOut:
		// However many there are, they cannot take what is kept.
		return all.holdingTimedOut < kept
	}
	return p.holding < max(shared/all.contenders, 1)
}

// hasMemory keeps a quarter of the memory for first cases, and for programs that are known to work and to end.
func (l *line) hasMemory(p *program, all load) bool {
	needMB, sharedMB := p.waiting[0].memoryMB, l.memoryMB-l.memoryMB/4
	switch {
	case p.out == 0:
		return true
	case p.lingers():
		// Sleepers hold no slot, so they go first, and would take back all the memory that they free.
		return all.memoryMB+needMB <= sharedMB && (!all.workWaits || p.memoryMB+needMB <= sharedMB/all.withCases)
	case p.pace == untried:
		return all.memoryMB+needMB <= sharedMB
	}
	return p.pace == quick || all.memoryMB+needMB <= l.memoryMB
}

func (t *turn) hasCome() bool {
	select {
	case <-t.come:
		return true
	default:
		return false
	}
}

func (t *turn) wait(ctx context.Context) error {
	select {
	case <-t.come:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// sentAs names the case's job.
func (t *turn) sentAs(id string) {
	t.shares.mutex.Lock()
	defer t.shares.mutex.Unlock()
	t.id, t.shares.lines[t.queue].sent[id] = id, t
}

func (t *turn) stopHolding(l *line) {
	if p := l.programs[t.key]; t.holding {
		t.holding, p.holding, p.used = false, p.holding-1, p.used+time.Since(t.since)
	}
}

// end gives the place up, with the case's result if it has one. Later calls do nothing.
func (t *turn) end(result jobs.Result) {
	s := t.shares
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if t.ended {
		return
	}
	t.ended = true
	l := s.lines[t.queue]
	p := l.programs[t.key]
	if t.hasCome() {
		t.stopHolding(l)
		delete(l.sent, t.id)
		p.out, p.memoryMB = p.out-1, p.memoryMB-t.memoryMB
		p.learn(result)
	} else {
		p.waiting = slices.DeleteFunc(p.waiting, func(other *turn) bool { return other == t })
	}
	if p.out+len(p.waiting) == 0 {
		s.retire(t.queue, t.key)
	}
	l.advance()
}

// learn goes by the last step alone, as a build is made once for all the cases. A case that still runs has outlasted its caller.
func (p *program) learn(result jobs.Result) {
	quickMS, last := float64(quickRun.Milliseconds()), len(result.Steps)-1
	switch {
	case result.Status == jobs.StatusTimeout, result.Status == jobs.StatusRunning:
		p.pace, p.extra = timedOut, 0
	case last < 0:
	case result.Steps[last].WallMS-result.Steps[last].StarvedMS > quickMS:
		p.pace, p.extra = slow, 0
	case result.QueueMS > quickMS:
		// In a long queue, a few cases at a time would each wait for all of it.
		p.pace, p.extra = quick, p.extra+2
	default:
		p.pace = quick
	}
}

// retire forgets a program that has no case left: a slow one only after a while, as its client may try again.
func (s *Shares) retire(queue string, key uint64) {
	l := s.lines[queue]
	p := l.programs[key]
	remove := func() {
		if delete(l.programs, key); len(l.programs) == 0 {
			delete(s.lines, queue)
		}
	}
	if p.pace < slow {
		remove()
		return
	}
	var timer *time.Timer
	timer = time.AfterFunc(rememberSlow, func() {
		s.mutex.Lock()
		defer s.mutex.Unlock()
		if p.forget == timer {
			remove()
		}
	})
	p.forget = timer
}
