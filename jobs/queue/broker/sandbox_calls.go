package broker

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sender"
)

const (
	controlChannel channel = "control"
	// SaveTimeout bounds a pause or a snapshot.
	SaveTimeout = 10 * time.Minute
	// resumeWait is how long one request waits for a sandbox to run. It then gives the state, and the caller asks again.
	resumeWait = 5 * time.Second
	// maxCalls bounds the requests that one process serves at a time.
	maxCalls = 1024
)

// controlCall is a request on sandpit.control.<queue>.<id>.
type controlCall struct {
	Do        string          `json:"do"`
	Sandbox   json.RawMessage `json:"sandbox,omitempty"`
	TTLS      float64         `json:"ttl_s,omitempty"`
	FilesOnly bool            `json:"files_only,omitempty"`
	Name      string          `json:"name,omitempty"`
	// All lists the snapshots of the whole queue.
	All bool `json:"all,omitempty"`
	// Signature says which token creates the sandbox.
	Signature string `json:"signature,omitempty"`
	SandboxFilter
}

// refusals are the errors that keep their identity on the way.
var refusals = map[string]error{
	problemNotFound: ErrNotFound, "unknown_queue": ErrUnknownQueue, "queue_full": ErrQueueFull, "quota_exceeded": ErrOverQuota,
	"sandbox_ended": ErrSandboxEnded, "wrong_state": ErrSandboxState, "id_conflict": ErrSandboxID, "no_holder": ErrNoHolder,
}

const problemInvalid = "invalid"

// refusal is one of them, in the words that it was given with.
type refusal struct {
	kind error
	text string
}

func (r refusal) Error() string { return r.text }
func (r refusal) Unwrap() error { return r.kind }

type callProblem struct {
	problem
	Field string `json:"field,omitempty"`
}

// call makes a request, and decodes the reply into answer.
func (b *Broker) call(ctx context.Context, subject string, request, answer any) error {
	data, err := encode(request)
	if err != nil {
		return err
	}
	if len(data) > b.maxBodyBytes() {
		return &jobs.InvalidError{Field: "files", Problem: fmt.Sprintf(
			"the request is %d bytes, and one message of NATS takes %d; write large files once the sandbox runs", len(data), b.maxBodyBytes())}
	}
	reply, err := b.conn.RequestWithContext(ctx, subject, data)
	if err != nil {
		return err
	}
	var refused callProblem
	if bytes := reply.Data; len(bytes) == 0 || bytes[0] != '{' || json.Unmarshal(bytes, &refused) != nil || refused.Error == "" {
		return json.Unmarshal(reply.Data, answer)
	}
	if refused.Error == problemInvalid {
		return &jobs.InvalidError{Field: refused.Field, Problem: refused.Message}
	}
	return refusal{refusals[refused.Error], refused.Message}
}

// answer replies with a value or an error. The cause of a fault of ours can name servers, and is left out.
func (b *Broker) answer(msg *nats.Msg, value any, err error) {
	if msg.Reply == "" || forbiddenReply(msg) {
		return
	}
	if err != nil {
		refused := callProblem{problem: problem{problemUnavailable, "the sandbox cannot be reached just now; try again"}}
		for name, kind := range refusals {
			if errors.Is(err, kind) {
				refused.problem = problem{name, err.Error()}
			}
		}
		if invalid, ok := errors.AsType[*jobs.InvalidError](err); ok {
			refused = callProblem{problem{problemInvalid, invalid.Problem}, invalid.Field}
		}
		value = refused
	}
	data, _ := encode(value) // These are plain values.
	if len(data) > b.maxBodyBytes() {
		data, _ = encode(callProblem{problem{problemInvalid, "the answer does not fit one message; ask for fewer"}, "limit"})
	}
	_ = msg.Respond(data) // The asker times out if this is lost.
}

// ServeSandboxes answers the control requests of every queue, as one of a group, until ctx ends.
// It calls subscribed once requests can reach it.
func (b *Broker) ServeSandboxes(ctx context.Context, control SandboxControl, subscribed func()) error {
	requests := make(chan *nats.Msg, maxCalls)
	subscription, err := b.conn.ChanQueueSubscribe(controlChannel.subject("*", "*"), "sandpit", requests)
	if err != nil {
		return err
	}
	subscribed()
	var group sync.WaitGroup
	defer group.Wait()
	defer func() { _ = subscription.Unsubscribe() }()
	for room := make(chan struct{}, maxCalls); ; {
		select {
		case <-ctx.Done():
			return nil
		case msg := <-requests:
			select {
			case room <- struct{}{}:
				group.Go(func() {
					defer func() { <-room }()
					value, err := serveCall(ctx, control, msg)
					b.answer(msg, value, err)
				})
			default:
				b.answer(msg, nil, errNoResponders)
			}
		}
	}
}

func serveCall(ctx context.Context, control SandboxControl, msg *nats.Msg) (any, error) {
	ctx, cancel := context.WithTimeout(ctx, SaveTimeout)
	defer cancel()
	queue, id := parseSubject(msg.Subject)
	if err := checkAddress(queue, id); err != nil {
		return nil, err
	}
	var call controlCall
	if err := json.Unmarshal(msg.Data, &call); err != nil && len(msg.Data) > 0 {
		return nil, &jobs.InvalidError{Problem: fmt.Sprintf("the request cannot be read: %.200v", err)}
	}
	switch call.Do {
	case "", "get":
		return control.Get(ctx, queue, id)
	case "create":
		sandbox, err := DecodeSandbox(Message{Queue: queue, ID: id, Body: call.Sandbox})
		if err != nil {
			return nil, err
		}
		return control.Create(sender.Relay(ctx, call.Signature), sandbox)
	case "list":
		return control.List(ctx, queue, call.SandboxFilter)
	case "extend":
		return control.Extend(ctx, queue, id, call.TTLS)
	case "end":
		return control.End(ctx, queue, id)
	case "pause":
		return control.Pause(ctx, queue, id, call.FilesOnly)
	case "resume":
		waitCtx, cancel := context.WithTimeout(ctx, resumeWait)
		defer cancel()
		state, err := control.Resume(waitCtx, queue, id)
		if err != nil && (waitCtx.Err() != nil || errors.Is(err, ErrSandboxEnded)) {
			return control.Get(ctx, queue, id)
		}
		return state, err
	case "snapshot":
		return control.Snapshot(ctx, queue, id, call.Name)
	case "snapshots":
		if call.All {
			id = ""
		}
		return control.Snapshots(ctx, queue, id)
	case "remove_snapshot":
		return struct{}{}, control.RemoveSnapshot(ctx, queue, id)
	}
	return nil, &jobs.InvalidError{Field: "do", Problem: fmt.Sprintf(
		"%.64q is none of get, create, list, extend, end, pause, resume, snapshot, snapshots and remove_snapshot", call.Do)}
}

// DecodeSandbox reads a request to create a sandbox, whose subject gives its queue and id. An error is a *jobs.InvalidError.
func DecodeSandbox(message Message) (jobs.Sandbox, error) {
	sandbox, err := jobs.DecodeSandbox(message.Body)
	if err != nil {
		return sandbox, err
	}
	if err := message.CheckAddress(sandbox.Queue, sandbox.ID); err != nil {
		return sandbox, err
	}
	sandbox.Queue, sandbox.ID = message.Queue, message.ID
	return sandbox, nil
}

// SandboxEnded is the ErrSandboxEnded of a state.
func SandboxEnded(state jobs.SandboxState) error {
	return fmt.Errorf("%w: %s", ErrSandboxEnded, strings.TrimSuffix(state.Reason+": "+state.Message, ": "))
}

// Sandboxes gives a control that needs only NATS. Any worker or gateway answers it.
func (b *Broker) Sandboxes() SandboxControl { return remoteControl{b} }

// ErrNoControl reports that nobody who knows of live sandboxes can be reached.
var ErrNoControl = fmt.Errorf("%w: live sandboxes need a running worker", errNoResponders)

type remoteControl struct{ broker *Broker }

// ask repeats a request that met a process which was stopping or frozen, as each is safe to repeat.
func ask[Answer any](ctx context.Context, r remoteControl, queue, id string, call controlCall) (answer Answer, err error) {
	if err := checkAddress(queue, id); err != nil {
		return answer, err
	}
	timeout := callTimeout
	if call.Do == "pause" || call.Do == "snapshot" {
		timeout = time.Minute
	}
	for began, tries := time.Now(), 1; ; tries++ {
		callCtx, cancel := context.WithTimeout(ctx, timeout)
		err = r.broker.call(callCtx, controlChannel.subject(queue, id), call, &answer)
		cancel()
		refused, isRefusal := errors.AsType[refusal](err)
		switch {
		case ctx.Err() != nil && err != nil:
			return answer, context.Cause(ctx)
		case errors.Is(err, nats.ErrNoResponders):
			return answer, ErrNoControl
		case errors.Is(err, context.DeadlineExceeded) && (tries < 3 || timeout > callTimeout && time.Since(began) < SaveTimeout):
		case isRefusal && refused.kind == nil && tries < 3:
		default:
			return answer, err
		}
	}
}

func (r remoteControl) state(ctx context.Context, queue, id string, call controlCall) (jobs.SandboxState, error) {
	return ask[jobs.SandboxState](ctx, r, queue, id, call)
}

func (r remoteControl) Create(ctx context.Context, sandbox jobs.Sandbox) (jobs.SandboxState, error) {
	sandbox.ID, sandbox.Queue = cmp.Or(sandbox.ID, jobs.NewID()), cmp.Or(sandbox.Queue, jobs.DefaultQueue)
	text, err := encode(sandbox)
	if err = cmp.Or(sandbox.Validate(), err); err != nil {
		return jobs.SandboxState{}, err
	}
	signature := sender.Sign(ctx, sender.Creation(sandbox.Queue, sandbox.ID))
	return r.state(ctx, sandbox.Queue, sandbox.ID, controlCall{Do: "create", Sandbox: text, Signature: signature})
}

func (r remoteControl) Get(ctx context.Context, queue, id string) (jobs.SandboxState, error) {
	return r.state(ctx, queue, id, controlCall{Do: "get"})
}

func (r remoteControl) List(ctx context.Context, queue string, filter SandboxFilter) ([]jobs.SandboxState, error) {
	return ask[[]jobs.SandboxState](ctx, r, queue, "all", controlCall{Do: "list", SandboxFilter: filter})
}

func (r remoteControl) Extend(ctx context.Context, queue, id string, ttlS float64) (jobs.SandboxState, error) {
	return r.state(ctx, queue, id, controlCall{Do: "extend", TTLS: ttlS})
}

func (r remoteControl) End(ctx context.Context, queue, id string) (jobs.SandboxState, error) {
	return r.state(ctx, queue, id, controlCall{Do: "end"})
}

func (r remoteControl) Pause(ctx context.Context, queue, id string, filesOnly bool) (jobs.SandboxState, error) {
	return r.state(ctx, queue, id, controlCall{Do: "pause", FilesOnly: filesOnly})
}

func (r remoteControl) Resume(ctx context.Context, queue, id string) (jobs.SandboxState, error) {
	for {
		state, err := r.state(ctx, queue, id, controlCall{Do: "resume"})
		switch {
		case err != nil, state.State == jobs.SandboxRunning:
			return state, err
		case state.State == jobs.SandboxEnded:
			return state, SandboxEnded(state)
		}
	}
}

func (r remoteControl) Snapshot(ctx context.Context, queue, id, name string) (jobs.Snapshot, error) {
	return ask[jobs.Snapshot](ctx, r, queue, id, controlCall{Do: "snapshot", Name: cmp.Or(name, jobs.NewID())})
}

func (r remoteControl) Snapshots(ctx context.Context, queue, id string) ([]jobs.Snapshot, error) {
	return ask[[]jobs.Snapshot](ctx, r, queue, cmp.Or(id, "all"), controlCall{Do: "snapshots", All: id == ""})
}

func (r remoteControl) RemoveSnapshot(ctx context.Context, queue, name string) error {
	_, err := ask[struct{}](ctx, r, queue, name, controlCall{Do: "remove_snapshot"})
	return err
}
