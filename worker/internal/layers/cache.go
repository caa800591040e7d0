package layers

import (
	"container/list"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"io/fs"
	"os"
	"sync"

	"github.com/sandpit-run/sandpit/worker/internal/spool"
)

// mostCopies bounds the cache's file descriptors.
const mostCopies = 2048

// file is a compressed layer on the worker's disk. It lasts for as long as it has users.
type file struct {
	data *os.File
	size int64

	mutex sync.Mutex
	users int
}

// newFile has the caller as its one user.
func newFile(dir string) (*file, error) {
	data, err := spool.Unnamed(dir)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", spool.ErrWrite, err)
	}
	return &file{data: data, users: 1}, nil
}

func (f *file) Write(data []byte) (int, error) {
	count, err := f.data.WriteAt(data, f.size)
	if f.size += int64(count); err != nil {
		err = fmt.Errorf("%w: %w", spool.ErrWrite, err)
	}
	return count, err
}

func (f *file) sum() (string, error) {
	hash := sha256.New()
	_, err := io.Copy(hash, io.NewSectionReader(f.data, 0, f.size))
	return hex.EncodeToString(hash.Sum(nil)), err
}

// use reports false if the last user has gone.
func (f *file) use() bool {
	f.mutex.Lock()
	defer f.mutex.Unlock()
	if f.users > 0 {
		f.users++
	}
	return f.users > 0
}

func (f *file) release() {
	f.mutex.Lock()
	defer f.mutex.Unlock()
	if f.users--; f.users == 0 {
		_ = f.data.Close()
	}
}

// open gives the tar stream, which is a user until it is closed.
func (f *file) open() (io.ReadCloser, error) {
	if !f.use() {
		return nil, fs.ErrClosed
	}
	return decompress(io.NewSectionReader(f.data, 0, f.size), f.release), nil
}

// cache keeps the files that were used last. The zero value is empty.
type cache struct {
	mutex  sync.Mutex
	byKey  map[string]*list.Element
	recent list.List
	bytes  int64
	// fetching holds a channel for each key that is being fetched, which is closed at the end.
	fetching sync.Map
}

type cached struct {
	key  string
	file *file
}

// get gives a file that the caller releases. Of the callers that miss the same key, one fetches at a time.
func (c *cache) get(ctx context.Context, key string, budget int64, fetch func() (*file, error)) (*file, error) {
	for ours := make(chan struct{}); ; {
		theirs, taken := c.fetching.LoadOrStore(key, ours)
		if !taken {
			defer func() { c.fetching.Delete(key); close(ours) }()
			break
		}
		select {
		case <-theirs.(chan struct{}):
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
	if found := c.find(key); found != nil {
		return found, nil
	}
	fetched, err := fetch()
	if err == nil {
		c.add(key, fetched, budget)
	}
	return fetched, err
}

func (c *cache) find(key string) *file {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	element := c.byKey[key]
	if element == nil {
		return nil
	}
	c.recent.MoveToFront(element)
	found := element.Value.(cached).file
	found.use()
	return found
}

// add keeps no file that would push all others out.
func (c *cache) add(key string, added *file, budget int64) {
	defer c.trim(budget)
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.byKey == nil {
		c.byKey = map[string]*list.Element{}
	}
	if c.byKey[key] == nil && added.size <= budget && added.use() {
		c.byKey[key] = c.recent.PushFront(cached{key, added})
		c.bytes += added.size
	}
}

func (c *cache) trim(budget int64) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	for c.bytes > budget || c.recent.Len() > mostCopies {
		oldest := c.recent.Remove(c.recent.Back()).(cached)
		delete(c.byKey, oldest.key)
		c.bytes -= oldest.file.size
		oldest.file.release()
	}
}
