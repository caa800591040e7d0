package caches

import (
	"archive/tar"
	"bytes"
	"path"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/fuzzing"
)

// FuzzPack holds that each entry of a cache comes once, lies in a folder of the cache, and is a folder or a plain file.
func FuzzPack(f *testing.F) {
	for _, script := range append([]string{"d a\nf a/b text\nf4755 e"}, fuzzing.Scripts...) {
		f.Add(script)
	}
	f.Fuzz(func(t *testing.T, script string) {
		var inOutput strings.Builder
		for line := range strings.Lines(script) {
			inOutput.WriteString(strings.Replace(line, " ", " "+outputDir+"/", 1))
		}
		var packed bytes.Buffer
		if _, err := pack(&packed, bytes.NewReader(fuzzing.Archive(inOutput.String()))); err != nil {
			return
		}
		kinds := map[string]byte{".": tar.TypeDir}
		headers, _ := fuzzing.Entries(t, packed.Bytes())
		for _, header := range headers {
			name := path.Clean(header.Name)
			if !filepath.IsLocal(name) || kinds[name] != 0 || kinds[path.Dir(name)] != tar.TypeDir || header.Mode&^0o777 != 0 ||
				header.Typeflag != tar.TypeDir && header.Typeflag != tar.TypeReg {
				t.Fatalf("got %+v", header)
			}
			kinds[name] = header.Typeflag
		}
	})
}
