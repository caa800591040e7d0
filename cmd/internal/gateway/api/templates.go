package api

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/intake"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/results"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/web"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/templates"
)

// TemplateStore is what the routes of templates need of Postgres.
type TemplateStore interface {
	Template(ctx context.Context, queue, name string, version int) (store.Template, error)
	Templates(ctx context.Context, queue string) ([]store.TemplateSummary, error)
	RemoveTemplate(ctx context.Context, queue, name string, version int) ([]int, error)
}

// Templates lists those of a queue.
type Templates struct {
	Templates []store.TemplateSummary `json:"templates"`
}

// RemovedTemplate says which versions are gone.
type RemovedTemplate struct {
	Name     string `json:"name"`
	Versions []int  `json:"versions"`
}

// uploadBytes is the memory that is allowed for a context on its way: mostly the window of its compression.
const uploadBytes = 16 << 20

var buildParameters = append([]web.Parameter{
	{Name: "follow", Type: false, Doc: "Answer with the build's log, as the server-sent events of /v1/jobs/{id}/output."},
	{Name: "dockerfile", Type: "", Doc: "Its path in the archive; by default Dockerfile."},
	{Name: "build_arg", Type: []string{}, Doc: "NAME=VALUE, for an ARG."},
	{Name: "no_cache", Type: false, Doc: "Run every step again."},
	{Name: "runtime", Type: "", Doc: "The runtime that builds it."},
	{Name: "timeout_s", Type: 0.0, Doc: "A limit of each step, as in build_limits."},
	{Name: "cpus", Type: 0.0, Doc: "The same."},
	{Name: "memory_mb", Type: 0, Doc: "The same."},
	{Name: "disk_mb", Type: 0, Doc: "The same."},
}, waitParameters...)

func (a API) templateRoutes() []web.Route {
	return []web.Route{{
		Pattern: "POST /v1/templates/{name}", Name: "buildTemplate", Handle: a.buildTemplate,
		Summary: "Build a template, as a job, from a tar archive with a Dockerfile; it may be compressed with gzip or zstd",
		Query:   buildParameters, Body: web.MediaType("application/x-tar"), Replies: map[int]any{200: jobs.Result{}, 202: Receipt{}},
	}, {
		Pattern: "GET /v1/templates", Name: "listTemplates", Summary: "List a queue's templates", Handle: a.listTemplates,
		Query: queueOnly, Replies: map[int]any{200: Templates{}},
	}, {
		Pattern: "GET /v1/templates/{name}", Name: "getTemplate", Summary: "Describe a template, named as name or name:version", Handle: a.getTemplate,
		Query: queueOnly, Replies: map[int]any{200: store.Template{}},
	}, {
		Pattern: "DELETE /v1/templates/{name}", Name: "removeTemplate", Summary: "Remove a template, or with name:version one version", Handle: a.removeTemplate,
		Query: queueOnly, Replies: map[int]any{200: RemovedTemplate{}},
	}}
}

func (a API) buildTemplate(c *web.Call) error {
	var problem error
	follow := parameter(c, "follow", "true or false", strconv.ParseBool, &problem)
	job, err := describeBuild(c)
	wait, done, waitErr := waitContext(c)
	if waitErr != nil {
		return waitErr
	}
	defer done()
	if err = cmp.Or(problem, err); err != nil {
		return err
	}
	submitted, err := a.submitBuild(c, job, wait != nil && !follow)
	if err != nil {
		return err
	}
	defer submitted.Close()
	if follow {
		return a.streamOutput(c, job.Queue, job.ID, 0)
	}
	return replySubmitted(c, submitted, wait)
}

// describeBuild gives the job, but for its Dockerfile and context.
func describeBuild(c *web.Call) (job jobs.Job, err error) {
	decimal := func(text string) (float64, error) { return strconv.ParseFloat(text, 64) }
	build := &jobs.TemplateBuild{Name: c.Request.PathValue("name"), Args: map[string]string{}}
	job = jobs.Job{ID: jobs.NewID(), Language: templates.Language, Code: "FROM", BuildTemplate: build, Runtime: c.Query.Get("runtime")}
	job.Queue, err = c.Queue()
	build.NoCache = parameter(c, "no_cache", "true or false", strconv.ParseBool, &err)
	job.BuildLimits = jobs.Limits{
		TimeoutS: parameter(c, "timeout_s", "a number", decimal, &err), CPUs: parameter(c, "cpus", "a number", decimal, &err),
		MemoryMB: parameter(c, "memory_mb", "a whole number", strconv.Atoi, &err), DiskMB: parameter(c, "disk_mb", "a whole number", strconv.Atoi, &err),
	}
	for _, argument := range c.Query["build_arg"] {
		name, value, found := strings.Cut(argument, "=")
		if build.Args[name] = value; !found && err == nil {
			err = web.Refuse(http.StatusBadRequest, "build_arg", "the form is NAME=VALUE, not %.64q", argument)
		}
	}
	return job, cmp.Or(err, jobs.CheckTemplate(build.Name), job.Validate())
}

// parameter reads one that may be absent. It sets problem, unless that is set already.
func parameter[T any](c *web.Call, name, form string, parse func(string) (T, error), problem *error) (value T) {
	if !c.Query.Has(name) {
		return value
	}
	value, err := parse(c.Query.Get(name))
	if err != nil && *problem == nil {
		*problem = web.Refuse(http.StatusBadRequest, name, "must be %s, not %.32q", form, c.Query.Get(name))
	}
	return value
}

// submitBuild passes the body on to the object store, finds the Dockerfile on the way, and queues the job.
func (a API) submitBuild(c *web.Call, job jobs.Job, subscribe bool) (submitted *intake.Submitted, err error) {
	release, err := a.Uploads.Reserve(c.Context(), c.Caller.ID, uploadBytes)
	if err != nil {
		return nil, err
	}
	defer release()
	err = templates.Upload(c.Context(), a.Broker, &job, func(stored io.Writer) (err error) {
		job.Code, err = templates.FindDockerfile(io.TeeReader(c.Body(), stored), cmp.Or(c.Query.Get("dockerfile"), "Dockerfile"))
		if err == nil {
			_, err = templates.Parse(job.Code, job.BuildTemplate.Args)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	// After an error with no explanation, the job may yet be queued.
	if submitted, err = a.Submitter.Send(c, job, subscribe); err != nil && web.Explain(err) != nil {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(c.Context()), 5*time.Second)
		defer cancel()
		_ = a.Broker.DeleteObject(ctx, job.Queue, templates.ContextObject(job.ID)) // Otherwise the janitor removes it.
	}
	return submitted, err
}

func (a API) listTemplates(c *web.Call) error {
	queue, err := c.Queue()
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(c.Context(), results.LookupTimeout)
	defer cancel()
	listed, err := a.Store.Templates(ctx, queue)
	if err != nil {
		return err
	}
	return c.Reply(http.StatusOK, Templates{append([]store.TemplateSummary{}, listed...)})
}

func (a API) getTemplate(c *web.Call) error {
	return withTemplate(c, func(ctx context.Context, queue, name string, version int) (any, error) {
		return a.Store.Template(ctx, queue, name, version)
	})
}

func (a API) removeTemplate(c *web.Call) error {
	return withTemplate(c, func(ctx context.Context, queue, name string, version int) (any, error) {
		versions, err := a.Store.RemoveTemplate(ctx, queue, name, version)
		return RemovedTemplate{name, versions}, err
	})
}

// withTemplate checks the queue and the name in the URL, and replies with what act gives.
func withTemplate(c *web.Call, act func(ctx context.Context, queue, name string, version int) (any, error)) error {
	queue, queueErr := c.Queue()
	name, version, err := templates.SplitRef(c.Request.PathValue("name"))
	if err = cmp.Or(queueErr, err); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(c.Context(), results.LookupTimeout)
	defer cancel()
	reply, err := act(ctx, queue, name, version)
	if errors.Is(err, store.ErrNotFound) {
		return web.Refuse(http.StatusNotFound, "", "the queue %s has no template %q", queue, c.Request.PathValue("name"))
	}
	if err != nil {
		return err
	}
	return c.Reply(http.StatusOK, reply)
}
