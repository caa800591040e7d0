package gateway

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/access"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/intake"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/upload"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/plan"
)

const (
	problemType = "application/problem+json"
	// statusCallerLeft is only ever logged and counted.
	statusCallerLeft = 499
)

// Problem is an error as RFC 9457 has it.
type Problem struct {
	Title  string `json:"title"`
	Status int    `json:"status"`
	Detail string `json:"detail"`
	Field  string `json:"field,omitempty" doc:"The field or parameter at fault, such as steps[2].limits.cpus."`
}

func (p *Problem) Error() string { return p.Detail }

func refuse(status int, field, format string, args ...any) *Problem {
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
	{broker.ErrDisconnected, http.StatusServiceUnavailable, ""},
	{intake.ErrConflict, http.StatusConflict, "id"},
	{upload.ErrTooLarge, http.StatusRequestEntityTooLarge, ""},
	{upload.ErrTooDeep, http.StatusBadRequest, ""},
	{upload.ErrTooMany, http.StatusBadRequest, ""},
	{upload.ErrBusy, http.StatusTooManyRequests, ""},
	{upload.ErrBroken, http.StatusBadRequest, ""},
	{store.ErrReportsBusy, http.StatusTooManyRequests, ""},
	{store.ErrReportTooSlow, http.StatusServiceUnavailable, ""},
	{errStopping, http.StatusServiceUnavailable, ""},
}

// explain gives nil for a fault of ours.
func explain(err error) *Problem {
	if problem, ok := errors.AsType[*Problem](err); ok {
		return problem
	}
	if invalid, ok := errors.AsType[*jobs.InvalidError](err); ok {
		return refuse(http.StatusBadRequest, invalid.Field, "%s", invalid.Problem)
	}
	if notOffered, ok := errors.AsType[*plan.NotOfferedError](err); ok {
		return refuse(http.StatusUnprocessableEntity, notOffered.Field, "%s", notOffered.Problem)
	}
	if errors.Is(err, upload.ErrBroken) && errors.Is(err, os.ErrDeadlineExceeded) {
		return refuse(http.StatusRequestTimeout, "", "the body stalled, or came slower than %d KiB a second", leastRate>>10)
	}
	for _, known := range knownErrors {
		if errors.Is(err, known.err) {
			return &Problem{Status: known.status, Field: known.field, Detail: err.Error()}
		}
	}
	return nil
}

// fail answers with a problem. The cause of a fault of ours can name servers, so it goes only to the log.
func (g *Gateway) fail(c *call, err error) {
	if c.status != 0 {
		g.log.Debug("an answer was cut short", "route", c.route, "error", err)
		return
	}
	problem := explain(err)
	if cause := context.Cause(c.request.Context()); problem == nil && cause != nil {
		if problem = explain(cause); problem == nil {
			c.WriteHeader(statusCallerLeft)
			return
		}
	}
	if problem == nil {
		g.log.Warn("cannot serve a request", "route", c.route, "error", err)
		problem = refuse(http.StatusServiceUnavailable, "", "the gateway cannot serve this just now, and its log says why; try again")
	}
	switch problem.Status {
	case http.StatusUnauthorized:
		c.Header().Set("WWW-Authenticate", `Bearer realm="sandpit"`)
	case http.StatusTooManyRequests, http.StatusServiceUnavailable:
		c.Header().Set("Retry-After", "1")
		// SandboxFusion's clients try again after this status alone.
		if c.request.URL.Path == runCodePath {
			problem.Status = http.StatusGatewayTimeout
		}
	}
	problem.Title = http.StatusText(problem.Status)
	if !c.body.whole {
		c.Header().Set("Connection", "close")
	}
	if c.send(problem.Status, problemType, problem) == nil && !c.body.whole {
		c.linger()
	}
}
