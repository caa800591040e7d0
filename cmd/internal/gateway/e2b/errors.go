package e2b

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/web"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sandboxio"
)

// apiError is E2B's form of an error, everywhere but in an RPC.
type apiError struct {
	Code    int    `json:"code"`
	Message string `json:"message"`
}

func (e *apiError) Error() string { return e.Message }

func refuse(status int, format string, args ...any) *apiError {
	return &apiError{status, fmt.Sprintf(format, args...)}
}

func invalid(format string, args ...any) *apiError {
	return refuse(http.StatusBadRequest, format, args...)
}

// errGone has the status by which the SDKs know a sandbox that has stopped.
var errGone = refuse(http.StatusBadGateway, "The sandbox was not found, or is paused")

var statusOfKind = map[sandboxio.Kind]int{
	sandboxio.KindUnknownUser:  http.StatusUnauthorized,
	sandboxio.KindTooLarge:     http.StatusInsufficientStorage,
	sandboxio.KindProcessEnded: http.StatusNotFound,
}

// explain gives what the caller may be told. The cause of a fault of ours can name servers, so it goes only to the log.
func (a *API) explain(ctx context.Context, err error) *apiError {
	if refusal, ok := errors.AsType[*apiError](err); ok {
		return refusal
	}
	if refusal, ok := errors.AsType[*sandboxio.Error](err); ok {
		if status, differs := statusOfKind[refusal.Kind]; differs {
			return &apiError{status, refusal.Message}
		}
		return &apiError{refusal.Status(), refusal.Message}
	}
	switch problem := web.Explain(err); {
	case errors.Is(err, broker.ErrSandboxEnded):
		return &apiError{http.StatusNotFound, err.Error()}
	case problem != nil && problem.Status == http.StatusUnprocessableEntity:
		return invalid("%s", problem.Detail)
	case problem != nil:
		return &apiError{problem.Status, problem.Detail}
	case ctx.Err() == nil:
		a.Log.Warn("cannot serve a request of E2B's API", "error", err)
	}
	return refuse(http.StatusServiceUnavailable, "the gateway cannot serve this just now, and its log says why; try again")
}
