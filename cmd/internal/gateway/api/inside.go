package api

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/web"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sandboxio"
)

const (
	linesType = "application/x-ndjson"
	// keyboardQuiet is how long the body of a process's input may pause.
	keyboardQuiet = time.Hour
	// keepAlive is how often a stream of frames gets an empty line, so that proxies keep a quiet one open.
	keepAlive = 10 * time.Second
)

// SandboxFrame is one line of a process's output, or of a watch.
type SandboxFrame sandboxio.Frame

// insideRoutes are those that a sandbox's holder serves. It checks their parameters and bodies too.
func (l live) insideRoutes() []web.Route {
	flag := func(name, doc string) web.Parameter { return web.Parameter{Name: name, Type: false, Doc: doc} }
	text := func(name, doc string) web.Parameter { return web.Parameter{Name: name, Type: "", Doc: doc} }
	file := func(more ...web.Parameter) []web.Parameter {
		return append([]web.Parameter{
			text("path", "A relative one starts at /workspace, and ~ is the user's home."), text("user", "Whose rights to use; by default the sandbox's user's."),
		}, more...)
	}
	archive, bytes := text("archive", "With tar, the body is a whole tree."), web.MediaType("application/octet-stream")
	ok := func(reply any) map[int]any { return map[int]any{200: reply} }
	done, info, frames := map[int]any{204: nil}, ok(jobs.FileInfo{}), ok(SandboxFrame{})
	routes := []web.Route{{
		Pattern: "GET /files", Name: "readFile", Summary: "Download a file or a tree, or list a folder as JSON",
		Query: file(archive, text("type", "With file, a folder is refused.")), Replies: ok(bytes),
	}, {
		Pattern: "PUT /files", Name: "writeFile", Summary: "Upload a file or a tree",
		Query: file(archive, text("mode", "In octal, such as 755.")), Body: bytes, Replies: info,
	}, {
		Pattern: "DELETE /files", Name: "removeFile", Summary: "Remove a path and all below it", Query: file(), Replies: done,
	}, {
		Pattern: "GET /files/stat", Name: "statFile", Summary: "Describe a file, folder or link",
		Query: file(flag("follow", "Describe what a link leads to.")), Replies: info,
	}, {
		Pattern: "GET /files/list", Name: "listFiles", Summary: "List a folder",
		Query: file(web.Parameter{Name: "depth", Type: 0, Doc: "How many levels; by default 1."}), Replies: ok(sandboxio.Listing{}),
	}, {
		Pattern: "POST /files/mkdir", Name: "makeFolder", Summary: "Make a folder, and those above it", Query: file(), Replies: info,
	}, {
		Pattern: "POST /files/move", Name: "moveFile", Summary: "Rename a file or folder", Query: file(text("to", "Its new path.")), Replies: info,
	}, {
		Pattern: "GET /files/watch", Name: "watchFiles", Summary: "Follow the changes in a folder",
		Query: file(flag("recursive", "Watch the whole tree.")), Replies: frames,
	}, {
		Pattern: "POST /processes", Name: "startProcess", Summary: "Start a process in the background",
		Query: []web.Parameter{flag("attach", "Answer with its output, as frames.")}, Body: jobs.Process{}, Replies: map[int]any{201: jobs.ProcessState{}, 200: SandboxFrame{}},
	}, {
		Pattern: "GET /processes", Name: "listProcesses", Summary: "List the processes that run, or have ended lately",
		Query: []web.Parameter{flag("contexts", "Include the interpreters of contexts.")}, Replies: ok(sandboxio.ProcessList{}),
	}, {
		Pattern: "GET /processes/{process}", Name: "getProcess", Summary: "Describe a process, named by its id, or as pid:N or tag:NAME", Replies: ok(jobs.ProcessState{}),
	}, {
		Pattern: "DELETE /processes/{process}", Name: "killProcess", Summary: "Kill a process and all that it started", Replies: done,
	}, {
		Pattern: "GET /processes/{process}/output", Name: "attachProcess", Summary: "Follow a process's output until it ends",
		Query: []web.Parameter{text("from", "An offset, or now. By default, the oldest that is kept.")}, Replies: frames,
	}, {
		Pattern: "POST /processes/{process}/input", Name: "sendInput", Summary: "Stream the body to a process's stdin or terminal",
		Query: []web.Parameter{flag("close", "End its input afterwards.")}, Body: bytes, OptionalBody: true, Replies: done,
	}, {
		Pattern: "POST /processes/{process}/resize", Name: "resizeTerminal", Summary: "Resize a process's terminal", Body: jobs.Terminal{}, Replies: done,
	}, {
		Pattern: "POST /processes/{process}/signal", Name: "signalProcess", Summary: "Send a signal to a process's group", Body: sandboxio.SignalRequest{}, Replies: done,
	}, {
		Pattern: "GET /samples", Name: "listSamples", Summary: "List a sandbox's recent use of CPU, memory and disk", Replies: ok(sandboxio.SampleList{}),
	}}
	for i, route := range routes {
		method, path, _ := strings.Cut(route.Pattern, " ")
		routes[i].Pattern, routes[i].Streams = method+" /v1/sandboxes/{id}"+path, true
		routes[i].Query = append(route.Query, web.QueueParameter)
		routes[i].Handle = func(c *web.Call) error { return l.relay(c, method, path, route.Body != nil) }
	}
	return routes
}

var errNotRunning = web.Refuse(http.StatusServiceUnavailable, "", "the sandbox is still waiting for a worker with room; try again")

// client reaches a sandbox's holder, and waits no longer than startWait for one.
func (l live) client(queue, id string) sandboxio.Client {
	return sandboxio.Client{Queue: queue, ID: id, Dial: func(ctx context.Context) (net.Conn, error) {
		ctx, cancel := context.WithTimeoutCause(ctx, startWait, errNotRunning)
		defer cancel()
		conn, err := l.sandboxes.Dial(ctx, queue, id)
		if err != nil && errors.Is(context.Cause(ctx), errNotRunning) {
			return nil, errNotRunning
		}
		return conn, err
	}}
}

// relay passes a request on to the holder, with none of the caller's headers.
func (l live) relay(c *web.Call, method, path string, hasBody bool) error {
	queue, id, err := named(c)
	if err != nil {
		return err
	}
	var body io.Reader
	if hasBody && c.Request.ContentLength != 0 {
		if err := c.CheckEncoding(); err != nil {
			return err
		}
		var quiet time.Duration
		if strings.HasSuffix(path, "/input") {
			quiet = keyboardQuiet
		}
		body = c.StreamBody(quiet)
	}
	query := maps.Clone(c.Query)
	query.Del("queue")
	// With its dots escaped, a selector cannot step to another of the holder's routes.
	path = strings.Replace(path, "{process}", strings.ReplaceAll(url.PathEscape(c.Request.PathValue("process")), ".", "%2E"), 1)
	request, err := http.NewRequestWithContext(c.Context(), method, "http://sandbox"+path+"?"+query.Encode(), body)
	if err != nil {
		return err
	}
	reply, err := l.client(queue, id).RoundTrip(request)
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	return passOn(c, reply)
}

// passOn gives the caller the holder's reply. That is as hostile as the sandbox, so none of its headers is copied.
func passOn(c *web.Call, reply *http.Response) (err error) {
	kind, _, _ := strings.Cut(reply.Header.Get("Content-Type"), ";")
	c.Header().Set("Content-Security-Policy", "default-src 'none'; sandbox")
	switch {
	case reply.StatusCode/100 != 2:
		refusal := &sandboxio.Error{Message: fmt.Sprintf("the sandbox's worker answered with status %d", reply.StatusCode)}
		_ = json.NewDecoder(io.LimitReader(reply.Body, 64<<10)).Decode(refusal) // The message above then stands.
		return refusal
	case reply.StatusCode == http.StatusNoContent:
		c.WriteHeader(reply.StatusCode)
		return nil
	case kind == "application/json" || kind == linesType:
		c.Header().Set("Content-Type", kind)
		c.Header().Set("X-Accel-Buffering", "no")
		c.WriteHeader(reply.StatusCode)
	case kind == "application/x-tar":
		web.BeginDownload(c, strings.TrimRight(c.Query.Get("path"), "/")+".tar", reply.ContentLength)
	default:
		web.BeginDownload(c, c.Query.Get("path"), reply.ContentLength)
	}
	switch {
	case c.Request.Method == http.MethodHead:
	case kind == linesType:
		err = copyLines(c, reply.Body)
	default:
		_, err = io.Copy(c, reply.Body)
	}
	return err
}

// copyLines sends each piece at once, and empty lines between whole ones.
func copyLines(c *web.Call, from io.Reader) error {
	lines := &lineWriter{call: c}
	var group sync.WaitGroup
	defer group.Wait()
	ctx, stop := context.WithCancel(c.Context())
	defer stop()
	group.Go(func() {
		for ticks := time.Tick(keepAlive); ; {
			select {
			case <-ctx.Done():
				return
			case <-ticks:
				lines.keepAlive()
			}
		}
	})
	_, err := io.Copy(lines, from)
	return err
}

type lineWriter struct {
	call   *web.Call
	mutex  sync.Mutex
	inLine bool
}

func (w *lineWriter) Write(data []byte) (int, error) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	n, err := w.call.Write(data)
	if err != nil || n == 0 {
		return n, err
	}
	w.inLine = data[n-1] != '\n'
	return n, w.call.FlushError()
}

func (w *lineWriter) keepAlive() {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if !w.inLine {
		_, _ = io.WriteString(w.call, "\n") // A failed write ends the call's context.
		w.call.Flush()
	}
}
