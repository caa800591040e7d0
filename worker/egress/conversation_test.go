package egress

import (
	"bufio"
	"io"
	"net"
	"strings"
	"testing"
	"testing/iotest"
)

func TestOnlyTheHostsAgreementEndsTheChecks(t *testing.T) {
	t.Parallel()
	const (
		plain    = "GET / HTTP/1.1\r\nHost: example.com\r\n\r\n"
		upgrade  = "GET / HTTP/1.1\r\nHost: example.com\r\nUpgrade: x\r\n\r\n"
		other    = "GET / HTTP/1.1\r\nHost: other.test\r\n\r\n"
		agreed   = "HTTP/1.1 101 Switching Protocols\r\n\r\n"
		declined = "HTTP/1.1 204 No Content\r\n\r\n"
		quoted   = "HTTP/1.1 200 OK\r\nContent-Length: 36\r\n\r\n" + agreed
	)
	for name, c := range map[string]struct{ requests, responses, passes string }{
		"agreed":             {upgrade, agreed, other},
		"agreed after hints": {plain + upgrade, quoted + "HTTP/1.1 103 Early Hints\r\n\r\n" + agreed, other},
		"declined":           {upgrade, declined, ""},
		"a 101 in a body":    {plain + upgrade, quoted + declined, ""},
		"no HTTP":            {upgrade, "what?\r\n\r\n", ""},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r, arrived := newFixture(t, Config{}, "example.com"), make(chan string, 1)
			r.host(httpPort, listen(t, func(conn net.Conn) {
				_, _ = io.CopyN(io.Discard, conn, int64(len(c.requests)))
				_, _ = io.WriteString(conn, c.responses)
				rest, _ := io.ReadAll(conn)
				arrived <- string(rest)
			}))
			conn, answer := r.send(connectTo("example.com:80") + c.requests + other)
			_ = conn.CloseWrite()
			if got := readToEnd(t, answer); !strings.Contains(got, c.responses) {
				t.Errorf("the client got %q", got)
			}
			if got := <-arrived; got != c.passes {
				t.Errorf("the host got %q, want %q", got, c.passes)
			}
		})
	}
}

func TestARequestLineIsKnownHoweverItIsSplit(t *testing.T) {
	t.Parallel()
	for text, want := range map[string]bool{
		"GET / HTTP/1.1\r\n": true, "\r\nget  /\thttp/1.0\n": true, "M-SEARCH * HTTP/1.1\r\n": true, "GET /" + strings.Repeat("a", 100): true,
		"SSH-2.0-test x\r\n": false, "*1\r\n": false, "\x00\x00": false, "EHLO a\r\n": false, "PRI * HTTP/2.0\r\n": false, "bye": false,
	} {
		client := bufio.NewReaderSize(iotest.OneByteReader(strings.NewReader(text)), 64)
		if got := startsRequest(client); got != want {
			t.Errorf("%q gave %t", text, got)
		}
		if kept, _ := io.ReadAll(client); string(kept) != text {
			t.Errorf("%q became %q", text, kept)
		}
	}
}
