package caches

import (
	"archive/tar"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"hash"
	"io"
	"io/fs"
	"path"
	"strings"
	"time"
)

// The limits of one cache.
const (
	MaxBytes   = 1 << 30
	MaxEntries = 200_000
)

const (
	versionLength = 16
	// outputDir is the folder of the workspace in which a fill script leaves the cache.
	outputDir = "cache"
)

var (
	errTooLarge = fmt.Errorf("the packages exceed a cache's limit of %d MiB and %d files; split them over several caches", MaxBytes>>20, MaxEntries)
	errEmpty    = errors.New("there is nothing to cache: the files name no package to download")

	// fixedTime is late enough for zip, which tools write from cached files.
	fixedTime = time.Date(2000, time.January, 1, 0, 0, 0, 0, time.UTC)
)

func versionOf(sum hash.Hash) string { return hex.EncodeToString(sum.Sum(nil))[:versionLength] }

// pack turns a sandbox's exported workspace, which is hostile, into a tar that any runtime can unpack without care:
// only folders and plain files, each after its folder. Owners and times are left out, so equal trees get equal versions.
func pack(to io.Writer, workspace io.Reader) (version string, err error) {
	sum := sha256.New()
	in, out := tar.NewReader(workspace), tar.NewWriter(io.MultiWriter(to, sum))
	isDir := map[string]bool{".": true}
	var bytes int64
	for {
		header, err := in.Next()
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return "", err
		}
		name, inside := strings.CutPrefix(path.Clean(header.Name), outputDir+"/")
		if !inside {
			continue
		}
		clean, err := cleanHeader(name, header, isDir)
		if err != nil {
			return "", err
		}
		if clean.Size > MaxBytes-bytes || len(isDir) > MaxEntries {
			return "", errTooLarge
		}
		isDir[name] = clean.Typeflag == tar.TypeDir
		bytes += clean.Size
		if err := out.WriteHeader(clean); err != nil {
			return "", err
		}
		if _, err := io.CopyN(out, in, clean.Size); err != nil {
			return "", err
		}
	}
	if bytes == 0 {
		return "", errEmpty
	}
	if err := out.Close(); err != nil {
		return "", err
	}
	return versionOf(sum), nil
}

func cleanHeader(name string, header *tar.Header, isDir map[string]bool) (*tar.Header, error) {
	const maxPathBytes = 1024
	if _, repeated := isDir[name]; repeated || len(name) > maxPathBytes || !fs.ValidPath(name) || !isDir[path.Dir(name)] {
		return nil, fmt.Errorf("the fill left %.200q, which cannot be a path in a cache", name)
	}
	clean := &tar.Header{Name: name, Typeflag: header.Typeflag, Mode: 0o755, ModTime: fixedTime}
	switch header.Typeflag {
	case tar.TypeDir:
		clean.Name += "/"
	case tar.TypeReg:
		clean.Size = header.Size
		if header.Mode&0o100 == 0 {
			clean.Mode = 0o644
		}
	default:
		return nil, fmt.Errorf("the fill left %.200q, which is neither a folder nor a plain file", name)
	}
	return clean, nil
}
