package caches

import (
	"archive/tar"
	"bytes"
	"fmt"
	"io"
	"slices"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
)

func TestPackKeepsOnlyNamesContentAndTheExecutableBit(t *testing.T) {
	script := file("cache/a/configure", "#!/bin/sh")
	script.Mode, script.Uid, script.ModTime = 0o4700, 1000, time.Now()
	var packed bytes.Buffer
	version, err := pack(&packed, workspaceOf(t,
		file("ca.pem", "x"), folder("cache/"), folder("cache/a/"), script, file("./cache/b", "data"), file("cache/../outside", "x")))
	must.Succeed(t, err)
	entries, err := readTree(&packed)
	must.Succeed(t, err)
	var got []string
	for _, entry := range entries {
		got = append(got, fmt.Sprintf("%s %o %d %s", entry.Name, entry.Mode, entry.Uid, entry.content))
	}
	if want := []string{"a/ 755 0 ", "a/configure 755 0 #!/bin/sh", "b 644 0 data"}; !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}

	script.Mode, script.ModTime = 0o755, time.Unix(5, 0)
	for content, same := range map[string]bool{"data": true, "date": false} {
		other, err := pack(io.Discard, workspaceOf(t, folder("cache/a"), script, file("cache/b", content)))
		if err != nil || (other == version) != same {
			t.Errorf("with %q the version is %s, and was %s: %v", content, other, version, err)
		}
	}
}

func TestPackRefusesWhatIsNoPlainTree(t *testing.T) {
	special := func(kind byte) tarEntry {
		return tarEntry{Header: tar.Header{Name: "cache/odd", Typeflag: kind, Linkname: "/etc"}}
	}
	huge := file("cache/huge", "")
	huge.Size = MaxBytes
	for _, c := range []struct {
		entries []tarEntry
		want    string
	}{
		{[]tarEntry{special(tar.TypeSymlink)}, "neither a folder nor a plain file"},
		{[]tarEntry{special(tar.TypeLink)}, "neither a folder nor a plain file"},
		{[]tarEntry{special(tar.TypeChar)}, "neither a folder nor a plain file"},
		{[]tarEntry{file("cache/a", "x"), file("cache/a", "y")}, "cannot be a path"},
		{[]tarEntry{file("cache/a", "x"), file("cache/a/b", "y")}, "cannot be a path"},
		{[]tarEntry{file("cache/a", "x"), huge}, "limit of 1024 MiB"},
		{[]tarEntry{folder("cache"), folder("cache/home")}, "nothing to cache"},
	} {
		_, err := pack(io.Discard, workspaceOf(t, c.entries...))
		wantError(t, err, c.want)
	}
}
