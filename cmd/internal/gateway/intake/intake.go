// Package intake submits jobs for HTTP callers, who need an answer at once. It refuses a job that no worker
// would take or its queue cannot afford, and tells a repeated job from a different one with the same id.
package intake

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"path"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/web"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/quotas"
)

// submitTimeout leaves time to store the largest job.
const submitTimeout = 2 * time.Minute

// Ledger is what submitting needs of the ledger.
type Ledger interface {
	Conflicts(ctx context.Context, message broker.Message) (bool, error)
}

// Broker is what submitting needs of NATS.
type Broker interface {
	Check() error
	Publish(ctx context.Context, message broker.Message) (seq uint64, err error)
	Start(ctx context.Context, message broker.Message) (*broker.Pending, error)
	Queued(ctx context.Context, queue, id string) (broker.Message, error)
	Wait(ctx context.Context, queue, id string, lookup broker.Lookup) (jobs.Result, error)
}

// Store is what submitting needs of Postgres.
type Store interface {
	Summary(ctx context.Context, queue, id string) (store.Record, error)
}

// Submitter is safe for concurrent use.
type Submitter struct {
	Ledger  Ledger
	Broker  Broker
	Store   Store
	Offers  *Offers
	Budgets *quotas.Budgets
}

// Submitted is an accepted job. It holds none of the job's content, so a waiting caller costs little. Close it when done.
type Submitted struct {
	Queue, ID string
	// Status is "queued", or the job's present status if it had been submitted before.
	Status jobs.Status

	broker  Broker
	pending *broker.Pending
}

// Submit queues the job that decode finds in the request's body, unless that very job is known already.
// With subscribe, it subscribes to the result before it publishes the job, so that waiting needs no lookup.
func (s Submitter) Submit(c *web.Call, subscribe bool, decode func(io.Reader) (jobs.Job, error)) (*Submitted, error) {
	body, err := c.ReadBody(jobs.MaxJSONBytes)
	if err != nil {
		return nil, err
	}
	defer body.Close()
	job, err := decode(body.SectionReader)
	if err != nil {
		return nil, err
	}
	return s.Send(c, job, subscribe)
}

// Send is Submit for a job that has been decoded.
func (s Submitter) Send(c *web.Call, job jobs.Job, subscribe bool) (_ *Submitted, err error) {
	inQuery := c.Query.Get("queue")
	if job.Queue != "" && inQuery != "" && job.Queue != inQuery {
		return nil, web.Refuse(http.StatusBadRequest, "queue", "is %q in the job, but %.80q in the URL", job.Queue, inQuery)
	}
	if job.Queue, err = c.Caller.Queue(cmp.Or(job.Queue, inQuery)); err != nil {
		return nil, err
	}
	if job.Sandbox == "" {
		job.Reuse = cmp.Or(job.Reuse, c.Caller.ReuseKey())
	}

	// Once begun, a submission does not stop for a caller who leaves.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(c.Context()), submitTimeout)
	defer cancel()
	submitted, err := s.publish(ctx, job, c.TraceParent(), subscribe)
	// A stream that is electing a leader looks like none at all, and the caller must be told to try again.
	if errors.Is(err, broker.ErrUnknownQueue) && s.Offers.hasWorkers(ctx, job.Queue) {
		return nil, fmt.Errorf("the queue %q has workers, but its stream does not answer", job.Queue)
	}
	if err == nil {
		// With this header, even a later error tells the caller where the job is.
		c.Header().Set("Location", "/v1/jobs/"+submitted.ID+"?queue="+submitted.Queue)
	}
	return submitted, err
}

func (s Submitter) publish(ctx context.Context, job jobs.Job, traceParent string, subscribe bool) (*Submitted, error) {
	message, err := broker.NewMessage(job)
	if err != nil {
		return nil, err
	}
	// The client would otherwise buffer the job, and send it after the caller was told that it failed.
	if err := s.Broker.Check(); err != nil {
		return nil, err
	}
	message.TraceParent = traceParent
	submitted := &Submitted{Queue: message.Queue, ID: message.ID, Status: jobs.StatusQueued, broker: s.Broker}
	if job.ID != "" {
		if known, err := s.findEarlier(ctx, message, submitted); known || err != nil {
			return submitted, err
		}
	}
	if err := s.Offers.Check(ctx, job); err != nil {
		return nil, err
	}
	if err := cmp.Or(s.Budgets.CheckOpen(message.Queue), s.Budgets.CheckJob(ctx, job)); err != nil {
		return nil, err
	}
	if message.Large != nil {
		if err := s.Budgets.CheckStorage(ctx, message.Queue); err != nil {
			return nil, err
		}
	}
	if subscribe {
		submitted.pending, err = s.Broker.Start(ctx, message)
		return submitted, err
	}
	if message.Seq, err = s.Broker.Publish(ctx, message); err != nil || job.ID == "" {
		return submitted, err
	}
	// Two jobs that race for an id both get this far, and the loser must not be told that it was accepted.
	_, err = s.findEarlier(ctx, message, submitted)
	return submitted, err
}

// findEarlier reports whether an earlier message has this one's id. It returns an error if that is a different job.
func (s Submitter) findEarlier(ctx context.Context, message broker.Message, submitted *Submitted) (known bool, err error) {
	// The queue is checked first, as a job leaves it only after it has a row.
	first, err := s.Broker.Queued(ctx, message.Queue, message.ID)
	if err != nil && !errors.Is(err, broker.ErrNotFound) {
		return false, err
	}
	known = err == nil && first.Seq != message.Seq
	record, err := s.Store.Summary(ctx, message.Queue, message.ID)
	if err == nil {
		known, submitted.Status = message.Seq == 0 || record.Seq != message.Seq, record.Result.Status
	} else if !errors.Is(err, store.ErrNotFound) {
		return false, err
	}
	if !known {
		submitted.Status = jobs.StatusQueued
		return false, nil
	}
	conflict, err := s.Ledger.Conflicts(ctx, message)
	if conflict {
		return true, submitted.conflict()
	}
	return true, err
}

func (s *Submitted) conflict() error {
	return web.Refuse(http.StatusConflict, "id", "%q: the id belongs to another job, whose result stands", s.ID)
}

// Result waits for the job's result. A job that was known already may have one, which lookup finds.
// A large result always comes through lookup, which can first wait for memory.
func (s *Submitted) Result(ctx context.Context, lookup broker.Lookup) (jobs.Result, error) {
	if s.pending == nil {
		return s.broker.Wait(ctx, s.Queue, s.ID, lookup)
	}
	s.pending.LoadLargeWith(lookup)
	result, err := s.pending.Result(ctx)
	if err == nil && result.Reason == jobs.ReasonIDConflict {
		return jobs.Result{}, s.conflict()
	}
	return result, err
}

// Close ends the subscription. The job runs on.
func (s *Submitted) Close() {
	if s.pending != nil {
		s.pending.Close()
	}
}

// Relative cleans a path, and makes it relative to the workspace if it lies below that.
func Relative(name string) string {
	name = path.Clean(name)
	if name == runtimes.WorkspaceDir {
		return "."
	}
	return strings.TrimPrefix(name, runtimes.WorkspaceDir+"/")
}

var globEscaper = strings.NewReplacer(`\`, `\\`, `*`, `\*`, `?`, `\?`, `[`, `\[`, `]`, `\]`, `{`, `\{`, `}`, `\}`)

// ExactGlob is the artifact glob that matches this path and no other. A folder stands for the files below it.
func ExactGlob(name string) string { return globEscaper.Replace(name) }
