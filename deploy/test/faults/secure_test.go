package faults

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/jwt/v2"
	"github.com/nats-io/nkeys"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/fleet"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
)

func TestCredentialsAndTLS(t *testing.T) {
	t.Parallel()
	testenv.Image(t, "bash")
	dir := t.TempDir()
	localhost := net.IPv4(127, 0, 0, 1)
	stranger, _ := writeCertificate(t, t.TempDir(), localhost)
	accounts, creds := writeAccounts(t, dir)
	var cert, key string
	node := fleet.StartNATS(t, 1, func(host net.IP) string {
		cert, key = writeCertificate(t, dir, host)
		return accounts + fmt.Sprintf("tls {cert_file: %q, key_file: %q, ca_file: %[1]q, verify: true, timeout: 30}", cert, key)
	})[0]

	// What lies in the server's own directory passes to its user, who could not read it anywhere else.
	postgresDir := t.TempDir()
	serverFiles := filepath.Join(postgresDir, "postgres")
	must.Succeed(t, os.Mkdir(serverFiles, 0o700))
	postgresCert, _ := writeCertificate(t, serverFiles, localhost)
	postgres := fleet.StartPostgres(t, postgresDir, "ssl=on", "ssl_cert_file=../cert.pem", "ssl_key_file=../key.pem")
	databaseURL := func(root string) string {
		return "SANDPIT_DATABASE_URL=" + strings.Replace(postgres.URL(), "sslmode=disable", "sslmode=verify-full&sslrootcert="+root, 1)
	}

	env := []string{
		"SANDPIT_NATS_URL=tls://" + node.Address, "SANDPIT_NATS_CREDS=" + creds, "SANDPIT_NATS_CA=" + cert,
		"SANDPIT_NATS_CERT=" + cert, "SANDPIT_NATS_KEY=" + key, databaseURL(postgresCert),
		"SANDPIT_DEPLOYMENT=" + testenv.Deployment(t), "SANDPIT_RUNTIMES=docker", "SANDPIT_WARM=none",
	}
	if fleet.StartSandpit(t, env, "migrate").Wait() != 0 {
		t.Fatal("migrate failed")
	}
	fleet.StartSandpit(t, env, "worker")
	run := fleet.StartSandpit(t, env, "run", write(t, dir, "job.sh", []byte("echo secured")))
	if run.Wait() != 0 || !strings.Contains(run.Log(), "secured\n") {
		t.Error("the job did not succeed")
	}

	for cause, wrong := range map[string][]string{
		"refuses the login": {"SANDPIT_NATS_CREDS="},
		"unknown authority": {"SANDPIT_NATS_CA=" + stranger},
		"nats":              {"SANDPIT_NATS_CERT=", "SANDPIT_NATS_KEY="},
		"missing.creds":     {"SANDPIT_NATS_CREDS=" + filepath.Join(dir, "missing.creds")},
		"certificate":       {databaseURL(stranger)},
	} {
		refused := fleet.StartSandpit(t, slices.Concat(env, wrong), "worker")
		if code, said := refused.Wait(), strings.ToLower(refused.Log()); code == 0 || !strings.Contains(said, cause) || strings.Count(said, "\n") != 1 {
			t.Errorf("with %s the worker exited with %d and said %q; want one line with %q", wrong, code, said, cause)
		}
	}
}

func write(t *testing.T, dir, name string, content []byte) (path string) {
	t.Helper()
	path = filepath.Join(dir, name)
	must.Succeed(t, os.WriteFile(path, content, 0o600))
	return path
}

// writeCertificate makes a self-signed one, which serves as authority, server and client alike.
func writeCertificate(t *testing.T, dir string, host net.IP) (certPath, keyPath string) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	must.Succeed(t, err)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: rand.Text()}, IPAddresses: []net.IP{host},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour), IsCA: true, BasicConstraintsValid: true,
	}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	must.Succeed(t, err)
	private, err := x509.MarshalPKCS8PrivateKey(key)
	must.Succeed(t, err)
	return write(t, dir, "cert.pem", pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert})),
		write(t, dir, "key.pem", pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private}))
}

// writeAccounts sets up an operator with one account and user. It gives the server's settings and the user's file.
func writeAccounts(t *testing.T, dir string) (settings, credsPath string) {
	identity := func(create func() (nkeys.KeyPair, error)) (nkeys.KeyPair, string) {
		pair, err := create()
		must.Succeed(t, err)
		public, err := pair.PublicKey()
		must.Succeed(t, err)
		return pair, public
	}
	sign := func(claims jwt.Claims, signer nkeys.KeyPair) string {
		token, err := claims.Encode(signer)
		must.Succeed(t, err)
		return token
	}
	operator, operatorID := identity(nkeys.CreateOperator)
	_, systemID := identity(nkeys.CreateAccount)
	account, accountID := identity(nkeys.CreateAccount)
	user, userID := identity(nkeys.CreateUser)
	claims := jwt.NewAccountClaims(accountID)
	claims.Limits.JetStreamLimits = jwt.JetStreamLimits{DiskStorage: jwt.NoLimit, Streams: jwt.NoLimit, Consumer: jwt.NoLimit}

	seed, err := user.Seed()
	must.Succeed(t, err)
	creds, err := jwt.FormatUserConfig(sign(jwt.NewUserClaims(userID), account), seed)
	must.Succeed(t, err)
	return fmt.Sprintf("operator: %q\nsystem_account: %s\nresolver: MEMORY\nresolver_preload {%[2]s: %q, %s: %q}\n",
			sign(jwt.NewOperatorClaims(operatorID), operator), systemID, sign(jwt.NewAccountClaims(systemID), operator),
			accountID, sign(claims, operator)),
		write(t, dir, "user.creds", creds)
}
