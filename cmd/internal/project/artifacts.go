package project

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sandpit-run/sandpit/jobs"
)

// WriteArtifacts saves artifacts below folder, and returns how many it saved. Their names come from
// the job: none can leave the folder, write through a link or enter .git, and none is executable.
// One that fails stops no other.
func WriteArtifacts(folder string, artifacts []jobs.Artifact, open func(path string) (io.ReadCloser, error)) (saved int, err error) {
	if err := os.MkdirAll(folder, 0o777); err != nil {
		return 0, err
	}
	root, err := os.OpenRoot(folder)
	if err != nil {
		return 0, err
	}
	defer root.Close()
	var first error
	for _, artifact := range artifacts {
		if err := writeArtifact(root, artifact, open); err == nil {
			saved++
		} else if first == nil {
			first = fmt.Errorf("%q: %w", artifact.Path, err)
		}
	}
	if first != nil {
		return saved, fmt.Errorf("%d of %d artifacts were not saved in %s; the first is %w", len(artifacts)-saved, len(artifacts), folder, first)
	}
	return saved, nil
}

func writeArtifact(root *os.Root, artifact jobs.Artifact, open func(path string) (io.ReadCloser, error)) error {
	if !filepath.IsLocal(artifact.Path) {
		return errors.New("its path leads out of the folder")
	}
	// Git runs what it finds there.
	if slices.Contains(strings.Split(strings.ToLower(artifact.Path), "/"), ".git") {
		return errors.New("its path has .git in it")
	}
	content, err := open(artifact.Path)
	if err != nil {
		return err
	}
	defer content.Close()
	parent := filepath.Dir(artifact.Path)
	if err := root.MkdirAll(parent, 0o777); err != nil {
		return err
	}
	// The rename replaces a link instead of following it, and leaves no half-written file under the real name.
	partial := filepath.Join(parent, ".sandpit-"+rand.Text())
	file, err := root.OpenFile(partial, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return err
	}
	// Reading on to the end has the object store check its digest.
	size, err := io.Copy(file, io.LimitReader(content, artifact.Size+1))
	if err == nil && size != artifact.Size {
		err = fmt.Errorf("it should have %d bytes, and has not", artifact.Size)
	}
	if err = errors.Join(err, file.Close()); err == nil {
		err = root.Rename(partial, artifact.Path)
	}
	if err != nil {
		_ = root.Remove(partial) // the first fault is the one to tell
	}
	return err
}
