package caches

import (
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
)

func TestAManifestIsReadHoweverItWasSaved(t *testing.T) {
	const text = "module ü\n\ngo 1.21\n"
	windows := strings.ReplaceAll(text, "\n", "\r\n")
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(windows)
	must.Succeed(t, err)
	dir := folderWith(t, map[string]string{"go.sum": utf16, "go.mod": "\ufeff" + windows, "more/go.mod": text, "main.go": "unread"})
	manifest, err := ReadManifest(filepath.Join(dir, "go.sum"), filepath.Join(dir, "more/go.mod"), filepath.Join(dir, "go.sum"))
	must.Succeed(t, err)
	var names string
	for _, each := range manifest.files {
		if names += each.Path + " "; string(each.Content) != text {
			t.Errorf("%s is %q", each.Path, each.Content)
		}
	}
	if names != "project/go.sum project/more/go.mod project/go.mod " || manifest.Language() != "go" {
		t.Errorf("got %sfor %s", names, manifest.Language())
	}
}

func TestABadManifestIsRefusedByName(t *testing.T) {
	t.Chdir(folderWith(t, map[string]string{
		"yarn.lock": "", "binary.txt": "\x00\x01", "latin.txt": "caf\xe9", "sub/a.txt": "", "huge.txt": strings.Repeat("a", MaxManifestBytes+1),
	}))
	for files, want := range map[string]string{
		"yarn.lock":           `"yarn.lock" is no manifest or lock file`,
		"sub":                 "give a package.json",
		"go.mod":              "go.mod: no such file",
		"binary.txt":          `"binary.txt" is not text`,
		"latin.txt":           `"latin.txt" is not text`,
		"huge.txt":            "limit of 16 MiB",
		"sub/a.txt latin.txt": `"latin.txt" is outside`,
	} {
		names := strings.Fields(files)
		_, err := ReadManifest(names[0], names[1:]...)
		wantError(t, err, want)
	}
	_, err := ReadCA("yarn.lock")
	wantError(t, err, `"yarn.lock" holds no PEM certificate`)
}

func TestABadFillIsRefusedBeforeItStarts(t *testing.T) {
	allow := []string{"mirror.test"}
	for want, fill := range map[string]Fill{
		"1 to 64 of":                           {Name: "a/b"},
		"negative":                             {Name: "a", Timeout: -1},
		"http or https URL":                    {Name: "a", Registry: "mirror.test"},
		"no password":                          {Name: "a", Registry: "https://me:secret@mirror.test/"},
		"mirror.test:81 is not in SANDPIT_EGR": {Name: "a", Registry: "http://mirror.test:81/"},
	} {
		_, err := Filler{Allow: allow}.Fill(t.Context(), fill)
		if wantError(t, err, want); err != nil && strings.Contains(err.Error(), "secret") {
			t.Errorf("%v shows the password", err)
		}
	}
	wantError(t, Fill{Name: "a"}.Check(nil), "SANDPIT_EGRESS_ALLOW, which is empty")
	must.Succeed(t, Fill{Name: "a", Registry: "https://mirror.test:443/simple"}.Check(allow))
}
