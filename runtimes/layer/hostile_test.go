//go:build linux

package layer_test

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"os"
	"strings"
	"testing"
	"testing/iotest"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/layer"
)

func pack(t *testing.T, headers ...tar.Header) []byte {
	var packed bytes.Buffer
	archive := tar.NewWriter(&packed)
	for _, header := range headers {
		check(t, archive.WriteHeader(&header))
		_, err := archive.Write(make([]byte, header.Size))
		check(t, err)
	}
	check(t, archive.Close())
	return packed.Bytes()
}

// listing marks a whiteout with a minus, and a hard link with its first name.
func listing(t *testing.T, packed []byte) string {
	var names []string
	for entries := tar.NewReader(bytes.NewReader(packed)); ; {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			return strings.Join(names, " ")
		}
		switch check(t, err); header.Typeflag {
		case tar.TypeChar:
			header.Name = "-" + header.Name
		case tar.TypeLink:
			header.Name += "=" + header.Linkname
		}
		names = append(names, header.Name)
	}
}

func file(name string) tar.Header { return tar.Header{Name: name, Size: 1, Mode: 0o644} }
func folder(name string) tar.Header {
	return tar.Header{Name: name, Typeflag: tar.TypeDir, Mode: 0o755}
}
func link(kind byte, name, target string) tar.Header {
	return tar.Header{Name: name, Typeflag: kind, Linkname: target}
}

func TestHostileLayersAreRefused(t *testing.T) {
	needRoot(t)
	outside := t.TempDir()
	check(t, os.WriteFile(outside+"/secret", []byte("kept"), 0o600))
	before, out := describe(t, outside, true), link(tar.TypeSymlink, "a", outside)
	for name, packed := range map[string][]byte{
		"a path that goes up":          pack(t, file("../secret")),
		"an absolute path":             pack(t, file(outside+"/secret")),
		"a file below a link":          pack(t, out, file("a/secret")),
		"a folder over a link":         pack(t, out, folder("a"), file("a/secret")),
		"a file over a link":           pack(t, link(tar.TypeSymlink, "a", outside+"/secret"), file("a")),
		"a link over a folder":         pack(t, folder("a"), file("b"), out),
		"a hard link through a link":   pack(t, out, link(tar.TypeLink, "b", "a/secret")),
		"a hard link to the outside":   pack(t, link(tar.TypeLink, "b", outside+"/secret")),
		"a hard link to a folder":      pack(t, folder("a"), link(tar.TypeLink, "b", "a")),
		"a hard link to nothing":       pack(t, link(tar.TypeLink, "b", "a")),
		"a file with no folder":        pack(t, folder("a"), file("ab/c")),
		"a file in place of the top":   pack(t, file(".")),
		"a path longer than Linux has": pack(t, file(strings.Repeat("a", 5000))),
		"a file that is cut short":     pack(t, tar.Header{Name: "a", Size: 9000})[:4096],
		"no archive":                   bytes.Repeat([]byte("text"), 500),
	} {
		if err := layer.Unpack(bytes.NewReader(packed), t.TempDir(), ofRoot); !errors.Is(err, layer.ErrDamaged) {
			t.Errorf("%s: Unpack gave %v", name, err)
		}
		if _, err := layer.Merge(io.Discard, nil, sources(packed), ofRoot); !errors.Is(err, layer.ErrDamaged) {
			t.Errorf("%s: Merge gave %v", name, err)
		}
	}
	wantSame(t, "outside", describe(t, outside, true), before)
}

func TestUnpackDropsWhatALayerMayNotHold(t *testing.T) {
	needRoot(t)
	opaque := folder("./a/")
	opaque.PAXRecords = map[string]string{"SCHILY.xattr.trusted.overlay.opaque": "y", "SCHILY.xattr.user.overlay.redirect": "/etc"}
	for _, name := range []string{"overlay.opaque", "%6Fverlay.opaque", "", "%00", "%zz", strings.Repeat("a", 251)} {
		opaque.PAXRecords["SANDPIT.user."+name] = "y"
	}
	opaque.PAXRecords["SANDPIT.user.overlarge"] = strings.Repeat("a", 70000)
	packed := pack(t, folder("./"), opaque,
		tar.Header{Name: "a/disk", Typeflag: tar.TypeBlock, Devmajor: 8}, tar.Header{Name: "a/memory", Typeflag: tar.TypeChar, Devmajor: 1, Devminor: 1},
		tar.Header{Name: "a/pipe", Typeflag: tar.TypeFifo}, tar.Header{Name: "sudo", Mode: 0o4755, Gid: 1 << 20})
	for options, want := range map[layer.Options][3]uint32{ofRoot: {0o4755, 0, 65534}, ofWorkspace: {0o755, runtimes.UID, runtimes.UID}} {
		dir := t.TempDir()
		check(t, layer.Unpack(bytes.NewReader(packed), dir, options))
		attributes := make([]byte, 1024)
		_, err := unix.Listxattr(dir+"/a", attributes)
		if found := describe(t, dir, true); err != nil || len(found) != 2 || bytes.Contains(attributes, []byte("overlay")) || bytes.Contains(attributes, []byte("user.")) {
			t.Errorf("%s: left %v with the attributes %q (%v)", options.Tree, found, bytes.Trim(attributes, "\x00"), err)
		}
		var info unix.Stat_t
		if check(t, unix.Stat(dir+"/sudo", &info)); [3]uint32{info.Mode & 0o7777, info.Uid, info.Gid} != want {
			t.Errorf("%s: mode %o of %d:%d, want %v", options.Tree, info.Mode, info.Uid, info.Gid, want)
		}
	}
}

func TestAttributesAreKeptAsFarAsOneBlockHoldsThem(t *testing.T) {
	needRoot(t)
	marked, dir := file("marked"), t.TempDir()
	marked.PAXRecords = map[string]string{}
	// On ext4, the first and the last fill a block exactly.
	for name, length := range map[string]int{"a": 4000, "b": 21, "c": 20} {
		marked.PAXRecords["SANDPIT.user."+name] = strings.Repeat(name, length)
	}
	check(t, layer.Unpack(bytes.NewReader(pack(t, marked)), dir, ofRoot))
	if got := attributesOf(t, dir+"/marked"); len(got) != 2 || len(got["user.a"]) != 4000 || len(got["user.c"]) != 20 {
		t.Errorf("kept %.30q", got)
	}
}

type zeros struct{}

func (zeros) Read(data []byte) (int, error) { clear(data); return len(data), nil }

func TestReadingStopsAtItsBounds(t *testing.T) {
	var huge bytes.Buffer
	check(t, tar.NewWriter(&huge).WriteHeader(&tar.Header{Name: "a", Size: 1 << 60}))
	errWrongHash := errors.New("wrong hash")
	for name, c := range map[string]struct {
		stream io.Reader
		want   error
	}{
		"a huge file":          {io.MultiReader(&huge, zeros{}), runtimes.ErrTooLarge},
		"an endless tail":      {zeros{}, runtimes.ErrTooLarge},
		"too many entries":     {bytes.NewReader(pack(t, file("a"), file("b"), file("c"))), runtimes.ErrTooLarge},
		"a failure at its end": {io.MultiReader(bytes.NewReader(pack(t, file("a"))), iotest.ErrReader(errWrongHash)), errWrongHash},
	} {
		if _, err := layer.Measure(c.stream, layer.Options{MaxBytes: 1 << 20, MaxEntries: 2}); !errors.Is(err, c.want) {
			t.Errorf("%s: got %v, want %v", name, err, c.want)
		}
	}
}
