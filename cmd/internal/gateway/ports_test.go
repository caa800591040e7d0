package gateway_test

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/url"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/net/websocket"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/api"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/dashboard"
	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/store"
)

// sendRaw sends a request exactly as it is written, with the token.
func (client apiClient) sendRaw(t *testing.T, head, body string) *net.TCPConn {
	t.Helper()
	conn, err := net.Dial("tcp", client.address)
	must.Succeed(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	must.Succeed(t, conn.SetDeadline(time.Now().Add(testenv.Patience)))
	_, err = fmt.Fprintf(conn, "%s\r\nHost: %s\r\nAuthorization: Bearer %s\r\n\r\n%s", head, client.address, client.token, body)
	must.Succeed(t, err)
	return conn.(*net.TCPConn)
}

// raw gives all the bytes of the answer to such a request. After a body, the client stops sending.
func (client apiClient) raw(t *testing.T, head, body string) string {
	t.Helper()
	conn := client.sendRaw(t, head+"\r\nConnection: close", body)
	if body != "" {
		must.Succeed(t, conn.CloseWrite())
	}
	text, err := io.ReadAll(conn)
	must.Succeed(t, err)
	return string(text)
}

func (client apiClient) link(t *testing.T, seconds float64) (path string) {
	t.Helper()
	link := read[api.PortLink](t, client.send(t, "POST /v1/sandboxes/box/links", asJSON(t, api.LinkRequest{Port: 8000, TTLS: seconds})), http.StatusCreated)
	equal(t, "the link's URL", link.URL, client.url()+link.Path)
	return link.Path
}

// webSocket gives one that has had a message echoed.
func (client apiClient) webSocket(t *testing.T, path string) *websocket.Conn {
	t.Helper()
	config, err := websocket.NewConfig("ws://"+client.address+path, client.url())
	must.Succeed(t, err)
	config.Header.Set("Authorization", "Bearer "+client.token)
	socket, err := config.DialContext(t.Context())
	must.Succeed(t, err)
	t.Cleanup(func() { _ = socket.Close() })
	var echo string
	must.Succeed(t, websocket.Message.Send(socket, "hello"))
	must.Succeed(t, websocket.Message.Receive(socket, &echo))
	equal(t, "the echo", echo, "hello")
	return socket
}

func awaitEnd(t *testing.T, stream io.Reader) {
	t.Helper()
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		_, _ = io.Copy(io.Discard, stream)
	}()
	testenv.Await(t, "the stream ends", ended)
}

func lacks(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if strings.Contains(strings.ToLower(text), strings.ToLower(part)) {
			t.Errorf("%q is in %.1500q", part, text)
		}
	}
}

// testPorts leaves testdata/server.py running in the sandbox box.
func testPorts(t *testing.T, client apiClient) {
	const port = "/v1/sandboxes/box/ports/8000"
	client.send(t, "GET "+port+"/", "").problem(t, http.StatusBadGateway, "")
	source, err := os.ReadFile("testdata/server.py")
	must.Succeed(t, err)
	started := client.stream(t, "POST /v1/sandboxes/box/processes?attach=true", strings.NewReader(asJSON(t, map[string]any{"command": []string{"python3", "-c", string(source)}})))
	awaitFrame(t, json.NewDecoder(started.Body), "listening")
	must.Succeed(t, started.Body.Close())
	type seen struct{ Method, Target, Headers, Body string }
	browser, link := client.withSecret(""), client.link(t, 3000)

	t.Run("a request arrives as it was written", func(t *testing.T) {
		for sent, want := range map[string]string{
			"": "/", "/": "/", "/a//b/../c/./": "", "//a": "", "/a%2Fb%20c|d": "", "/../../files": "", "/run_code": "", "/?a=1;b=%zz&queue": "",
			"/?a=1&queue=default&queue=mine": "/?a=1&queue=mine",
		} {
			if want == "" {
				want = sent
			}
			contains(t, client.raw(t, "PROPFIND "+port+sent+" HTTP/1.1", ""), `"method": "PROPFIND", "target": "`+want+`"`)
		}
		equal(t, "body", read[seen](t, client.send(t, "PUT "+port+"/", "sent"), http.StatusOK).Body, "sent")
		equal(t, "through a link", read[seen](t, browser.send(t, "GET "+link+"a?queue=b", ""), http.StatusOK).Target, "/a?queue=b")
	})

	t.Run("the server gets no credential", func(t *testing.T) {
		headers := []string{"Cookie", "sandpit_session80=ours; own=kept", "Referer", client.url() + link, "X-Copy", client.token, "X-Page", link, "X-Own", "kept"}
		byToken := read[seen](t, client.send(t, "GET "+port+"/", "", headers...), http.StatusOK).Headers
		contains(t, byToken, "Cookie: own=kept\n", "X-Own: kept", "Host: localhost:8000")
		byLink := read[seen](t, client.send(t, "GET "+link, "", headers...), http.StatusOK).Headers
		lacks(t, byToken+byLink, "sandpit_", "Authorization", "Referer", "/v1/links")
		lacks(t, byLink, "Cookie")
	})

	t.Run("a reply gets no power over the origin", func(t *testing.T) {
		plain := client.raw(t, "GET "+port+"/ HTTP/1.1", "")
		contains(t, plain, "Grpc-Status: 0")
		upgrade := client.sendRaw(t, "GET "+port+"/ HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Key: a", "")
		switched, err := http.ReadResponse(bufio.NewReader(upgrade), nil)
		must.Succeed(t, err)
		defer switched.Body.Close()
		equal(t, "status", switched.StatusCode, http.StatusSwitchingProtocols)
		for _, reply := range []string{plain, fmt.Sprint(switched.Status, switched.Header), browser.raw(t, "GET "+link+" HTTP/1.1", "")} {
			contains(t, reply, "X-Own", "sandbox allow-scripts", "no-store", "no-referrer")
			lacks(t, reply, "Set-Cookie", "Clear-Site", "Service-Worker", "Alt-Svc", "Strict-", "WWW-", "Accel-Redirect", "allow-same-origin", "public", "Early")
		}
	})

	t.Run("a redirect stays below the port", func(t *testing.T) {
		for to, want := range map[string]string{
			"/v1/jobs": port + "/v1/jobs", "b?c=d#e": port + "/a/b?c=d#e", "../../../../../../jobs": port + "/jobs", "/%2e%2E/.%2e/files": port + "/files",
			`/\..\a`: port + "/%5C..%5Ca", "http://localhost:8000/b": port + "/b", client.url() + "/v1/jobs": port + "/v1/jobs", "//" + client.address: port + "/",
			"http:../../b": port + "/a/redirect", "/?queue=other": port + "/?queue=&queue=other", "https://site.example/a": "https://site.example/a",
			"http://127.1:8080/b": port + "/b", "//2130706433/b": port + "/b", "//0x7f000001/b": port + "/b", "//127.0.0.01/b": port + "/b", "//127.0.0.2/b": port + "/b",
			"//\uff4cocalhost/b": port + "/b", "//a.LOCALHOST./b": port + "/b", "//[::ffff:127.0.0.1]/b": port + "/b", "//[0::1]/b": port + "/b",
			"//192.0.2.1/b": "//192.0.2.1/b", "//[2001:db8::1]:81/b": "//[2001:db8::1]:81/b",
		} {
			contains(t, client.raw(t, "GET "+port+"/a/redirect?"+url.QueryEscape(to)+" HTTP/1.1", ""), "\r\nLocation: "+want+"\r\n")
		}
	})

	t.Run("bodies stream both ways at once", func(t *testing.T) {
		from, to := io.Pipe()
		defer to.Close()
		reply := client.stream(t, "POST "+port+"/lines", io.MultiReader(strings.NewReader("first\n"), from))
		defer reply.Body.Close()
		lines := bufio.NewScanner(reply.Body)
		for _, want := range []string{"first", "second"} {
			lines.Scan()
			equal(t, "line", lines.Text(), want)
			_, err := io.WriteString(to, "second\n")
			must.Succeed(t, err)
		}
	})

	t.Run("a broken reply shows", func(t *testing.T) {
		client.send(t, "GET "+port+"/nonsense", "").problem(t, http.StatusBadGateway, "")
		contains(t, client.send(t, "GET "+port+"/cut", "").want(t, 0).body, "EOF")
		for _, status := range []string{"099", "000", "+99", "101"} {
			client.send(t, "GET "+port+"/status/"+status, "").problem(t, http.StatusBadGateway, "")
		}
		_, err := io.ReadAll(client.sendRaw(t, "GET "+port+"/cut HTTP/1.0", ""))
		equal(t, "a reset over HTTP/1.0", errors.Is(err, syscall.ECONNRESET), true)
		contains(t, client.raw(t, "GET "+port+"/ HTTP/1.0", ""), `"method": "GET"`)
	})

	t.Run("only a whole link, or a token, opens it", func(t *testing.T) {
		for _, change := range [][2]string{{".8000.", ".8001."}, {"default.", "other."}, {".box.", ".unknown."}, {".8000.", ".8000.1"}, {"/v1/links/", "/v1/links/x"}} {
			browser.send(t, "GET "+strings.Replace(link, change[0], change[1], 1), "").problem(t, http.StatusForbidden, "")
		}
		short := client.link(t, 0.001)
		testenv.Eventually(t, "the link expires", func() bool { return browser.send(t, "GET "+short, "").status == http.StatusForbidden })

		login, err := dashboard.LoginPath(t.Context(), client.Store, client.withToken(t, store.Token{Operator: true}).token)
		must.Succeed(t, err)
		_, session, _ := strings.Cut(login, "=")
		_, number, _ := net.SplitHostPort(client.address)
		browser.send(t, "GET "+port+"/", "", "Cookie", "sandpit_session"+number+"="+session).problem(t, http.StatusUnauthorized, "")
	})

	t.Run("a link works on any gateway, and is not logged", func(t *testing.T) {
		var log bytes.Buffer
		other := browser.anotherGateway(t, gateway.Config{Log: slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelDebug}))})
		equal(t, "CORS", other.send(t, "GET "+link, "").want(t, http.StatusOK).header.Get("Access-Control-Allow-Origin"), "*")
		other.send(t, "OPTIONS "+link, "", "Origin", "null", "Access-Control-Request-Method", "PUT").want(t, http.StatusNoContent)
		other.send(t, "GET "+link+"cut", "").want(t, 0)
		other.stop()
		contains(t, log.String(), "/v1/links/{link}")
		lacks(t, log.String(), strings.Trim(link[strings.LastIndex(link, "."):], "./"))
	})
}
