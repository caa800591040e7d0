package egress

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"math"
	"net"
	"net/http"
	"regexp"
	"sync"
)

const (
	tunnelBuffer = 64 << 10
	// A TLS record starts with its type. Servers skip some of the others to find the hello.
	firstTLSRecordType, lastTLSRecordType = 0x14, 0x18
	// accessDeniedAlert is a fatal TLS alert, which clients report more clearly than a closed connection.
	accessDeniedAlert = "\x15\x03\x03\x00\x02\x02\x31"
)

var (
	httpRequestStart = regexp.MustCompile(`^[A-Z]+ \S+ HTTP/1\.`)
	errRefused       = errors.New("the tunnel's content is refused")
)

// tunnel answers a CONNECT, and relays both ways until both are done or one fails.
func (a *attempt) tunnel(w http.ResponseWriter, origin *originConn) {
	defer a.client.abort()
	_, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return
	}
	if _, err := io.WriteString(a.client, "HTTP/1.1 200 Connection established\r\n\r\n"); err != nil {
		return
	}
	finish := func(to net.Conn, err error) {
		if err != nil || closeWrite(to) != nil {
			a.client.abort()
			origin.stop()
		}
	}
	// The host's side flows from the start, as in some protocols the server speaks first.
	var download sync.WaitGroup
	download.Go(func() { finish(a.client, relay(a.client, origin)) })
	finish(origin.Conn, a.upload(origin, buffered.Reader))
	download.Wait()
}

// upload passes nothing on before it has seen which host the client names inside the tunnel.
// On a shared front end, that name and not the address decides who gets the traffic.
func (a *attempt) upload(origin io.Writer, client *bufio.Reader) error {
	if _, err := client.Peek(1); err != nil {
		return ignoreEOF(err)
	}
	start, _ := client.Peek(client.Buffered())
	switch {
	case start[0] >= firstTLSRecordType && start[0] <= lastTLSRecordType:
		return a.uploadTLS(origin, client)
	case a.to.port == httpPort || a.to.port == httpsPort || httpRequestStart.Match(start):
		return a.uploadHTTP(origin, client)
	default:
		return relay(origin, client)
	}
}

func (a *attempt) uploadTLS(origin io.Writer, client io.Reader) error {
	var hello bytes.Buffer
	name, ok := readServerName(io.TeeReader(io.LimitReader(client, maxHeaderBytes), &hello))
	// TLS has no server name for an address.
	if ok && (a.isTargetHost(name) || name == "" && isAddress(a.to.host)) {
		return relay(origin, io.MultiReader(&hello, client))
	}
	a.settle(&verdict{reason: ReasonNameMismatch})
	_, _ = io.WriteString(a.client, accessDeniedAlert)
	return errRefused
}

// uploadHTTP checks each plain request in a tunnel, which is how Node's fetch and WebSocket clients send them.
func (a *attempt) uploadHTTP(origin io.Writer, client io.Reader) error {
	limited := &io.LimitedReader{R: client}
	requests := bufio.NewReader(limited)
	for {
		limited.N = maxHeaderBytes
		if _, err := requests.Peek(1); err != nil {
			return ignoreEOF(err)
		}
		request, err := http.ReadRequest(requests)
		if err != nil {
			a.settle(&verdict{reason: ReasonBadRequest})
			return errRefused
		}
		if named, err := parseTarget(request.Host, 0); err != nil || named.host != a.to.host {
			refusal := denied(ReasonNameMismatch, "the Host header does not name %s, where the tunnel leads", a.to.host)
			a.settle(refusal)
			_, _ = io.WriteString(a.client, refusal.response())
			return errRefused
		}
		limited.N = math.MaxInt64
		if _, ok := request.Header["User-Agent"]; !ok {
			request.Header.Set("User-Agent", "") // Or Write would add Go's.
		}
		if err := request.Write(origin); err != nil {
			return err
		}
		if request.Header.Get("Upgrade") != "" {
			return relay(origin, requests)
		}
	}
}

func (a *attempt) isTargetHost(name string) bool {
	host, err := normalizeHost(name)
	return err == nil && host == a.to.host
}

// readServerName lets crypto/tls read a whole ClientHello, however it is split, and stops the handshake there.
func readServerName(from io.Reader) (name string, ok bool) {
	config := &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		name, ok = hello.ServerName, true
		return nil, errRefused
	}}
	_ = tls.Server(helloConn{from: from}, config).Handshake()
	return name, ok
}

// helloConn has the two methods that a handshake without a context uses.
type helloConn struct {
	net.Conn
	from io.Reader
}

func (c helloConn) Read(data []byte) (int, error)  { return c.from.Read(data) }
func (c helloConn) Write(data []byte) (int, error) { return len(data), nil }

// relay hides ReadFrom and WriteTo, which would bring smaller buffers of their own.
func relay(to io.Writer, from io.Reader) error {
	_, err := io.CopyBuffer(struct{ io.Writer }{to}, struct{ io.Reader }{from}, make([]byte, tunnelBuffer))
	return err
}

func ignoreEOF(err error) error {
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}
