// Package dashboard serves the operators' pages. They are rendered on the server, and load nothing from other hosts.
package dashboard

import (
	"bytes"
	"context"
	"embed"
	"fmt"
	"html/template"
	"io"
	"log/slog"
	"math"
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/text/language"
	"golang.org/x/text/message"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/access"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/search"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/web"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
)

//go:embed pages assets
var files embed.FS

const (
	contentPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; " +
		"form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
	// pageTimeout also ends the page's queries, so a wide search cannot hold a connection for long.
	pageTimeout  = store.ReportTimeout
	maxFormBytes = 8 << 10
	maxLoads     = 2
)

// Ledger is what the pages need of the ledger.
type Ledger interface {
	Get(ctx context.Context, queue, id string) (jobs.Result, error)
	State(ctx context.Context, queue, id string) (jobs.Result, error)
	ReadJob(ctx context.Context, queue, id string, read func(io.Reader) error) error
	Replay(ctx context.Context, queue, id string, reserve func(ctx context.Context, size int64) error) (jobs.Job, error)
}

// Broker is what the pages need of NATS.
type Broker interface {
	Check() error
	Queues(ctx context.Context) ([]string, error)
	Queued(ctx context.Context, queue, id string) (broker.Message, error)
	Scan(ctx context.Context, queue string, from uint64, each func(broker.Message) bool) error
	Publish(ctx context.Context, message broker.Message) (seq uint64, err error)
	Cancel(ctx context.Context, queue, id string) error
	Cancelled(ctx context.Context, queue, id string) (bool, error)
	Wait(ctx context.Context, queue, id string, lookup broker.Lookup) (jobs.Result, error)
	Follow(ctx context.Context, queue, id string, after uint64, lookup broker.Lookup, each func(jobs.Frame) error) error
	OpenArtifact(ctx context.Context, result jobs.Result, path string) (content io.ReadCloser, size int64, err error)
}

// Store is what the pages need of Postgres.
type Store interface {
	TokenStore
	UsageStore
	search.Store
	Summary(ctx context.Context, queue, id string) (store.Record, error)
	Attempts(ctx context.Context, queue, id string) ([]store.Attempt, error)
	Queues(ctx context.Context) ([]store.QueueStatus, error)
	Workers(ctx context.Context) ([]store.Worker, error)
	Pools(ctx context.Context) ([]store.Pool, error)
	Trends(ctx context.Context, from time.Time, interval time.Duration) ([]store.Trend, error)
	LimitsHit(ctx context.Context, from time.Time, most int) ([]store.LimitHits, error)
	Sandbox(ctx context.Context, queue, id string) (store.Sandbox, error)
	SandboxCounts(ctx context.Context) ([]store.SandboxCounts, error)
	SearchSandboxes(ctx context.Context, filter store.SandboxSearch) ([]store.Sandbox, error)
	Snapshots(ctx context.Context, queue, sandbox string, limit int) ([]jobs.Snapshot, error)
	Commands(ctx context.Context, queue, sandbox string, after store.Position, limit int) ([]store.Command, error)
}

type dashboard struct {
	ledger   Ledger
	broker   Broker
	store    Store
	log      *slog.Logger
	sessions *sessions
	// loads is held while a whole job or result is in memory, as either can take hundreds of megabytes.
	loads *semaphore.Weighted
}

// New returns the handler of every page. It checks its callers itself.
func New(ledger Ledger, broker Broker, store Store, log *slog.Logger) http.Handler {
	d := &dashboard{ledger: ledger, broker: broker, store: store, log: log, sessions: newSessions(store), loads: semaphore.NewWeighted(maxLoads)}
	mux := http.NewServeMux()
	mux.Handle("GET /assets/{name}", http.FileServerFS(files))
	mux.Handle("GET /login", d.public(d.loginPage))
	mux.Handle("POST /login", d.public(d.logIn))
	mux.Handle("POST /logout", d.private(d.logOut))
	mux.Handle("GET /{$}", d.private(d.overview))
	mux.Handle("GET /limits", d.private(d.limits))
	mux.Handle("GET /usage", d.private(d.usage))
	mux.Handle("GET /queues/{queue}", d.private(d.queue))
	mux.Handle("GET /jobs", d.private(d.history))
	mux.Handle("GET /jobs/{queue}/{id}", d.private(d.job))
	mux.Handle("POST /jobs/{queue}/{id}/cancel", d.private(d.cancel))
	mux.Handle("POST /jobs/{queue}/{id}/replay", d.private(d.replay))
	mux.Handle("GET /jobs/{queue}/{id}/output", d.private(d.output))
	mux.Handle("GET /jobs/{queue}/{id}/artifact", d.private(d.artifact))
	mux.Handle("GET /sandboxes", d.private(d.sandboxes))
	mux.Handle("GET /sandboxes/{queue}/{id}", d.private(d.sandbox))
	mux.Handle("/", d.private(func(*pageRequest) error { return web.Refuse(http.StatusNotFound, "", "There is no such page.") }))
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

// pageRequest is one request for a page.
type pageRequest struct {
	writer  http.ResponseWriter
	request *http.Request
	// ctx ends after pageTimeout.
	ctx      context.Context //nolint:containedctx // It lasts no longer than the request.
	loggedIn bool
	// tokenID is that of the operator, once logged in.
	tokenID string
	// csrfToken is set for a user with a session cookie, whose forms must send it back.
	csrfToken string
}

func (r *pageRequest) redirect(path string) error {
	http.Redirect(r.writer, r.request, path, http.StatusSeeOther)
	return nil
}

func (d *dashboard) public(handle func(*pageRequest) error) http.Handler {
	return http.HandlerFunc(func(writer http.ResponseWriter, request *http.Request) {
		ctx, cancel := context.WithTimeout(request.Context(), pageTimeout)
		defer cancel()
		r := &pageRequest{writer: writer, request: request, ctx: ctx}
		if err := handle(r); err != nil && request.Context().Err() == nil {
			d.fail(r, err)
		} else if err != nil {
			writer.WriteHeader(http.StatusServiceUnavailable)
		}
	})
}

func (d *dashboard) private(handle func(*pageRequest) error) http.Handler {
	return d.public(func(r *pageRequest) error {
		if err := d.authenticate(r); err != nil {
			return err
		}
		return handle(r)
	})
}

// fail shows an error, on the login form if the user is not logged in. The cause of a fault of ours can name servers, so it goes only to the log.
func (d *dashboard) fail(r *pageRequest, err error) {
	problem := web.Explain(err)
	if problem == nil {
		d.log.Warn("cannot serve a page", "route", r.request.Pattern, "error", err)
		problem = web.Refuse(http.StatusServiceUnavailable, "", "This page cannot be served just now. The gateway's log says why.")
		if r.ctx.Err() != nil {
			problem.Detail = fmt.Sprintf("This page took over %v. Try a shorter span of time.", pageTimeout)
		}
	}
	if problem.Status == http.StatusUnauthorized {
		r.writer.Header().Set("WWW-Authenticate", access.Challenge)
	}
	if !r.loggedIn && problem.Status < http.StatusInternalServerError {
		err = r.render(problem.Status, "login", "Log in", loginForm{Problem: problem.Detail, Next: destination(r.request)})
	} else {
		err = r.render(problem.Status, "problem", http.StatusText(problem.Status), problem.Detail)
	}
	if err != nil {
		d.log.Error("cannot render a page", "error", err)
		http.Error(r.writer, problem.Detail, problem.Status)
	}
}

var imageTag = regexp.MustCompile(`[:@][^/]*$`)

var formats = template.FuncMap{
	"count": count, "ms": milliseconds, "bytes": byteSize, "number": number, "percent": percent, "clip": clip,
	"jobPath": jobPath, "sandboxPath": sandboxPath, "spender": spenderName, "hours": hours,
	"hoursOfSeconds": func(s float64) string { return hours(s * 1000) },
	"seconds":        func(s float64) string { return milliseconds(s * 1000) },
	"when":           func(at time.Time) string { return at.UTC().Format(time.DateTime) },
	"ago": func(at time.Time) string {
		return milliseconds(max(time.Since(at).Round(time.Second).Seconds(), 0) * 1000)
	},
	"left": func(at time.Time) string {
		return milliseconds(max(time.Until(at).Round(time.Second).Seconds(), 0) * 1000)
	},
	"untagged": func(image string) string { return imageTag.ReplaceAllString(image, "") },
	"join":     strings.Join,
}

// templates are parsed on first use, so that commands which serve no page do not pay for them.
var templates = sync.OnceValue(func() map[string]*template.Template {
	pages := map[string]*template.Template{}
	for _, name := range []string{"login", "problem", "overview", "history", "queue", "job", "limits", "usage", "sandboxes", "sandbox"} {
		pages[name] = template.Must(template.New("layout.html").Funcs(formats).ParseFS(files, "pages/layout.html", "pages/parts.html", "pages/"+name+".html"))
	}
	return pages
})

// layoutData is what the layout is given. A page's own template is given Page.
type layoutData struct {
	Name, Title string
	LoggedIn    bool
	CSRFToken   string
	Page        any
}

// render writes nothing unless the whole page can be made.
func (r *pageRequest) render(status int, name, title string, page any) error {
	var body bytes.Buffer
	if err := templates()[name].Execute(&body, layoutData{name, title, r.loggedIn, r.csrfToken, page}); err != nil {
		return err
	}
	r.writer.Header().Set("Content-Type", "text/html; charset=utf-8")
	r.writer.WriteHeader(status)
	_, _ = body.WriteTo(r.writer) // It fails only when the user has left.
	return nil
}

func jobPath(queue, id string) string {
	return "/jobs/" + url.PathEscape(queue) + "/" + url.PathEscape(id)
}

func count(n int64) string { return message.NewPrinter(language.English).Sprint(n) }

// number keeps three significant digits, or all those before the decimal point.
func number(value float64) string {
	if value >= 100 {
		return count(int64(math.Round(value)))
	}
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(value, 'g', 3, 64), 64)
	return strconv.FormatFloat(rounded, 'f', -1, 64)
}

type unit struct {
	size float64
	name string
}

// unitFor gives the first of the units that the value fills, or else the last.
func unitFor(value float64, units []unit) unit {
	for len(units) > 1 && value < units[0].size {
		units = units[1:]
	}
	return units[0]
}

func inUnits(value float64, units ...unit) string {
	chosen := unitFor(value, units)
	return number(value/chosen.size) + " " + chosen.name
}

func milliseconds(ms float64) string {
	return inUnits(ms, unit{86400e3, "d"}, unit{3600e3, "h"}, unit{60e3, "min"}, unit{1e3, "s"}, unit{1, "ms"})
}

var sizeUnits = []unit{{1 << 30, "GB"}, {1 << 20, "MB"}, {1 << 10, "KB"}, {1, "B"}}

func byteSize(size int64) string { return inUnits(float64(size), sizeUnits...) }

// percent never rounds a part up to the whole.
func percent(part, whole int64) string {
	if whole == 0 {
		return "0%"
	}
	share := 100 * float64(part) / float64(whole)
	if part < whole {
		share = min(share, 99.9)
	}
	return number(share) + "%"
}

// clip cuts the middle out of a text that is too long for a page.
func clip(maxBytes int, text string) string {
	if len(text) > maxBytes {
		text = fmt.Sprintf("%s\n[… %s not shown …]\n%s", text[:maxBytes/2], byteSize(int64(len(text)-maxBytes)), text[len(text)-maxBytes/2:])
	}
	return strings.ToValidUTF8(text, "\ufffd")
}
