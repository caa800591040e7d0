package api

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/intake"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/results"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/search"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/web"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

const (
	// startWait is how long a request waits for a sandbox that is queued or paused, unless it names a time.
	startWait       = 45 * time.Second
	defaultPageSize = 100
)

// Sandboxes is what the gateway needs of live sandboxes.
type Sandboxes interface {
	broker.SandboxControl
	// Dial connects to a sandbox's holder. It resumes a paused sandbox, and waits for a queued one.
	Dial(ctx context.Context, queue, id string) (net.Conn, error)
	// Secret gives the key from which a sandbox's links are derived.
	Secret(ctx context.Context, queue, id string) ([]byte, error)
}

type live struct {
	sandboxes Sandboxes
	offers    *intake.Offers
	// linkLookups keeps a flood of guessed links from taking every database connection.
	linkLookups *semaphore.Weighted
}

// SandboxPage is a part of a queue's sandboxes.
type SandboxPage struct {
	Sandboxes  []jobs.SandboxState `json:"sandboxes"`
	NextCursor *string             `json:"next_cursor" doc:"Pass it as cursor, with the same filters, for the next page. Null on the last."`
}

// Snapshots has the newest first.
type Snapshots struct {
	Snapshots []jobs.Snapshot `json:"snapshots"`
}

// These are the bodies of requests about a sandbox.
type (
	ExtendRequest struct {
		TTLS float64 `json:"ttl_s" doc:"Its life from now, which may be shorter than before."`
	}
	PauseRequest struct {
		FilesOnly bool `json:"files_only,omitempty" doc:"Let no process survive."`
	}
	SnapshotRequest struct {
		ID string `json:"id,omitempty" doc:"The idempotency key. By default it is random."`
	}
)

var (
	sandboxStates   = []string{jobs.SandboxQueued, jobs.SandboxRunning, jobs.SandboxPaused, jobs.SandboxEnded}
	startParameters = []web.Parameter{
		web.QueueParameter,
		{Name: "wait_s", Type: 0.0, Doc: fmt.Sprintf("How long to wait until it runs; by default %.0f.", startWait.Seconds())},
	}
	sandboxFilters = []web.Parameter{
		web.QueueParameter,
		{Name: "state", Type: []string{}, Doc: "Any of " + strings.Join(sandboxStates, ", ") + "."},
		{Name: "label", Type: []string{}, Doc: "name=value. A sandbox must have them all."},
		{Name: "limit", Type: 0, Doc: fmt.Sprintf("Sandboxes on a page: 1 to %d, by default %d.", broker.MaxListed, defaultPageSize)},
		{Name: "cursor", Type: "", Doc: "The next_cursor of the page before."},
	}
)

// SandboxRoutes lists the operations on live sandboxes.
func SandboxRoutes(sandboxes Sandboxes, offers *intake.Offers) []web.Route {
	l := live{sandboxes, offers, semaphore.NewWeighted(2)}
	state := jobs.SandboxState{}
	return slices.Concat([]web.Route{{
		Pattern: "POST /v1/sandboxes", Name: "createSandbox", Summary: "Create a live sandbox", Handle: l.create,
		Query: startParameters, Body: jobs.Sandbox{}, Replies: map[int]any{201: state, 202: state},
	}, {
		Pattern: "GET /v1/sandboxes", Name: "listSandboxes", Summary: "List a queue's sandboxes, newest first", Handle: l.list,
		Query: sandboxFilters, Replies: map[int]any{200: SandboxPage{}},
	}, {
		Pattern: "GET /v1/sandboxes/{id}", Name: "getSandbox", Summary: "Get a sandbox's state", Handle: l.about(replyState),
		Query: queueOnly, Replies: map[int]any{200: state},
	}, {
		Pattern: "DELETE /v1/sandboxes/{id}", Name: "endSandbox", Summary: "End a sandbox", Handle: l.about(l.end),
		Query: queueOnly, Replies: map[int]any{200: state},
	}, {
		Pattern: "POST /v1/sandboxes/{id}/extend", Name: "extendSandbox", Summary: "Set a sandbox's life from now", Handle: l.about(l.extend),
		Query: queueOnly, Body: ExtendRequest{}, Replies: map[int]any{200: state},
	}, {
		Pattern: "POST /v1/sandboxes/{id}/pause", Name: "pauseSandbox", Summary: "Pause a sandbox", Handle: l.about(l.pause),
		Query: queueOnly, Body: PauseRequest{}, OptionalBody: true, Replies: map[int]any{200: state},
	}, {
		Pattern: "POST /v1/sandboxes/{id}/resume", Name: "resumeSandbox", Summary: "Resume a paused sandbox, or wait for a queued one", Handle: l.about(l.resume),
		Query: startParameters, Replies: map[int]any{200: state, 202: state},
	}, {
		Pattern: "POST /v1/sandboxes/{id}/snapshots", Name: "takeSnapshot", Summary: "Take a snapshot, to create sandboxes from", Handle: l.about(l.snapshot),
		Query: queueOnly, Body: SnapshotRequest{}, OptionalBody: true, Replies: map[int]any{201: jobs.Snapshot{}},
	}, {
		Pattern: "GET /v1/sandboxes/{id}/snapshots", Name: "listSandboxSnapshots", Summary: "List a sandbox's snapshots", Handle: l.about(l.snapshots),
		Query: queueOnly, Replies: map[int]any{200: Snapshots{}},
	}, {
		Pattern: "GET /v1/snapshots", Name: "listSnapshots", Summary: "List a queue's snapshots", Handle: l.allSnapshots,
		Query: queueOnly, Replies: map[int]any{200: Snapshots{}},
	}, {
		Pattern: "DELETE /v1/snapshots/{id}", Name: "removeSnapshot", Summary: "Remove a snapshot", Handle: l.removeSnapshot,
		Query: queueOnly, Replies: map[int]any{204: nil},
	}}, l.insideRoutes(), l.portRoutes())
}

// named checks the queue and the id in the URL.
func named(c *web.Call) (queue, id string, err error) {
	queue, err = c.Queue()
	id = c.Request.PathValue("id")
	return queue, id, cmp.Or(err, jobs.CheckID(id))
}

func brief(c *web.Call) (context.Context, context.CancelFunc) {
	return context.WithTimeout(c.Context(), results.LookupTimeout)
}

// lasting is for a change that, once begun, does not stop for a caller who leaves.
func lasting(c *web.Call, timeout time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(c.Context()), timeout)
}

func (l live) get(c *web.Call, queue, id string) (jobs.SandboxState, error) {
	ctx, cancel := brief(c)
	defer cancel()
	return l.sandboxes.Get(ctx, queue, id)
}

// about finds the sandbox in the URL for a handler.
func (l live) about(handle func(*web.Call, jobs.SandboxState) error) func(*web.Call) error {
	return func(c *web.Call) error {
		queue, id, err := named(c)
		if err != nil {
			return err
		}
		state, err := l.get(c, queue, id)
		if err != nil {
			return err
		}
		return handle(c, state)
	}
}

func replyState(c *web.Call, state jobs.SandboxState) error { return c.Reply(http.StatusOK, state) }

func (l live) create(c *web.Call) error {
	wait, err := startTimeout(c)
	if err != nil {
		return err
	}
	state, err := l.record(c)
	if err != nil {
		return err
	}
	// With this header, even a later error tells the caller where the sandbox is.
	c.Header().Set("Location", "/v1/sandboxes/"+state.ID+"?queue="+state.Queue)
	return l.replyOnceRunning(c, state, wait, http.StatusCreated)
}

// record takes the request for a sandbox, unless no worker would run it.
func (l live) record(c *web.Call) (none jobs.SandboxState, err error) {
	inQuery := c.Query.Get("queue")
	if _, err := c.Queue(); inQuery != "" && err != nil {
		return none, err
	}
	body, err := c.ReadBody(jobs.MaxSandboxBytes)
	if err != nil {
		return none, err
	}
	defer body.Close()
	data, err := io.ReadAll(body)
	if err != nil {
		return none, err
	}
	sandbox, err := jobs.DecodeSandbox(data)
	if err != nil {
		return none, err
	}
	if sandbox.Queue != "" && inQuery != "" && sandbox.Queue != inQuery {
		return none, web.Refuse(http.StatusBadRequest, "queue", "is %q in the sandbox, but %.80q in the URL", sandbox.Queue, inQuery)
	}
	if sandbox.Queue, err = c.Caller.Queue(cmp.Or(sandbox.Queue, inQuery)); err != nil {
		return none, err
	}
	ctx, cancel := lasting(c, 2*results.LookupTimeout)
	defer cancel()
	if refusal := l.offers.CheckSandbox(ctx, sandbox); refusal != nil {
		if sandbox.ID == "" {
			return none, refusal
		}
		// A repeated request gets its first answer, whatever the workers offer by now.
		if _, err := l.sandboxes.Get(ctx, sandbox.Queue, sandbox.ID); err != nil {
			return none, refusal
		}
	}
	return l.sandboxes.Create(ctx, sandbox)
}

func startTimeout(c *web.Call) (time.Duration, error) {
	if !c.Query.Has("wait_s") {
		return startWait, nil
	}
	return waitSeconds(c)
}

func (l live) resume(c *web.Call, state jobs.SandboxState) error {
	wait, err := startTimeout(c)
	if err != nil {
		return err
	}
	return l.replyOnceRunning(c, state, wait, http.StatusOK)
}

// replyOnceRunning answers with the status once the sandbox runs, and with 202 if the wait ends first.
func (l live) replyOnceRunning(c *web.Call, state jobs.SandboxState, wait time.Duration, status int) (err error) {
	queue, id := state.Queue, state.ID
	if state.State == jobs.SandboxPaused {
		// The request to resume it must get out, however short the wait.
		wait = max(wait, time.Second)
	}
	ctx, cancel := context.WithTimeoutCause(c.Context(), wait, errWaitOver)
	defer cancel()
	state, err = l.sandboxes.Resume(ctx, queue, id)
	if err != nil && errors.Is(context.Cause(ctx), errWaitOver) {
		state, err = l.get(c, queue, id)
	}
	switch {
	case state.State == jobs.SandboxEnded && state.Reason == jobs.ReasonInvalidSandbox:
		return web.Refuse(http.StatusUnprocessableEntity, "", "the sandbox could not start: %s", state.Message)
	case state.State == jobs.SandboxEnded:
		return broker.SandboxEnded(state)
	case err != nil:
		return err
	case state.State != jobs.SandboxRunning:
		status = http.StatusAccepted
	}
	return c.Reply(status, state)
}

func (l live) list(c *web.Call) error {
	queue, queueErr := c.Queue()
	filter, err := readSandboxFilter(c)
	if err = cmp.Or(queueErr, err); err != nil {
		return err
	}
	ctx, cancel := brief(c)
	defer cancel()
	listed, err := l.sandboxes.List(ctx, queue, filter)
	if err != nil {
		return err
	}
	page := SandboxPage{Sandboxes: append([]jobs.SandboxState{}, listed...)}
	if len(listed) == filter.Limit {
		last := listed[len(listed)-1]
		filter.Before, filter.BeforeID, filter.Limit = last.CreatedAt, last.ID, 1
		if next, err := l.sandboxes.List(ctx, queue, filter); err != nil {
			return err
		} else if len(next) > 0 {
			page.NextCursor = new(filter.Before.UTC().Format(time.RFC3339Nano) + "_" + last.ID)
		}
	}
	return c.Reply(http.StatusOK, page)
}

func readSandboxFilter(c *web.Call) (filter broker.SandboxFilter, err error) {
	filter.Labels, err = search.Labels(c.Query["label"])
	filter.Before = parameter(c, "cursor", "the next_cursor of a page", func(text string) (time.Time, error) {
		text, filter.BeforeID, _ = strings.Cut(text, "_")
		before, err := time.Parse(time.RFC3339Nano, text)
		return before, cmp.Or(err, jobs.CheckID(filter.BeforeID))
	}, &err)
	filter.Limit = cmp.Or(parameter(c, "limit", fmt.Sprintf("a whole number from 1 to %d", broker.MaxListed), func(text string) (int, error) {
		if limit, err := strconv.Atoi(text); err == nil && limit >= 1 && limit <= broker.MaxListed {
			return limit, nil
		}
		return 0, strconv.ErrRange
	}, &err), defaultPageSize)
	filter.States = search.List(c.Query["state"])
	for _, state := range filter.States {
		if !slices.Contains(sandboxStates, state) {
			return filter, web.Refuse(http.StatusBadRequest, "state", "%.32q is not one of %s", state, strings.Join(sandboxStates, ", "))
		}
	}
	return filter, err
}

func (l live) end(c *web.Call, state jobs.SandboxState) (err error) {
	ctx, cancel := lasting(c, time.Minute)
	defer cancel()
	if state, err = l.sandboxes.End(ctx, state.Queue, state.ID); err != nil {
		return err
	}
	return replyState(c, state)
}

func (l live) extend(c *web.Call, state jobs.SandboxState) error {
	request, err := readSmall[ExtendRequest](c)
	if err = cmp.Or(err, checkLife(request.TTLS)); err != nil {
		return err
	}
	ctx, cancel := brief(c)
	defer cancel()
	if state, err = l.sandboxes.Extend(ctx, state.Queue, state.ID, request.TTLS); err != nil {
		return err
	}
	return replyState(c, state)
}

func checkLife(seconds float64) error {
	if seconds <= 0 || seconds > jobs.MaxTTLS {
		return web.Refuse(http.StatusBadRequest, "ttl_s", "must be a number above 0, and at most %d", jobs.MaxTTLS)
	}
	return nil
}

func (l live) pause(c *web.Call, state jobs.SandboxState) error {
	request, err := readSmall[PauseRequest](c)
	if err != nil {
		return err
	}
	if state, err = l.sandboxes.Pause(c.Context(), state.Queue, state.ID, request.FilesOnly); err != nil {
		return err
	}
	return replyState(c, state)
}

func (l live) snapshot(c *web.Call, state jobs.SandboxState) error {
	request, err := readSmall[SnapshotRequest](c)
	if err == nil && request.ID != "" {
		err = jobs.CheckID(request.ID)
	}
	if err != nil {
		return err
	}
	snapshot, err := l.sandboxes.Snapshot(c.Context(), state.Queue, state.ID, request.ID)
	if invalid, ok := errors.AsType[*jobs.InvalidError](err); ok && invalid.Field == "name" {
		return web.Refuse(http.StatusConflict, "id", "%s", invalid.Problem)
	} else if err != nil {
		return err
	}
	return c.Reply(http.StatusCreated, snapshot)
}

func (l live) allSnapshots(c *web.Call) error {
	queue, err := c.Queue()
	if err != nil {
		return err
	}
	return l.snapshots(c, jobs.SandboxState{Queue: queue})
}

func (l live) snapshots(c *web.Call, of jobs.SandboxState) error {
	ctx, cancel := brief(c)
	defer cancel()
	listed, err := l.sandboxes.Snapshots(ctx, of.Queue, of.ID)
	if err != nil {
		return err
	}
	return c.Reply(http.StatusOK, Snapshots{append([]jobs.Snapshot{}, listed...)})
}

func (l live) removeSnapshot(c *web.Call) error {
	queue, id, err := named(c)
	if err != nil {
		return err
	}
	ctx, cancel := brief(c)
	defer cancel()
	if err := l.sandboxes.RemoveSnapshot(ctx, queue, id); err != nil {
		return err
	}
	c.WriteHeader(http.StatusNoContent)
	return nil
}

// readSmall reads a body of a few fields. An empty one leaves them all out.
func readSmall[T any](c *web.Call) (request T, err error) {
	body, err := c.ReadBody(1 << 20)
	if err != nil {
		return request, err
	}
	defer body.Close()
	decoder := json.NewDecoder(transform.NewReader(body, unicode.BOMOverride(transform.Nop)))
	decoder.DisallowUnknownFields()
	err = decoder.Decode(&request)
	if mistyped, ok := errors.AsType[*json.UnmarshalTypeError](err); ok && mistyped.Field != "" {
		// These bodies are flat, so all before a dot is the name of an embedded type.
		field := mistyped.Field[strings.LastIndex(mistyped.Field, ".")+1:]
		return request, web.Refuse(http.StatusBadRequest, field, "cannot be this %.40s", mistyped.Value)
	}
	if err == nil && decoder.More() {
		err = errors.New("more follows it")
	}
	if err != nil && !errors.Is(err, io.EOF) {
		return request, web.Refuse(http.StatusBadRequest, "", "the body must be one JSON object of this route's fields: %.200s", strings.TrimPrefix(err.Error(), "json: "))
	}
	return request, nil
}
