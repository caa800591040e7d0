package layer

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"errors"
	"io"
	"maps"
	"os"
)

// Source gives a layer from its start, as often as it is called.
type Source func() (io.ReadCloser, error)

// Merge joins layers, the lowest first. All that they hold goes to content, which has no whiteouts. That is the
// whole of it, unless the layers lie on others: then deletions gets a second layer, to lie just under content.
// One would not do, as it could not both hide a folder and put another in its place.
//
// It reads each layer twice. A hard-linked file whose first name is gone waits in a temporary file.
func Merge(content, deletions io.Writer, layers []Source, options Options) (Size, error) {
	m := merger{content: newWriter(content, options), links: map[linkKey]*linked{}}
	if deletions != nil {
		m.deletions = newWriter(deletions, options)
	}
	defer m.closeScratch()
	for i := range layers {
		if err := sideBySide(layers[i:i+1], options, func(at []entry) error { return m.noteLink(i, at[0].Header) }); err != nil {
			return Size{}, err
		}
	}
	err := sideBySide(layers, options, m.visit)
	if err == nil && deletions != nil {
		err = m.deletions.archive.Close()
	}
	if err == nil {
		err = m.content.archive.Close()
	}
	return m.content.size, err
}

// entry is what one layer has at a path. Header is nil if it has nothing.
type entry struct {
	*tar.Header
	content io.Reader
}

// sideBySide visits every path that any of the layers has, in order.
func sideBySide(layers []Source, options Options, visit func(at []entry) error) error {
	readers, heads, at := make([]*reader, len(layers)), make([]*tar.Header, len(layers)), make([]entry, len(layers))
	for i, open := range layers {
		stream, err := open()
		if err != nil {
			return err
		}
		defer stream.Close()
		readers[i] = newReader(stream, options)
		if heads[i], err = readers[i].next(); err != nil {
			return err
		}
	}
	for {
		name := ""
		for _, head := range heads {
			if head != nil && (name == "" || Compare(head.Name, name) < 0) {
				name = head.Name
			}
		}
		if name == "" {
			return nil
		}
		for i, head := range heads {
			if at[i] = (entry{}); head != nil && head.Name == name {
				at[i] = entry{head, readers[i]}
			}
		}
		err := visit(at)
		for i := range at {
			if err == nil && at[i].Header != nil {
				heads[i], err = readers[i].next()
			}
		}
		if err != nil {
			return err
		}
	}
}

// nameHash stands for a name in memory, whatever its length.
type nameHash [16]byte

func hashOf(name string) nameHash {
	sum := sha256.Sum256([]byte(name))
	return nameHash(sum[:len(nameHash{})])
}

type linkKey struct {
	layer int
	first nameHash
}

// linked is a file with several names.
type linked struct {
	// written is its first name in the output. Until it has one, it waits in the scratch file as a tar entry.
	written string
	waiting *io.SectionReader
}

type merger struct {
	content, deletions *writer
	// open are the output's folders above the current path, outermost first.
	open      []mergedFolder
	links     map[linkKey]*linked
	linkBytes int
	scratch   *os.File
}

type mergedFolder struct {
	name string
	// floor is the lowest layer whose entries show in it. It is above 0 if the folder hides all that lies further down.
	floor int
}

func (m *merger) noteLink(layer int, header *tar.Header) error {
	if header.Typeflag != tar.TypeLink {
		return nil
	}
	const recordBytes = 64
	m.links[linkKey{layer, hashOf(header.Linkname)}] = &linked{}
	if m.linkBytes += recordBytes + max(len(header.Name), len(header.Linkname)); m.linkBytes > maxLinkBytes {
		return errManyLinks
	}
	return nil
}

func (m *merger) visit(at []entry) error {
	top := len(at) - 1
	for at[top].Header == nil {
		top--
	}
	name, floor := at[top].Name, 0
	for len(m.open) > 0 && !isBelow(name, m.open[len(m.open)-1].name) {
		m.open = m.open[:len(m.open)-1]
	}
	if len(m.open) > 0 {
		floor = m.open[len(m.open)-1].floor
	}
	for i, hidden := range at {
		if hidden.Header != nil && (i != top || top < floor) {
			if err := m.setAside(i, hidden); err != nil {
				return err
			}
		}
	}
	shown := at[top]
	// The floor of what is no folder lies above all layers.
	folder, deletes := mergedFolder{name, len(at)}, shown.Typeflag == tar.TypeChar
	if top >= floor && shown.Typeflag == tar.TypeDir {
		folder.floor = floor
		for i := floor; i < top; i++ {
			if at[i].Header != nil && at[i].Typeflag != tar.TypeDir {
				folder.floor, deletes = i+1, true
			}
		}
	}
	m.open = append(m.open, folder)
	switch {
	case m.deletions == nil || floor > 0:
	case deletes:
		if err := m.deletions.add(whiteout(name), nil); err != nil {
			return err
		}
	default:
		m.deletions.pass(shown.Header)
	}
	if top < floor || shown.Typeflag == tar.TypeChar {
		return nil
	}
	return m.write(top, shown)
}

// linkedAt is nil unless the entry is the first name of a file that has others.
func (m *merger) linkedAt(layer int, first entry) *linked {
	if len(m.links) == 0 || (first.Typeflag != tar.TypeReg && first.Typeflag != tar.TypeSymlink) {
		return nil
	}
	return m.links[linkKey{layer, hashOf(first.Name)}]
}

func (m *merger) write(layer int, shown entry) error {
	file, header := m.linkedAt(layer, shown), *shown.Header
	if shown.Typeflag == tar.TypeLink {
		switch file = m.links[linkKey{layer, hashOf(shown.Linkname)}]; {
		case file == nil || (file.written == "" && file.waiting == nil):
			return badLink(shown.Name)
		case file.written != "":
			header.Linkname = file.written
			return m.content.add(&header, nil)
		}
		waiting := tar.NewReader(file.waiting)
		first, err := waiting.Next()
		if err != nil {
			return err
		}
		first.Name = shown.Name
		header, shown.content = *first, waiting
	}
	if file != nil {
		file.written = header.Name
	}
	return m.content.add(&header, shown.content)
}

// setAside keeps a hidden file for its other names.
func (m *merger) setAside(layer int, hidden entry) (err error) {
	file := m.linkedAt(layer, hidden)
	if file == nil {
		return nil
	}
	if m.scratch == nil {
		if m.scratch, err = os.CreateTemp(m.content.options.ScratchDir, "sandpit-merge-"); err != nil {
			return err
		}
		if err := os.Remove(m.scratch.Name()); err != nil {
			return err
		}
	}
	start, err := m.scratch.Seek(0, io.SeekCurrent)
	if err != nil {
		return err
	}
	file.waiting = io.NewSectionReader(m.scratch, start, m.content.options.MaxBytes)
	archive := tar.NewWriter(m.scratch)
	if err = archive.WriteHeader(hidden.Header); err == nil {
		_, err = io.CopyBuffer(archive, hidden.content, m.content.buffer)
	}
	return err
}

func (m *merger) closeScratch() {
	if m.scratch != nil {
		_ = m.scratch.Close()
	}
}

// Subtract writes the layer that turns one whole tree into another, as Diff would. Neither has whiteouts. It reads each twice.
func Subtract(to io.Writer, before, after Source, options Options) error {
	// All names of a hard-linked file must be in one layer, so a change is noted under the first.
	changed := map[nameHash]bool{}
	keyOf := func(now entry) nameHash {
		if now.Typeflag == tar.TypeLink {
			return hashOf(now.Linkname)
		}
		return hashOf(now.Name)
	}
	out, other := newWriter(to, options), make([]byte, 64<<10)
	err := sideBySide([]Source{before, after}, options, func(at []entry) error {
		if at[1].Header == nil {
			return nil
		}
		same, err := equal(at[0], at[1], out.buffer, other)
		if !same {
			changed[keyOf(at[1])] = true
		}
		return err
	})
	if err != nil {
		return err
	}
	// covered is the latest path that is no folder any more. Nothing below it needs a whiteout.
	covered := ""
	err = sideBySide([]Source{before, after}, options, func(at []entry) error {
		now := at[1]
		if now.Header == nil {
			if isBelow(at[0].Name, covered) {
				return nil
			}
			now.Header = whiteout(at[0].Name)
		}
		if now.Typeflag != tar.TypeDir {
			covered = now.Name
		}
		if now.Typeflag == tar.TypeChar || changed[keyOf(now)] {
			return out.add(now.Header, now.content)
		}
		out.pass(now.Header)
		return nil
	})
	if err != nil {
		return err
	}
	return out.archive.Close()
}

func equal(a, b entry, bufferA, bufferB []byte) (bool, error) {
	if a.Header == nil || a.Typeflag != b.Typeflag || a.Linkname != b.Linkname {
		return false, nil
	}
	if a.Typeflag == tar.TypeLink {
		return true, nil
	}
	if a.Size != b.Size || !a.ModTime.Equal(b.ModTime) || a.Mode != b.Mode || a.Uid != b.Uid || a.Gid != b.Gid || !maps.Equal(a.PAXRecords, b.PAXRecords) {
		return false, nil
	}
	for left := a.Size; left > 0; left -= int64(len(bufferA)) {
		count := min(left, int64(len(bufferA)))
		_, errA := io.ReadFull(a.content, bufferA[:count])
		_, errB := io.ReadFull(b.content, bufferB[:count])
		if err := errors.Join(errA, errB); err != nil || !bytes.Equal(bufferA[:count], bufferB[:count]) {
			return false, err
		}
	}
	return true, nil
}
