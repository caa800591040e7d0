package gateway

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/intake"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/upload"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

// Receipt says how an accepted job stands.
type Receipt struct {
	ID     string      `json:"id"`
	Queue  string      `json:"queue"`
	Status jobs.Status `json:"status"`
}

// lookupTimeout bounds a request's look at NATS and Postgres, so that an outage gives an answer and not a hang.
const lookupTimeout = 15 * time.Second

var (
	errWaitOver     = errors.New("wait_s has passed")
	traceParentForm = regexp.MustCompile(`^[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}$`)
)

// waiting reads wait and wait_s. The context is nil for a caller who does not wait.
func (c *call) waiting() (context.Context, context.CancelFunc, error) {
	wait := c.query.Has("wait") || c.query.Has("wait_s")
	if text := c.query.Get("wait"); text != "" {
		var err error
		if wait, err = strconv.ParseBool(text); err != nil {
			return nil, nil, refuse(http.StatusBadRequest, "wait", "must be true or false, not %.32q; wait_s takes seconds", text)
		}
	}
	if !wait {
		return nil, func() {}, nil
	}
	if !c.query.Has("wait_s") {
		return c.request.Context(), func() {}, nil
	}
	const day = 24 * 60 * 60
	seconds, err := strconv.ParseFloat(c.query.Get("wait_s"), 64)
	if inRange := seconds >= 0 && seconds <= day; err != nil || !inRange {
		return nil, nil, refuse(http.StatusBadRequest, "wait_s", "must be a number from 0 to %d, not %.32q", day, c.query.Get("wait_s"))
	}
	ctx, cancel := context.WithTimeoutCause(c.request.Context(), time.Duration(seconds*float64(time.Second)), errWaitOver)
	return ctx, cancel, nil
}

func (c *call) traceParent() string {
	return traceParentForm.FindString(c.request.Header.Get("Traceparent"))
}

// address reads the queue and id of a route with an {id}.
func (c *call) address() (queue, id string, err error) {
	queue, err = c.caller.Queue(c.query.Get("queue"))
	id = c.request.PathValue("id")
	return queue, id, cmp.Or(err, jobs.CheckID(id))
}

func (g *Gateway) replyResult(c *call, result jobs.Result) error {
	if err := c.answer.reserve(c.request.Context(), weigh(result)); err != nil {
		return err
	}
	// Where an artifact is stored is no business of a caller's, who fetches it by path.
	for i := range result.Artifacts {
		result.Artifacts[i].Object = ""
	}
	return c.replyLarge(result)
}

func (g *Gateway) receive(c *call, limit int64) (upload.Body, error) {
	if encoding := c.request.Header.Get("Content-Encoding"); encoding != "" && !strings.EqualFold(encoding, "identity") {
		return upload.Body{}, refuse(http.StatusUnsupportedMediaType, "Content-Encoding", "%.32q is not supported; send plain JSON", encoding)
	}
	return g.dock.Receive(c.request.Context(), c.caller.ID, c.body, c.request.ContentLength, limit)
}

// enqueue submits the job that decode finds in the body. Nothing of the body outlives it, so a waiting caller costs little.
func (g *Gateway) enqueue(c *call, listen bool, decode func(io.Reader) (jobs.Job, error)) (*intake.Ticket, error) {
	body, err := g.receive(c, jobs.MaxJSONBytes)
	if err != nil {
		return nil, err
	}
	defer body.Close()
	job, err := decode(body.Content)
	if err != nil {
		return nil, err
	}
	inQuery := c.query.Get("queue")
	if job.Queue != "" && inQuery != "" && job.Queue != inQuery {
		return nil, refuse(http.StatusBadRequest, "queue", "is %q in the job, but %.80q in the URL", job.Queue, inQuery)
	}
	if job.Queue, err = c.caller.Queue(cmp.Or(job.Queue, inQuery)); err != nil {
		return nil, err
	}
	job.Reuse = cmp.Or(job.Reuse, c.caller.ReuseKey())
	return g.desk.Submit(c.request.Context(), job, c.traceParent(), listen)
}

func (g *Gateway) submit(c *call) error {
	wait, done, err := c.waiting()
	if err != nil {
		return err
	}
	defer done()
	ticket, err := g.enqueue(c, wait != nil, broker.DecodeJob)
	if err != nil {
		return err
	}
	defer ticket.Close()
	// Even an error from here on tells the caller where the job is.
	c.Header().Set("Location", locationOf(ticket))
	if wait == nil {
		return c.reply(http.StatusAccepted, Receipt{ID: ticket.ID, Queue: ticket.Queue, Status: ticket.Status})
	}
	result, err := ticket.Result(wait, c.answer.load)
	if result, err = g.orState(c, wait, ticket.Queue, ticket.ID, result, err); errors.Is(err, upload.ErrBusy) {
		return c.reply(http.StatusAccepted, Receipt{ID: ticket.ID, Queue: ticket.Queue, Status: ticket.Status})
	} else if err != nil {
		return err
	}
	return g.replyResultOrReceipt(c, result)
}

func locationOf(ticket *intake.Ticket) string {
	return "/v1/jobs/" + ticket.ID + "?queue=" + ticket.Queue
}

// replyResultOrReceipt gives a receipt too when there is no room for the result: a refusal would have the job sent again.
func (g *Gateway) replyResultOrReceipt(c *call, result jobs.Result) error {
	if result.Status.Finished() {
		if err := g.replyResult(c, result); !errors.Is(err, upload.ErrBusy) {
			return err
		}
	}
	return c.reply(http.StatusAccepted, Receipt{ID: result.ID, Queue: result.Queue, Status: result.Status})
}

// orState turns a wait that ran out into the job's state.
func (g *Gateway) orState(c *call, wait context.Context, queue, id string, result jobs.Result, err error) (jobs.Result, error) {
	if err != nil && errors.Is(context.Cause(wait), errWaitOver) {
		return g.lookUp(c, queue, id)
	}
	return result, err
}

func (g *Gateway) lookUp(c *call, queue, id string) (jobs.Result, error) {
	return c.answer.load(c.request.Context(), queue, id)
}

// find gives the state or result of the job in the URL.
func (g *Gateway) find(c *call) (jobs.Result, error) {
	queue, id, err := c.address()
	if err != nil {
		return jobs.Result{}, err
	}
	return g.lookUp(c, queue, id)
}

// await finds the job in the URL and, if it is unfinished, calls first and then waits as the caller asked.
func (g *Gateway) await(c *call, first func(queue, id string) error) (jobs.Result, error) {
	wait, done, err := c.waiting()
	if err != nil {
		return jobs.Result{}, err
	}
	defer done()
	state, err := g.find(c)
	if err != nil || state.Status.Finished() {
		return state, err
	}
	if err := first(state.Queue, state.ID); err != nil || wait == nil {
		return state, err
	}
	result, err := g.config.Broker.Wait(wait, state.Queue, state.ID, c.answer.load)
	return g.orState(c, wait, state.Queue, state.ID, result, err)
}

func (g *Gateway) get(c *call) error {
	result, err := g.await(c, func(string, string) error { return nil })
	if err != nil {
		return err
	}
	return g.replyResult(c, result)
}

func (g *Gateway) cancel(c *call) error {
	result, err := g.await(c, func(queue, id string) error { return g.config.Broker.Cancel(c.request.Context(), queue, id) })
	if err != nil {
		return err
	}
	return g.replyResultOrReceipt(c, result)
}

func (g *Gateway) release(c *call) error {
	queue, id, err := c.address()
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(c.request.Context(), lookupTimeout)
	defer cancel()
	if err := g.config.Store.ExpireWorkspace(ctx, queue, id, time.Now()); err != nil {
		return err
	}
	result, err := g.lookUp(c, queue, id)
	if err != nil {
		return err
	}
	if !result.Status.Finished() {
		return refuse(http.StatusConflict, "", "the job is %s, and has kept no workspace yet", result.Status)
	}
	return g.replyResult(c, result)
}
