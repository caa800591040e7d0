package caches

import (
	"bytes"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"slices"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/sandpit-run/sandpit/runtimes"
)

const (
	// MaxManifestBytes bounds all the files of one fill together.
	MaxManifestBytes = 16 << 20
	// inputDir is the folder of the workspace in which a fill script finds them.
	inputDir = "project"

	knownFiles = "package.json, package-lock.json, requirements.txt, pyproject.toml, Cargo.toml, Cargo.lock, go.mod or go.sum"
)

// Manifest is the files that say what a cache is to hold.
type Manifest struct {
	tool tool
	// main is the file that was named first.
	main  string
	files []runtimes.File
}

// Language is the profile whose image has the manifest's tool.
func (m Manifest) Language() string { return m.tool.language }

// ReadManifest reads a manifest or lock file, the tool's other such files beside it, and more files that it refers to.
func ReadManifest(file string, more ...string) (Manifest, error) {
	dir, main := filepath.Split(file)
	tool, ok := toolReading(main)
	if !ok {
		return Manifest{}, fmt.Errorf("%q is no manifest or lock file that a cache is filled from: give a %s", file, knownFiles)
	}
	paths := append([]string{file}, more...)
	for _, name := range tool.companions {
		if _, err := os.Stat(dir + name); !errors.Is(err, os.ErrNotExist) {
			paths = append(paths, dir+name)
		}
	}
	manifest := Manifest{tool: tool, main: main}
	room := MaxManifestBytes
	for _, each := range paths {
		name, err := nameWithin(dir, each)
		if err != nil {
			return Manifest{}, err
		}
		if slices.ContainsFunc(manifest.files, func(f runtimes.File) bool { return f.Path == name }) {
			continue
		}
		text, err := readText(each, room)
		if err != nil {
			return Manifest{}, err
		}
		room -= len(text)
		manifest.files = append(manifest.files, runtimes.File{Path: name, Content: text})
	}
	return manifest, nil
}

// ReadCA reads a file of PEM certificates.
func ReadCA(file string) ([]byte, error) {
	text, err := readText(file, MaxManifestBytes)
	if err == nil && !x509.NewCertPool().AppendCertsFromPEM(text) {
		return nil, fmt.Errorf("%q holds no PEM certificate", file)
	}
	return text, err
}

func nameWithin(dir, file string) (string, error) {
	base, err := filepath.Abs(dir)
	if err != nil {
		return "", err
	}
	whole, err := filepath.Abs(file)
	if err != nil {
		return "", err
	}
	name, err := filepath.Rel(base, whole)
	if err != nil || !filepath.IsLocal(name) {
		return "", fmt.Errorf("%q is outside the folder of the first file", file)
	}
	return path.Join(inputDir, filepath.ToSlash(name)), nil
}

// readText gives UTF-8 with Unix line ends, however the file was saved: the tools differ in what they put up with.
func readText(name string, maxBytes int) ([]byte, error) {
	file, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(file, unicode.BOMOverride(transform.Nop)), int64(maxBytes)+1))
	switch {
	case err != nil:
		return nil, err
	case len(text) > maxBytes:
		return nil, fmt.Errorf("%q takes the files past their limit of %d MiB", name, MaxManifestBytes>>20)
	case !utf8.Valid(text) || bytes.IndexByte(text, 0) >= 0:
		return nil, fmt.Errorf("%q is not text; save it as UTF-8", name)
	}
	return bytes.ReplaceAll(text, []byte("\r\n"), []byte("\n")), nil
}
