package caches

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/store"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want an error with %q", err, text)
	}
}

// twoReplicas gives two catalogs that share nothing but Postgres and NATS.
func twoReplicas(t *testing.T) (first, second *Catalog) {
	t.Helper()
	natsURL, databaseURL := testenv.NATS(t), testenv.Postgres(t)
	open := func() *Catalog {
		db, err := store.Open(t.Context(), databaseURL)
		must.Succeed(t, err)
		t.Cleanup(db.Close)
		_, err = db.Migrate(t.Context())
		must.Succeed(t, err)
		conn, err := nats.Connect(natsURL)
		must.Succeed(t, err)
		t.Cleanup(conn.Close)
		js, err := jetstream.New(conn)
		must.Succeed(t, err)
		return New(db, js)
	}
	return open(), open()
}

func folderWith(t *testing.T, files map[string]string) (dir string) {
	t.Helper()
	dir = t.TempDir()
	for name, content := range files {
		must.Succeed(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o700))
		must.Succeed(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600))
	}
	return dir
}

type tarEntry struct {
	tar.Header
	content string
}

func file(name, content string) tarEntry {
	return tarEntry{tar.Header{Name: name, Typeflag: tar.TypeReg, Mode: 0o600, Size: int64(len(content))}, content}
}

func folder(name string) tarEntry {
	return tarEntry{Header: tar.Header{Name: name, Typeflag: tar.TypeDir, Mode: 0o700}}
}

// workspaceOf ends with no padding after the last entry, which may therefore claim any size.
func workspaceOf(t *testing.T, entries ...tarEntry) io.Reader {
	t.Helper()
	var archive bytes.Buffer
	out := tar.NewWriter(&archive)
	for _, entry := range entries {
		must.Succeed(t, out.WriteHeader(&entry.Header))
		_, err := io.WriteString(out, entry.content)
		must.Succeed(t, err)
	}
	_ = out.Close()
	return &archive
}

func readTree(from io.Reader) (entries []tarEntry, err error) {
	for in := tar.NewReader(from); ; {
		header, err := in.Next()
		if errors.Is(err, io.EOF) {
			return entries, nil
		}
		if err != nil {
			return nil, err
		}
		content, err := io.ReadAll(in)
		if err != nil {
			return nil, err
		}
		entries = append(entries, tarEntry{*header, string(content)})
	}
}
