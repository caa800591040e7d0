//go:build linux

package agent

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/tree"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// storage is the workspace and /tmp. When it is limited, each is a tmpfs of its own. When it is layered,
// what is written to them and to the root all goes to the file system of /tmp.
type storage struct {
	workspace, tmp folder
	home           string
	// scratch holds all that is in neither the workspace nor the root: /tmp, or only the home folder if /tmp is the root's.
	scratch string
	writer  tree.Writer
	limited bool
	layered bool
	onDisk  bool
	// metered is set if the files take memory that the meter reads. gVisor's does not see the host's.
	metered     bool
	disk, carry int64
	// mounted is the most that the kernel may let each of the two hold. On gVisor that stays as it was at the start.
	mounted     int64
	filler      filler
	fillerBytes atomic.Int64
	// fills is set if there is a filler.
	fills bool
	// keepsHome is set if the home folder may come with a layer, and lasts.
	keepsHome bool
	// measured are the mounts whose use is added up.
	measured []string
}

type folder struct {
	path string
	mode fs.FileMode
}

type diskUsage struct {
	// files is all that the two hold, and workspace the part in the workspace. Both include the filler.
	// With layers, both are all that the one file system holds.
	files, workspace, filler int64
	// inMemory is the part of files that the meter reads as memory.
	inMemory int64
	left     int64
	// entries counts those of the workspace, where the kernel does.
	entries int
	// full means that the kernel refuses writes to one. exceeded means that together they hold too much.
	full, exceeded bool
}

func openStorage(setup wire.Setup, owner tree.Owner, hasRoot bool) (*storage, error) {
	s := &storage{
		workspace: folder{setup.Root + runtimes.WorkspaceDir, 0o755},
		tmp:       folder{setup.Root + "/tmp", fs.ModeSticky | 0o777},
		home:      setup.Root + runtimes.HomeDir,
		limited:   setup.Kernel != wire.Unconfined,
		layered:   setup.Layered,
		onDisk:    setup.OnDisk,
		metered:   !setup.Layered || (!setup.OnDisk && setup.Kernel == wire.Linux),
		disk:      int64(setup.Size.DiskMB) << 20,
		carry:     int64(setup.Size.CarryMB) << 20,
	}
	s.mounted = s.disk + s.carry
	if s.scratch = s.tmp.path; setup.RootTmp {
		s.scratch = s.home
	}
	// gVisor cannot save a sandbox that holds a deleted file of the host's open.
	s.fills, s.keepsHome = s.limited && (!setup.Live || !s.layered || setup.Kernel != wire.GVisor), setup.Live && setup.RootTmp
	fillerDir := s.workspace.path
	if s.measured = []string{s.tmp.path, s.workspace.path}; s.layered {
		fillerDir, s.measured = s.tmp.path, s.measured[:1]
	}
	root, err := os.OpenRoot(s.workspace.path)
	if err != nil {
		return nil, err
	}
	s.writer = tree.Writer{Root: root, Owner: tree.KeepOwner}
	if s.limited {
		s.writer.Owner = owner
	}
	if s.fills {
		if s.filler, err = newFiller(fillerDir, hasRoot && setup.Kernel == wire.GVisor); err != nil {
			return nil, err
		}
		// The smallest carry, which most jobs have, is taken now rather than while one waits.
		if err := s.setFiller(min(s.carry, 1<<20)); err != nil {
			return nil, err
		}
	}
	return s, s.makeReady()
}

// makeReady makes the two folders ready for a job.
func (s *storage) makeReady() error {
	owner, homeErr := s.writer.Owner, os.Mkdir(s.home, 0o755)
	if s.keepsHome && errors.Is(homeErr, fs.ErrExist) {
		homeErr = nil
	}
	return errors.Join(
		// runc gives a tmpfs the mode of the image's folder beneath it.
		os.Chmod(s.workspace.path, s.workspace.mode), os.Chmod(s.tmp.path, s.tmp.mode),
		owner.Give(s.workspace.path), homeErr, owner.Give(s.home))
}

// setFiller is cheap for a small change.
func (s *storage) setFiller(bytes int64) error {
	if !s.fills || bytes == s.fillerBytes.Load() {
		return nil
	}
	if err := s.filler.resize(s.fillerBytes.Load(), bytes); err != nil {
		return fmt.Errorf("set aside the workspace's spare room: %w", err)
	}
	s.fillerBytes.Store(bytes)
	return nil
}

// fillUnusedCarry leaves programs exactly the disk limit.
func (s *storage) fillUnusedCarry() error {
	usage, err := s.usage()
	if err != nil {
		return err
	}
	return s.setFiller(max(0, s.carry-(usage.workspace-usage.filler)))
}

func (s *storage) usage() (diskUsage, error) {
	if !s.limited {
		return diskUsage{left: math.MaxInt64}, nil
	}
	usage := diskUsage{filler: s.fillerBytes.Load()}
	// A disk can refuse a write while it still has some blocks, and its own records can take it past its quota.
	var lastBytes, pastBytes int64
	if s.onDisk {
		lastBytes, pastBytes = 2<<20, s.mounted/64+16<<20
	}
	for _, place := range s.measured {
		var stat unix.Statfs_t
		if err := unix.Statfs(place, &stat); err != nil {
			return usage, fmt.Errorf("measure %s: %w", place, err)
		}
		// A disk's quota is what it holds and will still take, which is less than its blocks.
		if size := int64(stat.Blocks-stat.Bfree+stat.Bavail) * stat.Bsize; size == 0 || size > s.mounted+pastBytes {
			return usage, fmt.Errorf("the host does not enforce the size of %s", place)
		}
		usage.workspace = int64(stat.Blocks-stat.Bfree) * stat.Bsize
		usage.files, usage.entries = usage.files+usage.workspace, int(stat.Files-stat.Ffree)
		usage.full = usage.full || int64(stat.Bavail)*stat.Bsize <= lastBytes || (stat.Files > 0 && stat.Ffree == 0)
	}
	if s.metered {
		usage.inMemory = usage.files
	}
	usage.left = s.disk + s.carry - usage.files
	// The slack lets a program that fills one cope with ENOSPC, though it has a small file in the other.
	usage.exceeded = usage.left < -s.disk/64
	return usage, nil
}

// workspaceUse is what the workspace takes, or with layers what all the private ones do.
func (s *storage) workspaceUse(usage diskUsage) (bytes int64, entries int) {
	bytes, entries = usage.workspace-usage.filler, usage.entries
	if s.layered {
		// What a crowded /tmp has beyond these counts as the layers', which only gives the next step more room.
		const mostLookedAt = 2000
		tmpBytes, tmpEntries := tree.Measure(s.scratch, mostLookedAt)
		return max(0, bytes-tmpBytes), max(0, entries-tmpEntries)
	} else if s.limited {
		return bytes, entries
	}
	var total int64
	_ = filepath.WalkDir(s.workspace.path, func(_ string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			if info, err := entry.Info(); err == nil {
				total += runtimes.Footprint(info.Size())
			}
		}
		return nil
	})
	return total, 0
}
