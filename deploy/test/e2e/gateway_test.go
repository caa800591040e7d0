package e2e

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"net/http/httptest"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
)

// curl gives the body and then the status.
func curl(t *testing.T, token string, args ...string) string {
	t.Helper()
	output, err := exec.Command("curl", append([]string{"-sS", "--noproxy", "*", "-w", "%{http_code}", "-H", "Authorization: Bearer " + token}, args...)...).CombinedOutput()
	if err != nil {
		t.Fatalf("curl: %v: %s", err, output)
	}
	return string(output)
}

func TestDevServesHTTPToItsOwnToken(t *testing.T) {
	t.Parallel()
	env := SharedDev(t).Env
	answer := curl(t, env["SANDPIT_TOKEN"], env["SANDPIT_URL"]+"/v1/jobs?wait=true&queue=other", "-d", `{"language":"bash","code":"echo $((6 * 7))"}`)
	if !strings.Contains(answer, `"stdout":"42\n"`) || !strings.HasSuffix(answer, "200") {
		t.Errorf("got %s", answer)
	}
}

func TestATokensLifeAgainstServeWithTLS(t *testing.T) {
	t.Parallel()
	shell := operator(t)
	lender := httptest.NewTLSServer(nil)
	lender.Close()
	certificate, key := savePEM(t, shell, lender.TLS.Certificates[0])
	shell.Run("serve", "--tls-cert", certificate).Want(1, "SANDPIT_TLS_KEY")
	shell.With("TMPDIR=/nonexistent").Run("serve").Want(1, "TMPDIR")
	serve := shell.Start(nil, "serve", "--listen", "127.0.0.1:0", "--tls-cert", certificate, "--tls-key", key)
	serve.Await(`"ready"`)
	url := regexp.MustCompile(`https://[\d.:]+`).FindString(serve.Log())

	shell.Run("token", "create", "--queue", "").Want(1, "queue")
	shell.Run("token", "create", "--queue", "other", "--operator").Want(2, "--operator")
	token := strings.TrimSpace(shell.Run("token", "create", "short lived", "--queue", "other").Want(0).Stdout)
	expect := func(path, status string) {
		t.Helper()
		if answer := curl(t, token, "--cacert", certificate, url+path); !strings.HasSuffix(answer, status) {
			t.Errorf("%s: got %s, want %s", path, answer, status)
		}
	}
	expect("/v1/jobs", "200")
	expect("/v1/jobs?queue=default", "403")
	if list := shell.Run("token", "list").Want(0).Stdout; !strings.Contains(list, "short lived") || strings.Contains(list, token) {
		t.Errorf("the list is %s", list)
	}
	shell.Run("token", "revoke", "short lived").Want(0)
	expect("/v1/jobs", "401")
	serve.Signal(syscall.SIGTERM)
	serve.Wait().Want(0)
}

func savePEM(t *testing.T, shell *Shell, pair tls.Certificate) (certificate, key string) {
	t.Helper()
	private, err := x509.MarshalPKCS8PrivateKey(pair.PrivateKey)
	must.Succeed(t, err)
	save := func(name, kind string, data []byte) string {
		return filepath.Join(shell.Dir, shell.Write(name, string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: data}))))
	}
	return save("cert.pem", "CERTIFICATE", pair.Certificate[0]), save("key.pem", "PRIVATE KEY", private)
}

func TestMCPOnStdio(t *testing.T) {
	t.Parallel()
	testenv.Image(t, "bash")
	for name, newShell := range map[string]func(*testing.T) *Shell{
		"with NATS alone": client,
		"with no server": func(t *testing.T) *Shell {
			return NewShell(t, Frugal...).With("SANDPIT_DEPLOYMENT=" + testenv.Deployment(t))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			command := newShell(t).Command("mcp")
			command.Stderr = t.Output()
			transport := &mcp.CommandTransport{Command: command, TerminateDuration: testenv.Patience}
			session, err := mcp.NewClient(&mcp.Implementation{Name: "test", Version: "1"}, nil).Connect(t.Context(), transport, nil)
			must.Succeed(t, err)
			defer func() { must.Succeed(t, session.Close()) }()
			for _, call := range []struct {
				tool      string
				arguments map[string]any
				want      string
			}{
				{"list_languages", map[string]any{}, "main.sh"},
				{"run_command", map[string]any{"language": "bash", "command": "echo 21 >n"}, "succeeded"},
				{"run_code", map[string]any{"language": "bash", "code": "echo $((2 * $(cat n)))"}, "\n42\n"},
			} {
				result, err := session.CallTool(t.Context(), &mcp.CallToolParams{Name: call.tool, Arguments: call.arguments})
				must.Succeed(t, err)
				if text := result.Content[0].(*mcp.TextContent).Text; result.IsError || !strings.Contains(text, call.want) {
					t.Errorf("%s gave %s", call.tool, text)
				}
			}
		})
	}
}
