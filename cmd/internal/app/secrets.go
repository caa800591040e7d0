package app

import (
	"context"
	"crypto/rand"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/sandpit-run/sandpit/worker/secrets"
)

// KeySettings give the keys of secrets.
type KeySettings struct {
	Keys List   `name:"secrets-key" env:"SANDPIT_SECRETS_KEY" placeholder:"KEYS" help:"The key that encrypts secrets: at least 32 random characters. Further ones, after commas, only decrypt."`
	File string `name:"secrets-key-file" env:"SANDPIT_SECRETS_KEY_FILE" placeholder:"FILE" help:"A file with more of those keys, or all of them, one a line."`
}

// keyFile holds the embedded stack's key.
const keyFile = "secrets.key"

// makeKey gives the embedded stack its key, once. The file appears whole.
func (d dataDir) makeKey() error {
	if _, err := os.Stat(d.path(keyFile)); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	file, err := os.CreateTemp(string(d), ".key-")
	if err != nil {
		return err
	}
	_, err = file.WriteString(rand.Text() + rand.Text() + "\n")
	if err := errors.Join(err, file.Sync(), file.Close()); err != nil {
		return err
	}
	return os.Rename(file.Name(), d.path(keyFile))
}

// ReadText reads at most limit bytes, and leaves out a byte order mark. It reports whether there was more.
func ReadText(from io.Reader, limit int) (text []byte, tooLong bool, err error) {
	text, err = io.ReadAll(io.LimitReader(transform.NewReader(from, unicode.BOMOverride(transform.Nop)), int64(limit)+1))
	return text, len(text) > limit, err
}

func readTextFile(path string, limit int) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	text, tooLong, err := ReadText(file, limit)
	if tooLong {
		err = fmt.Errorf("%s is above the limit of %d KiB", path, limit>>10)
	}
	return text, err
}

// keys lists the keys in order. dir is empty unless the embedded stack is used, whose key comes last, so that another can take over from it.
func (s KeySettings) keys(dir dataDir) (List, error) {
	keys, paths := slices.Clone(s.Keys), []string{s.File}
	if dir != "" {
		paths = append(paths, dir.path(keyFile))
	}
	for _, path := range slices.DeleteFunc(paths, func(path string) bool { return path == "" }) {
		text, err := readTextFile(path, 4<<10)
		before := len(keys)
		if err == nil {
			err = keys.UnmarshalText(text)
		}
		if err == nil && len(keys) == before {
			err = fmt.Errorf("%s has no key", path)
		}
		if err != nil {
			return nil, fmt.Errorf("SANDPIT_SECRETS_KEY_FILE: %w", err)
		}
	}
	return keys, nil
}

// workerVault is nil without a key. A wrong key stops the worker's start.
func (s KeySettings) workerVault(ctx context.Context, servers *Servers, dir dataDir) (*secrets.Vault, error) {
	keys, err := s.keys(dir)
	if err != nil || len(keys) == 0 {
		return nil, err
	}
	vault, err := secrets.New(servers.Store, keys)
	if err != nil {
		return nil, err
	}
	return vault, vault.Check(ctx)
}

// OpenVault connects a command to the secrets.
func (s KeySettings) OpenVault(ctx context.Context, p *Process, client ClientSettings) (_ context.Context, _ *Servers, _ *secrets.Vault, err error) {
	var dir dataDir
	if client.Embedded() {
		if dir, err = client.dataDir(); err != nil {
			return nil, nil, nil, err
		}
	}
	ctx, servers, err := client.Connect(ctx, p, Needs{Database: true, Migrated: true})
	if err != nil {
		return nil, nil, nil, err
	}
	keys, err := s.keys(dir)
	if err != nil {
		return nil, nil, nil, err
	}
	vault, err := secrets.New(servers.Store, keys)
	return ctx, servers, vault, err
}

// roots is nil, which stands for the system's, unless the operator adds some.
func (s EgressSettings) roots() (*x509.CertPool, error) {
	if s.CA == "" {
		return nil, nil
	}
	text, err := readTextFile(s.CA, 4<<20)
	if err != nil {
		return nil, err
	}
	roots, err := x509.SystemCertPool()
	if err == nil && !roots.AppendCertsFromPEM(text) {
		err = fmt.Errorf("%s has no certificate in PEM", s.CA)
	}
	return roots, err
}
