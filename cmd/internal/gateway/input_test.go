package gateway_test

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway"
	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
)

func TestBadInputNamesItsField(t *testing.T) {
	t.Parallel()
	client := startGateway(t, gateway.Config{})
	for _, c := range []struct{ line, body, field, says string }{
		{"POST /v1/jobs", ``, "", "empty"},
		{"POST /v1/jobs", `{"language":`, "", "not valid JSON"},
		{"POST /v1/jobs", `{"code":"1"}`, "language", "required"},
		{"POST /v1/jobs", `{"language":"py","cod":"1"}`, "cod", `"code"`},
		{"POST /v1/jobs", `{"language":"py","code":"1","limits":{"cpus":"1"}}`, "limits.cpus", "number"},
		{"POST /v1/jobs", `{"language":"py","code":"1","files":[{"path":"../a"}]}`, "files[0].path", ".."},
		{"POST /v1/jobs", `{"object":"job/a/b"}`, "object", "unknown field"},
		{"POST /v1/jobs?wait=30", `{}`, "wait", "wait_s"},
		{"POST /v1/jobs?wait_s=NaN", `{}`, "wait_s", "number"},
		{"POST /v1/jobs?wiat=true", `{}`, "wiat", "wait"},
		{"GET /v1/jobs/a?queue=default&queue=other", ``, "queue", "twice"},
		{"GET /v1/jobs/a.%3E", ``, "id", "A-Z"},
		{"GET /v1/jobs/a/output?after=x", ``, "after", "Last-Event-ID"},
		{"GET /v1/jobs?status=done", ``, "status", "succeeded"},
		{"GET /v1/jobs?limit=0", ``, "limit", "1000"},
		{"GET /v1/jobs?label=a", ``, "label", "name=value"},
		{"GET /v1/jobs?since=yesterday", ``, "since", "2030"},
		{"GET /v1/jobs?cursor=x", ``, "cursor", "next_cursor"},
		{"POST /run_code", `[]`, "", "object"},
		{"POST /run_code", `{"code":"1"}`, "language", "required"},
		{"POST /run_code", `{"language":"python","code":1}`, "code", "number"},
		{"POST /run_code", `{"language":"python","code":"1","run_timeout":0}`, "run_timeout", "above 0"},
		{"POST /run_code", `{"language":"python","code":"1","compile_timeout":1e30}`, "compile_timeout", "must be from"},
		{"POST /run_code", `{"language":"python","code":"1","memory_limit_MB":2}`, "memory_limit_MB", "must be from"},
		{"POST /run_code", `{"language":"python","code":"1","files":{"a":"*"}}`, "files", "base64"},
		{"POST /run_code", `{"language":"python","code":"1","files":{"/etc/a":""}}`, "files", "absolute"},
	} {
		t.Run(c.line+" "+c.body, func(t *testing.T) {
			contains(t, client.send(t, c.line, c.body).problem(t, http.StatusBadRequest, c.field).Detail, c.says)
		})
	}
	client.send(t, "POST /v1/jobs", "x", "Content-Encoding", "gzip").problem(t, http.StatusUnsupportedMediaType, "Content-Encoding")
	equal(t, "Allow", client.send(t, "PUT /v1/jobs", "").want(t, http.StatusMethodNotAllowed).header.Get("Allow"), "POST, GET")
	client.awaitBacklog(t, 0)
}

// begin sends the start of a request, and leaves the connection open.
func (client apiClient) begin(t *testing.T, text string) net.Conn {
	t.Helper()
	conn, err := net.Dial("tcp", client.address)
	must.Succeed(t, err)
	t.Cleanup(func() { conn.Close() })
	must.Succeed(t, conn.SetDeadline(time.Now().Add(testenv.Patience)))
	_, err = io.WriteString(conn, text)
	must.Succeed(t, err)
	return conn
}

func (client apiClient) head(line, header string) string {
	return fmt.Sprintf("%s HTTP/1.1\r\nHost: gateway\r\nAuthorization: Bearer %s\r\n%s\r\n\r\n", line, client.token, header)
}

func statusOn(t *testing.T, conn net.Conn) int {
	t.Helper()
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	must.Succeed(t, err)
	defer response.Body.Close()
	return response.StatusCode
}

func TestABodyPastALimitIsRefusedBeforeItsEnd(t *testing.T) {
	t.Parallel()
	client := startGateway(t, gateway.Config{})
	for _, line := range []string{"POST /v1/jobs", "POST /run_code", "POST /mcp"} {
		equal(t, line, statusOn(t, client.begin(t, client.head(line, "Content-Length: 200000000"))), http.StatusRequestEntityTooLarge)
		equal(t, line, statusOn(t, client.begin(t, client.head(line, "Content-Length: 1000000")+strings.Repeat(`{"a":[`, 17))), http.StatusBadRequest)
		equal(t, line, statusOn(t, client.begin(t, client.withSecret("guess").head(line, "Content-Length: 1000"))), http.StatusUnauthorized)
	}
	endless := client.begin(t, client.head("POST /mcp", "Transfer-Encoding: chunked"))
	go func() {
		chunk := fmt.Appendf(nil, "%x\r\n%s\r\n", 1<<16, strings.Repeat(" ", 1<<16))
		for sent := 0; sent < 17<<20; sent += 1 << 16 {
			if _, err := endless.Write(chunk); err != nil {
				return
			}
		}
	}()
	equal(t, "a body of no stated length", statusOn(t, endless), http.StatusRequestEntityTooLarge)
}

func TestSlowClientsTimeOutButWaitingOnesDoNot(t *testing.T) {
	t.Parallel()
	patient := startGateway(t, gateway.Config{})
	gaveUp := make(chan error, 1)
	client := patient.anotherGateway(t, gateway.Config{Patience: 3 * time.Second, Dashboard: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		var err error
		for piece := make([]byte, 64<<10); err == nil; {
			_, err = w.Write(piece)
		}
		gaveUp <- err
	})})
	waiting := client.sendAsync(t, "POST /v1/jobs?wait=true", asJSON(t, shell("a", "true")))
	client.awaitBacklog(t, 1)

	client.begin(t, client.head("GET /never-read", "Accept: */*"))
	inHeaders := client.begin(t, "POST /v1/jobs HTTP/1.1\r\nHost: ")
	unread := client.begin(t, client.head("GET /healthz", "Content-Length: 10"))
	inBody := client.begin(t, client.head("POST /v1/jobs", "Content-Length: 1000")+"{")
	trickling := client.begin(t, client.head("POST /v1/jobs", "Content-Length: 1000000"))
	go func() {
		for range time.Tick(100 * time.Millisecond) {
			if _, err := io.WriteString(trickling, " "); err != nil {
				return
			}
		}
	}()
	equal(t, "a stalled body", statusOn(t, inBody), http.StatusRequestTimeout)
	for _, conn := range []net.Conn{inHeaders, unread, trickling} {
		if _, err := io.ReadAll(conn); errors.Is(err, os.ErrDeadlineExceeded) {
			t.Error("a slow client's connection stayed open")
		}
	}
	if err := <-gaveUp; !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("writing to a client that does not read gave %v", err)
	}
	patient.send(t, "POST /v1/jobs/a/cancel", "").want(t, http.StatusAccepted)
	contains(t, (<-waiting).want(t, http.StatusOK).body, `"cancelled"`)
}
