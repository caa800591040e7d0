package sandboxio_test

import (
	"errors"
	"io"
	"strings"
	"testing"
	"unicode"

	"github.com/sandpit-run/sandpit/jobs/queue/broker/sandboxio"
)

// FuzzReply holds that a refusal is safe to print, and that no stream ends cleanly without its process's exit.
func FuzzReply(f *testing.F) {
	f.Add("HTTP/1.1 200 OK\r\n", `{"process":{}}`+"\n"+`{"output":{"data":"aGk="}}`+"\n"+`{"exit":{"exit_code":3}}`)
	f.Add("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n", chunk(`{"watching":{}}`+"\n"+`{"event":{}}`+"\n"+`{"failure":{"message":"\u001b"}}`)+chunk(""))
	f.Add("HTTP/1.1 404 Not Found\r\n", `{"error":"not_found","message":"a\n","entries":[{}]}`)
	f.Fuzz(func(t *testing.T, head, body string) {
		client := answering(head + "\r\n" + body)
		_, listed := client.Files("").List(t.Context(), "a", 1)
		output, attached := client.Attach(t.Context(), sandboxio.ByID(1), 0)
		if attached == nil {
			if _, attached = output.Copy(io.Discard, io.Discard); (attached == nil) != (output.Exit != nil) {
				t.Fatalf("the output ended with %v, and the exit is %v", attached, output.Exit)
			}
			_ = output.Close()
		}
		watcher, watched := client.Files("").Watch(t.Context(), "a", false)
		if watched == nil {
			for watched == nil {
				_, watched = watcher.Next()
			}
			_ = watcher.Close()
		}
		for _, err := range []error{listed, attached, watched} {
			refusal, refused := errors.AsType[*sandboxio.Error](err)
			if errors.Is(err, io.EOF) || refused && (len(refusal.Message) > 4000 || strings.ContainsFunc(refusal.Message, unicode.IsControl)) {
				t.Fatalf("unfit error %q", err)
			}
		}
	})
}
