package layer_test

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"maps"
	"path"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/fuzzing"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/layer"
)

// FuzzUnpack holds that nothing is written outside the folder, and that only what Measure accepts is unpacked.
func FuzzUnpack(f *testing.F) {
	for _, script := range fuzzing.Scripts {
		f.Add(script)
	}
	f.Fuzz(func(t *testing.T, script string) {
		archive, options := fuzzing.Archive(script), layer.Options{Tree: runtimes.TreeRoot, MaxBytes: 1 << 20, MaxEntries: 20}
		var unpacked error
		fuzzing.Confined(t, func(folder string) { unpacked = layer.Unpack(bytes.NewReader(archive), folder, options) })
		if size, err := layer.Measure(bytes.NewReader(archive), options); unpacked == nil && (err != nil || size.Entries > options.MaxEntries) {
			t.Fatalf("it was unpacked, and measures %+v, %v", size, err)
		}
	})
}

// FuzzMerge holds a merge to a model that lays one map over another.
func FuzzMerge(f *testing.F) {
	f.Add("d a\nf a/b 1\nh a/c a/b\nf d 2\nd e\nf e/f 3\nl g a", "d a\nc a/b\nd d\nf d/x 4\nf e 5")
	f.Fuzz(func(t *testing.T, lower, upper string) {
		options, want := layer.Options{Tree: runtimes.TreeWorkspace, MaxBytes: 1 << 20}, map[string]string{}
		var layers []layer.Source
		for _, script := range []string{lower, upper} {
			archive := fuzzing.Archive(script)
			if _, err := layer.Measure(bytes.NewReader(archive), options); err != nil {
				return
			}
			layers = append(layers, func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(archive)), nil })
			layOver(t, want, archive)
		}
		var merged bytes.Buffer
		size, err := layer.Merge(&merged, nil, layers, options)
		if errors.Is(err, layer.ErrDamaged) || errors.Is(err, runtimes.ErrTooLarge) {
			return
		}
		measured, again := layer.Measure(bytes.NewReader(merged.Bytes()), options)
		must.Succeed(t, err, again)
		got := map[string]string{}
		if layOver(t, got, merged.Bytes()); !maps.Equal(got, want) || measured != size {
			t.Fatalf("got %q of %+v, said to be %+v; want %q", got, measured, size, want)
		}
	})
}

func layOver(t *testing.T, files map[string]string, archive []byte) {
	headers, contents := fuzzing.Entries(t, archive)
	for _, header := range headers {
		name, value := path.Clean(header.Name), ""
		switch kind := header.Typeflag; {
		case name == "." || kind == tar.TypeFifo || kind == tar.TypeBlock:
			continue
		case kind == tar.TypeDir:
			files[name] = "folder"
			continue
		case kind == tar.TypeLink:
			value = files[path.Clean(header.Linkname)]
		case kind == tar.TypeSymlink:
			value = "link to " + header.Linkname
		case kind == tar.TypeReg:
			value = "file of " + contents[header.Name]
		}
		maps.DeleteFunc(files, func(other, _ string) bool { return strings.HasPrefix(other+"/", name+"/") })
		if value != "" {
			files[name] = value
		}
	}
}
