package filecache

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"
)

// maxUnused is how long a family's newest version is kept after its last use.
const maxUnused = 7 * 24 * time.Hour

// Entry is a file in the cache.
type Entry struct {
	Name     string
	LastUsed time.Time
	// Needed is true of a file that is linked or being built, and of a family's newest version while it is used.
	Needed bool
}

// Entries lists the cache.
func (c Cache) Entries() ([]Entry, error) {
	listed, err := os.ReadDir(c.Dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var files []fs.FileInfo
	newest := map[string]time.Time{}
	for _, found := range listed {
		file, err := found.Info()
		if err != nil || !strings.Contains(file.Name(), versionMark) {
			continue // It is gone, or not ours.
		}
		files = append(files, file)
		if !isPart(file) && file.ModTime().After(newest[familyOf(file)]) {
			newest[familyOf(file)] = file.ModTime()
		}
	}
	entries := make([]Entry, len(files))
	for i, file := range files {
		stat := file.Sys().(*syscall.Stat_t)
		lastUsed := time.Unix(stat.Atim.Unix())
		current := file.ModTime().Equal(newest[familyOf(file)]) && time.Since(lastUsed) < maxUnused
		if isPart(file) {
			current = isLocked(filepath.Join(c.Dir, file.Name()))
		}
		entries[i] = Entry{Name: file.Name(), LastUsed: lastUsed, Needed: current || stat.Nlink > 1}
	}
	return entries, nil
}

// Remove succeeds if the entry is already gone. It refuses one that is being built.
func (c Cache) Remove(name string) error {
	if !strings.Contains(name, versionMark) || name != filepath.Base(name) {
		return fmt.Errorf("%q is no name of a cached file", name)
	}
	file, err := os.Open(filepath.Join(c.Dir, name))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	if strings.HasSuffix(name, partSuffix) && !tryLock(file) {
		return fmt.Errorf("%s is being built", name)
	}
	if !stillNamed(file) {
		return nil
	}
	return os.RemoveAll(file.Name())
}

func isPart(file fs.FileInfo) bool { return strings.HasSuffix(file.Name(), partSuffix) }

func familyOf(file fs.FileInfo) string {
	family, _, _ := strings.Cut(file.Name(), versionMark)
	return family
}

func isLocked(path string) bool {
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer func() { _ = file.Close() }()
	// Closing alone is not enough: a child that is just being started has the file open too.
	defer func() { _ = syscall.Flock(int(file.Fd()), syscall.LOCK_UN) }()
	return !tryLock(file)
}
