// Package api is Sandpit's own HTTP API for jobs, templates and live sandboxes, under /v1, and the OpenAPI description of all the gateway's routes.
package api

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/intake"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/memory"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/results"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/search"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/web"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/ledger"
	"github.com/sandpit-run/sandpit/worker/templates"
)

// Broker is what the API needs of NATS.
type Broker interface {
	templates.Uploader
	DeleteObject(ctx context.Context, queue, name string) error
	Wait(ctx context.Context, queue, id string, lookup broker.Lookup) (jobs.Result, error)
	Follow(ctx context.Context, queue, id string, after uint64, lookup broker.Lookup, each func(jobs.Frame) error) error
	Cancel(ctx context.Context, queue, id string) error
	OpenArtifact(ctx context.Context, result jobs.Result, path string) (content io.ReadCloser, size int64, err error)
}

// Store is what the API needs of Postgres.
type Store interface {
	search.Store
	TemplateStore
	ExpireWorkspace(ctx context.Context, queue, id string, at time.Time) error
}

// API serves the routes under /v1.
type API struct {
	Submitter intake.Submitter
	Ledger    Ledger
	Broker    Broker
	Store     Store
	// Uploads bounds the contexts of templates that are on their way at once.
	Uploads *memory.Budget
}

// Receipt says how an accepted job stands.
type Receipt struct {
	ID     string      `json:"id"`
	Queue  string      `json:"queue"`
	Status jobs.Status `json:"status"`
}

// Page is a part of history.
type Page struct {
	Jobs       []store.Entry `json:"jobs"`
	NextCursor *string       `json:"next_cursor" doc:"Pass it as cursor, with the same filters, for the next page. Null on the last."`
}

// Languages is what the live workers of a queue offer.
type Languages struct {
	Languages []intake.Language `json:"languages"`
}

var (
	queueOnly      = []web.Parameter{web.QueueParameter}
	waitParameters = []web.Parameter{
		web.QueueParameter,
		{Name: "wait", Type: false, Doc: "Answer once the job has ended, with its result."},
		{Name: "wait_s", Type: 0.0, Doc: "Wait, but for no more than this many seconds."},
	}
	outputParameters = []web.Parameter{
		web.QueueParameter,
		{Name: "after", Type: uint64(0), Doc: "Resume after this event id. The header Last-Event-ID overrides it."},
	}
	historyParameters = []web.Parameter{
		{Name: "queue", Type: []string{}, Doc: "Defaults to all that the token reaches."},
		{Name: "status", Type: []string{}, Doc: "Any of these."},
		{Name: "id", Type: "", Doc: "Only jobs with this id."},
		{Name: "sandbox", Type: "", Doc: "Only the commands of the live sandbox with this id."},
		{Name: "token", Type: "", Doc: "Only jobs that were sent with a token of this name."},
		{Name: "language", Type: "", Doc: "A profile's name, or an alias of a built-in one."},
		{Name: "label", Type: []string{}, Doc: "name=value. A job must have them all."},
		{Name: "since", Type: time.Time{}, Doc: "Submitted at or after this time."},
		{Name: "until", Type: time.Time{}, Doc: "Submitted before this time."},
		{Name: "limit", Type: 0, Doc: fmt.Sprintf("Jobs on a page: 1 to %d, by default %d.", store.MaxPageSize, store.DefaultPageSize)},
		{Name: "cursor", Type: "", Doc: "The next_cursor of the page before."},
	}
)

// Routes lists the API's operations.
func (a API) Routes() []web.Route {
	return append([]web.Route{{
		Pattern: "POST /v1/jobs", Name: "submitJob", Summary: "Submit a job", Handle: a.submit,
		Query: waitParameters, Body: jobs.Job{}, Replies: map[int]any{200: jobs.Result{}, 202: Receipt{}},
	}, {
		Pattern: "GET /v1/jobs", Name: "listJobs", Summary: "List history, newest first", Handle: a.history,
		Query: historyParameters, Replies: map[int]any{200: Page{}},
	}, {
		Pattern: "GET /v1/jobs/{id}", Name: "getJob", Summary: "Get a job's state or result", Handle: a.get,
		Query: waitParameters, Replies: map[int]any{200: jobs.Result{}},
	}, {
		Pattern: "POST /v1/jobs/{id}/cancel", Name: "cancelJob", Summary: "Cancel a queued or running job", Handle: a.cancel,
		Query: waitParameters, Replies: map[int]any{200: jobs.Result{}, 202: Receipt{}},
	}, {
		Pattern: "GET /v1/jobs/{id}/output", Name: "followOutput", Summary: "Follow a job's output", Handle: a.output,
		Query: outputParameters, Replies: map[int]any{200: jobs.Frame{}},
	}, {
		Pattern: "GET /v1/jobs/{id}/artifacts/{path...}", Name: "getArtifact", Summary: "Download an artifact", Handle: a.artifact,
		Query: queueOnly, Replies: map[int]any{200: web.MediaType("application/octet-stream")},
	}, {
		Pattern: "DELETE /v1/jobs/{id}/workspace", Name: "releaseWorkspace", Summary: "Release a kept workspace", Handle: a.releaseWorkspace,
		Query: queueOnly, Replies: map[int]any{200: jobs.Result{}},
	}, {
		Pattern: "GET /v1/languages", Name: "listLanguages", Summary: "List what a queue's live workers offer", Handle: a.languages,
		Query: queueOnly, Replies: map[int]any{200: Languages{}},
	}, a.replayRoute()}, a.templateRoutes()...)
}

func (a API) submit(c *web.Call) error {
	wait, done, err := waitContext(c)
	if err != nil {
		return err
	}
	defer done()
	job, err := a.Submitter.Submit(c, wait != nil, broker.DecodeJob)
	if err != nil {
		return err
	}
	defer job.Close()
	return replySubmitted(c, job, wait)
}

// replySubmitted answers with a receipt, or with the result if wait is not nil and lasts that long.
func replySubmitted(c *web.Call, job *intake.Submitted, wait context.Context) error {
	if wait != nil {
		result, err := job.Result(wait, c.Results.Load)
		if err != nil && errors.Is(context.Cause(wait), errWaitOver) {
			result, err = c.Results.Load(c.Context(), job.Queue, job.ID)
		}
		if err == nil {
			return replyResultOrReceipt(c, result)
		} else if !errors.Is(err, memory.ErrBusy) {
			return err
		}
	}
	return c.Reply(http.StatusAccepted, Receipt{ID: job.ID, Queue: job.Queue, Status: job.Status})
}

func (a API) get(c *web.Call) error {
	result, err := a.loadAndWait(c, func(context.Context, string, string) error { return nil })
	if err != nil {
		return err
	}
	return replyResult(c, result)
}

func (a API) cancel(c *web.Call) error {
	result, err := a.loadAndWait(c, a.Broker.Cancel)
	if err != nil {
		return err
	}
	return replyResultOrReceipt(c, result)
}

// loadAndWait loads the job in the URL. If it is unfinished, it calls beforeWait, and then waits for as long as the caller asked.
func (a API) loadAndWait(c *web.Call, beforeWait func(ctx context.Context, queue, id string) error) (jobs.Result, error) {
	wait, done, err := waitContext(c)
	if err != nil {
		return jobs.Result{}, err
	}
	defer done()
	state, err := findJob(c, c.Results.Load)
	if err != nil || state.Status.Finished() {
		return state, err
	}
	if err := beforeWait(c.Context(), state.Queue, state.ID); err != nil || wait == nil {
		return state, err
	}
	result, err := a.Broker.Wait(wait, state.Queue, state.ID, c.Results.Load)
	if err != nil && errors.Is(context.Cause(wait), errWaitOver) {
		return c.Results.Load(c.Context(), state.Queue, state.ID)
	}
	return result, err
}

var errWaitOver = errors.New("wait_s has passed")

// waitContext reads the parameters wait and wait_s. The context is nil for a caller who does not wait.
func waitContext(c *web.Call) (ctx context.Context, cancel context.CancelFunc, err error) {
	wait := c.Query.Has("wait") || c.Query.Has("wait_s")
	if text := c.Query.Get("wait"); text != "" {
		if wait, err = strconv.ParseBool(text); err != nil {
			return nil, nil, web.Refuse(http.StatusBadRequest, "wait", "must be true or false, not %.32q; wait_s takes seconds", text)
		}
	}
	if !wait {
		return nil, func() {}, nil
	}
	if !c.Query.Has("wait_s") {
		return c.Context(), func() {}, nil
	}
	limit, err := waitSeconds(c)
	if err != nil {
		return nil, nil, err
	}
	ctx, cancel = context.WithTimeoutCause(c.Context(), limit, errWaitOver)
	return ctx, cancel, nil
}

func waitSeconds(c *web.Call) (time.Duration, error) {
	const day = 24 * 60 * 60
	seconds, err := strconv.ParseFloat(c.Query.Get("wait_s"), 64)
	if inRange := seconds >= 0 && seconds <= day; err != nil || !inRange {
		return 0, web.Refuse(http.StatusBadRequest, "wait_s", "must be a number from 0 to %d, not %.32q", day, c.Query.Get("wait_s"))
	}
	return time.Duration(seconds * float64(time.Second)), nil
}

// findJob checks the queue and the id in the URL, and gives them to lookup.
func findJob(c *web.Call, lookup broker.Lookup) (jobs.Result, error) {
	queue, id, err := named(c)
	if err != nil {
		return jobs.Result{}, err
	}
	return lookup(c.Context(), queue, id)
}

func replyResult(c *web.Call, result jobs.Result) error {
	if err := c.Results.Reserve(c.Context(), ledger.ResultBytes(result)); err != nil {
		return err
	}
	// Callers fetch an artifact by its path, and need not know where it is stored.
	for i := range result.Artifacts {
		result.Artifacts[i].Object = ""
	}
	return c.ReplyLarge(result)
}

// replyResultOrReceipt also sends a receipt when there is no memory for the result, as an error would have the job sent again.
func replyResultOrReceipt(c *web.Call, result jobs.Result) error {
	if result.Status.Finished() {
		if err := replyResult(c, result); !errors.Is(err, memory.ErrBusy) {
			return err
		}
	}
	return c.Reply(http.StatusAccepted, Receipt{ID: result.ID, Queue: result.Queue, Status: result.Status})
}

func (a API) output(c *web.Call) error {
	lastSeen := cmp.Or(c.Request.Header.Get("Last-Event-ID"), c.Query.Get("after"), "0")
	after, err := strconv.ParseUint(lastSeen, 10, 63)
	if err != nil {
		return web.Refuse(http.StatusBadRequest, "after", "it, or Last-Event-ID, must be the id of an event, not %.32q", lastSeen)
	}
	job, err := findJob(c, c.Results.State)
	if err != nil {
		return err
	}
	return a.streamOutput(c, job.Queue, job.ID, after)
}

// streamOutput sends a job's frames as server-sent events. It reads the stored stream at the caller's own pace.
func (a API) streamOutput(c *web.Call, queue, id string, after uint64) error {
	return c.StreamEvents(func(ctx context.Context, send func([]byte) error) error {
		return a.Broker.Follow(ctx, queue, id, after, c.Results.Load, func(frame jobs.Frame) error {
			// As JSON the output is one line, so it cannot forge an event.
			data, err := json.Marshal(frame)
			if err != nil {
				return err
			}
			var event []byte
			if frame.Seq > 0 {
				event = fmt.Appendf(event, "id: %d\n", frame.Seq)
			}
			return send(fmt.Appendf(event, "event: %s\ndata: %s\n\n", frame.Type, data))
		})
	})
}

func (a API) artifact(c *web.Call) error {
	result, err := findJob(c, c.Results.Load)
	switch {
	case err != nil:
		return err
	case !result.Status.Finished():
		return web.Refuse(http.StatusNotFound, "", "the job is %s, and has no artifacts yet", result.Status)
	case result.OutputExpired:
		return web.Refuse(http.StatusGone, "", "the job's output and artifacts have passed their retention")
	}
	name := c.Request.PathValue("path")
	content, size, err := a.Broker.OpenArtifact(c.Context(), result, name)
	if err != nil {
		return err
	}
	defer content.Close()
	c.Results.Release() // The download needs nothing more of the result.
	return web.Download(c, c.Request, name, size, content)
}

func (a API) releaseWorkspace(c *web.Call) error {
	result, err := findJob(c, func(ctx context.Context, queue, id string) (jobs.Result, error) {
		brief, cancel := context.WithTimeout(ctx, results.LookupTimeout)
		defer cancel()
		if err := a.Store.ExpireWorkspace(brief, queue, id, time.Now()); err != nil {
			return jobs.Result{}, err
		}
		return c.Results.Load(ctx, queue, id)
	})
	if err != nil {
		return err
	}
	if !result.Status.Finished() {
		return web.Refuse(http.StatusConflict, "", "the job is %s, and has kept no workspace yet", result.Status)
	}
	return replyResult(c, result)
}

func (a API) history(c *web.Call) error {
	filter, err := search.Parse(c.Query)
	if err != nil {
		return err
	}
	for _, queue := range filter.Queues {
		if _, err := c.Caller.Queue(queue); err != nil {
			return err
		}
	}
	if len(filter.Queues) == 0 {
		filter.Queues = c.Caller.Queues
	}
	// All tokens for the same queues count as one reader, so more tokens give a queue no more database connections.
	filter.Reader = "api " + strings.Join(slices.Sorted(slices.Values(c.Caller.Queues)), ",")
	entries, cursor, err := search.Page(c.Context(), a.Store, filter)
	if err != nil {
		return err
	}
	page := Page{Jobs: append([]store.Entry{}, entries...)}
	if cursor != "" {
		page.NextCursor = &cursor
	}
	return c.Reply(http.StatusOK, page)
}

func (a API) languages(c *web.Call) error {
	queue, err := c.Queue()
	if err != nil {
		return err
	}
	offered, err := a.Submitter.Offers.Languages(c.Context(), queue)
	if err != nil {
		return err
	}
	return c.Reply(http.StatusOK, Languages{offered})
}
