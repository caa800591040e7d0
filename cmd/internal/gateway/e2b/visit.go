package e2b

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/access"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/ports"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/web"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sandboxio"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sender"
	"github.com/sandpit-run/sandpit/store"
)

const (
	// In E2B's sandboxes two servers have these ports. Here the gateway answers for them.
	daemonPort, interpreterPort = 49983, 49999

	idHeader, portHeader        = "E2b-Sandbox-Id", "E2b-Sandbox-Port"
	accessHeader, trafficHeader = "X-Access-Token", "E2b-Traffic-Access-Token"
)

// visit is a request to one sandbox, whose caller has shown the right to make it.
type visit struct {
	call
	api     *API
	sandbox store.SandboxKey
	inside  sandboxio.Client
	// user is whom the request acts for. Empty means the sandbox's own.
	user string
	// hasNotes says whether any file's metadata is kept in a note.
	hasNotes func() bool
	// metadataBytes counts what has been read for the reply.
	metadataBytes atomic.Int64
}

type dataPlane struct{ daemon, interpreter *table[*visit] }

func newDataPlane() dataPlane {
	const process, filesystem = "POST /process.Process/", "POST /filesystem.Filesystem/"
	return dataPlane{
		daemon: newTable(map[string]func(*visit) error{
			"GET /health": func(v *visit) error { return v.done(nil) },
			"GET /files":  download,
			"POST /files": upload,

			process + "Start":      streamed(startProcess),
			process + "Connect":    streamed(connectToProcess),
			process + "List":       unary(listProcesses),
			process + "SendInput":  unary(sendInput),
			process + "CloseStdin": unary(closeStdin),
			process + "Update":     unary(resizeTerminal),
			process + "SendSignal": unary(sendSignal),

			filesystem + "Stat":             unary(stat),
			filesystem + "ListDir":          unary(listFolder),
			filesystem + "MakeDir":          unary(makeFolder),
			filesystem + "Move":             unary(move),
			filesystem + "Remove":           unary(remove),
			filesystem + "WatchDir":         streamed(watch),
			filesystem + "CreateWatcher":    unary(createWatcher),
			filesystem + "GetWatcherEvents": unary(pollWatcher),
			filesystem + "RemoveWatcher":    unary(removeWatcher),
		}),
		interpreter: newTable(map[string]func(*visit) error{
			"GET /health":                 func(v *visit) error { return v.Reply(http.StatusOK, "OK") },
			"POST /execute":               execute,
			"GET /contexts":               listContexts,
			"POST /contexts":              createContext,
			"DELETE /contexts/{id}":       removeContext,
			"POST /contexts/{id}/restart": restartContext,
		}),
	}
}

// address says which sandbox and port a request is for. A signed URL may have no id.
type address struct {
	id, port string
	// byHost is set if the host's name says so, which then is that port's alone.
	byHost bool
}

func (a *API) addressOf(request *http.Request) (_ address, ok bool) {
	if a.Domain != "" {
		host := func(withPort string) string { return strings.ToLower((&url.URL{Host: withPort}).Hostname()) }
		if label, below := strings.CutSuffix(host(request.Host), "."+host(a.Domain)); below {
			if port, id, _ := strings.Cut(label, "-"); wellFormed(id) {
				return address{id, port, true}, true
			}
		}
	}
	found := address{id: request.Header.Get(idHeader), port: cmp.Or(request.Header.Get(portHeader), strconv.Itoa(daemonPort))}
	return found, found.id != "" || isSigned(request)
}

func (a *API) isForSandbox(request *http.Request) bool {
	_, ok := a.addressOf(request)
	return ok
}

func (a *API) visit(c *web.Call, routes dataPlane) error {
	v := &visit{call: call{Call: c}, api: a}
	c.Query = c.Request.URL.Query()
	to, _ := a.addressOf(c.Request)
	port, err := strconv.ParseUint(to.port, 10, 16)
	if err != nil || port == 0 {
		return a.answer(c, invalid("the port must be from 1 to 65535, not %.32q", to.port))
	}
	switch err = v.admit(to.id, port); {
	case err != nil:
	case port == daemonPort:
		err = routes.daemon.serve(v, c.Request)
	case port == interpreterPort:
		err = routes.interpreter.serve(v, c.Request)
	default:
		var passed bool
		if passed, err = v.forward(uint16(port), to.byHost); passed {
			return err
		}
	}
	if err == nil || hasBegun(c) {
		return err
	}
	c.AdviseRetry(err)
	refusal := v.explain(err)
	if path := c.Request.URL.Path; port == daemonPort && (strings.HasPrefix(path, "/process.") || strings.HasPrefix(path, "/filesystem.")) {
		return c.Reply(refusal.Code, asRPCError(refusal))
	}
	return c.Reply(refusal.Code, refusal)
}

// admit finds the sandbox, checks the caller's right to the port, and wakes a sandbox that resumes by itself.
func (v *visit) admit(id string, port uint64) (err error) {
	signed := port == daemonPort && isSigned(v.Request)
	if signed && id == "" {
		if id, err = v.api.findSigner(v.Context(), v.Request); err != nil {
			return err
		}
	}
	if v.sandbox, err = v.api.lookUp(v.Context(), id); err != nil {
		return err
	}
	hasAccess := same(v.Request.Header.Get(accessHeader), accessToken(v.sandbox.Secret))
	hasTraffic := same(v.Request.Header.Get(trafficHeader), trafficToken(v.sandbox.Secret))
	switch {
	case hasAccess:
	case signed:
		err = checkSignature(v.Request, accessToken(v.sandbox.Secret))
	case port == daemonPort:
		err = refuse(http.StatusUnauthorized, "the header %s must have the sandbox's access token", accessHeader)
	case !hasTraffic && (port == interpreterPort || !v.api.PublicPorts || v.sandbox.Labels[labelPublic] != yes):
		err = refuse(http.StatusForbidden, "the header %s must have the sandbox's traffic access token", trafficHeader)
	}
	keyID, _, _ := strings.Cut(v.sandbox.Labels[labelKey], ".")
	if err == nil {
		err = v.ActFor(keyID)
	}
	if err != nil {
		return err
	}
	v.queue, v.inside = v.sandbox.Queue, v.api.inside(v.sandbox.Queue, id)
	// Whatever else the key reaches, the sandbox's tokens do not.
	narrowed := store.Token{ID: keyID, Queues: []string{v.queue}}
	// Other doors let a sandbox have any label, and history must not blame a key that is only named there.
	if same(v.sandbox.Labels[labelKey], v.Caller.Key().Sign(sender.Creation(v.queue, id))) {
		narrowed.SigningKey = v.Caller.SigningKey
	}
	v.Caller = access.Caller{Token: narrowed}
	if v.user, _, _ = v.Request.BasicAuth(); v.Request.URL.Path == "/files" {
		v.user = v.Query.Get("username")
	}
	v.user = cmp.Or(v.user, v.sandbox.Labels[labelUser])
	v.hasNotes = sync.OnceValue(v.findNotes)
	return v.wake()
}

func (a *API) lookUp(ctx context.Context, id string) (store.SandboxKey, error) {
	if !wellFormed(id) {
		return store.SandboxKey{}, errGone
	}
	found, err := a.Store.SandboxKeys(ctx, id)
	for _, sandbox := range found {
		if belongsTo(sandbox.Queue, id) {
			return sandbox, nil
		}
	}
	return store.SandboxKey{}, cmp.Or[error](err, errGone)
}

func (v *visit) wake() error {
	if v.sandbox.State == jobs.SandboxRunning {
		return nil
	}
	ctx, cancel := context.WithTimeout(v.Context(), v.api.patience())
	defer cancel()
	if stateOf(v.sandbox.State, v.sandbox.Reason) == stateRunning {
		// Sandpit has paused it, and it may come back with only its files.
		state, err := v.api.await(ctx, v.queue, v.sandbox.ID)
		if err != nil {
			return err
		}
		return v.api.startSudo(ctx, state)
	}
	if v.sandbox.Labels[labelAutoResume] != yes {
		return errGone
	}
	state, err := v.api.Sandboxes.Get(ctx, v.queue, v.sandbox.ID)
	if err != nil {
		return err
	}
	return v.api.resume(ctx, state, max(state.TTLS, longLifeS), false)
}

// hasStopped reports whether the sandbox has ended or been paused since the visit began.
func (v *visit) hasStopped() bool {
	now, err := v.api.lookUp(v.Context(), v.sandbox.ID)
	return errors.Is(err, errGone) || err == nil && stateOf(now.State, now.Reason) != stateRunning
}

// explain blames the sandbox's end for a failure that is no refusal, if it has ended.
func (v *visit) explain(err error) *apiError {
	if refusal, ok := errors.AsType[*apiError](err); ok {
		return refusal
	}
	if errors.Is(err, broker.ErrOverQuota) {
		return v.api.explain(v.Context(), err)
	}
	refusal, refused := errors.AsType[*sandboxio.Error](err)
	if errors.Is(err, broker.ErrSandboxEnded) || (!refused || refusal.Kind == sandboxio.KindUnavailable) && v.queue != "" && v.hasStopped() {
		return errGone
	}
	return v.api.explain(v.Context(), err)
}

var maskForm = regexp.MustCompile(`^([\w.:\[\]-]|\$\{PORT\}){1,255}$`)

// forward passes the request to a server in the sandbox. If passed is set, the reply is that server's.
func (v *visit) forward(port uint16, byHost bool) (passed bool, err error) {
	conn, err := v.inside.Port(v.Context(), port)
	if err != nil {
		return false, err
	}
	target := ports.Target{
		Port: port, Path: v.Request.URL.EscapedPath(), Query: v.Request.URL.RawQuery, OwnOrigin: byHost,
		Secrets: []string{accessToken(v.sandbox.Secret), trafficToken(v.sandbox.Secret)},
	}
	if mask := v.sandbox.Labels[labelMaskHost]; maskForm.MatchString(mask) {
		target.Host = strings.ReplaceAll(mask, "${PORT}", strconv.Itoa(int(port)))
	} else if byHost {
		target.Host = v.Request.Host
	}
	for _, name := range []string{idHeader, portHeader} {
		v.Request.Header.Del(name)
	}
	err = ports.Serve(v.Call, conn, target)
	return web.Explain(err) == nil, err
}
