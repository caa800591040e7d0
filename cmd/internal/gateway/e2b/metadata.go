package e2b

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"

	"github.com/sandpit-run/sandpit/jobs"
)

// A file's metadata are extended attributes. Where its file system has none, as under older releases of gVisor,
// they are in a note, in a tree of the sandbox that mirrors its folders.
const (
	metadataPrefix = "user.e2b."
	notesFolder    = "/var/lib/e2b/metadata"
	maxNoteBytes   = 64 << 10

	// A layer keeps a little more than this of a file's attributes, so a pause loses none.
	maxMetadataBytes, maxReplyMetadataBytes = 4000, 16 << 20
)

// note holds only for the file as it was, since programs can replace that with another and leave the note.
type note struct {
	Size     int64             `json:"size"`
	Modified int64             `json:"modified"`
	Metadata map[string]string `json:"metadata"`
}

// notePath has a hash for the file's name, so that a folder which takes the file's place can be mirrored beside it.
func notePath(file string) string {
	return path.Join(notesFolder, path.Dir(file), fmt.Sprintf("%x", sha256.Sum256([]byte(path.Base(file)))))
}

func (v *visit) findNotes() bool {
	_, err := v.root().Stat(v.Context(), notesFolder)
	return !errors.Is(err, fs.ErrNotExist)
}

// sizeOf counts something for each entry too, as that takes room however short it is.
func sizeOf(metadata map[string]string) (size int) {
	for key, value := range metadata {
		size += len(key) + len(value) + 26
	}
	return size
}

// metadataOf leaves out what a program has made larger than the limit.
func (v *visit) metadataOf(file jobs.FileInfo) (map[string]string, error) {
	metadata, err := v.readMetadata(file)
	if err != nil || sizeOf(metadata) > maxMetadataBytes {
		return nil, err
	}
	if v.metadataBytes.Add(int64(sizeOf(metadata))) > maxReplyMetadataBytes {
		return nil, invalid("the files have more than %d MiB of metadata together; ask for fewer", maxReplyMetadataBytes>>20)
	}
	return metadata, nil
}

func (v *visit) readMetadata(file jobs.FileInfo) (map[string]string, error) {
	metadata, err := v.root().Attributes(v.Context(), file.Path, metadataPrefix)
	if err = unlessRefusal(err); len(metadata) > 0 || err != nil || file.Type != jobs.TypeFile || !v.hasNotes() {
		return metadata, err
	}
	text, err := v.root().Read(v.Context(), notePath(file.Path))
	if err != nil {
		return nil, unlessRefusal(err)
	}
	defer text.Close()
	var found note
	if json.NewDecoder(io.LimitReader(text, maxNoteBytes)).Decode(&found) == nil && found.Size == file.Size && found.Modified == file.ModifiedAt.Unix() {
		metadata = found.Metadata
	}
	return metadata, nil
}

// setMetadata replaces all that a file has.
func (v *visit) setMetadata(name string, metadata map[string]string) error {
	file, err := v.root().Resolve(v.Context(), name)
	if err != nil {
		return err
	}
	err = v.root().SetAttributes(v.Context(), file.Path, metadataPrefix, metadata)
	switch {
	case len(metadata) == 0:
		return cmp.Or(unlessRefusal(err), v.removeNotes(file.Path))
	case !errors.Is(err, fs.ErrInvalid):
		return err
	}
	text, _ := json.Marshal(note{file.Size, file.ModifiedAt.Unix(), metadata}) // It holds only strings and numbers.
	_, err = v.root().Write(v.Context(), notePath(file.Path), 0, bytes.NewReader(text))
	return err
}

// removeNotes does so for a file, or for all below a folder.
func (v *visit) removeNotes(name string) error {
	if !v.hasNotes() {
		return nil
	}
	return unlessRefusal(cmp.Or(unlessRefusal(v.root().Remove(v.Context(), notePath(name))), v.root().Remove(v.Context(), path.Join(notesFolder, name))))
}

func (v *visit) moveNotes(source string, moved jobs.FileInfo) error {
	if !v.hasNotes() {
		return nil
	}
	from, to := path.Join(notesFolder, source), path.Join(notesFolder, moved.Path)
	if moved.Type != jobs.TypeFolder {
		from, to = notePath(source), notePath(moved.Path)
	}
	err := v.removeNotes(moved.Path)
	if err == nil {
		_, err = v.root().MakeFolder(v.Context(), path.Dir(to))
	}
	if err == nil {
		_, err = v.root().Move(v.Context(), from, to)
	}
	return unlessRefusal(err)
}
