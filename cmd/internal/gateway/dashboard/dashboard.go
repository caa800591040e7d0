// Package dashboard serves the operators' pages. They are rendered here, and need nothing from elsewhere.
package dashboard

import (
	"context"
	"embed"
	"errors"
	"fmt"
	"html/template"
	"net/http"

	"golang.org/x/sync/semaphore"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/access"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/ledger"
)

//go:embed pages assets
var files embed.FS

const (
	contentPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
		"form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
	// pageTimeout also ends the page's queries, so a wide search cannot hold a connection for long.
	pageTimeout  = store.ReportTimeout
	maxFormBytes = 8 << 10
	maxLoads     = 2
)

type dashboard struct {
	ledger   *ledger.Ledger
	broker   *broker.Broker
	store    *store.Store
	tokens   *access.Authenticator
	sessions *sessions
	pages    map[string]*template.Template
	// loads is held while a whole job or result is in memory, as either can take hundreds of megabytes.
	loads *semaphore.Weighted
}

// New returns the handler of every page. It checks its callers itself.
func New(ledger *ledger.Ledger, broker *broker.Broker, store *store.Store) http.Handler {
	d := &dashboard{
		ledger: ledger, broker: broker, store: store, tokens: access.NewAuthenticator(store), sessions: newSessions(store), pages: parsePages(),
		loads: semaphore.NewWeighted(maxLoads),
	}
	mux := http.NewServeMux()
	mux.Handle("GET /assets/{name}", http.FileServerFS(files))
	mux.Handle("GET /login", d.public(d.loginPage))
	mux.Handle("POST /login", d.public(d.logIn))
	mux.Handle("POST /logout", d.private(d.logOut))
	mux.Handle("GET /{$}", d.private(d.overview))
	mux.Handle("GET /limits", d.private(d.limits))
	mux.Handle("GET /queues/{queue}", d.private(d.queue))
	mux.Handle("GET /jobs", d.private(d.history))
	mux.Handle("GET /jobs/{queue}/{id}", d.private(d.job))
	mux.Handle("POST /jobs/{queue}/{id}/cancel", d.private(d.cancel))
	mux.Handle("GET /jobs/{queue}/{id}/output", d.private(d.output))
	mux.Handle("GET /jobs/{queue}/{id}/artifact", d.private(d.artifact))
	mux.Handle("/", d.private(func(*visit) error { return &refusal{http.StatusNotFound, "There is no such page."} }))
	guarded := http.NewCrossOriginProtection().Handler(mux)
	return http.HandlerFunc(func(writer http.ResponseWriter, request *http.Request) {
		writer.Header().Set("Content-Security-Policy", contentPolicy)
		writer.Header().Set("X-Content-Type-Options", "nosniff")
		writer.Header().Set("Referrer-Policy", "same-origin")
		writer.Header().Set("Cache-Control", "no-store")
		request.Body = http.MaxBytesReader(writer, request.Body, maxFormBytes)
		guarded.ServeHTTP(writer, request)
	})
}

// visit is one request.
type visit struct {
	writer  http.ResponseWriter
	request *http.Request
	// ctx ends after pageTimeout.
	ctx      context.Context //nolint:containedctx // A visit lasts no longer than its request.
	admitted bool
	// formKey is set for a visitor with a session, whose forms must bring it back.
	formKey string
}

func (v *visit) redirect(path string) error {
	http.Redirect(v.writer, v.request, path, http.StatusSeeOther)
	return nil
}

func (d *dashboard) public(handle func(*visit) error) http.Handler {
	return http.HandlerFunc(func(writer http.ResponseWriter, request *http.Request) {
		ctx, cancel := context.WithTimeout(request.Context(), pageTimeout)
		defer cancel()
		v := &visit{writer: writer, request: request, ctx: ctx}
		if err := handle(v); err != nil && request.Context().Err() == nil {
			d.fail(v, err)
		} else if err != nil {
			writer.WriteHeader(http.StatusServiceUnavailable)
		}
	})
}

func (d *dashboard) private(handle func(*visit) error) http.Handler {
	return d.public(func(v *visit) error {
		if err := d.admit(v); err != nil {
			return err
		}
		return handle(v)
	})
}

// refusal is an error whose text is meant for the visitor.
type refusal struct {
	status  int
	message string
}

func (r *refusal) Error() string { return r.message }

func (d *dashboard) fail(v *visit, err error) {
	refused := d.explain(v, err)
	if refused.status == http.StatusUnauthorized {
		v.writer.Header().Set("WWW-Authenticate", `Bearer realm="sandpit"`)
	}
	if !v.admitted && refused.status < http.StatusInternalServerError {
		err = d.render(v, refused.status, "login", "Log in", loginForm{Problem: refused.message, Next: destination(v.request)})
	} else {
		err = d.render(v, refused.status, "problem", http.StatusText(refused.status), refused.message)
	}
	if err != nil {
		d.ledger.Log.Error("cannot render a page", "error", err)
		http.Error(v.writer, refused.message, refused.status)
	}
}

// explain keeps the cause of a fault of ours for the log, as it can name servers.
func (d *dashboard) explain(v *visit, err error) *refusal {
	if refused, ok := errors.AsType[*refusal](err); ok {
		return refused
	}
	if invalid, ok := errors.AsType[*jobs.InvalidError](err); ok {
		return &refusal{http.StatusBadRequest, invalid.Error()}
	}
	if errors.Is(err, broker.ErrNotFound) || errors.Is(err, broker.ErrUnknownQueue) {
		return &refusal{http.StatusNotFound, err.Error()}
	}
	if errors.Is(err, store.ErrReportsBusy) {
		return &refusal{http.StatusTooManyRequests, err.Error()}
	}
	if errors.Is(err, store.ErrReportTooSlow) {
		return &refusal{http.StatusServiceUnavailable, err.Error()}
	}
	d.ledger.Log.Warn("cannot serve a page", "route", v.request.Pattern, "error", err)
	if v.ctx.Err() != nil {
		return &refusal{http.StatusServiceUnavailable, fmt.Sprintf("This page took over %v. Try a shorter span of time.", pageTimeout)}
	}
	return &refusal{http.StatusServiceUnavailable, "This page cannot be served just now. The gateway's log says why."}
}
