package images

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/sandpit-run/sandpit/runtimes/poll"
)

// downloadLifetime covers building every image; after that the downloads only take up room.
const downloadLifetime = 24 * time.Hour

// cache is the folder that one user's builds share.
type cache struct{ dir string }

func openCache(dir string) (cache, error) {
	if dir != "" {
		return cache{dir}, os.MkdirAll(dir, 0o700)
	}
	if root, err := os.UserCacheDir(); err == nil {
		dir = filepath.Join(root, "sandpit", "images")
		if os.MkdirAll(dir, 0o700) == nil {
			return cache{dir}, nil
		}
	}
	// A service may have no home. The name can be guessed, and apt trusts what it finds there.
	dir = filepath.Join(os.TempDir(), fmt.Sprintf("sandpit-images-%d", os.Geteuid()))
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return cache{}, err
	}
	var stat syscall.Stat_t
	if err := syscall.Lstat(dir, &stat); err != nil || int(stat.Uid) != os.Geteuid() || stat.Mode != syscall.S_IFDIR|0o700 {
		return cache{}, fmt.Errorf("%s is not a private folder of this user: remove it, or set XDG_CACHE_HOME", dir)
	}
	return cache{dir}, nil
}

// lock waits for the right to build the named image, and calls onWait once if it has to.
func (c cache) lock(ctx context.Context, name string, onWait func()) (unlock func(), err error) {
	file, err := os.OpenFile(filepath.Join(c.dir, name+".lock"), os.O_CREATE|os.O_RDONLY, 0o600)
	if err != nil {
		return nil, err
	}
	held, err := poll.TryLock(file, syscall.LOCK_EX)
	if err == nil && !held {
		onWait()
		err = poll.Lock(ctx, file, syscall.LOCK_EX)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("lock %s: %w", file.Name(), err), file.Close())
	}
	return func() { _ = file.Close() }, nil
}

// linkDownloads gives the holder of an image's lock a folder of its own, with links to the downloads so far.
// No build then reads a file that another is writing.
func (c cache) linkDownloads(name string) (dir string, err error) {
	dir = filepath.Join(c.dir, name+".downloads")
	if err := errors.Join(os.RemoveAll(dir), os.Mkdir(dir, 0o755)); err != nil {
		return "", err
	}
	for _, file := range packagesIn(c.dir) {
		if info, err := os.Stat(file); err == nil && time.Since(info.ModTime()) > downloadLifetime {
			_ = os.Remove(file)
			continue
		}
		_ = os.Link(file, filepath.Join(dir, filepath.Base(file))) // At worst it is downloaded again.
	}
	return dir, nil
}

// keepDownloads keeps what a build downloaded, for the next one.
func (c cache) keepDownloads(dir string) {
	for _, file := range packagesIn(dir) {
		if os.Link(file, filepath.Join(c.dir, filepath.Base(file))) == nil {
			_ = os.Chtimes(file, time.Now(), time.Now())
		}
	}
	_ = os.RemoveAll(dir)
}

func packagesIn(dir string) []string {
	entries, _ := os.ReadDir(dir)
	var found []string
	for _, entry := range entries {
		if filepath.Ext(entry.Name()) == ".deb" {
			found = append(found, filepath.Join(dir, entry.Name()))
		}
	}
	return found
}
