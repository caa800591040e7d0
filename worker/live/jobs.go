package live

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/worker/internal/runner"
	"github.com/sandpit-run/sandpit/worker/live/kernels"
	"github.com/sandpit-run/sandpit/worker/plan"
)

// Of a sandbox's jobs, maxUnordered that need wait for no other run at once, and maxRunning in all. The rest wait in the queue's stream.
const maxUnordered, maxRunning = 32, 64

// lines are the jobs that wait and run in one sandbox. Only their sequences are held, so any number can wait.
type lines struct {
	// closed is set while no job may begin.
	closed bool
	lanes  map[string]*lane
	// known has an entry for each job in line, which is true once it has been offered again, as a copy may then wait behind it.
	known   map[uint64]bool
	running int
	// early is the first that came while the sandbox was starting. It looks for all from there on once it runs.
	early uint64
	// ctx is that of the jobs that run, and idle is closed once none does.
	ctx  context.Context
	stop context.CancelCauseFunc
	idle chan struct{}
}

type lane struct {
	waiting []uint64
	running int
}

func (l *lane) add(seq uint64) {
	at, _ := slices.BinarySearch(l.waiting, seq)
	l.waiting = slices.Insert(l.waiting, at, seq)
}

// first is the lowest sequence that waits, or 0.
func (l *lines) first() (seq uint64) {
	for _, lane := range l.lanes {
		if len(lane.waiting) > 0 && (seq == 0 || lane.waiting[0] < seq) {
			seq = lane.waiting[0]
		}
	}
	return seq
}

// Plan plans a job in the sandbox.
func (s *Sandbox) Plan(job jobs.Job) (plan.Command, error) {
	command, err := plan.MakeCommand(job, s.request, s.holder.config.Offer(), s.box.Environment())
	if err == nil && job.Context != "" && !kernels.Supports(command.Language) {
		err = &jobs.InvalidError{Field: "context", Problem: command.Language + " has none; bash, python, node, typescript, r and java do"}
	}
	return command, err
}

// Run runs a planned job.
func (s *Sandbox) Run(ctx context.Context, command plan.Command, request runner.Request, result *jobs.Result) (*runner.Run, error) {
	return s.box.Run(ctx, command, request, result)
}

// offer puts a stored job in line, unless it is there. For a sandbox that is paused, it asks for a resume.
func (s *Sandbox) offer(ctx context.Context, message broker.Message, job jobs.Job) {
	var passOn bool
	s.locked(func() {
		l := &s.lines
		if s.box == nil {
			l.early = min(cmp.Or(l.early, message.Seq), message.Seq)
			return
		}
		passOn = s.paused || s.life.Err() != nil
		if _, known := l.known[message.Seq]; known {
			l.known[message.Seq] = true
			return
		}
		if l.known == nil {
			l.known, l.lanes = map[uint64]bool{}, map[string]*lane{}
		}
		name := s.holder.config.Offer().Lane(job, s.request)
		if l.lanes[name] == nil {
			l.lanes[name] = &lane{}
		}
		l.known[message.Seq] = false
		l.lanes[name].add(message.Seq)
	})
	if passOn {
		s.passOnJobs(ctx)
	}
	s.dispatch(&message)
}

// dispatch begins the jobs whose turn it is. It need not fetch the one that is at hand.
func (s *Sandbox) dispatch(atHand *broker.Message) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	l := &s.lines
	if l.closed || !s.servingLocked() {
		return
	}
	for name, lane := range l.lanes {
		for len(lane.waiting) > 0 && l.running < maxRunning && (lane.running == 0 || name == "" && lane.running < maxUnordered) {
			if l.running == 0 {
				l.ctx, l.stop = context.WithCancelCause(s.life)
				l.idle = make(chan struct{})
			}
			seq := lane.waiting[0]
			lane.waiting, lane.running, l.running = lane.waiting[1:], lane.running+1, l.running+1
			go s.runJob(l.ctx, name, seq, atHand)
		}
	}
}

func (s *Sandbox) runJob(ctx context.Context, name string, seq uint64, message *broker.Message) {
	var err error
	if message == nil || message.Seq != seq {
		message = &broker.Message{}
		*message, err = s.holder.config.Broker.QueuedAt(ctx, s.claim.Queue, seq)
	}
	// One that is gone was cancelled, or has expired.
	again := err != nil && !errors.Is(err, broker.ErrNotFound) || err == nil && s.holder.worker.RunJob(ctx, s, *message)
	if again {
		select {
		case <-ctx.Done():
		case <-time.After(time.Second / 2):
		}
	}
	s.locked(func() {
		l, lane := &s.lines, s.lines.lanes[name]
		if l.known[seq] && !again && err == nil {
			go s.holder.remind(s, message.ID)
		}
		if lane.running--; again {
			lane.add(seq)
		} else if delete(l.known, seq); len(lane.waiting)+lane.running == 0 {
			delete(l.lanes, name)
		}
		if l.running, s.active = l.running-1, time.Now(); l.running == 0 {
			l.stop(nil)
			close(l.idle)
		}
	})
	s.dispatch(nil)
}

// finishJobs lets no more jobs begin, and reports whether those that run have ended in time.
func (s *Sandbox) finishJobs(patience time.Duration) bool {
	ctx, cancel := context.WithTimeout(s.life, patience)
	defer cancel()
	return s.awaitJobs(ctx)
}

func (s *Sandbox) awaitJobs(ctx context.Context) bool {
	var idle chan struct{}
	s.locked(func() {
		if s.lines.closed = true; s.lines.running > 0 {
			idle = s.lines.idle
		}
	})
	if idle == nil {
		return true
	}
	select {
	case <-idle:
		return true
	case <-ctx.Done():
		return false
	}
}

func (s *Sandbox) stopJobs(cause *Stopped) {
	s.locked(func() {
		if s.lines.closed = true; s.lines.running > 0 {
			s.lines.stop(cause)
		}
	})
}

// passOnJobs deals with the jobs that wait for a sandbox which no longer runs here: they resume it, or are rejected.
// Whatever is missed here comes up again when it is pulled.
func (s *Sandbox) passOnJobs(ctx context.Context) {
	var waiting []uint64
	s.locked(func() {
		for _, lane := range s.lines.lanes {
			waiting, lane.waiting = append(waiting, lane.waiting...), nil
		}
		maps.DeleteFunc(s.lines.lanes, func(_ string, lane *lane) bool { return lane.running == 0 })
		for _, seq := range waiting {
			delete(s.lines.known, seq)
		}
	})
	slices.Sort(waiting)
	config := s.holder.config
	for _, seq := range waiting {
		message, err := config.Broker.QueuedAt(ctx, s.claim.Queue, seq)
		if errors.Is(err, broker.ErrNotFound) {
			continue
		}
		// The next holder looks from the first that is not settled on.
		if err == nil {
			if settled, _ := config.Control.RouteStored(ctx, message); settled {
				continue
			}
		}
		return
	}
}
