package gateway

import (
	"cmp"
	"fmt"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/access"
)

const (
	pingPath    = "/v1/ping"
	runCodePath = "/run_code"
)

// serve is the way in of every request. It logs the route's pattern and never the URL, which may hold a token.
func (g *Gateway) serve(writer http.ResponseWriter, request *http.Request) {
	c := newCall(writer, request, g.config.Patience)
	defer c.answer.release()
	c.secret = access.Bearer(request)
	if secret, rest := splitPathToken(request.URL.Path); secret != "" {
		c.secret, request.URL.Path, request.URL.RawPath = cmp.Or(c.secret, secret), rest, ""
	}
	g.mux.ServeHTTP(c, request)
	c.finish()
	took := time.Since(c.began)
	g.log.Debug("request", "route", c.route, "status", c.status, "token", c.caller.ID, "took", took)
	if g.config.Observe != nil {
		g.config.Observe(c.route, c.status, took)
	}
}

// splitPathToken serves SandboxFusion's clients, which send no header but take a base URL.
func splitPathToken(urlPath string) (secret, rest string) {
	// A job, a queue or an artifact may be named run_code, in the API and on the dashboard.
	ours := slices.ContainsFunc([]string{"/v1/", "/jobs/", "/queues/"}, func(root string) bool { return strings.HasPrefix(urlPath, root) })
	for _, rest := range []string{runCodePath, pingPath} {
		if prefix, ok := strings.CutSuffix(urlPath, rest); ok && strings.Trim(prefix, "/") != "" && !ours {
			return path.Base(prefix), rest
		}
	}
	return "", urlPath
}

func (g *Gateway) newMux() *http.ServeMux {
	mux := http.NewServeMux()
	methods := map[string][]string{}
	for _, route := range g.routes() {
		mux.Handle(route.method+" "+route.path, g.guard(route.method+" "+route.path, route))
		methods[route.path] = append(methods[route.path], route.method)
	}
	// The mux's own refusals are plain text, and would answer callers who have no token.
	for path, allowed := range methods {
		mux.Handle(path, g.guard(unknownRoute, route{handle: func(c *call) error {
			c.Header().Set("Allow", strings.Join(allowed, ", "))
			return refuse(http.StatusMethodNotAllowed, "", "this path takes only %s", strings.Join(allowed, " and "))
		}}))
	}
	unknown := g.guard(unknownRoute, route{handle: func(*call) error {
		return refuse(http.StatusNotFound, "", "there is no such route; /openapi.json lists them")
	}})
	mux.Handle("/v1/", unknown)
	if g.config.Dashboard == nil {
		mux.Handle("/", unknown)
		return mux
	}
	mux.HandleFunc("/", func(writer http.ResponseWriter, request *http.Request) {
		writer.(*call).route = "dashboard"
		g.config.Dashboard.ServeHTTP(writer, request)
	})
	return mux
}

// guard lets a request reach a route's handler only with a token that may, and with parameters that the route knows.
func (g *Gateway) guard(label string, route route) http.Handler {
	return http.HandlerFunc(func(writer http.ResponseWriter, _ *http.Request) {
		c := writer.(*call)
		c.route = label
		c.Header().Set("Cache-Control", "no-store")
		c.Header().Set("X-Content-Type-Options", "nosniff")
		err := g.admit(c, route)
		if err == nil {
			err = route.handle(c)
		}
		if err != nil {
			g.fail(c, err)
		}
	})
}

func (g *Gateway) admit(c *call, route route) (err error) {
	if route.audience == everyone {
		return nil
	}
	if c.caller, err = g.auth.Authenticate(c.request.Context(), c.secret); err != nil {
		return err
	}
	c.answer = hold{gateway: g, token: c.caller.ID}
	if route.audience == operators && !c.caller.Operator {
		return fmt.Errorf("%w: this route needs an operator's token", access.ErrForbidden)
	}
	if route.query == nil {
		return nil
	}
	if c.query, err = url.ParseQuery(c.request.URL.RawQuery); err != nil {
		return refuse(http.StatusBadRequest, "", "the query string cannot be read: %.200v", err)
	}
	return checkQuery(c.query, route.query)
}

// checkQuery refuses a mistyped parameter, which would otherwise act on the wrong queue or drop a filter.
func checkQuery(query url.Values, known []parameter) error {
	for name, values := range query {
		index := slices.IndexFunc(known, func(p parameter) bool { return p.name == name })
		if index < 0 {
			names := make([]string, len(known))
			for i, p := range known {
				names[i] = p.name
			}
			return refuse(http.StatusBadRequest, fmt.Sprintf("%.64s", name), "unknown parameter; this route takes %s", strings.Join(names, ", "))
		}
		if _, repeats := known[index].kind.([]string); !repeats && len(values) > 1 {
			return refuse(http.StatusBadRequest, name, "appears twice")
		}
	}
	return nil
}
