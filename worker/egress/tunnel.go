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

var errRefused = errors.New("the tunnel's content is refused")

// tunnel answers a CONNECT, and relays both ways until both are done or one fails.
func (x *exchange) tunnel(w http.ResponseWriter, origin *originConn) {
	defer x.client.abort()
	buffered, err := x.establish(w)
	if err != nil {
		return
	}
	finish := func(to net.Conn, err error) {
		if err != nil || closeWrite(to) != nil {
			x.client.abort()
			origin.stop()
		}
	}
	// The host's side flows from the start, as in some protocols the server speaks first.
	var download sync.WaitGroup
	tracker := newResponseTracker()
	download.Go(func() { finish(x.client, tracker.download(x.client, origin)) })
	finish(origin.Conn, x.upload(origin, buffered, tracker))
	download.Wait()
}

// establish agrees to a CONNECT, and gives what the client sends next.
func (x *exchange) establish(w http.ResponseWriter) (*bufio.Reader, error) {
	_, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return nil, err
	}
	_, err = io.WriteString(x.client, "HTTP/1.1 200 Connection established\r\n\r\n")
	return buffered.Reader, err
}

func startsTLS(first byte) bool { return first >= firstTLSRecordType && first <= lastTLSRecordType }

// upload passes nothing on before it has seen which host the client names inside the tunnel.
// On a shared front end, that name and not the address decides who gets the traffic.
func (x *exchange) upload(origin io.Writer, client *bufio.Reader, tracker *responseTracker) error {
	start, err := client.Peek(1)
	if err != nil {
		return ignoreEOF(err)
	}
	switch {
	case startsTLS(start[0]):
		return x.uploadTLS(origin, client)
	case x.to.port == httpPort || x.to.port == httpsPort || startsRequest(client):
		return x.uploadHTTP(origin, client, tracker)
	default:
		return relay(origin, client)
	}
}

func (x *exchange) uploadTLS(origin io.Writer, client io.Reader) error {
	var hello bytes.Buffer
	name, ok := readServerName(io.TeeReader(io.LimitReader(client, maxHeaderBytes), &hello))
	if ok && x.isServerName(name) {
		return relay(origin, io.MultiReader(&hello, client))
	}
	x.setVerdict(&verdict{reason: ReasonNameMismatch})
	_, _ = io.WriteString(x.client, accessDeniedAlert)
	return errRefused
}

// isServerName reports whether a TLS server name is the target's. There is none for an address.
func (x *exchange) isServerName(name string) bool {
	host, err := normalizeHost(name)
	return err == nil && host == x.to.host || name == "" && isAddress(x.to.host)
}

func (x *exchange) wrongHost() *verdict {
	return denied(ReasonNameMismatch, "the Host header does not name %s, where the tunnel leads", x.to.host)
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

// The patterns for a request line accept blank lines, odd spacing and any case, as servers do.
const methodForm = "[-!#$%&'*+.^_`|~0-9A-Za-z]+"

var (
	unfinishedRequestLine = regexp.MustCompile(`^\s*(` + methodForm + `([ \t][^\r\n\x00]*)?)?$`)
	requestLine           = regexp.MustCompile(`^\s*` + methodForm + `[ \t][^\r\n]*(?i:HTTP)/`)
)

// startsRequest reads on while the bytes could still become a request line, so a pause hides nothing.
func startsRequest(client *bufio.Reader) bool {
	const http2Preface = "PRI * HTTP/2.0\r"
	for {
		start, _ := client.Peek(client.Buffered())
		if unfinishedRequestLine.Match(start) {
			var err error
			if start, err = client.Peek(len(start) + 1); err == nil {
				continue
			} else if errors.Is(err, bufio.ErrBufferFull) {
				return true
			}
		}
		return requestLine.Match(start) && !bytes.HasPrefix(start, []byte(http2Preface))
	}
}

// uploadHTTP checks each plain request in a tunnel, which is how Node's fetch and WebSocket clients send them.
func (x *exchange) uploadHTTP(origin io.Writer, client io.Reader, tracker *responseTracker) error {
	limited := &io.LimitedReader{R: client}
	requests := bufio.NewReader(limited)
	var upgrade <-chan bool
	for {
		limited.N = maxHeaderBytes
		if _, err := requests.Peek(1); err != nil {
			return ignoreEOF(err)
		}
		if upgrade != nil && tracker.switched(upgrade) {
			limited.N = math.MaxInt64
			return relay(origin, requests)
		}
		request, err := http.ReadRequest(requests)
		if err != nil {
			x.setVerdict(&verdict{reason: ReasonBadRequest})
			return errRefused
		}
		if named, err := parseTarget(request.Host, 0); err != nil || named.host != x.to.host {
			refusal := x.wrongHost()
			x.setVerdict(refusal)
			_, _ = io.WriteString(x.client, refusal.response())
			return errRefused
		}
		limited.N = math.MaxInt64
		if _, ok := request.Header["User-Agent"]; !ok {
			request.Header.Set("User-Agent", "") // Or Write would add Go's.
		}
		upgrade = tracker.expect(request)
		if err := request.Write(origin); err != nil {
			return err
		}
	}
}

// responseTracker pairs a tunnel's plain requests with their responses, as only the host can agree to an upgrade.
type responseTracker struct {
	pending chan pendingRequest
	// done is closed once responses are no longer followed.
	done chan struct{}
}

type pendingRequest struct {
	method   string
	switched chan bool
}

func newResponseTracker() *responseTracker {
	const pipelined = 64
	return &responseTracker{pending: make(chan pendingRequest, pipelined), done: make(chan struct{})}
}

// expect is called before a request is sent. The channel is nil unless it asks for an upgrade.
func (t *responseTracker) expect(request *http.Request) (upgrade <-chan bool) {
	next := pendingRequest{method: request.Method, switched: make(chan bool, 1)}
	select {
	case t.pending <- next:
	case <-t.done:
	}
	if request.Header.Get("Upgrade") == "" {
		return nil
	}
	return next.switched
}

// switched waits for the host's answer to an upgrade.
func (t *responseTracker) switched(upgrade <-chan bool) bool {
	select {
	case agreed := <-upgrade:
		return agreed
	case <-t.done:
		return len(upgrade) > 0 && <-upgrade
	}
}

// download passes the host's bytes on unchanged, as they come.
func (t *responseTracker) download(client io.Writer, origin io.Reader) error {
	sticky := &stickyReader{from: io.TeeReader(origin, client)}
	t.follow(sticky)
	close(t.done)
	if sticky.err != nil {
		return ignoreEOF(sticky.err)
	}
	return relay(client, origin)
}

// follow returns at a switch of protocols, or at the first thing that is no response to a request.
func (t *responseTracker) follow(origin io.Reader) {
	limited := &io.LimitedReader{R: origin, N: maxHeaderBytes}
	responses := bufio.NewReader(limited)
	for {
		if _, err := responses.Peek(1); err != nil || len(t.pending) == 0 {
			return
		}
		next := <-t.pending
		for status := 0; status < http.StatusOK; {
			response, err := http.ReadResponse(responses, &http.Request{Method: next.method})
			if err != nil {
				return
			}
			if status = response.StatusCode; status == http.StatusSwitchingProtocols {
				next.switched <- true
				return
			}
			limited.N = math.MaxInt64
			if err := errors.Join(relay(io.Discard, response.Body), response.Body.Close()); err != nil {
				return
			}
			limited.N = maxHeaderBytes
		}
		next.switched <- false
	}
}

// stickyReader remembers the connection's first error, so that it can be told from an error in parsing.
type stickyReader struct {
	from io.Reader
	err  error
}

func (r *stickyReader) Read(data []byte) (n int, err error) {
	if r.err == nil {
		n, r.err = r.from.Read(data)
	}
	return n, r.err
}
