package jobfile

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"

	"github.com/sandpit-run/sandpit/cmd/internal/project"
	"github.com/sandpit-run/sandpit/jobs"
)

// testFiles are the paths of one test's files, by their extension in lower case.
type testFiles map[string]string

// answer prefers .ans, as where there are both, .out is by custom what some solution printed.
func (f testFiles) answer() string { return cmp.Or(f[".ans"], f[".out"]) }

// readTests makes a test of each NAME.in below a folder, with NAME.ans or NAME.out as its answer.
// It keeps those files out of the workspace, as the folder may lie in the project.
func (d *Draft) readTests() error {
	root, err := os.OpenRoot(d.Tests)
	if err != nil {
		return err
	}
	defer root.Close()
	found, err := findTests(root)
	if err != nil {
		return fmt.Errorf("%s: %w", d.Tests, err)
	}
	var unanswered []string
	for _, name := range slices.SortedFunc(maps.Keys(found), naturalOrder) {
		files, test := found[name], jobs.Test{Name: name}
		for _, file := range files {
			d.input.Withhold(filepath.Join(d.Tests, file))
		}
		if files[".in"] == "" {
			d.Console.Note("%s is no test, as there is no %s.in", filepath.Join(d.Tests, files.answer()), name)
			continue
		}
		input, err := d.readTestFile(root, files[".in"])
		if err != nil {
			return err
		}
		test.Stdin, test.StdinBase64 = project.Encode(input)
		if files.answer() == "" {
			unanswered = append(unanswered, name)
		} else if answer, err := d.readTestFile(root, files.answer()); err != nil {
			return err
		} else if text, exact := project.Encode(answer); exact != nil {
			test.ExpectBase64 = exact
		} else {
			test.Expect = &text
		}
		d.tests = append(d.tests, test)
	}
	switch {
	case len(d.tests) == 0:
		return fmt.Errorf("%s holds no tests: each is a file NAME.in, with its answer in NAME.out or NAME.ans", d.Tests)
	case len(unanswered) == len(d.tests):
		d.Console.Note("%s holds no answers, NAME.out or NAME.ans, so each test passes if the program exits with 0", d.Tests)
	case len(unanswered) > 0:
		// Such a test would pass with any output.
		return fmt.Errorf("%s has no answer, though other tests do: add %s.out or %[2]s.ans", filepath.Join(d.Tests, found[unanswered[0]][".in"]), unanswered[0])
	}
	return nil
}

// findTests groups files by their paths without the extension. It passes over hidden ones, such as macOS puts into archives.
func findTests(root *os.Root) (map[string]testFiles, error) {
	found := map[string]testFiles{}
	return found, fs.WalkDir(root.FS(), ".", func(file string, entry fs.DirEntry, err error) error {
		extension := strings.ToLower(path.Ext(file))
		hidden := err == nil && file != "." && strings.HasPrefix(entry.Name(), ".")
		switch {
		case hidden && entry.IsDir():
			return fs.SkipDir
		case err != nil || hidden || entry.IsDir() || !slices.Contains([]string{".in", ".out", ".ans"}, extension):
			return err
		}
		name := file[:len(file)-len(extension)]
		if found[name] == nil {
			found[name] = testFiles{}
		}
		if other := found[name][extension]; other != "" {
			return fmt.Errorf("%s and %s are for the same test: remove one", other, file)
		}
		found[name][extension] = file
		return nil
	})
}

// readTestFile follows no link out of the folder, which may have come from anyone.
func (d *Draft) readTestFile(root *os.Root, name string) ([]byte, error) {
	shown := filepath.Join(d.Tests, name)
	if info, err := root.Stat(name); errors.Is(err, fs.ErrPermission) {
		return nil, fmt.Errorf("%s: %w", d.Tests, err)
	} else if err != nil || !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is neither a plain file, nor a link to one in %s", shown, d.Tests)
	}
	file, err := root.Open(name)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", d.Tests, err)
	}
	defer file.Close()
	data, err := d.input.Read(shown, file)
	if err != nil {
		return nil, err
	}
	return plainText(data)
}

// plainText gives text as a program expects it: not in UTF-16, with no byte order mark, and with LF for each line end.
// Data that has a NUL byte is no text, and stays as it is.
func plainText(data []byte) (_ []byte, err error) {
	if bytes.HasPrefix(data, []byte{0xff, 0xfe}) || bytes.HasPrefix(data, []byte{0xfe, 0xff}) {
		if data, err = unicode.UTF16(unicode.LittleEndian, unicode.ExpectBOM).NewDecoder().Bytes(data); err != nil {
			return nil, err
		}
	}
	if bytes.IndexByte(data, 0) >= 0 {
		return data, nil
	}
	// Some Windows tools end a file with Ctrl-Z.
	data = bytes.TrimSuffix(bytes.TrimPrefix(data, byteOrderMark), []byte("\x1a"))
	if bytes.IndexByte(data, '\r') < 0 {
		return data, nil
	}
	// A file that was converted twice has two CRs before each LF.
	return []byte(strings.NewReplacer("\r\r\n", "\n", "\r\n", "\n", "\r", "\n").Replace(string(data))), nil
}

var digits = regexp.MustCompile(`\d+`)

// naturalOrder puts 2 before 10.
func naturalOrder(a, b string) int {
	padded := func(name string) string {
		return digits.ReplaceAllStringFunc(name, func(number string) string { return fmt.Sprintf("%020s", number) })
	}
	return cmp.Or(strings.Compare(padded(a), padded(b)), strings.Compare(a, b))
}
