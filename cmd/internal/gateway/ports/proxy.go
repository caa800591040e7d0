// Package ports passes HTTP and WebSocket to a server inside a live sandbox, and makes the links that open one without a token.
// That server is hostile. It gets none of the caller's credentials, and its replies get no power over the gateway's origin.
package ports

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"maps"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/web"
)

const (
	// maxQuiet is how long a request's body may pause.
	maxQuiet       = 10 * time.Minute
	maxHeaderBytes = 64 << 10
	// confinement gives a page an origin that is nobody's, as it lacks allow-same-origin.
	confinement = "sandbox allow-scripts allow-forms allow-modals allow-popups allow-downloads"
)

// Target is where a request goes, and how it came.
type Target struct {
	Port uint16
	// Path is escaped, and is sent as it is, with Query. It is empty or starts with a slash.
	Path, Query string
	// Host is the Host header to send. It defaults to localhost and the port, which development servers accept.
	Host string
	// Prefix is what comes before Path in the gateway's URL. Redirects are kept below it.
	Prefix string
	// Queue, if set, is the queue that the gateway's URL must name. It is added to redirects.
	Queue string
	// Secrets are the caller's credentials, beside our tokens. A header that holds one is not sent.
	Secrets []string
	// ByLink says that the URL is the credential, and the caller perhaps a browser. No cookie is then sent, and any origin may read the reply.
	ByLink bool
	// OwnOrigin says that the request's host name is this port's alone. Cookies, logins and scripts then work as on any site.
	OwnOrigin bool
}

// Serve passes the call's request over conn, which it closes. Its route must be one that Streams.
func Serve(c *web.Call, conn net.Conn, target Target) (err error) {
	defer conn.Close()
	request := c.Request.WithContext(c.Context())
	if request.ContentLength != 0 {
		request.Body = io.NopCloser(c.StreamBody(maxQuiet))
	}
	target.Host = cmp.Or(target.Host, "localhost:"+strconv.Itoa(int(target.Port)))
	proxy := httputil.ReverseProxy{
		Rewrite: target.rewrite,
		// Without keep-alives a request is never sent twice, so one connection is enough.
		Transport: &http.Transport{
			DialContext:       func(context.Context, string, string) (net.Conn, error) { return conn, nil },
			DisableKeepAlives: true, DisableCompression: true, MaxResponseHeaderBytes: maxHeaderBytes,
		},
		ModifyResponse: func(reply *http.Response) error {
			target.confine(reply.Header, request)
			return checkStatus(reply)
		},
		ErrorHandler:  func(_ http.ResponseWriter, _ *http.Request, cause error) { err = target.explain(c, cause) },
		FlushInterval: -1,
		ErrorLog:      log.New(io.Discard, "", 0),
	}
	defer func() {
		// The proxy tells of a reply that broke off in this way.
		if cause := recover(); cause == http.ErrAbortHandler { //nolint:errorlint // It is the very value.
			err = errors.New("the reply broke off")
		} else if cause != nil {
			panic(cause)
		}
	}()
	writer := &replyWriter{Call: c, header: http.Header{}}
	proxy.ServeHTTP(writer, request)
	writer.sendTrailers()
	return err
}

// checkStatus lets through a final reply, or a switch to WebSocket that was asked for.
func checkStatus(reply *http.Response) error {
	if reply.StatusCode >= http.StatusOK {
		return nil
	}
	if reply.StatusCode != http.StatusSwitchingProtocols || reply.Request.Header.Get("Upgrade") == "" {
		return fmt.Errorf("unexpected status %03d", reply.StatusCode)
	}
	// The proxy writes a switch's first line as it came, and a browser would take what follows a carriage return in it for a header.
	reply.Status, reply.ProtoMajor, reply.ProtoMinor = http.StatusText(reply.StatusCode), 1, 1
	reply.TransferEncoding, reply.Trailer = nil, nil
	reply.Header.Set("Connection", "Upgrade")
	return nil
}

func (t Target) explain(c *web.Call, cause error) error {
	if c.Context().Err() != nil || web.Explain(cause) != nil {
		return cause
	}
	return web.Refuse(http.StatusBadGateway, "", "the server on port %d gave no HTTP reply: %.200q", t.Port, cause.Error())
}

var (
	// ourSecret matches a token, also in E2B's form, the dashboard's cookie, and the path of any link.
	ourSecret = regexp.MustCompile(`sandpit_[a-z2-7]{10}_[a-z2-7]{26}|e2b_[0-9a-f]{32}|sandpit_session\d*=|` + LinkRoot + `[\w-]+\.`)
	// A proxy in front of the gateway puts the caller's login, and the URL that was asked for, in these.
	fromProxies = []string{"X-Forwarded-", "X-Original-", "X-Auth-Request-", "X-Amzn-Oidc-", "X-Goog-Iap-", "X-Ms-Token-", "Cf-Access-"}

	// These act on the whole origin or host, or instruct a proxy or a cache in front of the gateway. Each is a name or its start.
	overOrigin = []string{
		"Set-Cookie", "Set-Login", "Clear-Site-Data", "Service-Worker-Allowed", "Www-Authenticate", "Authentication-Info", "Access-Control-Allow-Credentials",
		"Accept-Ch", "Critical-Ch", "Origin-Agent-Cluster", "Origin-Trial", "Nel", "Report-To", "Reporting-Endpoints", "Attribution-Reporting-",
		"Use-As-Dictionary", "Sec-Session-", "Secure-Session-", "Refresh", "Content-Location",
	}
	overServer = []string{
		"Strict-Transport-Security", "Alt-Svc", "Public-Key-Pins", "Expect-Ct", "Proxy-",
		"X-Accel-", "X-Sendfile", "X-Lighttpd-", "X-Litespeed-", "X-Reproxy-", "Fly-Replay", "Surrogate-", "Cdn-Cache-Control", "Cloudflare-Cdn-",
	}
)

func startsWithAny(name string, starts []string) bool {
	return slices.ContainsFunc(starts, func(start string) bool { return strings.HasPrefix(name, start) })
}

func (t Target) isSecret(text string) bool {
	return ourSecret.MatchString(text) || slices.ContainsFunc(t.Secrets, func(secret string) bool { return secret != "" && strings.Contains(text, secret) })
}

func (t Target) rewrite(r *httputil.ProxyRequest) {
	// An opaque path is sent exactly, but one that starts with two slashes would be taken for a host.
	r.Out.URL = &url.URL{Scheme: "http", Host: "sandbox", Opaque: cmp.Or(t.Path, "/"), RawQuery: t.Query}
	if strings.HasPrefix(t.Path, "//") {
		r.Out.URL.Path, _ = url.PathUnescape(t.Path) // The server has read this path before.
		r.Out.URL.Opaque, r.Out.URL.RawPath = "", t.Path
	}
	r.Out.Host, r.Out.Trailer = t.Host, nil
	header := r.Out.Header
	cookies := strings.Split(strings.Join(header.Values("Cookie"), ";"), ";")
	cookies = slices.DeleteFunc(cookies, func(cookie string) bool { return cookie == "" || t.isSecret(cookie) })
	if header.Del("Cookie"); len(cookies) > 0 && !t.ByLink {
		header.Set("Cookie", strings.TrimSpace(strings.Join(cookies, ";")))
	}
	maps.DeleteFunc(header, func(name string, values []string) bool {
		return startsWithAny(name, fromProxies) || slices.ContainsFunc(values, t.isSecret)
	})
	if !t.OwnOrigin {
		header.Del("Authorization")
		header.Del("Referer")
	}
	// A confined page has the origin null, which servers refuse as another site's.
	if t.ByLink && header.Get("Origin") == "null" {
		header.Set("Origin", "http://"+t.Host)
	}
	// After a switch to HTTP/2, replies would pass unseen.
	if !strings.EqualFold(header.Get("Upgrade"), "websocket") {
		header.Del("Upgrade")
		header.Del("Connection")
	}
}

// confine takes from a reply's header all that would reach beyond the reply.
func (t Target) confine(header http.Header, request *http.Request) {
	maps.DeleteFunc(header, func(name string, _ []string) bool {
		// A name with a space in it is not put in its usual form, and a client might trim it.
		return strings.Contains(name, " ") || startsWithAny(name, overServer) || !t.OwnOrigin && startsWithAny(name, overOrigin)
	})
	header.Set("X-Accel-Buffering", "no")
	// A shared cache would serve the reply without a token.
	header.Set("Cache-Control", "no-store")
	if t.OwnOrigin {
		return
	}
	own := slices.DeleteFunc(header.Values("Content-Security-Policy"), func(policy string) bool { return strings.Contains(strings.ToLower(policy), "sandbox") })
	header["Content-Security-Policy"] = append([]string{confinement}, own...)
	header.Set("Referrer-Policy", "no-referrer")
	header.Set("X-Content-Type-Options", "nosniff")
	if t.ByLink {
		header.Set("Access-Control-Allow-Origin", "*")
		header.Set("Access-Control-Expose-Headers", "*")
	}
	if location := header.Get("Location"); location != "" {
		header.Set("Location", t.relocate(location, request))
	} else {
		header.Del("Location")
	}
}

var escapedDots = strings.NewReplacer("%2e", ".", "%2E", ".")

// relocate keeps a redirect below the prefix, unless it is to another site. A client would otherwise follow it, with its token, to any of our routes.
func (t Target) relocate(location string, request *http.Request) string {
	to, err := url.Parse(escapedDots.Replace(location))
	if err != nil {
		return t.Prefix + "/"
	}
	ours := append(strings.Split(strings.Join(request.Header.Values("X-Forwarded-Host"), ","), ","), t.Host, request.Host)
	if isForeign(to.Hostname(), ours) {
		return to.String()
	}
	from, err := url.Parse("http://sandbox" + escapedDots.Replace(t.Path))
	if err != nil {
		return t.Prefix + "/"
	}
	// Resolving removes every step up.
	to = from.ResolveReference(&url.URL{Path: to.Path, RawPath: to.RawPath, RawQuery: to.RawQuery, Fragment: to.Fragment, Host: to.Host})
	// Otherwise the server could name another queue.
	if t.Queue != "" || t.Prefix != "" && !t.ByLink && strings.Contains(to.RawQuery, "queue=") {
		to.RawQuery = strings.TrimSuffix("queue="+t.Queue+"&"+to.RawQuery, "&")
	}
	to.Scheme, to.Host = "", ""
	return t.Prefix + "/" + strings.TrimPrefix(to.String(), "/")
}

// plainName leaves out what clients read as an address, such as 127.1, or turn into other letters.
var plainName = regexp.MustCompile(`^([\w-]+\.)*[A-Za-z][\w-]*\.?$`)

// isForeign reports whether a host is none of ours, nor this machine, however a client reads it.
func isForeign(host string, ours []string) bool {
	if address, err := netip.ParseAddr(host); err == nil {
		if address.String() != host || address.Zone() != "" || address.Is4In6() || address.IsLoopback() || address.IsUnspecified() {
			return false
		}
	} else if !plainName.MatchString(host) {
		return false
	}
	host = usualForm(host)
	return !strings.HasSuffix("."+host, ".localhost") && !slices.ContainsFunc(ours, func(our string) bool {
		return usualForm((&url.URL{Host: strings.TrimSpace(our)}).Hostname()) == host
	})
}

func usualForm(host string) string {
	if address, err := netip.ParseAddr(host); err == nil {
		return address.Unmap().String()
	}
	return strings.TrimSuffix(strings.ToLower(host), ".")
}

// replyWriter has a header of its own, so that only what confine has seen reaches the caller. Informational replies do not.
type replyWriter struct {
	*web.Call
	header http.Header
	begun  bool
}

func (w *replyWriter) Header() http.Header { return w.header }

func (w *replyWriter) WriteHeader(status int) {
	if status < http.StatusOK {
		return
	}
	delete(w.header, "Trailer")
	clear(w.Call.Header())
	// A nil value stops the server from guessing a type.
	w.Call.Header()["Content-Type"] = nil
	maps.Copy(w.Call.Header(), w.header)
	w.Call.WriteHeader(status)
	w.header, w.begun = http.Header{}, true
}

// Write never lets the call begin a reply by itself, which would not be confined.
func (w *replyWriter) Write(data []byte) (int, error) {
	if !w.begun {
		return 0, errors.New("a body came before its header")
	}
	return w.Call.Write(data)
}

// sendTrailers passes on the few kinds of trailer that are in use.
func (w *replyWriter) sendTrailers() {
	for name, values := range w.header {
		name = strings.TrimPrefix(name, http.TrailerPrefix)
		if w.begun && startsWithAny(name, []string{"Grpc-", "Server-Timing", "Content-Digest", "Repr-Digest"}) {
			w.Call.Header()[http.TrailerPrefix+name] = values
		}
	}
}
