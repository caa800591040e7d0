//go:build linux

package agent

import (
	"cmp"
	_ "embed" // For Node's hook.
	"encoding/base64"
	"encoding/binary"
	"encoding/pem"
	"fmt"
	"hash/fnv"
	"io"
	"os"
	"slices"
	"strconv"

	"github.com/sandpit-run/sandpit/runtimes"
)

var (
	// systemRoots are where the distributions keep their bundles.
	systemRoots = []string{"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"}
	// rootsVariables name a bundle that takes the place of a client's own.
	rootsVariables = []string{"SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "PIP_CERT", "GIT_SSL_CAINFO", "CARGO_HTTP_CAINFO", "AWS_CA_BUNDLE"}

	//go:embed hooks/proxy.cjs
	nodeProxyHook []byte
)

// trustProxy has a command's TLS clients trust the authority in its variables, if it has one, beside all that they trusted before.
// The files are made for each command, as the image's roots may have changed, and a scrub or a move takes them away.
func (f files) trustProxy(env []string) []string {
	certificate, err := base64.StdEncoding.DecodeString(envValue(env, runtimes.AuthorityVariable))
	if err != nil || len(certificate) == 0 {
		return env
	}
	// The file before it may lack its last line end.
	authority := append([]byte("\n"), pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate})...)
	// Only the sandbox's own programs can keep a file from being made. They then refuse the proxy's certificates.
	set := func(name, before, suffix string, content []byte) {
		if path, err := f.publish(suffix, content); err == nil {
			env = append(slices.DeleteFunc(env, isVariable(name)), name+"="+before+path)
		}
	}
	roots := append(f.readFirst(append([]string{envValue(env, "SSL_CERT_FILE")}, systemRoots...)...), authority...)
	for _, name := range rootsVariables {
		if own := f.readFirst(envValue(env, name)); own != nil {
			set(name, "", ".pem", append(own, authority...))
		} else {
			set(name, "", ".pem", roots)
		}
	}
	set("NODE_EXTRA_CA_CERTS", "", ".pem", append(f.readFirst(envValue(env, "NODE_EXTRA_CA_CERTS")), authority...))
	set("NODE_OPTIONS", envValue(env, "NODE_OPTIONS")+" --require=", ".cjs", nodeProxyHook)
	// Without options of its own, a JVM does not know the proxy either.
	if options := envValue(env, "JAVA_TOOL_OPTIONS"); options != "" {
		set("JAVA_TOOL_OPTIONS", options+" -Djavax.net.ssl.trustStore=", ".jks", javaKeyStore(roots))
	}
	return env
}

// readFirst gives the start of the first file that the user can read, or nil.
func (f files) readFirst(paths ...string) []byte {
	const maxBytes = 2 << 20
	for _, path := range paths {
		file, err := f.open(path, 0)
		if err != nil {
			continue
		}
		var content []byte
		if info, err := file.Stat(); err == nil && info.Mode().IsRegular() {
			content, _ = io.ReadAll(io.LimitReader(file, maxBytes))
		}
		if _ = file.Close(); len(content) > 0 {
			return content
		}
	}
	return nil
}

// publish keeps content, under a name that follows from it, in a folder that is no part of any workspace or layer.
func (f files) publish(suffix string, content []byte) (path string, err error) {
	dir := "/dev/shm"
	if !f.children.confined {
		dir = f.storage.tmp.path
	}
	sum := fnv.New64a()
	_, _ = sum.Write(content) // It never fails.
	path = fmt.Sprintf("%s/.sandpit-%x%s", dir, sum.Sum64(), suffix)
	return path, f.act(func() error {
		if exists(path) {
			return nil
		}
		file, err := os.CreateTemp(dir, newFilePrefix)
		if err != nil {
			return err
		}
		defer func() { _ = os.Remove(file.Name()) }()
		_, err = file.Write(content)
		if err := cmp.Or(err, file.Chmod(0o644), file.Close()); err != nil {
			return err
		}
		return os.Rename(file.Name(), path)
	})
}

// javaKeyStore writes a bundle in the JKS format, less the checksum, which is not read without a password.
func javaKeyStore(bundle []byte) []byte {
	const magic, version, trustedCertificate = 0xfeedfeed, 2, 2
	order := binary.BigEndian
	text := func(to []byte, value string) []byte {
		return append(order.AppendUint16(to, uint16(len(value))), value...)
	}
	var entries []byte
	var count uint32
	for block, rest := pem.Decode(bundle); block != nil; block, rest = pem.Decode(rest) {
		if block.Type == "CERTIFICATE" {
			count++
			entries = text(order.AppendUint32(entries, trustedCertificate), strconv.Itoa(int(count)))
			entries = text(order.AppendUint64(entries, 0), "X.509") // The number is a date.
			entries = append(order.AppendUint32(entries, uint32(len(block.Bytes))), block.Bytes...)
		}
	}
	return append(order.AppendUint32(order.AppendUint32(order.AppendUint32(nil, magic), version), count), entries...)
}
