package microvm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/microvm/internal/disk"
	"github.com/sandpit-run/sandpit/runtimes/microvm/internal/filecache"
	"github.com/sandpit-run/sandpit/runtimes/microvm/internal/jail"
	"github.com/sandpit-run/sandpit/runtimes/microvm/internal/kernel"
	"github.com/sandpit-run/sandpit/runtimes/microvm/internal/monitor"
	"github.com/sandpit-run/sandpit/runtimes/microvm/vminit"
)

const (
	// Each monitor runs as a user of its own, from a range that Linux distributions leave unassigned.
	firstUID, uidCount = 0x7000_0000, 1 << 24

	// What a monitor may take on the host beyond its machine's memory and processors.
	monitorMemoryMB = 96
	monitorCPUs     = 0.25
	monitorThreads  = 128

	cleanUpTimeout = 30 * time.Second
)

// hardware is what a machine is made of.
type hardware struct {
	vcpus, memoryMB int
	disks           []disk.Disk
}

// machine is a virtual machine and all that it holds on the host.
type machine struct {
	record
	// expires is its maximum age. If it is live, that holds only while it has no deadline.
	expires time.Time
	live    bool
	process *jail.Process
	stream  net.Conn

	// deadline is the latest that was posted.
	deadline atomic.Pointer[time.Time]
	// mutex is held to change the record.
	mutex sync.Mutex
	lock  *os.File // It is nil once the machine is destroyed.
}

// boot starts a machine, and has greet talk to its init. The timeout runs from the monitor's start,
// so it leaves out the making of disks.
func (r *Runtime) boot(ctx context.Context, driver driver, hardware hardware, timeout time.Duration, greet func(context.Context, *machine) error) (_ *machine, err error) {
	m := &machine{record: r.newRecord()}
	if m.lock, err = m.create(); err != nil {
		return nil, fmt.Errorf("make the machine's folder: %w", err)
	}
	defer func() {
		if err != nil {
			ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanUpTimeout)
			defer cancel()
			err = errors.Join(err, m.destroy(ctx))
		}
	}()
	launch := monitor.Machine{
		ID: m.id(), Dir: m.dir, VCPUs: hardware.vcpus, MemoryMB: hardware.memoryMB,
		UID: firstUID + rand.IntN(uidCount), Cgroup: m.cgroup(),
	}
	if launch.Disks, err = r.linkFiles(ctx, driver, hardware.disks, launch.FilesDir()); err != nil {
		return nil, err
	}
	m.expires = time.Now().Add(runtimes.MaxIdle + r.config.LongestJob)
	if err := errors.Join(m.setDeadline(m.expires), launch.Cgroup.Create(driver.hostLimits(hardware))); err != nil {
		return nil, err
	}

	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("the machine did not answer within %s", timeout))
	defer cancel()
	if m.process, m.stream, err = driver.monitor.Launch(ctx, launch); err != nil {
		return nil, err
	}
	keep := context.AfterFunc(ctx, m.process.Kill)
	if err = vminit.AwaitBoot(m.stream); err == nil {
		err = greet(ctx, m)
	}
	switch {
	case !keep():
		return nil, m.process.Abort(context.Cause(ctx))
	case errors.Is(err, io.EOF):
		return nil, m.process.Abort(jail.ErrEnded)
	case err != nil:
		return nil, m.process.Abort(err)
	}
	return m, nil
}

func (r *Runtime) bootFiles(ctx context.Context, driver driver) (image, initramfs filecache.Item, err error) {
	source := kernel.Source{Path: r.config.Kernel, Modules: r.config.KernelModules}
	return source.Files(ctx, r.cache, r.config.GuestPath, driver.monitor.Drivers())
}

// linkFiles fills a machine's folder from the cache, and gives the disks' names in it.
func (r *Runtime) linkFiles(ctx context.Context, driver driver, disks []disk.Disk, dir string) (names []string, err error) {
	image, initramfs, err := r.bootFiles(ctx, driver)
	if err != nil {
		return nil, err
	}
	files := map[string]filecache.Item{monitor.KernelFile: image, monitor.InitramfsFile: initramfs}
	for _, disk := range disks {
		if _, twice := files[disk.Label]; !twice { // One folder may be shared at two places.
			files[disk.Label], names = disk.Item, append(names, disk.Label)
		}
	}
	if err := os.Mkdir(dir, 0o700); err != nil {
		return nil, err
	}
	for name, item := range files {
		if err := r.cache.Link(ctx, item, filepath.Join(dir, name)); err != nil {
			return nil, err
		}
	}
	return names, nil
}

func (d driver) hostLimits(hardware hardware) jail.Limits {
	// The host's page tables for the machine are charged to the monitor too.
	memoryMB := hardware.memoryMB + hardware.memoryMB/128 + monitorMemoryMB
	if d.Emulated {
		memoryMB += 2 * monitor.TranslationCacheMB
	}
	return jail.Limits{MemoryMB: memoryMB, CPUs: float64(hardware.vcpus) + monitorCPUs, Threads: hardware.vcpus + monitorThreads}
}

// postDeadline writes the deadline to the record in the background, as a busy disk would make the job wait.
func (m *machine) postDeadline(deadline time.Time) {
	if deadline.IsZero() || (deadline.After(m.expires) && !m.live) {
		deadline = m.expires
	}
	m.deadline.Store(&deadline)
	go func() {
		m.mutex.Lock()
		defer m.mutex.Unlock()
		// An earlier job's deadline must not stand, or a janitor would kill a later job.
		if m.lock != nil && m.setDeadline(*m.deadline.Load()) != nil {
			_ = os.Remove(filepath.Join(m.dir, deadlineFile))
		}
	}()
}

// destroy is idempotent.
func (m *machine) destroy(ctx context.Context) error {
	if m.process != nil {
		m.process.Kill()
		_ = m.stream.Close() // It fails only if it is closed.
		select {
		case <-m.process.Done():
		case <-ctx.Done():
		}
	}
	m.mutex.Lock()
	defer m.mutex.Unlock()
	if m.lock != nil { // Without the lock, a janitor takes whatever is left.
		defer func() { _, m.lock = m.lock.Close(), nil }()
	}
	if err := m.remove(ctx); err != nil {
		return fmt.Errorf("remove the machine %s: %w", m.id(), err)
	}
	return nil
}
