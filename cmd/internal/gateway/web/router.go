// Package web is the HTTP layer under the gateway's APIs. A Router checks a request's token and query,
// gives it to its Route as a Call, and turns an error into a Problem.
package web

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/access"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/memory"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/results"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/upload"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sandboxio"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/ledger"
	"github.com/sandpit-run/sandpit/worker/plan"
	"github.com/sandpit-run/sandpit/worker/queues/admin"
	"github.com/sandpit-run/sandpit/worker/quotas"
)

// Route is one operation. The mux, the check of query parameters and the OpenAPI description are all made from these.
type Route struct {
	// Pattern is a method and a path, as http.ServeMux takes them.
	Pattern       string
	Name, Summary string
	Handle        func(*Call) error
	Audience      Audience
	Query         []Parameter
	// Body and the values of Replies are examples of their Go types, or a MediaType.
	Body    any
	Replies map[int]any
	// OptionalBody tells the description that Body may be left out.
	OptionalBody bool
	// RetryStatus, if set, replaces the statuses 429 and 503, for clients that try again only after another.
	RetryStatus int
	// Streams marks a route whose requests may last any time. They end once their token is revoked, and an error breaks a reply that has begun.
	Streams bool
	// Claims, if set, picks the route's requests in place of Pattern. They come with any method, and with their paths as they were sent.
	Claims func(*http.Request) bool
	// Unlisted leaves the route out of the description.
	Unlisted bool
}

// Audience says who may call a route.
type Audience int

// A route needs a token unless it is for Everyone.
const (
	AnyToken Audience = iota
	Operators
	Everyone
)

// Parameter is a query parameter. Type is a value of its Go type, and a slice may be repeated.
type Parameter struct {
	Name string
	Type any
	Doc  string
}

// QueueParameter is the parameter that Call.Queue reads.
var QueueParameter = Parameter{"queue", "", "Defaults to the token's only queue, or else to `default`."}

// MediaType stands for a body that is not JSON.
type MediaType string

// Router holds what all requests share. Only Observe and Rewrite are optional.
type Router struct {
	Tokens  *access.Authenticator
	Bodies  *upload.Receiver
	Results results.Loader
	// StallTimeout is how long a client may stall while it sends or reads.
	StallTimeout time.Duration
	Log          *slog.Logger
	Observe      func(route string, status int, took time.Duration)
	// Rewrite may change a request that no route has claimed, before its pattern is looked for.
	Rewrite func(*http.Request)
}

// unknownRoute is the name, in logs and metrics, of a request that matches no route.
const unknownRoute = "unknown"

// Handler serves the routes. Any other path outside /v1/ goes to the dashboard, if there is one.
func (r *Router) Handler(routes []Route, dashboard http.Handler) http.Handler {
	mux := http.NewServeMux()
	methods := map[string][]string{}
	var claiming []Route
	for _, route := range routes {
		if route.Claims != nil {
			claiming = append(claiming, route)
			continue
		}
		mux.Handle(route.Pattern, r.serve(route))
		method, path, _ := strings.Cut(route.Pattern, " ")
		methods[path] = append(methods[path], method)
	}
	// The mux's own refusals are plain text, and would answer callers who have no token.
	for path, allowed := range methods {
		mux.Handle(path, r.serve(Route{Handle: func(c *Call) error {
			c.Header().Set("Allow", strings.Join(allowed, ", "))
			return Refuse(http.StatusMethodNotAllowed, "", "this path takes only %s", strings.Join(allowed, " and "))
		}}))
	}
	unknown := r.serve(Route{Handle: func(*Call) error {
		return Refuse(http.StatusNotFound, "", "there is no such route; /openapi.json lists them")
	}})
	mux.Handle("/v1/", unknown)
	if dashboard == nil {
		mux.Handle("/", unknown)
	} else {
		mux.HandleFunc("/", func(writer http.ResponseWriter, request *http.Request) {
			writer.(*Call).route = "dashboard"
			dashboard.ServeHTTP(writer, request)
		})
	}
	return http.HandlerFunc(func(writer http.ResponseWriter, request *http.Request) {
		c := newCall(r, writer, request)
		if i := slices.IndexFunc(claiming, func(route Route) bool { return route.Claims(request) }); i >= 0 {
			r.serve(claiming[i])(c, request)
		} else {
			if r.Rewrite != nil {
				r.Rewrite(request)
			}
			mux.ServeHTTP(c, request)
		}
		c.extendWriteDeadline(0) // This bounds the server's own last write.
		status, took := cmp.Or(c.status, http.StatusOK), time.Since(c.Began)
		// The URL may hold a token, so only the route's pattern is logged.
		r.Log.Debug("request", "route", c.route, "status", status, "token", c.Caller.ID, "took", took)
		if r.Observe != nil {
			r.Observe(c.route, status, took)
		}
		if c.cutShort {
			c.breakOff()
		}
	})
}

func (r *Router) serve(route Route) http.HandlerFunc {
	return func(writer http.ResponseWriter, _ *http.Request) {
		c := writer.(*Call)
		c.route = cmp.Or(route.Pattern, unknownRoute)
		c.Header().Set("Cache-Control", "no-store")
		c.Header().Set("X-Content-Type-Options", "nosniff")
		defer func() { _ = c.endStreams() }() // A reply has been sent by then.
		err := r.check(c, route)
		if err == nil {
			if route.Streams && route.Audience != Everyone {
				c.Guard(c.Caller.ID)
			}
			c.Results = r.Results.For(c.Caller.ID)
			defer c.Results.Release()
			err = route.Handle(c)
		}
		if err != nil {
			r.fail(c, route, err)
		}
	}
}

// check sets the call's Caller and Query. It refuses a mistyped parameter, which would otherwise act on the wrong queue or drop a filter.
func (r *Router) check(c *Call, route Route) (err error) {
	if route.Audience == Everyone {
		return nil
	}
	if c.Caller, err = r.Tokens.Authenticate(c.Context(), access.Bearer(c.Request)); err != nil {
		return err
	}
	if route.Audience == Operators && !c.Caller.Operator {
		return fmt.Errorf("%w: this route needs an operator's token", access.ErrForbidden)
	}
	if route.Query == nil {
		return nil
	}
	if c.Query, err = url.ParseQuery(c.Request.URL.RawQuery); err != nil {
		return Refuse(http.StatusBadRequest, "", "the query string cannot be read: %.200v", err)
	}
	var known []string
	for _, parameter := range route.Query {
		known = append(known, parameter.Name)
		if _, repeats := parameter.Type.([]string); !repeats && len(c.Query[parameter.Name]) > 1 {
			return Refuse(http.StatusBadRequest, parameter.Name, "appears twice")
		}
	}
	for name := range c.Query {
		if !slices.Contains(known, name) {
			return Refuse(http.StatusBadRequest, fmt.Sprintf("%.64s", name), "unknown parameter; this route takes %s", strings.Join(known, ", "))
		}
	}
	return nil
}

// fail answers with a problem. The cause of a fault of ours can name servers, so it goes only to the log.
func (r *Router) fail(c *Call, route Route, err error) {
	if c.status != 0 {
		r.Log.Debug("an answer was cut short", "route", c.route, "error", err)
		c.cutShort = route.Streams && c.status != http.StatusSwitchingProtocols
		return
	}
	cause := context.Cause(c.Context())
	// A body that fails also ends the context, and so is the cause of all else.
	problem := Explain(cmp.Or(c.endStreams(), err))
	if cause != nil && (problem == nil || errors.Is(cause, access.ErrBadToken)) {
		if problem = Explain(cause); problem == nil {
			const statusCallerLeft = 499 // This status is only ever logged and counted.
			c.WriteHeader(statusCallerLeft)
			return
		}
	}
	if problem == nil {
		r.Log.Warn("cannot serve a request", "route", c.route, "error", err)
		problem = Refuse(http.StatusServiceUnavailable, "", "the gateway cannot serve this just now, and its log says why; try again")
	}
	status := problem.Status
	switch status {
	case http.StatusUnauthorized:
		c.Header().Set("WWW-Authenticate", access.Challenge)
	case http.StatusTooManyRequests, http.StatusServiceUnavailable:
		c.Header().Set("Retry-After", "1")
		// A client that tries again at once would only lose the reason.
		if c.AdviseRetry(err); problem.Quota == "" {
			status = cmp.Or(route.RetryStatus, status)
		}
	}
	if !c.bodyRead.Load() {
		c.Header().Set("Connection", "close")
	}
	reply := Problem{Title: http.StatusText(status), Status: status, Detail: problem.Detail, Field: problem.Field, Holds: problem.Holds, Quota: problem.Quota}
	if c.writeJSON(status, ProblemType, reply) == nil && !c.bodyRead.Load() {
		c.drainBody()
	}
}

// AdviseRetry tells a caller that a budget has refused when to try again. For any other error it does nothing.
func (c *Call) AdviseRetry(err error) {
	if exceeded, ok := errors.AsType[*quotas.Exceeded](err); ok {
		c.Header().Set("Retry-After", fmt.Sprint(int(math.Ceil(exceeded.RetryAfter.Seconds()))))
	}
}

// ProblemType is the media type of a Problem.
const ProblemType = "application/problem+json"

// Problem is an error that is meant for the caller, in the form of RFC 9457.
type Problem struct {
	Title  string          `json:"title"`
	Status int             `json:"status"`
	Detail string          `json:"detail"`
	Field  string          `json:"field,omitempty" doc:"The field or parameter at fault, such as steps[2].limits.cpus."`
	Holds  *admin.Holdings `json:"holds,omitempty" doc:"What the queue holds, where its removal was not confirmed."`
	Quota  string          `json:"quota,omitempty" doc:"The budget that the queue has spent: cpu_s_per_day or storage_mb."`
}

func (p *Problem) Error() string { return p.Detail }

// Refuse makes a problem. The field may be empty.
func Refuse(status int, field, format string, args ...any) *Problem {
	detail := fmt.Sprintf(format, args...)
	if field != "" {
		detail = field + ": " + detail
	}
	return &Problem{Status: status, Field: field, Detail: detail}
}

// knownErrors are those whose text is meant for callers. The first that matches counts.
var knownErrors = []struct {
	err    error
	status int
	field  string
}{
	{access.ErrNoToken, http.StatusUnauthorized, ""},
	{access.ErrBadToken, http.StatusUnauthorized, ""},
	{access.ErrForbidden, http.StatusForbidden, ""},
	{broker.ErrUnknownQueue, http.StatusNotFound, "queue"},
	{broker.ErrNotFound, http.StatusNotFound, ""},
	{broker.ErrQueueFull, http.StatusTooManyRequests, ""},
	{broker.ErrBucketFull, http.StatusInsufficientStorage, ""},
	{broker.ErrDisconnected, http.StatusServiceUnavailable, ""},
	{broker.ErrSandboxID, http.StatusConflict, "id"},
	{broker.ErrSandboxState, http.StatusConflict, ""},
	{broker.ErrSandboxEnded, http.StatusGone, ""},
	{broker.ErrNoHolder, http.StatusServiceUnavailable, ""},
	{ledger.ErrInputExpired, http.StatusGone, ""},
	{upload.ErrTooLarge, http.StatusRequestEntityTooLarge, ""},
	{upload.ErrTooDeep, http.StatusBadRequest, ""},
	{upload.ErrTooMany, http.StatusBadRequest, ""},
	{memory.ErrBusy, http.StatusTooManyRequests, ""},
	{upload.ErrIncomplete, http.StatusBadRequest, ""},
	{store.ErrReportsBusy, http.StatusTooManyRequests, ""},
	{store.ErrReportTooSlow, http.StatusServiceUnavailable, ""},
}

// Explain returns what the caller may be told of an error, or nil if it is a fault of ours.
func Explain(err error) *Problem {
	if problem, ok := errors.AsType[*Problem](err); ok {
		return problem
	}
	if invalid, ok := errors.AsType[*jobs.InvalidError](err); ok {
		return Refuse(http.StatusBadRequest, invalid.Field, "%s", invalid.Problem)
	}
	if notOffered, ok := errors.AsType[*plan.NotOfferedError](err); ok {
		return Refuse(http.StatusUnprocessableEntity, notOffered.Field, "%s", notOffered.Problem)
	}
	if exceeded, ok := errors.AsType[*quotas.Exceeded](err); ok {
		return &Problem{Status: http.StatusTooManyRequests, Detail: exceeded.Error(), Quota: exceeded.Quota}
	}
	if refusal, ok := errors.AsType[*sandboxio.Error](err); ok {
		return Refuse(refusal.Status(), "", "%.1000s", refusal.Message)
	}
	if errors.As(err, new(admin.ConflictError)) {
		return Refuse(http.StatusConflict, "", "%s", err)
	}
	if broker.LacksStorage(err) {
		return Refuse(http.StatusInsufficientStorage, "", "%s", err)
	}
	if errors.Is(err, upload.ErrIncomplete) && errors.Is(err, os.ErrDeadlineExceeded) {
		return Refuse(http.StatusRequestTimeout, "", "the body stalled, or came slower than %d KiB a second", minRate>>10)
	}
	for _, known := range knownErrors {
		if errors.Is(err, known.err) {
			return &Problem{Status: known.status, Field: known.field, Detail: err.Error()}
		}
	}
	return nil
}
