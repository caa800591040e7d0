// Package fusion serves SandboxFusion's run_code API, which RL trainers call, by translating its requests into jobs.
//
// A program may hold three quarters of a queue's slots while no other needs them, and half until one of its cases has ended or rests.
// If others need them, a new or slow program keeps to an equal part, and one whose last case ran for under 1 s need not. Programs whose
// last case timed out get what is left, and together always a quarter. Memory is shared likewise. No running case is stopped for another,
// and each gateway counts only its own requests.
package fusion

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"io"
	"log/slog"
	"net/http"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/access"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/intake"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/web"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/worker/ledger"
)

const (
	runCodePath = "/run_code"
	pingPath    = "/v1/ping"
)

// Broker is what this API needs of NATS.
type Broker interface {
	Cancel(ctx context.Context, queue, id string) error
	OpenArtifact(ctx context.Context, result jobs.Result, path string) (content io.ReadCloser, size int64, err error)
}

// API serves /run_code and /v1/ping.
type API struct {
	Submitter intake.Submitter
	Broker    Broker
	Shares    *Shares
	Log       *slog.Logger
}

// Routes lists the API's operations.
func (a API) Routes() []web.Route {
	return []web.Route{{
		Pattern: "POST " + runCodePath, Name: "runCode", Summary: "Run code, as SandboxFusion does", Handle: a.runCode,
		Query: []web.Parameter{web.QueueParameter}, Body: RunCodeRequest{}, Replies: map[int]any{200: RunCodeResponse{}},
		// SandboxFusion's clients try again after this status alone.
		RetryStatus: http.StatusGatewayTimeout,
	}, {
		Pattern: "GET " + pingPath, Name: "ping", Summary: "Check a token", Replies: map[int]any{200: ""},
		Handle: func(c *web.Call) error { return c.Reply(http.StatusOK, "pong") },
	}}
}

// TakeTokenFromPath serves SandboxFusion's clients, which send no header but take a base URL.
// It turns /<token>/run_code into /run_code with an Authorization header, and does the same for the ping.
func TakeTokenFromPath(request *http.Request) {
	full := request.URL.Path
	// A job, a queue, a sandbox or an artifact may be named run_code, in the API and on the dashboard.
	reserved := slices.ContainsFunc([]string{"/v1/", "/jobs/", "/queues/", "/sandboxes/"}, func(root string) bool { return strings.HasPrefix(full, root) })
	for _, route := range []string{runCodePath, pingPath} {
		if prefix, ok := strings.CutSuffix(full, route); ok && strings.Trim(prefix, "/") != "" && !reserved {
			request.Header.Set("Authorization", "Bearer "+cmp.Or(access.Bearer(request), path.Base(prefix)))
			request.URL.Path, request.URL.RawPath = route, ""
		}
	}
}

var errDropped = web.Refuse(http.StatusGatewayTimeout, "", "no worker was free in time, so the job was dropped; send it again")

// runCode cancels a job that its caller cannot wait for, as callers know no ids and could never fetch the result.
func (a API) runCode(c *web.Call) error {
	job, turn, options, err := a.submit(c)
	if turn != nil {
		defer turn.end(jobs.Result{})
	}
	if problem := web.Explain(err); problem != nil && requestField(problem.Field) != problem.Field {
		return web.Refuse(problem.Status, requestField(problem.Field), "%s", strings.TrimPrefix(problem.Detail, problem.Field+": "))
	} else if err != nil {
		return err
	}
	defer job.Close()
	result, inOvertime, err := await(c, job, options)
	if err != nil {
		a.cancelJob(c.Context(), job.Queue, job.ID)
	}
	turn.end(result)
	if err == nil {
		err = a.reply(c, result, options.fetchFiles, inOvertime)
	}
	if err != nil && inOvertime {
		return a.failInOvertime(c, err)
	}
	return err
}

// await gives the job's result. With an error it gives the job's state, as far as that is known.
func await(c *web.Call, job *intake.Submitted, options replyOptions) (result jobs.Result, inOvertime bool, err error) {
	ctx, cancel := context.WithDeadlineCause(c.Context(), c.Began.Add(options.timeout), errDropped)
	defer cancel()
	if result, err = job.Result(ctx, c.Results.Load); err == nil || !errors.Is(context.Cause(ctx), errDropped) {
		return result, false, err
	}
	// The caller is about to give up. If this lookup fails, the job is taken not to have started.
	brief, cancelBrief := context.WithTimeout(c.Context(), time.Second)
	defer cancelBrief()
	state, _ := c.Results.State(brief, job.Queue, job.ID)
	if state.Attempts == 0 {
		return state, false, errDropped
	}
	if result, err = awaitInOvertime(c, job, state, options.overtime); err != nil {
		return state, true, err
	}
	return result, true, nil
}

// reply writes the result, with the files to fetch. If the reply has begun, it can have no length.
func (a API) reply(c *web.Call, result jobs.Result, fetch []string, begun bool) error {
	if result.Status == jobs.StatusExpired {
		return errDropped
	}
	if err := c.Results.Reserve(c.Context(), ledger.ResultBytes(result)); err != nil {
		return err
	}
	files := map[string]io.Reader{}
	for _, name := range fetch {
		relative := intake.Relative(name)
		if files[name] != nil || !slices.ContainsFunc(result.Artifacts, func(file jobs.Artifact) bool { return file.Path == relative }) {
			continue
		}
		content, _, err := a.Broker.OpenArtifact(c.Context(), result, relative)
		if err != nil {
			return err
		}
		defer content.Close()
		files[name] = content
	}
	if len(files) == 0 && !begun {
		return c.ReplyLarge(newResponse(result))
	}
	c.Header().Set("Content-Type", "application/json")
	return newResponse(result).writeWithFiles(c, files)
}

// submit queues the request's job once it is that program's turn. Even after an error, a turn that is not nil must be ended.
func (a API) submit(c *web.Call) (_ *intake.Submitted, turn *turn, options replyOptions, err error) {
	body, err := c.ReadBody(jobs.MaxJSONBytes)
	if err != nil {
		return nil, nil, options, err
	}
	defer body.Close()
	job, options, err := readRequest(body.SectionReader)
	if err != nil {
		return nil, nil, options, err
	}
	queue, err := c.Queue()
	if err != nil {
		return nil, nil, options, err
	}
	fleet, err := a.Submitter.Offers.Fleet(c.Context(), queue)
	if err != nil {
		return nil, nil, options, err
	}
	need := demand{queue: queue, program: programKey(job), slots: fleet.Slots, totalMemoryMB: fleet.MemoryMB}
	fit(&job, fleet.Offers)
	if need.memoryMB, err = reservedMB(job, fleet.Offers); err != nil {
		// The job is about to be refused, and its caller should not wait for that.
		need = demand{}
	}
	if turn = a.Shares.join(need); !turn.hasCome() {
		startBy := c.Began.Add(seconds(job.StartWithinS))
		job = jobs.Job{}
		ctx, cancel := context.WithDeadlineCause(c.Context(), startBy, errDropped)
		defer cancel()
		if err := body.SetAside(ctx, func() error { return turn.wait(ctx) }); err != nil {
			return nil, turn, options, err
		}
		if job, _, err = readRequest(body.SectionReader); err != nil {
			return nil, turn, options, err
		}
		fit(&job, fleet.Offers)
		// Zero would mean no deadline.
		job.StartWithinS = max(time.Until(startBy), time.Millisecond).Seconds()
	}
	if time.Since(c.Began) > options.timeout {
		return nil, turn, options, errDropped
	}
	submitted, err := a.Submitter.Send(c, job, true)
	if err == nil {
		turn.sentAs(submitted.ID)
	}
	return submitted, turn, options, err
}

var programSeed = maphash.MakeSeed()

// programKey is the same for all the cases of a program. verl appends a case's own assertions to the code, after a blank line.
func programKey(job jobs.Job) uint64 {
	var hash maphash.Hash
	hash.SetSeed(programSeed)
	code, _, _ := strings.Cut(job.Code, "\n\nassert ")
	fmt.Fprintf(&hash, "%q %d ", job.Language, len(code))
	hash.WriteString(code)
	for _, file := range job.Files {
		fmt.Fprintf(&hash, "%q %d ", file.Path, len(file.Base64))
		hash.Write(file.Base64)
	}
	return hash.Sum64()
}

// cancelJob is brief, as the caller is about to give up. If it fails, the job's start_within_s still ends the job.
func (a API) cancelJob(ctx context.Context, queue, id string) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
	defer cancel()
	if err := a.Broker.Cancel(ctx, queue, id); err != nil {
		a.Log.Warn("cannot drop a job whose caller was turned away", "queue", queue, "job", id, "error", err)
	}
}
