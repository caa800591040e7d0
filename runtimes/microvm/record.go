package microvm

import (
	"context"
	"crypto/rand"
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/microvm/internal/filecache"
	"github.com/sandpit-run/sandpit/runtimes/microvm/internal/jail"
)

// deadlineFile holds when the machine must be gone, in Unix seconds.
const deadlineFile = "deadline"

// record is a machine's folder. It is made before anything else of the machine and removed last,
// so it is all that a janitor needs. Its owner holds a lock on it, which ends with the owner.
type record struct{ dir string }

func (r *Runtime) recordsDir() string { return filepath.Join(r.config.Dir, "machines") }

// idPrefix starts the id of each of the deployment's machines.
func (r *Runtime) idPrefix() string {
	return "sandpit-" + filecache.ShortHash(r.config.Deployment) + "-"
}

func (r *Runtime) record(id string) record { return record{dir: filepath.Join(r.recordsDir(), id)} }

func (r *Runtime) newRecord() record {
	return r.record(r.idPrefix() + strings.ToLower(rand.Text()[:16]))
}

func (r record) id() string { return filepath.Base(r.dir) }

func (r record) cgroup() jail.Cgroup { return jail.CgroupNamed(r.id()) }

// create gives the lock, which is held until it is closed.
func (r record) create() (*os.File, error) {
	if err := os.MkdirAll(r.dir, 0o700); err != nil {
		return nil, err
	}
	lock, err := os.Open(r.dir)
	if err != nil {
		return nil, err
	}
	if err := syscall.Flock(int(lock.Fd()), syscall.LOCK_EX); err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	return lock, nil
}

func (r record) setDeadline(deadline time.Time) error {
	path := filepath.Join(r.dir, deadlineFile)
	if err := os.WriteFile(path+".new", strconv.AppendInt(nil, deadline.Unix()+1, 10), 0o600); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}

func (r record) resource() (runtimes.Resource, error) {
	dir, err := os.Open(r.dir)
	if err != nil {
		return runtimes.Resource{}, err
	}
	defer func() { _ = dir.Close() }()
	info, err := dir.Stat()
	if err != nil {
		return runtimes.Resource{}, err
	}
	resource := runtimes.Resource{
		Kind: runtimes.KindSandbox, ID: r.id(), Name: r.id(), Created: info.ModTime(),
		InUse: syscall.Flock(int(dir.Fd()), syscall.LOCK_SH|syscall.LOCK_NB) != nil,
		// This deadline applies while the deadline file is missing.
		Deadline: info.ModTime().Add(runtimes.MaxIdle),
	}
	if text, err := os.ReadFile(filepath.Join(r.dir, deadlineFile)); err == nil {
		if seconds, err := strconv.ParseInt(string(text), 10, 64); err == nil {
			resource.Deadline = time.Unix(seconds, 0)
		}
	}
	return resource, nil
}

// remove kills the machine if it still runs.
func (r record) remove(ctx context.Context) error {
	if err := r.cgroup().Remove(ctx); err != nil {
		return err
	}
	return os.RemoveAll(r.dir)
}
