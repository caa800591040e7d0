package sandboxio_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/jobs/queue/broker/sandboxio"
)

// answering gives a client whose holder answers every request with these bytes, and hangs up.
func answering(reply string) sandboxio.Client {
	return sandboxio.Client{Dial: func(context.Context) (net.Conn, error) {
		ours, theirs := net.Pipe()
		go func() {
			defer theirs.Close()
			if _, err := http.ReadRequest(bufio.NewReader(theirs)); err == nil {
				_, _ = io.WriteString(theirs, reply)
			}
		}()
		return ours, nil
	}}
}

const chunked = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"

func chunk(data string) string { return fmt.Sprintf("%x\r\n%s\r\n", len(data), data) }

func TestAStreamThatIsCutNeverLooksWhole(t *testing.T) {
	file := chunked + chunk("some") + chunk("thing") + chunk("")
	const exit = `{"exit":{"exit_code":3}}`
	output := chunked + chunk(`{"process":{}}`+"\n"+`{"new":1}`+"\n"+`{"output":{"data":"aGk="}}`+"\n") + chunk(exit+"\n") + chunk("")
	for n := range len(file) + 1 {
		content, err := answering(file[:n]).Files("").Read(t.Context(), "a")
		if err == nil {
			_, err = io.ReadAll(content)
			_ = content.Close()
		}
		if (err == nil) != (n == len(file)) || errors.Is(err, io.EOF) {
			t.Errorf("a file cut at %d of %d: %v", n, len(file), err)
		}
	}
	for n := range len(output) + 1 {
		stream, err := answering(output[:n]).Attach(t.Context(), sandboxio.ByID(1), 0)
		if err == nil {
			_, err = stream.Copy(io.Discard, io.Discard)
			_ = stream.Close()
		}
		if whole := strings.Contains(output[:n], exit); (err == nil) != whole || errors.Is(err, io.EOF) || whole && stream.Exit.ExitCode != 3 {
			t.Errorf("output cut at %d of %d: %v", n, len(output), err)
		}
	}
}

func TestWhatAHolderSaysIsBounded(t *testing.T) {
	for name, reply := range map[string]string{
		"head":    "HTTP/1.1 200 OK\r\nX: " + strings.Repeat("x", 1<<20) + "\r\n\r\n{}",
		"body":    "HTTP/1.1 200 OK\r\n\r\n{}" + strings.Repeat(" ", sandboxio.MaxReplyBytes),
		"entries": "HTTP/1.1 200 OK\r\n\r\n" + `{"entries":[` + strings.Repeat("{},", 13*sandboxio.MaxEntries) + "{}]}",
	} {
		if entries, err := answering(reply).Files("").List(t.Context(), ".", 1); err == nil {
			t.Errorf("too much in the %s gave %d entries", name, len(entries))
		}
	}
	long := chunked + chunk(`{"process":{"tag":"`+strings.Repeat("x", sandboxio.MaxFrameBytes)+`"}}`+"\n")
	if _, err := answering(long).Attach(t.Context(), sandboxio.ByTag("a"), 0); !errors.Is(err, bufio.ErrTooLong) {
		t.Errorf("a long frame: %v", err)
	}
	err := answering("HTTP/1.1 404 No\r\n\r\n"+`{"error":"not_found","message":"\u001b[2J`+strings.Repeat("x", 9999)+`"}`).Files("").Remove(t.Context(), "a")
	if !errors.Is(err, fs.ErrNotExist) || len(err.Error()) > 1100 || strings.Contains(err.Error(), "\x1b") {
		t.Errorf("a refusal: %.50q", err)
	}
}
