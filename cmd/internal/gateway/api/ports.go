package api

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/access"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/ports"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/web"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

const defaultLinkS = 60 * 60

// LinkRequest asks for a link to a port.
type LinkRequest struct {
	Port int     `json:"port"`
	TTLS float64 `json:"ttl_s,omitempty" doc:"The link's life; by default an hour."`
}

// PortLink opens a port without a token.
type PortLink struct {
	URL       string    `json:"url" doc:"The path on the host that this request named."`
	Path      string    `json:"path" doc:"It works on any gateway."`
	ExpiresAt time.Time `json:"expires_at"`
}

// The first group of each is the prefix, and the last the path inside.
var (
	portPath = regexp.MustCompile(`^(/v1/sandboxes/([^/]+)/ports/([^/]+))(/.*)?$`)
	linkPath = regexp.MustCompile(`^(` + ports.LinkRoot + `([^/]+))(/.*)?$`)

	errBadLink = web.Refuse(http.StatusForbidden, "", "the link is wrong, or no longer holds")
)

func (l live) portRoutes() []web.Route {
	claims := func(form *regexp.Regexp) func(*http.Request) bool {
		return func(request *http.Request) bool { return form.MatchString(sentPath(request)) }
	}
	return []web.Route{{
		Pattern: "POST /v1/sandboxes/{id}/links", Name: "makeLink", Summary: "Make an expiring link, which opens a port without a token", Handle: l.about(l.makeLink),
		Query: queueOnly, Body: LinkRequest{}, Replies: map[int]any{201: PortLink{}},
	}, {
		Pattern: anyMethod + " /v1/sandboxes/{id}/ports/{port}/{path...}", Name: "Port", Claims: claims(portPath), Streams: true, Handle: l.openPort,
		Summary: "HTTP or WebSocket to a server inside. The first parameter named queue is the gateway's, and the rest of the query the server's",
		Replies: map[int]any{200: web.MediaType("*/*")},
	}, {
		Pattern: anyMethod + " " + ports.LinkRoot + "{link}/{path...}", Claims: claims(linkPath), Streams: true, Handle: l.openLink,
		Audience: web.Everyone, Unlisted: true,
	}}
}

// sentPath is the path exactly as the client wrote it.
func sentPath(request *http.Request) string {
	if path, _, _ := strings.Cut(request.RequestURI, "?"); strings.HasPrefix(path, "/") {
		return path
	}
	return request.URL.EscapedPath()
}

func readPort(text string) (uint16, error) {
	port, err := strconv.ParseUint(text, 10, 16)
	if err != nil || port == 0 {
		return 0, web.Refuse(http.StatusBadRequest, "port", "must be a whole number from 1 to 65535, not %.32q", text)
	}
	return uint16(port), nil
}

func (l live) openPort(c *web.Call) error {
	parts := portPath.FindStringSubmatch(sentPath(c.Request))
	target := ports.Target{Prefix: parts[1], Path: parts[4], Secrets: []string{access.Bearer(c.Request)}}
	inQuery, rest := cutQueue(c.Request.URL.RawQuery)
	queue, err := c.Caller.Queue(inQuery)
	if err = cmp.Or(err, jobs.CheckID(parts[2])); err != nil {
		return err
	}
	target.Queue, target.Query = inQuery, rest
	if target.Port, err = readPort(parts[3]); err != nil {
		// As on other routes, an unknown sandbox is named first.
		_, unknown := l.get(c, queue, parts[2])
		return cmp.Or(unknown, err)
	}
	return l.proxy(c, queue, parts[2], target)
}

// cutQueue takes the first parameter named queue out of a query, and leaves the rest as it was written.
func cutQueue(query string) (queue, rest string) {
	pairs := strings.Split(query, "&")
	i := slices.IndexFunc(pairs, func(pair string) bool { return strings.HasPrefix(pair, "queue=") })
	if i < 0 {
		return "", query
	}
	queue = strings.TrimPrefix(pairs[i], "queue=")
	return queue, strings.Join(slices.Delete(pairs, i, i+1), "&")
}

func (l live) proxy(c *web.Call, queue, id string, target ports.Target) error {
	conn, err := l.client(queue, id).Port(c.Context(), target.Port)
	if err != nil {
		return err
	}
	return ports.Serve(c, conn, target)
}

func (l live) makeLink(c *web.Call, state jobs.SandboxState) error {
	request, bodyErr := readSmall[LinkRequest](c)
	port, err := readPort(strconv.Itoa(request.Port))
	life := cmp.Or(request.TTLS, defaultLinkS)
	if err = cmp.Or(bodyErr, err, checkLife(life)); err != nil {
		return err
	}
	if state.State == jobs.SandboxEnded {
		return broker.SandboxEnded(state)
	}
	ctx, cancel := brief(c)
	defer cancel()
	key, err := l.sandboxes.Secret(ctx, state.Queue, state.ID)
	if err != nil {
		return err
	}
	// A link holds whole seconds, so the time is rounded up.
	expires := c.Caller.Until(time.Now().Add(time.Duration(life*float64(time.Second)) + time.Second)).Truncate(time.Second).UTC()
	link := ports.Link{Queue: state.Queue, Sandbox: state.ID, Port: port, Expires: expires, TokenID: c.Caller.ID}
	address := url.URL{Scheme: "http", Host: c.Request.Host, Path: ports.LinkRoot + link.Sign(key) + "/"}
	if c.Request.TLS != nil || c.Request.Header.Get("X-Forwarded-Proto") == "https" {
		address.Scheme = "https"
	}
	return c.Reply(http.StatusCreated, PortLink{URL: address.String(), Path: address.Path, ExpiresAt: expires})
}

func (l live) openLink(c *web.Call) error {
	parts := linkPath.FindStringSubmatch(sentPath(c.Request))
	link, err := l.checkLink(c, parts[2])
	if err != nil {
		return err
	}
	ctx, cancel := context.WithDeadlineCause(c.Context(), link.Expires, errBadLink)
	defer cancel()
	// The router must not take this cancel for a caller who has left.
	defer func(request *http.Request) { c.Request = request }(c.Request)
	c.Request = c.Request.WithContext(ctx)
	if header := c.Request.Header; c.Request.Method == http.MethodOptions && header.Get("Origin") == "null" && header.Get("Access-Control-Request-Method") != "" {
		// To a confined page even its own server is another origin, which that server does not expect to be asked about.
		for _, name := range []string{"Origin", "Methods", "Headers"} {
			c.Header().Set("Access-Control-Allow-"+name, "*")
		}
		c.WriteHeader(http.StatusNoContent)
		return nil
	}
	signature := parts[2][strings.LastIndex(parts[2], ".")+1:]
	err = l.proxy(c, link.Queue, link.Sandbox, ports.Target{
		Port: link.Port, Prefix: parts[1], Path: parts[3], Query: c.Request.URL.RawQuery, Secrets: []string{signature}, ByLink: true,
	})
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

// checkLink makes the link's maker the caller. Its refusal does not tell whether there is such a sandbox.
func (l live) checkLink(c *web.Call, segment string) (ports.Link, error) {
	link, ok := ports.ParseLink(segment)
	if !ok || time.Now().After(link.Expires) {
		return link, errBadLink
	}
	ctx, cancel := brief(c)
	defer cancel()
	if err := l.linkLookups.Acquire(ctx, 1); err != nil {
		return link, err
	}
	key, err := l.sandboxes.Secret(ctx, link.Queue, link.Sandbox)
	l.linkLookups.Release(1)
	if err != nil && web.Explain(err) == nil {
		return link, err
	}
	if err != nil || !link.Signed(segment, key) {
		return link, errBadLink
	}
	if err = c.ActFor(link.TokenID); errors.Is(err, access.ErrBadToken) {
		return link, errBadLink
	}
	return link, err
}
