package egress

import (
	"bufio"
	"context"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
)

// upstream is the operator's proxy. Its own address is trusted, and is not checked.
type upstream struct {
	address target
	user    *url.Userinfo
	// tls is nil for an http:// proxy.
	tls  *tls.Config
	dial func(ctx context.Context, network, address string) (net.Conn, error)
}

// upstreamError is fit to show to a job.
type upstreamError string

func (e upstreamError) Error() string { return string(e) }

func newUpstream(text string, dial func(context.Context, string, string) (net.Conn, error)) (*upstream, error) {
	// The URL may hold a password, so no error repeats it.
	errForm := errors.New("the upstream proxy must be a URL such as http://proxy.example.com:3128, with http or https")
	parsed, err := url.Parse(text)
	if err != nil {
		return nil, errForm
	}
	defaultPort, known := map[string]int{"http": httpPort, "https": httpsPort}[parsed.Scheme]
	address, err := parseTarget(parsed.Host, defaultPort)
	if !known || err != nil {
		return nil, errForm
	}
	proxy := &upstream{address: address, user: parsed.User, dial: dial}
	if parsed.Scheme == "https" {
		proxy.tls = &tls.Config{ServerName: address.host, MinVersion: tls.VersionTLS12}
	}
	return proxy, nil
}

func (u *upstream) open(ctx context.Context) (net.Conn, error) {
	conn, err := u.dial(ctx, "tcp", u.address.String())
	if err != nil {
		return nil, upstreamError("the upstream proxy is unreachable: " + describe(err))
	}
	if u.tls == nil {
		return conn, nil
	}
	secured := tls.Client(conn, u.tls)
	if err := secured.HandshakeContext(ctx); err != nil {
		_ = conn.Close()
		return nil, upstreamError("the TLS handshake with the upstream proxy failed")
	}
	return secured, nil
}

func (u *upstream) tunnel(ctx context.Context, to target) (net.Conn, error) {
	conn, err := u.open(ctx)
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	err = u.requestTunnel(conn, to)
	if !stop() {
		return nil, ctx.Err()
	}
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	return conn, nil
}

func (u *upstream) requestTunnel(conn net.Conn, to target) error {
	const errNoAnswer = upstreamError("the upstream proxy gave no valid answer")
	request := fmt.Sprintf("CONNECT %s HTTP/1.1\r\nHost: %[1]s\r\n", to)
	if u.user != nil {
		password, _ := u.user.Password()
		request += "Proxy-Authorization: Basic " + base64.StdEncoding.EncodeToString([]byte(u.user.Username()+":"+password)) + "\r\n"
	}
	if _, err := io.WriteString(conn, request+"\r\n"); err != nil {
		return errNoAnswer
	}
	head, err := readHead(conn)
	if err != nil {
		return errNoAnswer
	}
	response, err := http.ReadResponse(bufio.NewReader(strings.NewReader(head)), nil)
	if err != nil {
		return errNoAnswer
	}
	_ = response.Body.Close()
	if response.StatusCode/100 != 2 {
		return upstreamError(fmt.Sprintf("the upstream proxy answered %d", response.StatusCode))
	}
	return nil
}

// readHead reads a byte at a time, so that it takes nothing of the tunnel that follows.
func readHead(from io.Reader) (string, error) {
	var head strings.Builder
	limited := io.LimitReader(from, maxHeaderBytes)
	next := make([]byte, 1)
	for !strings.HasSuffix(head.String(), "\n\r\n") && !strings.HasSuffix(head.String(), "\n\n") {
		if _, err := io.ReadFull(limited, next); err != nil {
			return "", err
		}
		head.Write(next)
	}
	return head.String(), nil
}
