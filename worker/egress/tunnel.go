package egress

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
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
	talk := newConversation()
	download.Go(func() { finish(a.client, talk.download(a.client, origin)) })
	finish(origin.Conn, a.upload(origin, buffered.Reader, talk))
	download.Wait()
}

// upload passes nothing on before it has seen which host the client names inside the tunnel.
// On a shared front end, that name and not the address decides who gets the traffic.
func (a *attempt) upload(origin io.Writer, client *bufio.Reader, talk *conversation) error {
	start, err := client.Peek(1)
	if err != nil {
		return ignoreEOF(err)
	}
	switch {
	case start[0] >= firstTLSRecordType && start[0] <= lastTLSRecordType:
		return a.uploadTLS(origin, client)
	case a.to.port == httpPort || a.to.port == httpsPort || startsRequest(client):
		return a.uploadHTTP(origin, client, talk)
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
