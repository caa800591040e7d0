package templates

import (
	"archive/tar"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"time"

	"github.com/klauspost/compress/zstd"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

// Language is that of a job which builds a template.
const Language = "dockerfile"

// transferTimeout bounds the storing or fetching of a context.
const transferTimeout = time.Hour

// ContextObject names the context of the build with this id, in its queue's bucket.
func ContextObject(id string) string { return broker.ObjectJob.Name(id, "context") }

// Uploader stores objects in a queue's bucket.
type Uploader interface {
	PutObject(ctx context.Context, queue, name string, content io.Reader) error
}

// Upload stores the archive that write makes as the context of a build, and notes its hash in the job, which must have its id and queue.
func Upload(ctx context.Context, objects Uploader, job *jobs.Job, write func(archive io.Writer) error) error {
	ctx, cancel := context.WithTimeout(ctx, transferTimeout)
	defer cancel()
	hash := sha256.New()
	reader, writer := io.Pipe()
	stored := make(chan error, 1)
	go func() {
		err := objects.PutObject(ctx, job.Queue, ContextObject(job.ID), reader)
		reader.CloseWithError(err)
		stored <- err
	}()
	err := write(io.MultiWriter(writer, hash))
	writer.CloseWithError(err)
	job.BuildTemplate.ContextSHA256 = hex.EncodeToString(hash.Sum(nil))
	return cmp.Or(err, <-stored)
}

// Pack writes a folder as a compressed archive, less what its .dockerignore names. It follows no link.
func Pack(folder string, archive io.Writer) error {
	files := os.DirFS(folder)
	var text string
	if file, err := files.Open(ignoreFile); err == nil {
		defer file.Close()
		if text, err = ReadText(ignoreFile, file); err != nil {
			return err
		}
	} else if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	ignored, err := parseIgnored(text)
	if err != nil {
		return err
	}
	compressor, err := zstd.NewWriter(archive, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(1), zstd.WithWindowSize(1<<20))
	if err != nil {
		return err
	}
	out := tar.NewWriter(compressor)
	var size tally
	err = walkFolder(folder, func(name, onDisk string, found fs.DirEntry) error {
		if skip, err := ignored.MatchesOrParentMatches(name); err != nil || skip {
			if err == nil && found.IsDir() && !ignored.mayKeepBelow(name) {
				return fs.SkipDir
			}
			return err
		}
		return packEntry(out, &size, name, onDisk, found)
	})
	return cmp.Or(err, out.Close(), compressor.Close())
}

// walkFolder visits all below a folder, which may itself be a link.
func walkFolder(folder string, visit func(name, onDisk string, found fs.DirEntry) error) error {
	root, err := filepath.EvalSymlinks(folder)
	if err != nil {
		return err
	}
	return filepath.WalkDir(root, func(onDisk string, found fs.DirEntry, err error) error {
		if err != nil || onDisk == root {
			return err
		}
		name, err := filepath.Rel(root, onDisk)
		if err != nil {
			return err
		}
		return visit(filepath.ToSlash(name), onDisk, found)
	})
}

// packEntry leaves out sockets, pipes and devices.
func packEntry(out *tar.Writer, size *tally, name, onDisk string, found fs.DirEntry) error {
	info, err := found.Info()
	if err != nil {
		return err
	}
	header := &tar.Header{Name: name, Mode: int64(info.Mode().Perm()), ModTime: info.ModTime().Truncate(time.Second)}
	switch info.Mode().Type() {
	case 0:
		header.Typeflag, header.Size = tar.TypeReg, info.Size()
	case fs.ModeDir:
		header.Typeflag = tar.TypeDir
	case fs.ModeSymlink:
		header.Typeflag = tar.TypeSymlink
		header.Linkname, err = os.Readlink(onDisk)
	default:
		return nil
	}
	if err = cmp.Or(err, size.add(header)); err == nil {
		err = out.WriteHeader(header)
	}
	if err != nil || header.Size == 0 {
		return err
	}
	file, err := os.Open(onDisk)
	if err != nil {
		return err
	}
	defer file.Close()
	if _, err = io.CopyN(out, file, header.Size); errors.Is(err, io.EOF) {
		return fmt.Errorf("%s was cut short while it was read", onDisk)
	}
	return err
}

// FindDockerfile reads an archive to its end, checks it against the limits of a context, and gives the text of the named file.
// A *jobs.InvalidError blames the archive; any other error is the reader's own.
func FindDockerfile(archive io.Reader, name string) (text string, err error) {
	found := false
	err = readArchive(archive, func(header *tar.Header, content io.Reader) (err error) {
		if header.Name == path.Clean(name) && header.Typeflag == tar.TypeReg {
			found = true
			text, err = ReadText("Dockerfile", content)
		}
		return err
	})
	if err == nil && !found {
		err = badContext("has no file %.200q", name)
	}
	return text, err
}
