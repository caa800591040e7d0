package gateway_test

import (
	"context"
	"crypto/sha256"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/intake"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/mcp"
	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
)

type (
	model     struct{ *sdk.ClientSession }
	arguments = map[string]any
)

func connect(t *testing.T, transport sdk.Transport) model {
	t.Helper()
	session, err := sdk.NewClient(&sdk.Implementation{Name: "test", Version: "1"}, nil).Connect(t.Context(), transport, nil)
	must.Succeed(t, err)
	t.Cleanup(func() { _ = session.Close() })
	return model{session}
}

func (client apiClient) model(t *testing.T) model {
	t.Helper()
	return connect(t, &sdk.StreamableClientTransport{Endpoint: client.url() + "/mcp", HTTPClient: &http.Client{Transport: client}})
}

// call gives a tool's answer as text, with an error and each image marked.
func (m model) call(ctx context.Context, tool string, given arguments) (text string) {
	if tool == "run_code" || tool == "run_command" {
		given["timeout_s"] = testenv.Patience.Seconds()
	}
	ctx, cancel := context.WithTimeout(ctx, testenv.Patience)
	defer cancel()
	result, err := m.CallTool(ctx, &sdk.CallToolParams{Name: tool, Arguments: given})
	if err != nil {
		return "<broken>" + err.Error()
	}
	if result.IsError {
		text = "<error>"
	}
	for _, content := range result.Content {
		switch content := content.(type) {
		case *sdk.TextContent:
			text += content.Text
		case *sdk.ImageContent:
			text += fmt.Sprintf("<%s %q>", content.MIMEType, content.Data)
		case *sdk.EmbeddedResource:
			text += fmt.Sprintf("<%s %x>", content.Resource.URI, sha256.Sum256(content.Resource.Blob))
		}
	}
	return text
}

func attached(path string, content []byte) string {
	return fmt.Sprintf("<sandpit://%s %x>", path, sha256.Sum256(content))
}

func testTools(t *testing.T, client apiClient) {
	m, ctx := client.model(t), t.Context()
	listed, err := m.ListTools(ctx, nil)
	must.Succeed(t, err)
	var names []string
	for _, tool := range listed.Tools {
		names = append(names, tool.Name)
	}
	equal(t, "tools", fmt.Sprint(slices.Sorted(slices.Values(names))), "[list_languages read_file run_code run_command write_file]")
	contains(t, m.call(ctx, "list_languages", arguments{}), "python, py", "main.rs")

	equal(t, "write_file", m.call(ctx, "write_file", arguments{"path": "/workspace/src/n.txt", "content": "21"}), "Wrote 2 bytes to src/n.txt.")
	equal(t, "run_code", m.call(ctx, "run_code", arguments{"code": "print(2 * int(open('src/n.txt').read()))"}),
		"succeeded: exit code 0\n--- stdout ---\n42\n")
	failed := m.call(ctx, "run_command", arguments{"command": "printf GIF89a1 >a.gif; echo text >b.png; seq 20000 | tee long; ls lost"})
	contains(t, failed, "<error>failed: ", "code 2", "1\n2\n3\n", "bytes left out", "\n20000\n", "No such file", `<image/gif "GIF89a1">`)
	if len(failed) > 10<<10 || strings.Count(failed, "<image/") != 1 {
		t.Errorf("%d bytes, with %d images", len(failed), strings.Count(failed, "<image/"))
	}
	equal(t, "an old image is not sent again", m.call(ctx, "run_command", arguments{"command": "true"}), "succeeded: exit code 0\n")
	equal(t, "an image", m.call(ctx, "read_file", arguments{"path": "a.gif"}), `<image/gif "GIF89a1">`)
	contains(t, m.call(ctx, "read_file", arguments{"path": "long"}), "1\n2\n", "\n5136\n\n[", "pass offset 24573")
	if page := m.call(ctx, "read_file", arguments{"path": "long", "offset": 24573}); !strings.HasPrefix(page, "5137\n") {
		t.Errorf("the second page starts with %.20q", page)
	}
	contains(t, m.call(ctx, "read_file", arguments{"path": "."}), "src/", "a.gif")
	contains(t, m.call(ctx, "read_file", arguments{"path": "missing"}), "<error>", "No such file")

	contains(t, m.call(ctx, "read_file", arguments{"path": "src"}), " n.txt")
	contains(t, m.call(ctx, "read_file", arguments{"path": "/etc/passwd"}), "sandpit:")
	m.call(ctx, "run_command", arguments{"command": "truncate -s 3M /tmp/large; echo end >>/tmp/large"})
	contains(t, m.call(ctx, "read_file", arguments{"path": "/tmp/large"}), "pass offset 3145728", attached("/tmp/large", make([]byte, 3<<20)))
	contains(t, m.call(ctx, "read_file", arguments{"path": "/tmp/large", "offset": 3 << 20, "base64": true}), attached("/tmp/large", []byte("end\n")))
	contains(t, m.call(ctx, "read_file", arguments{"path": "/tmp/large", "offset": 4 << 20}), "<error>offset")

	m.call(ctx, "write_file", arguments{"path": "go.sh", "content": "echo one", "executable": true})
	m.call(ctx, "write_file", arguments{"path": "go.sh", "content": "echo two"})
	contains(t, m.call(ctx, "run_command", arguments{"command": "./go.sh"}), "---\ntwo\n")

	long := strings.Repeat("<\x00é", 10_000)
	equal(t, "long arguments", m.call(ctx, "run_code", arguments{"code": "#" + strings.Repeat("<", 10_000) + "\nprint(input() == '<\\0é' * 10_000)", "stdin": long}),
		"succeeded: exit code 0\n--- stdout ---\nTrue\n")

	contains(t, m.call(ctx, "run_command", arguments{"command": "wc -c", "stdin": strings.Repeat("x", 8<<20+1)}), "no lasting sandbox", "---\n8388609\n")

	contains(t, m.call(ctx, "write_file", arguments{"path": "../a", "content": ""}), "<error>", "path")
	contains(t, m.call(ctx, "run_command", arguments{"command": "true", "workspace": "a.b"}), "<error>workspace")
	contains(t, m.call(ctx, "run_command", arguments{"command": "true", "language": "cobol"}), "<error>rejected", "cobol")
	equal(t, "after a rejected call", m.call(ctx, "read_file", arguments{"path": "src/n.txt"}), "21")
}

func testToolWorkspaces(t *testing.T, client apiClient) {
	first, second, ctx := client.model(t), client.anotherGateway(t, gateway.Config{}).model(t), t.Context()
	var group sync.WaitGroup
	for i, m := range []model{first, second, first, second} {
		group.Go(func() {
			contains(t, m.call(ctx, "run_command", arguments{"command": fmt.Sprint("echo ", i%2, " >>lines"), "workspace": "shared"}), "succeeded")
		})
	}
	group.Wait()
	contains(t, second.call(ctx, "run_command", arguments{"command": "sort lines", "workspace": "shared"}), "---\n0\n0\n1\n1\n")
	contains(t, client.run(t, jobs.Job{Language: "bash", Code: "true", From: "mcp-shared-1"}).Message, "released")

	contains(t, first.call(ctx, "write_file", arguments{"path": "mine", "content": "AA==", "base64": true}), "Wrote 1 bytes")
	contains(t, first.call(ctx, "read_file", arguments{"path": "mine"}), attached("/workspace/mine", []byte{0}))
	contains(t, second.call(ctx, "read_file", arguments{"path": "mine"}), "No such file")
	stranger := client.withToken(t, store.Token{Queues: []string{"other"}}).model(t)
	contains(t, stranger.call(ctx, "read_file", arguments{"path": "lines", "workspace": "shared"}), "No such file")

	client.send(t, "DELETE /v1/jobs/mcp-shared-5/workspace", "").want(t, http.StatusOK)
	contains(t, first.call(ctx, "run_command", arguments{"command": "ls lines", "workspace": "shared"}), "No such file", "had expired")
}

func testToolsOnAStream(t *testing.T, client apiClient) {
	ours, theirs := net.Pipe()
	ended := make(chan error, 1)
	go func() {
		ended <- mcp.Server{Broker: client.Broker, Languages: (&intake.Offers{Store: client.Store}).Languages, Log: client.Log}.ServeStream(t.Context(), mcp.Client{Queue: "default", Reuse: "stream"}, theirs, theirs)
	}()
	m := connect(t, &sdk.IOTransport{Reader: ours, Writer: ours})
	m.call(t.Context(), "write_file", arguments{"path": "a", "content": "kept"})
	equal(t, "read_file", m.call(t.Context(), "read_file", arguments{"path": "a"}), "kept")

	ctx, giveUp := context.WithCancel(t.Context())
	defer giveUp()
	go m.call(ctx, "run_command", arguments{"command": "sleep 1000", "workspace": "abandoned"})
	testenv.Eventually(t, "the job runs", func() bool {
		return strings.Contains(client.send(t, "GET /v1/jobs/mcp-abandoned-1", "").body, `"running"`)
	})
	giveUp()
	equal(t, "status", read[jobs.Result](t, client.send(t, "GET /v1/jobs/mcp-abandoned-1?wait=true", ""), http.StatusOK).Status, jobs.StatusCancelled)
	contains(t, m.call(t.Context(), "run_command", arguments{"command": "x=lasts"}), "succeeded")
	contains(t, m.call(t.Context(), "run_command", arguments{"command": "echo $x; cat a"}), "lasts\nkept")
	must.Succeed(t, m.Close())
	must.Succeed(t, <-ended)
}
