package egress

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"math"
	"net/http"
	"regexp"
)

// These are as lax as servers are: about blank lines, spacing and case.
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
func (a *attempt) uploadHTTP(origin io.Writer, client io.Reader, talk *conversation) error {
	limited := &io.LimitedReader{R: client}
	requests := bufio.NewReader(limited)
	var upgrade <-chan bool
	for {
		limited.N = maxHeaderBytes
		if _, err := requests.Peek(1); err != nil {
			return ignoreEOF(err)
		}
		if upgrade != nil && talk.switched(upgrade) {
			limited.N = math.MaxInt64
			return relay(origin, requests)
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
		upgrade = talk.expect(request)
		if err := request.Write(origin); err != nil {
			return err
		}
	}
}

// conversation pairs a tunnel's plain requests with their responses, as only the host can agree to an upgrade.
type conversation struct {
	asked chan question
	// over is closed once responses are no longer followed.
	over chan struct{}
}

type question struct {
	method   string
	switched chan bool
}

func newConversation() *conversation {
	const pipelined = 64
	return &conversation{asked: make(chan question, pipelined), over: make(chan struct{})}
}

// expect is called before a request is sent. The channel is nil unless it asks for an upgrade.
func (c *conversation) expect(request *http.Request) (upgrade <-chan bool) {
	asked := question{method: request.Method, switched: make(chan bool, 1)}
	select {
	case c.asked <- asked:
	case <-c.over:
	}
	if request.Header.Get("Upgrade") == "" {
		return nil
	}
	return asked.switched
}

// switched waits for the host's answer to an upgrade.
func (c *conversation) switched(upgrade <-chan bool) bool {
	select {
	case agreed := <-upgrade:
		return agreed
	case <-c.over:
		return len(upgrade) > 0 && <-upgrade
	}
}

// download passes the host's bytes on unchanged, as they come.
func (c *conversation) download(client io.Writer, origin io.Reader) error {
	passing := &passingReader{from: io.TeeReader(origin, client)}
	c.follow(passing)
	close(c.over)
	if passing.err != nil {
		return ignoreEOF(passing.err)
	}
	return relay(client, origin)
}

// follow returns at a switch of protocols, or at the first thing that is no response to a request.
func (c *conversation) follow(origin io.Reader) {
	limited := &io.LimitedReader{R: origin, N: maxHeaderBytes}
	responses := bufio.NewReader(limited)
	for {
		if _, err := responses.Peek(1); err != nil || len(c.asked) == 0 {
			return
		}
		asked := <-c.asked
		for status := 0; status < http.StatusOK; {
			response, err := http.ReadResponse(responses, &http.Request{Method: asked.method})
			if err != nil {
				return
			}
			if status = response.StatusCode; status == http.StatusSwitchingProtocols {
				asked.switched <- true
				return
			}
			limited.N = math.MaxInt64
			if err := errors.Join(relay(io.Discard, response.Body), response.Body.Close()); err != nil {
				return
			}
			limited.N = maxHeaderBytes
		}
		asked.switched <- false
	}
}

// passingReader keeps a connection's error apart from those of parsing.
type passingReader struct {
	from io.Reader
	err  error
}

func (r *passingReader) Read(data []byte) (n int, err error) {
	if r.err == nil {
		n, r.err = r.from.Read(data)
	}
	return n, r.err
}
