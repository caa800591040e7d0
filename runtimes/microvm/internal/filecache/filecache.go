// Package filecache keeps the costly, immutable files that virtual machines boot from. All processes
// on a host share one folder. A machine holds hard links to its files, so the link count tells
// what is in use, and removing an entry never harms a running machine.
package filecache

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"syscall"
	"time"

	"github.com/sandpit-run/sandpit/runtimes/poll"
)

const (
	// partSuffix marks a file that is being built. Its builder holds a lock on it.
	partSuffix = ".part"
	// versionMark stands between the family and the version in a file's name.
	versionMark = "@"
)

// Cache is a folder of files.
type Cache struct{ Dir string }

// Item is a file and the way to make it.
type Item struct {
	// Family is what the file is of. A new Version supersedes the family's older ones.
	Family, Version string
	Build           func(ctx context.Context, file *os.File) error
}

var unsafeInName = regexp.MustCompile(`[^A-Za-z0-9_.-]+`)

func (i Item) fileName() string {
	readable := unsafeInName.ReplaceAllString(i.Family, "_")
	return readable[:min(len(readable), 80)] + "-" + ShortHash(i.Family) + versionMark + ShortHash(i.Version)
}

// ShortHash names a text in 16 characters.
func ShortHash(text string) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:8])
}

// Link gives the item another name, on the same file system.
func (c Cache) Link(ctx context.Context, item Item, name string) error {
	for {
		path, err := c.Path(ctx, item)
		if err != nil {
			return err
		}
		err = os.Link(path, name)
		if _, missing := os.Stat(path); err == nil || !errors.Is(missing, fs.ErrNotExist) {
			return err
		}
		// A janitor has just removed it.
	}
}

// Path builds the item if no process has, and records that it was used.
func (c Cache) Path(ctx context.Context, item Item) (string, error) {
	path := filepath.Join(c.Dir, item.fileName())
	for {
		err := os.Chtimes(path, time.Now(), time.Time{})
		if !errors.Is(err, fs.ErrNotExist) {
			return path, err
		}
		if err := c.build(ctx, item, path); err != nil {
			return "", err
		}
	}
}

// build also succeeds when it has only waited for another builder, who may have failed.
func (c Cache) build(ctx context.Context, item Item, path string) error {
	if err := os.MkdirAll(c.Dir, 0o700); err != nil {
		return err
	}
	part, err := os.OpenFile(path+partSuffix, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer func() { _ = part.Close() }()
	if err := poll.Lock(ctx, part, syscall.LOCK_EX); err != nil {
		return fmt.Errorf("wait for the %s: %w", item.Family, err)
	}
	if !stillNamed(part) {
		return nil
	}
	if _, err := os.Stat(path); err == nil {
		return os.Remove(part.Name())
	}
	if err := fill(ctx, item, part); err != nil {
		return errors.Join(fmt.Errorf("make the %s: %w", item.Family, err), os.Remove(part.Name()))
	}
	return os.Rename(part.Name(), path)
}

func fill(ctx context.Context, item Item, part *os.File) error {
	if err := part.Truncate(0); err != nil { // A builder that died may have left a beginning.
		return err
	}
	if err := item.Build(ctx, part); err != nil {
		return err
	}
	// Each machine's own user reads it through a link. The folder keeps everyone else out.
	return errors.Join(part.Chmod(0o444), part.Sync())
}

func tryLock(file *os.File) bool {
	return syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB) == nil
}

func stillNamed(file *os.File) bool {
	opened, err := file.Stat()
	if err != nil {
		return false
	}
	named, err := os.Stat(file.Name())
	return err == nil && os.SameFile(opened, named)
}
