package egress

import (
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/sandpit-run/sandpit/jobs"
)

func addresses(texts ...string) (parsed []netip.Addr) {
	for _, text := range texts {
		parsed = append(parsed, netip.MustParseAddr(text))
	}
	return parsed
}

func TestAnAllowedHostIsReachedAndRecorded(t *testing.T) {
	t.Parallel()
	var observed atomic.Int64
	r := newFixture(t, Config{Observe: func(e jobs.Egress) { observed.Add(e.BytesReceived) }}, "Example.com.")
	client := r.website(hello)
	for _, address := range []string{"http://example.com/", "http://example.com/again", "https://example.com/"} {
		if status, body, err := get(t, client, address); status != http.StatusOK || body != "hello from example.com" {
			t.Fatalf("%s gave %d %q, %v", address, status, body, err)
		}
	}
	records := r.expect("example.com:80 true allowed 2", "example.com:443 true allowed 1")
	if records[0].BytesSent == 0 || records[1].BytesReceived == 0 || observed.Load() != records[0].BytesReceived+records[1].BytesReceived {
		t.Errorf("records are %+v, and %d bytes were observed", records, observed.Load())
	}
}

func TestAPlainRequestArrivesAsItWasSent(t *testing.T) {
	t.Parallel()
	r := newFixture(t, Config{}, "example.com")
	r.website(func(w http.ResponseWriter, request *http.Request) {
		body, _ := io.ReadAll(request.Body)
		_, _ = fmt.Fprint(w, request.Host, " ", request.RequestURI, " ", request.Header, " ", string(body))
	})
	answer := r.ask("POST http://example.com/a%2Fb?x=1;y=%zz HTTP/1.1\r\nHost: other.test\r\nProxy-Authorization: Basic eA==\r\n" +
		"Connection: close\r\nX-Own: 1\r\nContent-Length: 4\r\n\r\nbody")
	if want := "example.com /a%2Fb?x=1;y=%zz map[Connection:[close] Content-Length:[4] X-Own:[1]] body"; !strings.Contains(answer, want) {
		t.Errorf("got %q", answer)
	}
}

func TestADenialNamesTheListAndResolvesNothing(t *testing.T) {
	t.Parallel()
	r := newFixture(t, Config{}, "example.com", "other.test")
	for address, want := range map[string]string{
		"a.example.com:443": "a.example.com:443 is not in the job's network.allow\r\n",
		"example.com:2222":  "example.com:2222 is not in the job's network.allow\r\n",
		"127.0.0.1:443":     "127.0.0.1:443 is not in the job's network.allow\r\n",
		"other.test:443":    "other.test:443 is not in the operator's SANDPIT_EGRESS_ALLOW\r\n",
		"secret.test:443":   "secret.test:443 is not in the job's network.allow, nor in the operator's SANDPIT_EGRESS_ALLOW\r\n",
	} {
		for _, request := range []string{connectTo(address), "GET http://" + address + "/ HTTP/1.0\r\n\r\n"} {
			if answer := r.ask(request); !strings.HasPrefix(answer, "HTTP/1.1 403 Forbidden: "+want) {
				t.Errorf("%q gave %q", request, answer)
			}
		}
	}
	r.expect("a.example.com:443 false not_in_job_list 2", "example.com:2222 false not_in_job_list 2", "127.0.0.1:443 false not_in_job_list 2",
		"other.test:443 false not_in_operator_list 2", "secret.test:443 false not_in_job_list 2")
	if len(r.resolved)+len(r.dialed) > 0 {
		t.Errorf("resolved %q and dialled %q", r.resolved, r.dialed)
	}
}

func TestANonPublicAddressIsNeverDialled(t *testing.T) {
	t.Parallel()
	r := newFixture(t, Config{Private: []netip.Prefix{}}, "example.com", "169.254.169.254")
	r.answers = [][]netip.Addr{addresses("10.0.0.7", "127.0.0.1", "::ffff:169.254.169.254", "8.8.4.4")}
	r.session.proxy.dialer.ownAddresses = func() ([]netip.Addr, error) { return addresses("8.8.4.4"), nil }
	for _, address := range []string{"example.com:443", "169.254.169.254:80"} {
		answer := r.ask(connectTo(address))
		if !strings.HasPrefix(answer, "HTTP/1.1 403") || !strings.Contains(answer, "SANDPIT_EGRESS_PRIVATE") || strings.Contains(answer, "10.0.0.7") {
			t.Errorf("%s gave %q", address, answer)
		}
	}
	r.expect("example.com:443 false address_denied 1", "169.254.169.254:80 false address_denied 1")
	if len(r.dialed) > 0 {
		t.Errorf("dialled %q", r.dialed)
	}
}

func TestAChangingAnswerCannotMoveAConnection(t *testing.T) {
	t.Parallel()
	r := newFixture(t, Config{}, "example.com")
	r.answers = [][]netip.Addr{addresses("10.0.0.7", "8.8.8.8", "2600::1"), addresses("169.254.169.254"), nil}
	for _, want := range []string{"502 Bad Gateway: example.com:80 could not be reached", "403", "502 Bad Gateway: the name example.com"} {
		if answer := r.ask("GET http://example.com/ HTTP/1.0\r\n\r\n"); !strings.HasPrefix(answer, "HTTP/1.1 "+want) {
			t.Errorf("got %q, want %s", answer, want)
		}
	}
	r.expect("example.com:80 true connect_failed 1", "example.com:80 false address_denied 1", "example.com:80 true resolve_failed 1")
	if len(r.resolved) != 3 || !slices.Equal(r.dialed, []string{"8.8.8.8:80", "[2600::1]:80"}) {
		t.Errorf("resolved %q and dialled %q", r.resolved, r.dialed)
	}
}

func TestARedirectIsTheClientsToFollow(t *testing.T) {
	t.Parallel()
	r := newFixture(t, Config{}, "example.com")
	client := r.website(func(w http.ResponseWriter, request *http.Request) {
		if request.Host != "example.com" {
			t.Errorf("%s was reached", request.Host)
		}
		http.Redirect(w, request, "http://elsewhere.example.com/", http.StatusFound)
	})
	if status, body, err := get(t, client, "http://example.com/"); status != http.StatusForbidden || !strings.Contains(body, "elsewhere.example.com:80") {
		t.Errorf("got %d %q, %v", status, body, err)
	}
	r.expect("example.com:80 true allowed 1", "elsewhere.example.com:80 false not_in_job_list 1")
}

func TestPolicyIsForEachStep(t *testing.T) {
	t.Parallel()
	r := newFixture(t, Config{}, "example.com:2222")
	r.host(2222, listen(t, echo))
	open := r.tunnel("example.com:2222")
	unfinished, _ := r.send("CONNECT exam")
	r.end()
	for _, conn := range []io.Reader{open, unfinished, strings.NewReader(r.ask(connectTo("example.com:2222")))} {
		if rest := readToEnd(t, conn); rest != "" {
			t.Errorf("got %q after the step's end", rest)
		}
	}
	r.step("a.example.com")
	r.ask(connectTo("example.com:2222"))
	r.expect("example.com:2222 true allowed 1", "example.com:2222 false not_in_job_list 1")

	if serve, env, _ := r.session.Step(nil); serve != nil || env != nil {
		t.Error("a step without a list has a proxy")
	}
}

func TestProxyVariables(t *testing.T) {
	for entry, local := range map[string]string{
		"example.com":    "localhost,127.0.0.1,::1,0.0.0.0",
		"LOCALHOST:8080": "127.0.0.1,::1,0.0.0.0",
		"127.0.0.1:8080": "localhost,::1,0.0.0.0",
	} {
		env := proxyEnv(parseList([]string{entry}))
		const proxy = "=http://127.0.0.1:13128"
		for _, want := range []string{
			"http_proxy" + proxy, "HTTP_PROXY" + proxy, "https_proxy" + proxy, "HTTPS_PROXY" + proxy,
			"no_proxy=" + local, "NO_PROXY=" + local, "NODE_USE_ENV_PROXY=1",
		} {
			if !slices.Contains(env, want) {
				t.Errorf("with %s, %q lacks %s", entry, env, want)
			}
		}
	}
}

func TestBadInputCostsOnlyItsConnection(t *testing.T) {
	t.Parallel()
	r := newFixture(t, Config{}, "example.com")
	client := r.website(hello)
	r.send("GET http://example.com/ HTTP/1.1\r\nHo")
	for request, want := range map[string]string{
		"\x00\xff\x16garbage\r\n\r\n":                   "400",
		"GET / HTTP/1.0\r\n\r\n":                        "400 Bad Request: this is a proxy",
		"GET https://example.com/ HTTP/1.0\r\n\r\n":     "400 Bad Request: only http://",
		connectTo("2130706433:80"):                      "400 Bad Request: the request's host",
		connectTo("example.com:99999"):                  "400 Bad Request: the request's host",
		"GET /" + strings.Repeat("a", 2*maxHeaderBytes): "431",
	} {
		if answer := r.ask(request); !strings.HasPrefix(answer, "HTTP/1.1 "+want) {
			t.Errorf("%.50q gave %q", request, answer)
		}
	}
	if status, _, err := get(t, client, "https://example.com/"); status != http.StatusOK {
		t.Errorf("got %d, %v", status, err)
	}
	r.expect(":0 false bad_request 3", "example.com:443 false bad_request 1", "example.com:443 true allowed 1")
}
