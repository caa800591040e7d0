package egress

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
)

func TestConnectionsAreCappedOverAllSteps(t *testing.T) {
	t.Parallel()
	const server = "example.com:2222"
	r := newFixture(t, Config{Limits: Limits{Connections: 3, Open: 2}}, server)
	r.host(2222, listen(t, echo))
	r.tunnel(server)
	r.tunnel(server)
	if answer := r.ask(connectTo(server)); !strings.Contains(answer, "403 Forbidden: the job is at its limit of 2 open connections") {
		t.Errorf("got %q", answer)
	}
	r.end()
	r.step(server)
	r.tunnel(server)
	if answer := r.ask(connectTo(server)); !strings.Contains(answer, "403 Forbidden: the job has used its limit of 3 connections") {
		t.Errorf("got %q", answer)
	}
	r.expect(server+" true allowed 3", server+" false connection_limit 2")
}

func TestBytesAreCapped(t *testing.T) {
	t.Parallel()
	const limit = 100_000
	for address, record := range map[string]string{"http://example.com/": "example.com:80", "https://example.com/": "example.com:443"} {
		r := newFixture(t, Config{Limits: Limits{Bytes: limit}}, "example.com")
		client := r.website(func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(make([]byte, 3*limit)) })
		if _, body, err := get(t, client, address); err == nil || len(body) > limit {
			t.Errorf("%s gave %d bytes, %v", address, len(body), err)
		}
		if answer := r.ask(connectTo(record)); !strings.Contains(answer, "limit of 100000 bytes") {
			t.Errorf("got %q", answer)
		}
		var total int64
		for _, each := range r.expect(record+" true byte_limit 1", record+" false byte_limit 1") {
			total += each.BytesSent + each.BytesReceived
		}
		if total != limit {
			t.Errorf("%d bytes passed", total)
		}
	}
}

func TestAnUploadCountsTowardsTheByteCap(t *testing.T) {
	t.Parallel()
	r := newFixture(t, Config{Limits: Limits{Bytes: 1000}}, "example.com:2222")
	arrived := make(chan int64, 1)
	r.host(2222, listen(t, func(conn net.Conn) {
		n, _ := io.Copy(io.Discard, conn)
		arrived <- n
	}))
	_, _ = r.tunnel("example.com:2222").Write(make([]byte, 5000))
	if n := <-arrived; n != 1000 {
		t.Errorf("%d bytes arrived", n)
	}
	r.expect("example.com:2222 true byte_limit 1")
}

// A pipe has no buffer, so a client that stops reading blocks the proxy at once.
func TestIdleConnectionsAreClosed(t *testing.T) {
	t.Parallel()
	endless := func(conn net.Conn) {
		for err := error(nil); err == nil; {
			_, err = conn.Write(make([]byte, tunnelBuffer))
		}
	}
	silent := func(conn net.Conn) { _, _ = io.Copy(io.Discard, conn) }
	for name, c := range map[string]struct {
		request string
		host    func(net.Conn)
	}{
		"a silent tunnel":         {connectTo("example.com:2222"), silent},
		"a host that is silent":   {"GET http://example.com:2222/ HTTP/1.0\r\n\r\n", silent},
		"a client that is stuck":  {connectTo("example.com:2222"), endless},
		"a request that is stuck": {"CONNECT example.com", nil},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newFixture(t, Config{Limits: Limits{Idle: 2 * time.Second}}, "example.com:2222")
			var serve func(net.Conn)
			serve, _, r.end = r.session.Step([]string{"example.com:2222"})
			var want []string
			if c.host != nil {
				r.host(2222, listen(t, c.host))
				want = []string{"example.com:2222 true idle_timeout 1"}
			}
			near, far := net.Pipe()
			go func() {
				_, _ = io.WriteString(near, c.request)
				_, _ = readHead(near)
			}()
			serve(far)
			r.expect(want...)
		})
	}
}

func TestRecordsAreBounded(t *testing.T) {
	t.Parallel()
	r := newFixture(t, Config{}, "example.com")
	for i := range maxRecords + 5 {
		r.ask(connectTo(fmt.Sprintf("host%d.test:443", i)))
	}
	r.host(httpsPort, listen(t, echo))
	r.tunnel("example.com:443")
	r.end()
	records, dropped := r.session.Records()
	allowed := jobs.Egress{Host: "example.com", Port: 443, Allowed: true, Reason: ReasonAllowed, Count: 1}
	found := false
	for _, record := range records {
		found = found || record == allowed
	}
	if len(records) != maxRecords+1 || dropped != 5 || !found {
		t.Errorf("%d records, %d dropped, the allowed one kept: %t", len(records), dropped, found)
	}
}
