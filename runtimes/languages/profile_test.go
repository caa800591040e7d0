package languages_test

import (
	"testing"

	"github.com/sandpit-run/sandpit/runtimes/languages"
)

func TestFindTakesAliasesInAnyCase(t *testing.T) {
	profiles := languages.BuiltIn()
	for written, want := range map[string]string{
		"python": "python", "Python3": "python", " PY ": "python", "sh": "bash", "JavaScript": "node", "js": "node",
		"TS": "typescript", "C": "c", "C++": "cpp", "golang": "go", "Rust": "rust", "cobol": "", "": "",
	} {
		if got, ok := profiles.Find(written); got != want || ok != (want != "") {
			t.Errorf("Find(%q) = %q, %v; want %q", written, got, ok, want)
		}
	}
}

func TestForFile(t *testing.T) {
	profiles := languages.BuiltIn()
	for _, c := range []struct{ file, code, want string }{
		{"dir/A.PY", "", "python"},
		{"a.sh", "#!/usr/bin/python3\n", "bash"},
		{"a.cc", "", "cpp"},
		{"tool", "#!/usr/bin/env -S python3.13 -u\r\n", "python"},
		{"tool", "#! /bin/sh\n", "bash"},
		{"tool", "#!/usr/bin/perl\n# python\n", ""},
		{"notes.txt", "", ""},
	} {
		if got, ok := profiles.ForFile(c.file, c.code); got != c.want || ok != (c.want != "") {
			t.Errorf("ForFile(%q, %q) = %q, %v; want %q", c.file, c.code, got, ok, c.want)
		}
	}
}

func TestReadSource(t *testing.T) {
	for _, file := range []string{"é\n", "\ufeffé\n", "\xff\xfe\xe9\x00\n\x00", "\xfe\xff\x00\xe9\x00\n"} {
		if got, err := languages.ReadSource([]byte(file)); got != "é\n" || err != nil {
			t.Errorf("ReadSource(%q) = %q, %v", file, got, err)
		}
	}
	if got, err := languages.ReadSource([]byte("caf\xe9")); err == nil {
		t.Errorf("Latin-1 was read as %q", got)
	}
}
