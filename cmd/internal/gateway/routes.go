package gateway

import (
	"net/http"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/fusion"
	"github.com/sandpit-run/sandpit/jobs"
)

// audience says who may call a route.
type audience int

const (
	anyToken audience = iota
	operators
	everyone
)

// route is one operation. The mux, the check of query parameters and the OpenAPI description are all made from these.
type route struct {
	method, path  string
	name, summary string
	audience      audience
	query         []parameter
	// body and the values of replies are examples of their Go types, or a mediaType.
	body    any
	replies map[int]any
	handle  func(*call) error
}

// parameter is a query parameter. Its kind is a value of its Go type; a slice may be repeated.
type parameter struct {
	name string
	kind any
	doc  string
}

// mediaType stands for a body that is not JSON.
type mediaType string

var (
	queueParameter = parameter{"queue", "", "Defaults to the token's only queue, or else to `default`."}
	waitParameters = []parameter{
		queueParameter,
		{"wait", false, "Answer once the job has ended, with its result."},
		{"wait_s", 0.0, "Wait, but for no more than this many seconds."},
	}
)

func (g *Gateway) routes() []route {
	return []route{
		{
			method: http.MethodPost, path: "/v1/jobs", name: "submitJob", summary: "Submit a job", handle: g.submit,
			query: waitParameters, body: jobs.Job{}, replies: map[int]any{200: jobs.Result{}, 202: Receipt{}},
		},
		{
			method: http.MethodGet, path: "/v1/jobs", name: "listJobs", summary: "List history, newest first", handle: g.history,
			query: historyParameters, replies: map[int]any{200: Page{}},
		},
		{
			method: http.MethodGet, path: "/v1/jobs/{id}", name: "getJob", summary: "Get a job's state or result", handle: g.get,
			query: waitParameters, replies: map[int]any{200: jobs.Result{}},
		},
		{
			method: http.MethodPost, path: "/v1/jobs/{id}/cancel", name: "cancelJob", summary: "Cancel a queued or running job", handle: g.cancel,
			query: waitParameters, replies: map[int]any{200: jobs.Result{}, 202: Receipt{}},
		},
		{
			method: http.MethodGet, path: "/v1/jobs/{id}/output", name: "followOutput", summary: "Follow a job's output", handle: g.output,
			query:   []parameter{queueParameter, {"after", uint64(0), "Resume after this event id. The header Last-Event-ID overrides it."}},
			replies: map[int]any{200: jobs.Frame{}},
		},
		{
			method: http.MethodGet, path: "/v1/jobs/{id}/artifacts/{path...}", name: "getArtifact", summary: "Download an artifact", handle: g.artifact,
			query: []parameter{queueParameter}, replies: map[int]any{200: mediaType("application/octet-stream")},
		},
		{
			method: http.MethodDelete, path: "/v1/jobs/{id}/workspace", name: "releaseWorkspace", summary: "Release a kept workspace", handle: g.release,
			query: []parameter{queueParameter}, replies: map[int]any{200: jobs.Result{}},
		},
		{
			method: http.MethodGet, path: "/v1/languages", name: "listLanguages", summary: "List what a queue's live workers offer", handle: g.languages,
			query: []parameter{queueParameter}, replies: map[int]any{200: Languages{}},
		},
		{
			method: http.MethodPost, path: runCodePath, name: "runCode", summary: "Run code, as SandboxFusion does", handle: g.runCode,
			query: []parameter{queueParameter}, body: fusion.RunCodeRequest{}, replies: map[int]any{200: fusion.RunCodeResponse{}},
		},
		{
			method: http.MethodPost, path: "/mcp", name: "mcp", summary: "The Model Context Protocol, over streamable HTTP", handle: g.mcp,
			query: []parameter{queueParameter}, body: map[string]any{}, replies: map[int]any{200: mediaType(eventStreamType)},
		},
		{
			method: http.MethodGet, path: pingPath, name: "ping", summary: "Check a token", replies: map[int]any{200: ""},
			handle: func(c *call) error { return c.reply(http.StatusOK, "pong") },
		},
		{
			method: http.MethodGet, path: "/openapi.json", name: "describe", summary: "This description", replies: map[int]any{200: map[string]any{}},
			handle: func(c *call) error { return c.reply(http.StatusOK, describe(g.routes(), g.config.Version)) },
		},
		{
			method: http.MethodGet, path: "/metrics", name: "metrics", summary: "Prometheus metrics, for an operator's token", handle: g.metrics,
			audience: operators, replies: map[int]any{200: mediaType("text/plain")},
		},
		{
			method: http.MethodGet, path: "/healthz", name: "alive", summary: "Whether the process lives", handle: alive,
			audience: everyone, replies: map[int]any{200: mediaType("text/plain")},
		},
		{
			method: http.MethodGet, path: "/readyz", name: "ready", summary: "Whether a job would be taken and recorded", handle: g.ready,
			audience: everyone, replies: map[int]any{200: mediaType("text/plain")},
		},
	}
}
