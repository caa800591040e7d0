package docker_test

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"path"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
)

// alteredDaemon is the machine's daemon with some differences.
type alteredDaemon struct {
	// info changes its description of the host, and create the HostConfig of each new container.
	info, create func(map[string]any)
	// tunnelStart is how long a tunnel takes to carry its first bytes.
	tunnelStart time.Duration
	// stalls counts the times that all open tunnels have stopped carrying bytes.
	stalls atomic.Int64
}

// serve gives the address for an engine.
func (d *alteredDaemon) serve(t *testing.T) string {
	server := httptest.NewUnstartedServer(&httputil.ReverseProxy{
		Transport: &http.Transport{DisableKeepAlives: true, DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", testenv.DockerSocket())
		}},
		ErrorLog: log.New(io.Discard, "", 0),
		Rewrite: func(request *httputil.ProxyRequest) {
			out := request.Out
			out.URL.Scheme, out.URL.Host = "http", "docker"
			if d.create != nil && strings.HasSuffix(out.URL.Path, "/containers/create") {
				out.Body, out.ContentLength = edited(t, out.Body, func(body map[string]any) { d.create(body["HostConfig"].(map[string]any)) })
			}
		},
		ModifyResponse: func(response *http.Response) error {
			switch asked := response.Request.URL.Path; {
			case d.info != nil && path.Base(asked) == "info":
				response.Body, response.ContentLength = edited(t, response.Body, d.info)
				response.Header.Set("Content-Length", strconv.FormatInt(response.ContentLength, 10))
			case response.StatusCode == http.StatusSwitchingProtocols && strings.Contains(asked, "/exec/"):
				response.Body = &alteredTunnel{response.Body.(io.ReadWriteCloser), d, time.Now().Add(d.tunnelStart), d.stalls.Load()}
			}
			return nil
		},
	})
	socket := filepath.Join(t.TempDir(), "s")
	listener, err := net.Listen("unix", socket)
	must.Succeed(t, err, server.Listener.Close())
	server.Listener = listener
	server.Start()
	t.Cleanup(server.Close)
	return "unix://" + socket
}

func edited(t *testing.T, body io.ReadCloser, edit func(map[string]any)) (io.ReadCloser, int64) {
	defer func() { _ = body.Close() }()
	var object map[string]any
	if err := json.NewDecoder(body).Decode(&object); err != nil {
		t.Error(err)
		return http.NoBody, 0
	}
	edit(object)
	text, _ := json.Marshal(object) // It was JSON before.
	return io.NopCloser(bytes.NewReader(text)), int64(len(text))
}

type alteredTunnel struct {
	io.ReadWriteCloser
	daemon *alteredDaemon
	starts time.Time
	stalls int64
}

func (a *alteredTunnel) Write(data []byte) (int, error) {
	time.Sleep(time.Until(a.starts))
	if a.daemon.stalls.Load() > a.stalls {
		return len(data), nil
	}
	return a.ReadWriteCloser.Write(data)
}
