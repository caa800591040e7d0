package e2e

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/hex"
	"encoding/pem"
	"fmt"
	"io"
	"io/fs"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
)

// secretHost starts a TLS server for localhost, and gives its host and its certificate. It tells which of the values a request had, and where.
func secretHost(t *testing.T, values map[string]string) (host, certificate string) {
	t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	must.Succeed(t, err)
	template := &x509.Certificate{DNSNames: []string{"localhost"}, IPAddresses: []net.IP{{127, 0, 0, 1}}, NotAfter: time.Now().Add(24 * time.Hour)}
	template.Subject.CommonName = rand.Text()
	signed, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	must.Succeed(t, err)
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, password, _ := r.BasicAuth()
		bearer, _ := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer ")
		if r.URL.Path == "/repo.git/info/refs" && values[password] == "" {
			w.Header().Set("WWW-Authenticate", `Basic realm="git"`)
			w.WriteHeader(http.StatusUnauthorized)
		} else if r.URL.Path == "/repo.git/info/refs" {
			fmt.Fprintf(w, "%040d\trefs/heads/%s\n", 1, values[password])
		} else {
			fmt.Fprintf(w, "bearer=%s basic=%s key=%s\n", values[bearer], values[password], values[r.Header.Get("X-Api-Key")])
		}
	}))
	server.TLS = &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{signed}, PrivateKey: key}}}
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	t.Cleanup(server.Close)
	return fmt.Sprint("localhost:", server.Listener.Addr().(*net.TCPAddr).Port), string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: signed}))
}

func TestSecretsAreAddedAtTheProxy(t *testing.T) {
	t.Parallel()
	testenv.Image(t, "python")
	testenv.Image(t, "node")
	token, apiKey, renewed := "tok-"+rand.Text(), "key-"+rand.Text(), "new-"+rand.Text()
	values := map[string]string{token: "token", apiKey: "api", renewed: "renewed"}
	host, certificate := secretHost(t, values)
	unbound, unboundCertificate := secretHost(t, values)
	untrusted, _ := secretHost(t, values)
	roots := filepath.Join(t.TempDir(), "roots.pem")
	must.Succeed(t, os.WriteFile(roots, []byte(certificate), 0o600))
	dev := StartDev(t, "SANDPIT_QUEUES=default,other", "SANDPIT_RUNTIME=docker", "SANDPIT_LOG_LEVEL=debug", "SANDPIT_EGRESS_PRIVATE=127.0.0.1",
		"SANDPIT_EGRESS_ALLOW="+strings.Join([]string{host, unbound, untrusted}, ","), "SANDPIT_EGRESS_CA="+roots)
	shell := dev.Shell(t)
	shell.Pipe("\ufeff"+token+"\r\n", "secret", "set", "TOKEN", "--host", host, "--header", "Authorization").Want(0).Prints("set TOKEN\n")
	shell.Pipe(apiKey, "secret", "set", "KEY", "--host", host, "--host", untrusted, "--header", "x-api-key").Want(0)
	shell.Pipe(apiKey, "secret", "set", "FAR", "--host", "far.test", "--header", "x-api-key").Want(0)
	run := func(t *testing.T, language, code string, flags ...string) jobs.Result {
		t.Helper()
		return resultOf(dev.Shell(t).Run(append([]string{"run", "--json", "--timeout=120", "-l", language, "-e", "HOST=" + host, "-c", code}, flags...)...))
	}
	want := func(t *testing.T, result jobs.Result, stdout string) {
		t.Helper()
		if result.Status != jobs.StatusSucceeded || result.Stdout != stdout {
			t.Errorf("%s %s: printed %q, want %q; stderr: %s", result.Status, result.Message, result.Stdout, stdout, result.Stderr)
		}
	}

	t.Run("curl and git", func(t *testing.T) {
		result := run(t, "bash", `set -e
			echo $TOKEN
			curl -sS https://$HOST -H "Authorization: Bearer $TOKEN" -H "x-api-key: own"
			curl -sS https://$HOST -u "me:$TOKEN"
			git ls-remote "https://me:$TOKEN@$HOST/repo.git" | grep -o 'refs/heads/.*'
			curl -sS https://$HOST -H "Host: other.test"
			curl -sS https://`+untrusted+` -o /dev/null -w '%{http_code}\n'
			ls -A`, "--secret=TOKEN,KEY", "--artifact=**")
		want(t, result, "sandpit-secret.TOKEN.placeholder\nbearer=token basic= key=\nbearer= basic=token key=api\nrefs/heads/token\n"+
			"sandpit: the Host header does not name localhost, where the tunnel leads\n502\nmain.sh\n")
		if got := fmt.Sprint(result.Egress); !strings.Contains(got, "false server_name_mismatch") || !strings.Contains(got, "certificate_invalid") {
			t.Errorf("the egress record is %s", got)
		}
	})
	t.Run("other hosts keep their own certificates and get no value", func(t *testing.T) {
		own := filepath.Join(shell.Dir, shell.Write("own.pem", unboundCertificate))
		want(t, run(t, "bash", `curl -sS https://$HOST; curl -sS https://`+unbound+` -H "x-api-key: $KEY"; grep -c BEGIN $SSL_CERT_FILE | grep -c '...'`,
			"--secret=KEY", "--allow", unbound, "-f", "own.pem="+own, "-e", "CURL_CA_BUNDLE=/workspace/own.pem"),
			"bearer= basic= key=api\nbearer= basic= key=\n1\n")
	})
	t.Run("Python", func(t *testing.T) {
		want(t, run(t, "python", `import os, urllib.request
from pip._vendor import requests
url, headers = "https://" + os.environ["HOST"], {"Authorization": "Bearer " + os.environ["TOKEN"]}
print(urllib.request.urlopen(urllib.request.Request(url, headers=headers)).read().decode(), end="")
print(requests.get(url, auth=("me", os.environ["TOKEN"])).text, end="")`, "--secret=TOKEN"), "bearer=token basic= key=\nbearer= basic=token key=\n")
	})
	t.Run("Node", func(t *testing.T) {
		want(t, run(t, "node", `const url = 'https://' + process.env.HOST, headers = {Authorization: 'Bearer ' + process.env.TOKEN};
			fetch(url, {headers}).then(response => response.text()).then(text => {
				process.stdout.write(text);
				require('https').get(url, {headers}, response => response.pipe(process.stdout));
			})`, "--secret=TOKEN"), "bearer=token basic= key=\nbearer=token basic= key=\n")
	})
	t.Run("the next job in a reused sandbox has no access", func(t *testing.T) {
		want(t, run(t, "bash", "echo $KEY", "--secret=KEY", "--reuse=r"), "sandpit-secret.KEY.placeholder\n")
		want(t, run(t, "bash", `ls -A /dev/shm; curl -sSk https://$HOST -H "x-api-key: sandpit-secret.KEY.placeholder"`, "--allow", host, "--reuse=r"), "bearer= basic= key=\n")
	})
	t.Run("refusals", func(t *testing.T) {
		for flags, message := range map[string]string{
			"--secret=KEY --queue=other": `secrets[0]: "KEY" is unknown in queue "other"`,
			"--secret=KEY,FAR":           `"far.test" is not among those that the operator allows`,
		} {
			if result := run(t, "bash", ":", strings.Fields(flags)...); result.Status != jobs.StatusRejected || !strings.Contains(result.Message, message) {
				t.Errorf("%s gave %s: %s", flags, result.Status, result.Message)
			}
		}
		set, shell := []string{"secret", "set", "KEY", "--host", host, "--header", "x-api-key"}, dev.Shell(t)
		shell.With("SANDPIT_SECRETS_KEY_FILE=").Pipe("x", set...).Want(1, "SANDPIT_SECRETS_KEY is not set")
		wrong := shell.With("SANDPIT_SECRETS_KEY_FILE=", "SANDPIT_SECRETS_KEY="+strings.Repeat("k", 32))
		wrong.Pipe("x", set...).Want(1, "SANDPIT_SECRETS_KEY is not the key")
		wrong.With(Frugal...).Run("worker").Want(1, "SANDPIT_SECRETS_KEY is not the key")
	})
	t.Run("a live sandbox follows changes", func(t *testing.T) {
		shell := dev.Shell(t)
		shell.Run("sandbox", "create", "--id=box", "-l", "bash", "--secret=KEY", "--memory-mb=128", "--disk-mb=64").Want(0)
		// Once no secret names localhost, that is the sandbox's own again, unless curl is told otherwise.
		const ask = `curl -sS --noproxy '' https://$HOST -H "x-api-key: $KEY" 2>&1`
		await := func(text string) string { return fmt.Sprintf("until %s | grep -o %s; do sleep 0.2; done", ask, text) }
		want(t, run(t, "bash", ask, "--sandbox=box", "--context=shell"), "bearer= basic= key=api\n")
		fork := strings.TrimSpace(shell.Run("sandbox", "fork", "box").Want(0).Stdout)
		snapshot := strings.TrimSpace(shell.Run("sandbox", "snapshot", "box").Want(0).Stdout)
		shell.Pipe(`{"id": "offline", "network": {"allow": []}}`, "sandbox", "create", "-", "--from", snapshot).Want(0)
		want(t, run(t, "bash", `echo "[$KEY]"`, "--sandbox=offline"), "[]\n")
		shell.Run("sandbox", "end", "offline").Want(0)
		shell.Pipe(renewed, "secret", "set", "KEY", "--host", host, "--header", "x-api-key").Want(0)
		want(t, run(t, "bash", await("key=renewed"), "--sandbox="+fork), "key=renewed\n")
		shell.Run("sandbox", "pause", "box").Want(0)
		shell.Run("secret", "remove", "KEY").Want(0)
		want(t, run(t, "bash", await("'response 403'"), "--sandbox="+fork), "response 403\n")
		dev.Stop()
		wantNoValueIn(t, "the log", dev.Log(), values)
		dev.Start()
		want(t, run(t, "bash", await("'response 403'"), "--sandbox=box"), "response 403\n")
	})

	listed := dev.Shell(t).Run("secret", "list", "--json").Want(0).Stdout
	if wantNoValueIn(t, "the list", listed, values); !strings.Contains(listed, `"name":"TOKEN"`) || strings.Contains(listed, `"KEY"`) {
		t.Errorf("the list is %s", listed)
	}
	wantNoValueStored(t, dev, values)
}

func wantNoValueIn(t *testing.T, where, text string, values map[string]string) {
	t.Helper()
	for value, name := range values {
		for _, form := range []string{value, hex.EncodeToString([]byte(value)), base64.StdEncoding.EncodeToString([]byte("me:" + value))} {
			if strings.Contains(text, form) {
				t.Errorf("%s has the value %s", where, name)
			}
		}
	}
}

// wantNoValueStored reads every row, and every file of the streams.
func wantNoValueStored(t *testing.T, dev *Dev, values map[string]string) {
	t.Helper()
	database, err := pgx.Connect(t.Context(), dev.Env["SANDPIT_DATABASE_URL"])
	must.Succeed(t, err)
	defer func() { _ = database.Close(t.Context()) }()
	var rows string
	must.Succeed(t, database.QueryRow(t.Context(), `
		SELECT string_agg(query_to_xml(format('SELECT whole::text FROM %I whole', tablename), true, false, '')::text, '')
		FROM pg_tables WHERE schemaname = current_schema()`).Scan(&rows))
	var streams strings.Builder
	must.Succeed(t, filepath.WalkDir(filepath.Join(dev.Dir, "nats"), func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			content, _ := os.ReadFile(path) // NATS may have removed it since.
			streams.Write(content)
		}
		return err
	}))
	if !strings.Contains(rows, "far.test") || !strings.Contains(streams.String(), "bearer=token") {
		t.Error("the search does not see what is stored")
	}
	wantNoValueIn(t, "a table", rows, values)
	wantNoValueIn(t, "a stream", streams.String(), values)
}
