// Package access serves a live sandbox's files, processes and ports. Package sandboxio is its client, and lists the routes.
// Callers and the sandbox are both hostile.
package access

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"math"
	"net"
	"net/http"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sandpit-run/sandpit/jobs/queue/broker/sandboxio"
	"github.com/sandpit-run/sandpit/runtimes"
)

// ErrEnded, as the cause of the end of Serve's context, says that the processes do not go on anywhere. They are then recorded as killed.
var ErrEnded = errors.New("the sandbox's processes have ended")

// Target is the sandbox to serve. All its functions are required, and may be called concurrently.
type Target struct {
	Sandbox runtimes.Live
	// Env gives the variables that a process's own are laid over.
	Env func() []string
	// Dir is a process's default folder.
	Dir string
	// Shell runs a command that is a line. It defaults to /bin/sh.
	Shell string
	// MaxFileBytes, unless 0, bounds a file, and an archive that is sent in.
	MaxFileBytes int64
	// Touch is called for each request but that for samples, and whenever bytes pass. It must be cheap.
	Touch   func()
	Samples func() []sandboxio.Sample
	// Record is called once for each process that ends, but for contexts. One that an earlier Serve started has an empty Origin.
	Record func(process runtimes.Launched, origin Origin, outcome runtimes.Outcome)
	Log    *slog.Logger
}

const (
	// patience is how long a caller may take over a request's head, or over JSON either way.
	patience     = 30 * time.Second
	maxJSONBytes = 2 << 20
)

type server struct {
	Target
	// ctx ends with Serve, for what outlives a request.
	ctx context.Context
	// bulky takes turns at JSON that may be large, and attached counts the streams of output.
	bulky, attached chan struct{}
	// unrecorded counts the processes that run or wait for Record.
	unrecorded atomic.Int64

	mu       sync.Mutex
	stopped  bool
	tasks    sync.WaitGroup
	watchers map[string]*watcher
}

// Serve closes the listener, and returns once ctx has ended and no call on the sandbox is left. The sandbox must not be frozen at first.
// If it is to go on from a checkpoint, end ctx before it is destroyed, as its death counts as that of its processes.
func Serve(ctx context.Context, listener net.Listener, target Target) {
	const bulkyAtOnce, maxAttached = 4, 128
	target.Log = cmp.Or(target.Log, slog.New(slog.DiscardHandler))
	target.MaxFileBytes = cmp.Or(target.MaxFileBytes, math.MaxInt64)
	s := &server{
		Target: target, ctx: ctx, watchers: map[string]*watcher{},
		bulky: make(chan struct{}, bulkyAtOnce), attached: make(chan struct{}, maxAttached),
	}
	s.adoptProcesses()
	web := &http.Server{
		Handler: s.routes(), ReadHeaderTimeout: patience, MaxHeaderBytes: 32 << 10,
		ErrorLog:    slog.NewLogLogger(s.Log.Handler(), slog.LevelWarn),
		BaseContext: func(net.Listener) context.Context { return ctx },
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			return context.WithValue(ctx, connKey{}, conn)
		},
	}
	web.SetKeepAlivesEnabled(false)
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	if err := web.Serve(listener); ctx.Err() == nil && !errors.Is(err, net.ErrClosed) {
		s.Log.Warn("a sandbox takes no more connections", "error", err)
	}
	// Processes are still recorded if only the listener has gone.
	<-ctx.Done()
	_ = web.Close()
	s.mu.Lock()
	s.stopped = true
	s.mu.Unlock()
	s.tasks.Wait()
}

func (s *server) routes() http.Handler {
	mux := http.NewServeMux()
	for pattern, serve := range map[string]func(*call) error{
		"GET /files":                       s.withFiles(s.readFile),
		"PUT /files":                       s.withFiles(s.writeFile),
		"DELETE /files":                    s.withFiles(removeFile),
		"GET /files/stat":                  s.withFiles(statFile),
		"GET /files/list":                  s.withFiles(s.listFolder),
		"POST /files/mkdir":                s.withFiles(makeFolder),
		"POST /files/move":                 s.withFiles(moveFile),
		"GET /files/attributes":            s.withFiles(readAttributes),
		"PUT /files/attributes":            s.withFiles(s.writeAttributes),
		"GET /files/watch":                 s.withFiles(watchFolder),
		"POST /files/watchers":             s.withFiles(s.openWatcher),
		"GET /files/watchers/{watcher}":    s.pollWatcher,
		"DELETE /files/watchers/{watcher}": s.closeWatcher,
		"POST /processes":                  s.startProcess,
		"GET /processes":                   s.listProcesses,
		"GET /processes/{process}":         s.withProcess(describeProcess),
		"DELETE /processes/{process}":      s.withProcess(s.killProcess),
		"GET /processes/{process}/output":  s.withProcess(s.attach),
		"POST /processes/{process}/input":  s.withProcess(s.input),
		"POST /processes/{process}/resize": s.withProcess(s.resize),
		"POST /processes/{process}/signal": s.withProcess(s.signal),
		"GET /tunnels/{port}":              s.tunnel,
		"/": func(c *call) error {
			return refuse(sandboxio.KindNotFound, "a sandbox has no route %.20s %.200q", c.request.Method, c.request.URL.Path)
		},
	} {
		mux.Handle(pattern, s.handler(s.Touch, serve))
	}
	mux.Handle("GET /samples", s.handler(func() {}, func(c *call) error {
		return c.json(http.StatusOK, sandboxio.SampleList{Samples: append([]sandboxio.Sample{}, s.Samples()...)})
	}))
	return mux
}

type connKey struct{}

// gone is closed once a connection's caller has left, which net/http does not notice while a body lies unread.
func gone(conn any) <-chan struct{} {
	if link, ok := conn.(interface{ Gone() <-chan struct{} }); ok {
		return link.Gone()
	}
	return nil
}

func (s *server) handler(touch func(), serve func(*call) error) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if !s.enter() {
			panic(http.ErrAbortHandler)
		}
		defer s.tasks.Done()
		ctx, cancel := context.WithCancel(r.Context())
		defer cancel()
		go func() {
			select {
			case <-gone(ctx.Value(connKey{})):
				cancel()
			case <-ctx.Done():
			}
		}()
		touch()
		c := &call{ctx: ctx, request: r, writer: w, control: http.NewResponseController(w), touch: touch}
		err := serve(c)
		switch {
		case err == nil:
		case ctx.Err() != nil:
			panic(http.ErrAbortHandler)
		case !c.begun:
			refusal := s.explain(err)
			_ = c.json(refusal.Status(), refusal)
		default:
			if c.framed {
				_ = c.frame(sandboxio.Frame{Failure: s.explain(err)})
			}
			// Without its last chunk, the body cannot pass for a whole one.
			_ = c.control.Flush()
			panic(http.ErrAbortHandler)
		}
	}
}

// enter has Serve wait for a task, unless it is too late for one.
func (s *server) enter() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.stopped {
		s.tasks.Add(1)
	}
	return !s.stopped
}

func refuse(kind sandboxio.Kind, format string, args ...any) error {
	return &sandboxio.Error{Kind: kind, Message: fmt.Sprintf(format, args...)}
}

// explain keeps the text of our own faults for the log.
func (s *server) explain(err error) *sandboxio.Error {
	if refusal, ok := errors.AsType[*sandboxio.Error](err); ok {
		return refusal
	}
	_, refused := errors.AsType[*runtimes.RefusedError](err)
	_, unknownUser := errors.AsType[*runtimes.UserError](err)
	kind := sandboxio.KindInvalid
	switch {
	case unknownUser:
		kind = sandboxio.KindUnknownUser
	case errors.Is(err, os.ErrProcessDone):
		kind = sandboxio.KindProcessEnded
	case !refused && s.died():
		return &sandboxio.Error{Kind: sandboxio.KindUnavailable, Message: "the sandbox has stopped"}
	case !refused:
		s.Log.Warn("a request to a sandbox failed", "error", err)
		return &sandboxio.Error{Kind: sandboxio.KindUnavailable, Message: "the sandbox cannot do that just now"}
	case errors.Is(err, fs.ErrNotExist):
		kind = sandboxio.KindNotFound
	case errors.Is(err, fs.ErrExist):
		kind = sandboxio.KindExists
	case errors.Is(err, fs.ErrPermission):
		kind = sandboxio.KindPermission
	case errors.Is(err, runtimes.ErrTooLarge), errors.Is(err, syscall.ENOSPC):
		kind = sandboxio.KindTooLarge
	case errors.Is(err, syscall.EAGAIN):
		kind = sandboxio.KindTooMany
	}
	return &sandboxio.Error{Kind: kind, Message: err.Error()}
}

func (s *server) died() bool {
	select {
	case <-s.Sandbox.Done():
		return true
	default:
		return false
	}
}

// inTurn bounds the memory that a sandbox's callers can take.
func (s *server) inTurn(c *call, do func() error) error {
	select {
	case s.bulky <- struct{}{}:
		defer func() { <-s.bulky }()
		return do()
	case <-c.ctx.Done():
		return c.ctx.Err()
	}
}

// withJSON reads a request's JSON, and keeps its turn while then uses it.
func (s *server) withJSON(c *call, into any, then func() error) error {
	return s.inTurn(c, func() error {
		_ = c.control.SetReadDeadline(time.Now().Add(patience))
		body := c.body(maxJSONBytes)
		decoder := json.NewDecoder(body)
		decoder.DisallowUnknownFields()
		err := decoder.Decode(into)
		if err == nil {
			if _, end := decoder.Token(); !errors.Is(end, io.EOF) {
				err = errors.New("something follows it")
			}
		}
		_ = c.control.SetReadDeadline(time.Time{})
		if err != nil {
			return body.blame(refuse(sandboxio.KindInvalid, "the body is not the JSON that this route takes: %.300s", err.Error()))
		}
		return then()
	})
}

// call is one request. Its reply begins only with the first byte, so that a refusal can come until then.
type call struct {
	ctx           context.Context
	request       *http.Request
	writer        http.ResponseWriter
	control       *http.ResponseController
	touch         func()
	begun, framed bool
}

func (c *call) query(name string) string { return c.request.URL.Query().Get(name) }

func (c *call) flag(name string) (bool, error) {
	set, err := strconv.ParseBool(cmp.Or(c.query(name), "false"))
	if err != nil {
		return false, refuse(sandboxio.KindInvalid, "%s must be true or false, not %.32q", name, c.query(name))
	}
	return set, nil
}

func (c *call) Write(p []byte) (int, error) {
	c.begun = true
	c.touch()
	return c.writer.Write(p)
}

func (c *call) contentType(name string) { c.writer.Header().Set("Content-Type", name) }

func (c *call) json(status int, value any) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return c.encoded(status, data)
}

func (c *call) encoded(status int, data []byte) error {
	if len(data) >= sandboxio.MaxReplyBytes {
		return refuse(sandboxio.KindTooLarge, "the reply would be above %d MiB", sandboxio.MaxReplyBytes>>20)
	}
	_ = c.control.SetWriteDeadline(time.Now().Add(patience))
	c.contentType("application/json")
	c.writer.Header().Set("Content-Length", strconv.Itoa(len(data)+1))
	c.writer.WriteHeader(status)
	// A caller that is gone or too slow needs no telling, and the length shows that the body is short.
	_, _ = c.Write(append(data, '\n'))
	return nil
}

// done ends a request whose reply has no content.
func (c *call) done(err error) error {
	if err == nil {
		c.writer.WriteHeader(http.StatusNoContent)
	}
	return err
}

func (c *call) frame(frame sandboxio.Frame) error {
	c.framed = true
	c.contentType("application/x-ndjson")
	if err := json.NewEncoder(c).Encode(frame); err != nil {
		return err
	}
	return c.control.Flush()
}

func (c *call) body(maxBytes int64) *body { return &body{call: c, maxBytes: maxBytes} }

// body is a request's, and fails rather than end early.
type body struct {
	call           *call
	read, maxBytes int64
	failure        error
}

func (b *body) Read(p []byte) (int, error) {
	n, err := b.call.request.Body.Read(p)
	b.call.touch()
	b.read += int64(n)
	switch {
	case max(b.read, b.call.request.ContentLength) > b.maxBytes:
		b.failure = refuse(sandboxio.KindTooLarge, "the body is above the limit of %d bytes", b.maxBytes)
	case err != nil && !errors.Is(err, io.EOF):
		b.failure = refuse(sandboxio.KindInvalid, "the body was cut short")
	default:
		return n, err
	}
	return 0, b.failure
}

// blame puts the body's own failure in the place of what came of it.
func (b *body) blame(err error) error {
	if err != nil && b.failure != nil {
		return b.failure
	}
	return err
}
