// Package disk turns images, caches and shared folders into read-only ext4 disks. It writes each
// straight from a tar stream: nothing is unpacked or mounted on the host, so names and links in the
// stream mean nothing there.
package disk

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/Microsoft/hcsshim/ext4/tar2ext4"

	"github.com/sandpit-run/sandpit/runtimes/microvm/internal/filecache"
	"github.com/sandpit-run/sandpit/runtimes/microvm/vminit"
)

const (
	// layout is part of every version. Raise it when the same input gives another disk.
	layout = "3"

	maxBytes   = 32 << 30
	maxEntries = 2_000_000
)

// Disk is a file for the cache, and the label by which a machine tells it from its other disks.
type Disk struct {
	filecache.Item
	Label string
}

func newDisk(family, version string, fill func(context.Context, *tree) error) Disk {
	version = layout + " " + version
	label := filecache.ShortHash(family + " " + version)
	return Disk{Label: label, Item: filecache.Item{Family: family, Version: version, Build: func(ctx context.Context, file *os.File) error {
		err := throughPipe(func(to io.Writer) error {
			tree := &tree{ctx: ctx, tar: tar.NewWriter(to)}
			if err := fill(ctx, tree); err != nil {
				return err
			}
			return tree.tar.Close()
		}, func(from io.Reader) error { return convert(from, file) })
		if err == nil {
			_, err = file.WriteAt([]byte(label), vminit.LabelOffset)
		}
		return err
	}}}
}

func convert(from io.Reader, file *os.File) (err error) {
	defer func() {
		// The writer panics on some impossible trees, such as a folder below a file.
		if cause := recover(); cause != nil {
			err = fmt.Errorf("the files do not form a tree: %v", cause)
		}
	}()
	return tar2ext4.ConvertTarToExt4(from, file, tar2ext4.MaximumDiskSize(2*maxBytes))
}

// throughPipe gives the error of the side that failed first.
func throughPipe(produce func(io.Writer) error, consume func(io.Reader) error) error {
	reader, writer := io.Pipe()
	produced := make(chan struct{})
	go func() {
		defer close(produced)
		writer.CloseWithError(produce(writer))
	}()
	err := consume(reader)
	if err == nil { // A tar stream's end mark may come before its padding, and before the producer's verdict.
		_, err = io.Copy(io.Discard, reader)
	}
	reader.CloseWithError(err)
	<-produced
	return err
}

// tree takes a disk's entries, within limits.
type tree struct {
	ctx     context.Context
	tar     *tar.Writer
	entries int
	bytes   int64
}

// add leaves out devices, sockets, extended attributes and set-id bits.
func (t *tree) add(header *tar.Header, content io.Reader) error {
	clean := &tar.Header{
		Typeflag: header.Typeflag, Name: header.Name, Linkname: header.Linkname, ModTime: header.ModTime,
		Mode: header.Mode & 0o1777, Uid: header.Uid, Gid: header.Gid, Format: tar.FormatPAX,
	}
	switch header.Typeflag {
	case tar.TypeReg, tar.TypeGNUSparse:
		clean.Typeflag, clean.Size = tar.TypeReg, header.Size
	case tar.TypeDir, tar.TypeSymlink, tar.TypeLink:
	default:
		return nil
	}
	if t.entries++; t.entries > maxEntries {
		return fmt.Errorf("it has more than %d files", maxEntries)
	}
	if clean.Size > maxBytes-t.bytes {
		return fmt.Errorf("it is larger than %d GiB", maxBytes>>30)
	}
	t.bytes += clean.Size
	if err := errors.Join(t.ctx.Err(), t.tar.WriteHeader(clean)); err != nil {
		return err
	}
	if _, err := io.CopyN(t.tar, content, clean.Size); err != nil {
		return fmt.Errorf("read %q: %w", header.Name, err)
	}
	return nil
}

func eachEntry(stream io.Reader, visit func(*tar.Header, io.Reader) error) error {
	for archive := tar.NewReader(stream); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := visit(header, archive); err != nil {
			return err
		}
	}
}
