package egress

import (
	"context"
	"net"
	"net/http"
	"net/http/httputil"
)

// forward carries one plain request over a connection that is already checked and open.
// A redirect goes back to the client, whose next request is checked afresh.
func (a *attempt) forward(w http.ResponseWriter, request *http.Request, origin *originConn) (failure *verdict) {
	relay := httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.RawQuery = r.In.URL.RawQuery // ReverseProxy drops the parameters that it cannot parse.
			r.Out.URL.Host = a.to.String()
		},
		Transport: &http.Transport{
			DialContext:            func(context.Context, string, string) (net.Conn, error) { return origin, nil },
			Proxy:                  http.ProxyURL(a.session.proxy.dialer.forwardingProxy()),
			DisableKeepAlives:      true,
			DisableCompression:     true,
			MaxResponseHeaderBytes: maxHeaderBytes,
		},
		FlushInterval: -1,
		ErrorLog:      quietLog,
		ErrorHandler: func(http.ResponseWriter, *http.Request, error) {
			if request.Context().Err() != nil {
				panic(http.ErrAbortHandler) // The client left, which is no failure of the host's.
			}
			failure = failed(ReasonConnectFailed, "%s gave no valid HTTP response", a.to)
		},
	}
	w.Header()["Content-Type"] = nil // Or net/http would guess one where the host sent none.
	relay.ServeHTTP(w, request)
	return failure
}
