package templates

import (
	"archive/tar"
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/moby/patternmatcher"
	"github.com/moby/patternmatcher/ignorefile"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/worker/internal/spool"
)

// A context is a tar archive, plain or compressed with gzip or zstd. It is hostile, and is never unpacked outside a sandbox.
const (
	// maxContextBytes bounds its files, and maxArchiveBytes leaves room for their headers.
	maxContextBytes = 2 << 30
	maxArchiveBytes = maxContextBytes + maxEntries<<11
	maxEntries      = 200_000
	// maxNamesBytes bounds all paths and link targets together, as a worker holds them in memory.
	maxNamesBytes = 32 << 20
	maxPathBytes  = 4096

	ignoreFile  = ".dockerignore"
	maxPatterns = 1000
)

func badContext(format string, values ...any) error {
	return &jobs.InvalidError{Field: "context", Problem: fmt.Sprintf(format, values...)}
}

// tally holds a context to its limits.
type tally struct{ entries, bytes, names int64 }

func (t *tally) add(header *tar.Header) error {
	t.entries, t.bytes, t.names = t.entries+1, t.bytes+min(header.Size, maxContextBytes+1), t.names+int64(len(header.Name)+len(header.Linkname))
	switch {
	case t.bytes > maxContextBytes:
		return badContext("passes the limit of %d GiB at %.200q; leave files out with %s", maxContextBytes>>30, header.Name, ignoreFile)
	case t.entries > maxEntries || t.names > maxNamesBytes:
		return badContext("has more than %d files and folders, or %d MiB of their names; leave some out with %s", maxEntries, maxNamesBytes>>20, ignoreFile)
	case max(len(header.Name), len(header.Linkname)) > maxPathBytes:
		return badContext("the path or link %.200q is longer than %d bytes", header.Name, maxPathBytes)
	}
	return nil
}

// watchedReader remembers a failure of its source, which is no fault of the archive.
type watchedReader struct {
	from io.Reader
	left int64
	err  error
}

func (r *watchedReader) Read(p []byte) (int, error) {
	n, err := r.from.Read(p)
	if r.left -= int64(n); r.left < 0 {
		n, err = 0, badContext("is larger than the limit of %d GiB", maxContextBytes>>30)
	}
	if !errors.Is(err, io.EOF) {
		r.err = cmp.Or(r.err, err)
	}
	return n, err
}

// readArchive visits each entry under its clean relative name, and then reads on to the end.
func readArchive(archive io.Reader, visit func(header *tar.Header, content io.Reader) error) error {
	watched := &watchedReader{from: archive, left: maxArchiveBytes}
	err := readEntries(bufio.NewReaderSize(watched, 64<<10), visit)
	if _, invalid := errors.AsType[*jobs.InvalidError](err); err != nil && !invalid && !errors.Is(err, spool.ErrWrite) {
		err = badContext("is not a whole tar archive, plain or compressed with gzip or zstd: %.200v", err)
	}
	if err == nil {
		_, _ = io.Copy(io.Discard, watched) // It keeps its error.
	}
	return cmp.Or(watched.err, err)
}

func readEntries(archive *bufio.Reader, visit func(header *tar.Header, content io.Reader) error) (err error) {
	var plain io.Reader = archive
	switch start, _ := archive.Peek(4); {
	case bytes.HasPrefix(start, []byte("\x1f\x8b")):
		if plain, err = gzip.NewReader(archive); err != nil {
			return err
		}
	case bytes.Equal(start, []byte("\x28\xb5\x2f\xfd")):
		decoder, err := zstd.NewReader(archive, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(8<<20))
		if err != nil {
			return err
		}
		defer decoder.Close()
		plain = decoder
	}
	plain = &watchedReader{from: plain, left: maxArchiveBytes}
	var size tally
	for entries := tar.NewReader(plain); ; {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			// This has the decompressor check its sum.
			_, err = io.Copy(io.Discard, plain)
			return err
		}
		if err != nil {
			return err
		}
		if err := size.add(header); err != nil {
			return err
		}
		if header.Name = path.Clean(strings.TrimLeft(header.Name, "/")); within(header.Name, "..") {
			return badContext("%.200q lies outside it", header.Name)
		}
		if err := visit(header, entries); err != nil {
			return err
		}
	}
}

// entry is a file, folder or link of a context.
type entry struct {
	// kind is a type of package tar.
	kind     byte
	mode     int64
	modified time.Time
	// children is nil unless it is a folder.
	children map[string]*entry
	target   string
	size     int64
	sum      [sha256.Size]byte
	open     func() io.Reader
}

func newFolder() *entry {
	return &entry{kind: tar.TypeDir, mode: 0o755, modified: time.Now(), children: map[string]*entry{}}
}

func textFile(content string) *entry {
	return &entry{
		kind: tar.TypeReg, mode: 0o644, modified: time.Now(), size: int64(len(content)), sum: sha256.Sum256([]byte(content)),
		open: func() io.Reader { return strings.NewReader(content) },
	}
}

func (e *entry) isFolder() bool { return e.kind == tar.TypeDir }

// index makes the tree of a context. The content of its files waits in the spool.
type index struct {
	root    *entry
	spool   *spool.Spool
	entries int
}

// readContext gives the tree of an archive, less what its .dockerignore names.
func readContext(ctx context.Context, archive io.Reader, contents *spool.Spool) (*entry, error) {
	tree := index{root: newFolder(), spool: contents}
	err := readArchive(archive, func(header *tar.Header, content io.Reader) error {
		return cmp.Or(tree.add(header, content), ctx.Err())
	})
	if err != nil {
		return nil, cmp.Or(context.Cause(ctx), err)
	}
	list := tree.root.resolve(ignoreFile)
	if list == nil || list.isFolder() {
		return tree.root, nil
	}
	text, err := ReadText(ignoreFile, list.open())
	if err != nil {
		return nil, err
	}
	ignored, err := parseIgnored(text)
	if err != nil {
		return nil, err
	}
	return tree.root, tree.root.prune(ctx, "", ignored)
}

func (x *index) add(header *tar.Header, content io.Reader) error {
	added := &entry{kind: header.Typeflag, mode: header.Mode & 0o7777, modified: header.ModTime}
	switch header.Typeflag {
	case tar.TypeDir:
		added.children = map[string]*entry{}
	case tar.TypeSymlink:
		added.target = header.Linkname
	case tar.TypeLink:
		if added = x.root.resolve(header.Linkname); added == nil || added.isFolder() {
			return badContext("%.200q is a hard link to no file", header.Name)
		}
	case tar.TypeReg, tar.TypeGNUSparse:
		hash, start := sha256.New(), x.spool.Size()
		if _, err := io.Copy(io.MultiWriter(x.spool, hash), content); err != nil {
			return err
		}
		size, contents := header.Size, x.spool
		added.kind, added.size, added.sum = tar.TypeReg, size, [sha256.Size]byte(hash.Sum(nil))
		added.open = func() io.Reader { return io.LimitReader(contents.Section(start), size) }
	default:
		return nil
	}
	return x.place(header.Name, added)
}

// place makes the folders that the archive has not listed. As with tar, the last entry of a name counts.
func (x *index) place(name string, added *entry) error {
	if name == "." {
		return nil
	}
	folder, parts := x.root, strings.Split(name, "/")
	for i, part := range parts {
		next, last := folder.children[part], i == len(parts)-1
		switch {
		case next != nil && next.isFolder() != (!last || added.isFolder()):
			return badContext("%.200q is both a folder and not one", path.Join(parts[:i+1]...))
		case next != nil && last:
			added.children = next.children
		case next == nil:
			if x.entries++; x.entries > maxEntries {
				return badContext("has more than %d files and folders", maxEntries)
			}
			next = newFolder()
		}
		if last {
			next = added
		}
		folder.children[part], folder = next, next
	}
	return nil
}

// resolve finds a path below a context's root, or gives nil. It follows links, none of which can lead out,
// until their targets together are longer than a path may be.
func (e *entry) resolve(name string) *entry {
	const maxLinks = 40
	trail := []*entry{e}
	for parts, links, targetBytes := strings.Split(name, "/"), 0, 0; len(parts) > 0; {
		part := parts[0]
		parts = parts[1:]
		switch next := trail[len(trail)-1].children[part]; {
		case part == "" || part == ".":
		case part == "..":
			trail = trail[:max(len(trail)-1, 1)]
		case next == nil:
			return nil
		case next.kind == tar.TypeSymlink:
			if links, targetBytes = links+1, targetBytes+len(next.target); links > maxLinks || targetBytes > maxPathBytes {
				return nil
			}
			if path.IsAbs(next.target) {
				trail = trail[:1]
			}
			parts = append(strings.Split(next.target, "/"), parts...)
		default:
			trail = append(trail, next)
		}
	}
	return trail[len(trail)-1]
}

// source is what one of COPY's arguments has matched.
type source struct {
	name string
	*entry
}

// find gives what a path or a glob matches below a context's root, in name order. As in Docker, a glob may match nothing.
func (e *entry) find(ctx context.Context, pattern string) ([]source, error) {
	pattern = path.Clean("/" + pattern)
	if exact := e.resolve(pattern); exact != nil {
		return []source{{path.Base(pattern), exact}}, nil
	}
	if !strings.ContainsAny(pattern, "*?[") {
		return nil, fmt.Errorf("%.200q is not in the context, or %s leaves it out", pattern[1:], ignoreFile)
	}
	if _, err := path.Match(pattern, ""); err != nil {
		return nil, fmt.Errorf("%.200q is not a valid glob", pattern[1:])
	}
	return e.glob(ctx, pattern[1:])
}

func (e *entry) glob(ctx context.Context, pattern string) (found []source, err error) {
	found, paths := []source{{"", e}}, []string{""}
	// Links can lead to one folder again and again, so all that is matched on the way counts.
	var size tally
	for part := range strings.SplitSeq(pattern, "/") {
		folders, folderPaths := found, paths
		found, paths = nil, nil
		for i, folder := range folders {
			for _, name := range slices.Sorted(maps.Keys(folder.children)) {
				if ctx.Err() != nil {
					return nil, context.Cause(ctx)
				}
				if matches, _ := path.Match(part, name); !matches {
					continue
				}
				whole := path.Join(folderPaths[i], name)
				if size.add(&tar.Header{Name: whole}) != nil {
					return nil, fmt.Errorf("%.200q matches more or longer paths than a context may have", pattern)
				}
				// A link that leads nowhere is copied as it is.
				found, paths = append(found, source{name, cmp.Or(e.resolve(whole), folder.children[name])}), append(paths, whole)
			}
		}
	}
	return found, nil
}

// walk visits all below a folder in name order, and each folder before its content.
func (e *entry) walk(name string, visit func(name string, below *entry) error) error {
	for _, part := range slices.Sorted(maps.Keys(e.children)) {
		below, name := e.children[part], path.Join(name, part)
		if err := visit(name, below); err != nil {
			return err
		}
		if err := below.walk(name, visit); err != nil {
			return err
		}
	}
	return nil
}

// prune removes what is ignored. A folder stays if something in it does.
func (e *entry) prune(ctx context.Context, folder string, ignored ignoreList) error {
	for part, below := range e.children {
		name := path.Join(folder, part)
		skip, err := ignored.MatchesOrParentMatches(name)
		if err = cmp.Or(err, context.Cause(ctx)); err != nil {
			return err
		}
		if skip && !ignored.mayKeepBelow(name) {
			delete(e.children, part)
			continue
		}
		if err := below.prune(ctx, name, ignored); err != nil {
			return err
		}
		if skip && len(below.children) == 0 {
			delete(e.children, part)
		}
	}
	return nil
}

// ignoreList is a .dockerignore.
type ignoreList struct{ *patternmatcher.PatternMatcher }

func parseIgnored(text string) (ignoreList, error) {
	patterns, err := ignorefile.ReadAll(strings.NewReader(text))
	if err == nil && len(patterns) > maxPatterns {
		err = fmt.Errorf("has %d patterns, and the limit is %d", len(patterns), maxPatterns)
	}
	for _, pattern := range patterns {
		// A pattern is compiled only when it is first needed.
		if _, bad := patternmatcher.MatchesOrParentMatches("a", []string{strings.TrimPrefix(pattern, "!")}); bad != nil && err == nil {
			err = fmt.Errorf("%.100q is not a valid pattern", pattern)
		}
	}
	var list ignoreList
	if err == nil {
		list.PatternMatcher, err = patternmatcher.New(patterns)
	}
	if err != nil {
		return list, &jobs.InvalidError{Field: ignoreFile, Problem: err.Error()}
	}
	return list, nil
}

// mayKeepBelow reports whether a pattern with ! could bring back something in an ignored folder.
func (l ignoreList) mayKeepBelow(folder string) bool {
	return slices.ContainsFunc(l.Patterns(), func(pattern *patternmatcher.Pattern) bool {
		plain := pattern.String()
		if glob := strings.IndexAny(plain, `*?[\`); glob >= 0 {
			plain = plain[:glob]
		}
		return pattern.Exclusion() && (strings.HasPrefix(plain, folder+"/") || strings.HasPrefix(folder, plain))
	})
}
