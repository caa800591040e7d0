// Package layer makes, unpacks and merges layers. It trusts none of them.
//
// A layer is a tar stream of changes to one tree of files: folders, regular files, links, and for each deletion
// a character device 0/0, which overlayfs calls a whiteout. A folder adds to the one below it, and never hides it.
// Entries come in the order of Compare, each once, and each after its folder. So no path leads through a link,
// and layers can be read side by side with little memory.
package layer

import (
	"archive/tar"
	"cmp"
	"errors"
	"fmt"
	"io"
	"path"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/sandpit-run/sandpit/runtimes"
)

const (
	// DefaultMaxEntries bounds the files, folders, links and deletions of one layer.
	DefaultMaxEntries = 2_000_000
	maxPathBytes      = 4095
	// maxLinkBytes bounds the names of hard-linked files that are held in memory.
	maxLinkBytes = 64 << 20
	// mostHiddenFiles bounds the hard-linked files whose lost names are counted. Any more still count as taking room.
	mostHiddenFiles = 1 << 19
	// A sandbox has the ids up to maxID. Any other becomes nobody.
	maxID, nobody = 65535, 65534
	blockBytes    = 512
	// hidesRecord is the PAX record with an entry's share of Size.Hidden.
	hidesRecord = "SANDPIT.hides"
)

// ErrDamaged reports a stream that is no layer.
var ErrDamaged = errors.New("the layer is damaged")

var errManyLinks = &runtimes.ExportError{Problem: fmt.Sprintf("the names of its hard links pass %d MB", maxLinkBytes>>20)}

// Options say what a layer is of, and bound it. Past a bound, the error matches runtimes.ErrTooLarge.
type Options struct {
	// Tree decides what is kept. The root has owners, setuid bits and users' extended attributes, while all of a workspace is runtimes.UID's.
	Tree runtimes.Tree
	// MaxBytes bounds each stream. A sparse file counts at its full length.
	MaxBytes int64
	// MaxEntries defaults to DefaultMaxEntries.
	MaxEntries int
	// ScratchDir holds the temporary file of Merge. It defaults to the temporary folder.
	ScratchDir string
}

// Size measures a layer.
type Size struct {
	Entries int
	// Bytes is the room that its files take once unpacked, with the holes in them.
	Bytes int64
	// Hidden is that of the files which it replaces or deletes. Only Diff tells it, and only of a workspace.
	Hidden int64
}

// Measure checks a whole layer, and reads the stream to its end.
func Measure(from io.Reader, options Options) (Size, error) {
	entries := newReader(from, options)
	for {
		if header, err := entries.next(); header == nil {
			return entries.size, err
		}
	}
}

// Compare orders paths as filepath.WalkDir visits them: all that is in a folder comes straight after it.
func Compare(a, b string) int {
	for i := range min(len(a), len(b)) {
		switch {
		case a[i] == b[i]:
		case a[i] == '/':
			return -1
		case b[i] == '/':
			return 1
		default:
			return cmp.Compare(a[i], b[i])
		}
	}
	return cmp.Compare(len(a), len(b))
}

func isBelow(name, folder string) bool {
	return len(name) > len(folder) && name[len(folder)] == '/' && name[:len(folder)] == folder
}

func whiteout(name string) *tar.Header { return &tar.Header{Name: name, Typeflag: tar.TypeChar} }

// keep reduces a header to what a layer of the tree holds.
func (o Options) keep(from *tar.Header) *tar.Header {
	// PAX keeps fractions of a second, which build tools compare.
	header := &tar.Header{Name: from.Name, Typeflag: from.Typeflag, Mode: from.Mode & 0o777, ModTime: from.ModTime, Format: tar.FormatPAX}
	if o.Tree == runtimes.TreeRoot {
		header.Mode, header.Uid, header.Gid = from.Mode&0o7777, knownID(from.Uid), knownID(from.Gid)
	}
	if o.hasAttributes(from) {
		header.PAXRecords = keepAttributes(from.PAXRecords)
	}
	switch from.Typeflag {
	case tar.TypeReg:
		header.Size = from.Size
	case tar.TypeSymlink, tar.TypeLink:
		header.Linkname = from.Linkname
	}
	return header
}

func knownID(id int) int {
	if id < 0 || id > maxID {
		return nobody
	}
	return id
}

// count adds an entry to a layer's size.
func (o Options) count(size *Size, header *tar.Header) error {
	if most := cmp.Or(o.MaxEntries, DefaultMaxEntries); size.Entries >= most {
		return &runtimes.ExportError{Problem: fmt.Sprintf("it has more than %d files and folders", most)}
	}
	size.Entries++
	if o.hasAttributes(header) && len(header.PAXRecords) > 0 {
		size.Bytes += runtimes.Footprint(attributeRoom)
	}
	if size.Bytes += runtimes.Footprint(header.Size); header.Typeflag == tar.TypeSymlink {
		size.Bytes += linkFootprint(int64(len(header.Linkname)))
	}
	return nil
}

// linkFootprint is the room that a symbolic link takes. A short target fits in the inode.
func linkFootprint(length int64) int64 {
	if length < 128 {
		return 0
	}
	return runtimes.Footprint(length)
}

// reader gives the entries of a stream that it has checked to be a layer so far. Their names have no final slash.
type reader struct {
	options Options
	stream  *cappedReader
	content *tar.Reader
	size    Size
	// length sums the files' lengths, which for sparse ones are more than the stream shows.
	length int64
	// last is the latest name, and folder the deepest one that the next entry may be in.
	last, folder string
}

func newReader(from io.Reader, options Options) *reader {
	stream := &cappedReader{from: from, left: options.MaxBytes}
	return &reader{options: options, stream: stream, content: tar.NewReader(stream), folder: "."}
}

// next gives nil at the end. It leaves out devices and FIFOs, which an image can have.
func (r *reader) next() (*tar.Header, error) {
	for {
		header, err := r.content.Next()
		if errors.Is(err, io.EOF) {
			// A stream may only tell at its very end that it was not the right one.
			_, err = io.Copy(io.Discard, r.stream)
			return nil, err
		}
		if err != nil {
			return nil, r.blame(err)
		}
		switch header.Typeflag {
		case tar.TypeDir, tar.TypeReg, tar.TypeSymlink, tar.TypeLink:
		case tar.TypeChar:
			if header.Devmajor != 0 || header.Devminor != 0 {
				continue
			}
		case tar.TypeBlock, tar.TypeFifo:
			continue
		default:
			return nil, damaged(header.Name, "is of an unknown kind")
		}
		if header.Typeflag == tar.TypeDir && path.Clean(header.Name) == "." {
			continue
		}
		hidden, _ := strconv.ParseUint(header.PAXRecords[hidesRecord], 10, 40) // Most entries have none.
		r.size.Hidden += int64(hidden)
		header = r.options.keep(header)
		if err := r.check(header); err != nil {
			return nil, err
		}
		return header, nil
	}
}

func (r *reader) check(header *tar.Header) (err error) {
	if header.Name, err = localName(header.Name); err != nil {
		return err
	}
	name, parent := header.Name, path.Dir(header.Name)
	if Compare(name, r.last) <= 0 {
		return damaged(name, "is out of order")
	}
	if parent != "." && parent != r.folder && !isBelow(r.folder, parent) {
		return damaged(name, "is in no folder of the layer")
	}
	if r.last, r.folder = name, parent; header.Typeflag == tar.TypeDir {
		r.folder = name
	}
	if header.Typeflag == tar.TypeLink {
		if header.Linkname, err = localName(header.Linkname); err != nil {
			return err
		}
	}
	if len(header.Linkname) > maxPathBytes || (header.Typeflag == tar.TypeLink && Compare(header.Linkname, name) >= 0) {
		return badLink(name)
	}
	if header.Size > r.options.MaxBytes-r.length {
		return runtimes.ErrTooLarge
	}
	r.length += header.Size
	return r.options.count(&r.size, header)
}

// Read gives the content of the latest entry.
func (r *reader) Read(data []byte) (int, error) {
	count, err := r.content.Read(data)
	if err != nil && !errors.Is(err, io.EOF) {
		err = r.blame(err)
	}
	return count, err
}

// blame tells a stream that failed from one whose bytes are wrong.
func (r *reader) blame(err error) error {
	return cmp.Or(r.stream.failure, fmt.Errorf("%w: %w", ErrDamaged, err))
}

func localName(name string) (string, error) {
	clean := path.Clean(name)
	if len(clean) > maxPathBytes || clean == "." || !filepath.IsLocal(clean) || strings.ContainsRune(clean, 0) {
		return "", damaged(name, "is too long, or leads out of the tree")
	}
	return clean, nil
}

func damaged(name, problem string) error {
	return fmt.Errorf("%w: %.200q %s", ErrDamaged, name, problem)
}

func badLink(name string) error { return damaged(name, "is a link to no earlier file of the layer") }

type cappedReader struct {
	from    io.Reader
	left    int64
	failure error
}

func (c *cappedReader) Read(data []byte) (int, error) {
	count, err := c.from.Read(data)
	if c.left -= int64(count); c.left < 0 {
		count, err = 0, runtimes.ErrTooLarge
	}
	if err != nil && !errors.Is(err, io.EOF) {
		c.failure = err
	}
	return count, err
}

// writer writes a layer within its bounds.
type writer struct {
	options Options
	to      io.Writer
	archive *tar.Writer
	left    int64
	size    Size
	buffer  []byte
	// waiting are the folders above the current path that are only written if something in them is.
	waiting []*tar.Header
}

func newWriter(to io.Writer, options Options) *writer {
	w := &writer{options: options, to: to, left: options.MaxBytes, buffer: make([]byte, 64<<10)}
	w.archive = tar.NewWriter(w)
	return w
}

func (w *writer) Write(data []byte) (int, error) {
	if w.left -= int64(len(data)); w.left < 0 {
		return 0, runtimes.ErrTooLarge
	}
	return w.to.Write(data)
}

// pass notes an entry that is not wanted for its own sake.
func (w *writer) pass(header *tar.Header) {
	if w.leaveFor(header.Name); header.Typeflag == tar.TypeDir {
		w.waiting = append(w.waiting, header)
	}
}

func (w *writer) leaveFor(name string) {
	for len(w.waiting) > 0 && !isBelow(name, w.waiting[len(w.waiting)-1].Name) {
		w.waiting = w.waiting[:len(w.waiting)-1]
	}
}

// add writes an entry, after the folders above it that have waited.
func (w *writer) add(header *tar.Header, content io.Reader) error {
	w.leaveFor(header.Name)
	for _, entry := range append(w.waiting, header) {
		// Only a workspace's entries have this record, and they have no other.
		hidden, hides := entry.PAXRecords[hidesRecord]
		if entry = w.options.keep(entry); hides {
			entry.PAXRecords = map[string]string{hidesRecord: hidden}
		}
		// A huge sparse file is refused before a gigabyte of its zeros has been sent.
		if entry.Size > w.left-blockBytes {
			return runtimes.ErrTooLarge
		}
		if entry.Typeflag == tar.TypeDir {
			entry.Name += "/"
		}
		if err := w.options.count(&w.size, entry); err != nil {
			return err
		}
		if err := w.archive.WriteHeader(entry); err != nil {
			return err
		}
	}
	if w.waiting = w.waiting[:0]; header.Typeflag != tar.TypeReg || header.Size == 0 {
		return nil
	}
	_, err := io.CopyBuffer(w.archive, io.LimitReader(content, header.Size), w.buffer)
	return err
}
