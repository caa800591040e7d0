package egress

import (
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
)

// splitRecords spreads a TLS record's content over records of a few bytes each.
func splitRecords(record []byte) (split []byte) {
	const headerSize, pieceSize = 5, 7
	for content := record[headerSize:]; len(content) > 0; {
		piece := content[:min(pieceSize, len(content))]
		split = append(append(append(split, record[:3]...), 0, byte(len(piece))), piece...)
		content = content[len(piece):]
	}
	return split
}

func TestATunnelCarriesOnlyWhatNamesItsHost(t *testing.T) {
	t.Parallel()
	const warningAlert = "\x15\x03\x01\x00\x02\x01\x5a"
	for name, c := range map[string]struct {
		to, content string
		reason      string
	}{
		"the same name":          {"example.com:443", string(clientHello("EXAMPLE.com")), ReasonAllowed},
		"a split hello":          {"example.com:443", string(splitRecords(clientHello("example.com"))), ReasonAllowed},
		"an address":             {"127.0.0.1:443", string(clientHello("")), ReasonAllowed},
		"another protocol":       {"example.com:2222", "SSH-2.0-test\r\n", ReasonAllowed},
		"plain HTTP":             {"example.com:80", "GET / HTTP/1.1\r\nHost: example.com\r\n\r\n", ReasonAllowed},
		"an upgrade":             {"example.com:80", "GET / HTTP/1.1\r\nHost: example.com\r\nUpgrade: websocket\r\n\r\n", ReasonAllowed},
		"another name":           {"example.com:443", string(clientHello("a.example.com")), ReasonNameMismatch},
		"another name, split":    {"example.com:443", string(splitRecords(clientHello("other.test"))), ReasonNameMismatch},
		"another name and port":  {"example.com:2222", string(clientHello("other.test")), ReasonNameMismatch},
		"another name, delayed":  {"example.com:2222", warningAlert + string(clientHello("other.test")), ReasonNameMismatch},
		"no name":                {"example.com:443", string(clientHello("")), ReasonNameMismatch},
		"a name for an address":  {"127.0.0.1:443", string(clientHello("other.test")), ReasonNameMismatch},
		"half a hello":           {"example.com:443", string(clientHello("example.com")[:200]), ReasonNameMismatch},
		"another Host":           {"example.com:80", "GET / HTTP/1.1\r\nHost: other.test\r\n\r\n", ReasonNameMismatch},
		"another Host and port":  {"example.com:2222", "GET / HTTP/1.1\r\nHost: other.test\r\n\r\n", ReasonNameMismatch},
		"no TLS or HTTP for 443": {"example.com:443", "SSH-2.0-test\r\n", ReasonBadRequest},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newFixture(t, Config{}, c.to)
			arrived := make(chan string, 1)
			to, _ := parseTarget(c.to, 0)
			r.host(to.port, listen(t, func(conn net.Conn) {
				data, _ := io.ReadAll(conn)
				arrived <- string(data)
			}))
			// The content comes with the request, so the HTTP server has buffered it.
			conn, answer := r.send(connectTo(c.to) + c.content)
			_ = conn.CloseWrite()
			readToEnd(t, answer)

			want, record := "", c.to+" false "+c.reason+" 1"
			if c.reason == ReasonAllowed {
				want, record = c.content, c.to+" true allowed 1"
			}
			if got := <-arrived; got != want {
				t.Errorf("the host got %.80q, want %.80q", got, want)
			}
			if sent := r.expect(record)[0].BytesSent; sent != int64(len(want)) {
				t.Errorf("%d bytes are recorded of %d", sent, len(want))
			}
		})
	}
}

func TestEveryRequestInATunnelIsChecked(t *testing.T) {
	t.Parallel()
	r := newFixture(t, Config{}, "example.com")
	r.website(func(w http.ResponseWriter, request *http.Request) {
		if request.Host != "example.com" {
			t.Errorf("%s was reached", request.Host)
		}
		w.WriteHeader(http.StatusNoContent)
	})
	conn := r.tunnel("example.com:80")
	for _, turn := range [][2]string{{"example.com", "204"}, {"other.test", "403"}} {
		_, _ = io.WriteString(conn, "GET / HTTP/1.1\r\nHost: "+turn[0]+"\r\n\r\n")
		if head, err := readHead(conn); !strings.HasPrefix(head, "HTTP/1.1 "+turn[1]) {
			t.Errorf("%s gave %q, %v", turn[0], head, err)
		}
	}
	r.expect("example.com:80 false server_name_mismatch 1")
}

func TestAServerMaySpeakFirstAndLast(t *testing.T) {
	t.Parallel()
	r := newFixture(t, Config{}, "example.com:2222")
	r.host(2222, listen(t, func(conn net.Conn) {
		_, _ = io.WriteString(conn, "ready\n\n")
		pendingRequest, _ := io.ReadAll(conn)
		_, _ = io.WriteString(conn, "you said "+string(pendingRequest))
	}))
	conn := r.tunnel("example.com:2222")
	if greeting, err := readHead(conn); greeting != "ready\n\n" {
		t.Fatalf("got %q, %v", greeting, err)
	}
	_, _ = io.WriteString(conn, "bye")
	_ = conn.CloseWrite()
	if answer := readToEnd(t, conn); answer != "you said bye" {
		t.Errorf("got %q", answer)
	}
}
