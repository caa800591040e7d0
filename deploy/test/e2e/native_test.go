package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
)

func TestNoCallerGetsNativeWithoutAskingForIt(t *testing.T) {
	t.Parallel()
	dev := StartDev(t, "SANDPIT_RUNTIMES=docker,native", "SANDPIT_RUNTIME=native", "SANDPIT_UNSAFE_NATIVE=true")
	plain := NewShell(t, "SANDPIT_DIR="+dev.Dir)
	asking := plain.With("SANDPIT_RUNTIME=native")
	probe := fmt.Sprintf("test -d %q && echo host || echo sandbox", plain.Dir)
	job, err := json.Marshal(map[string]string{"language": "bash", "code": probe})
	must.Succeed(t, err)
	file := plain.Write("job.json", string(job))

	dev.Stop()
	plain.Run("submit", "--id", "left", file).Want(0)
	dev.Start()
	plain.Run("get", "--follow", "left").Want(0).Prints("sandbox\n")

	plain.Run("run", file, "--runtime", "native").Want(0).Prints("host\n")
	for want, shell := range map[string]*Shell{"sandbox\n": plain, "host\n": asking} {
		shell.Run("run", file).Want(0).Prints(want)
		if got := resultOf(shell.Run("batch", file).Want(0)); got.Stdout != want {
			t.Errorf("batch: got %q, want %q", got.Stdout, want)
		}
		transport := &mcp.CommandTransport{Command: shell.Command("mcp"), TerminateDuration: testenv.Patience}
		transport.Command.Stderr = os.Stderr
		session, err := mcp.NewClient(&mcp.Implementation{Name: "test", Version: "1"}, nil).Connect(t.Context(), transport, nil)
		must.Succeed(t, err)
		answer, err := session.CallTool(t.Context(), &mcp.CallToolParams{Name: "run_code", Arguments: json.RawMessage(job)})
		must.Succeed(t, err, session.Close())
		if text := answer.Content[0].(*mcp.TextContent).Text; !strings.HasSuffix(text, want) {
			t.Errorf("mcp: got %q, want %q", text, want)
		}
	}
}
