package tree

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"path"
)

// CopyReadable rewrites a tar stream so that a privileged tool can safely unpack it: root owns it,
// all may read it, and it has no device, no setuid bit, and nothing below or linked through a link.
func CopyReadable(to *tar.Writer, from io.Reader) error {
	kinds := map[string]byte{".": tar.TypeDir}
	for entries := tar.NewReader(from); ; {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			// A source that checks its content may fail only at its very end.
			_, err = io.Copy(io.Discard, from)
			return err
		}
		if err != nil {
			return fmt.Errorf("the archive is damaged: %w", err)
		}
		clean, err := readableHeader(header, kinds)
		if err != nil {
			return err
		}
		if clean.Name == "." {
			continue
		}
		if err := to.WriteHeader(clean); err != nil {
			return err
		}
		if _, err := io.CopyN(to, entries, clean.Size); err != nil {
			return err
		}
	}
}

// readableHeader checks an entry against the kinds of the paths before it, and adds it to them.
func readableHeader(header *tar.Header, kinds map[string]byte) (*tar.Header, error) {
	name, err := localPath(header.Name)
	if err != nil {
		return nil, err
	}
	for above := path.Dir(name); kinds[above] != tar.TypeDir; above = path.Dir(above) {
		if _, taken := kinds[above]; taken {
			return nil, fmt.Errorf("%.200q is below something that is not a folder", name)
		}
		kinds[above] = tar.TypeDir
	}
	if kind, taken := kinds[name]; taken && (kind != tar.TypeDir || header.Typeflag != tar.TypeDir) {
		return nil, fmt.Errorf("%.200q is in the archive twice", name)
	}
	clean := &tar.Header{Name: name, Typeflag: header.Typeflag, Mode: 0o644, ModTime: header.ModTime, Format: tar.FormatPAX}
	if header.Typeflag == tar.TypeDir || header.Mode&0o111 != 0 {
		clean.Mode = 0o755
	}
	switch {
	case header.Typeflag == tar.TypeReg:
		clean.Size = header.Size
	case header.Typeflag == tar.TypeSymlink:
		clean.Linkname = header.Linkname
	case header.Typeflag == tar.TypeLink && kinds[path.Clean(header.Linkname)] == tar.TypeReg:
		clean.Linkname = path.Clean(header.Linkname)
	case header.Typeflag != tar.TypeDir:
		return nil, fmt.Errorf("%.200q is not a folder, a regular file or a link to one", name)
	}
	kinds[name] = header.Typeflag
	return clean, nil
}
