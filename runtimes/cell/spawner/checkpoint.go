//go:build linux

package spawner

import (
	"archive/tar"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/cell"
	"github.com/sandpit-run/sandpit/runtimes/cell/disk"
	"github.com/sandpit-run/sandpit/runtimes/guest"
)

// A checkpoint is a folder of regular files: runsc's own, a layer for each tree that the cell writes, and the cell's makings.
// runsc saves no file of the host's. It opens them again by their paths, so a copy must find them all as they were.
const makingsName = "makings"

func changesName(tree runtimes.Tree) string { return "changes-" + string(tree) + ".tar" }

const (
	// longestSave bounds each of runsc's steps in making a checkpoint, and longestSend the worker's reading of it.
	longestSave = 10 * time.Minute
	longestSend = time.Hour
)

var errStale = errors.New("the checkpoint is of another guest, image, storage, runsc or processor")

// checkpoint is one in the store.
type checkpoint struct {
	dir string
	// bytes is the size of runsc's files.
	bytes int64
	mark  int
}

// release can be called on nil.
func (c *checkpoint) release() {
	if c != nil {
		closeAll(c.mark)
	}
}

// findOrigin notes a live cell's makings, and finds the checkpoint that it is to go on from.
func (s *spawner) findOrigin(c *sandbox, request cell.Request) error {
	if g, isGVisor := s.kernel.(*gVisor); isGVisor && c.live && s.store != nil {
		host, err := g.describeHost()
		if err != nil {
			return fmt.Errorf("identify runsc and the processor: %w", err)
		}
		c.makings = fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%q %q %q", request.Makings, g.command[1:], host)))
	}
	if request.Memory == "" {
		return nil
	} else if c.makings == "" {
		return errStale
	}
	name, err := layerName(cell.TreeMemory, request.Memory)
	if err != nil {
		return err
	}
	mark, err := s.store.use(name)
	if err != nil {
		return err
	}
	c.origin = &checkpoint{dir: path.Join(s.store.ready, name, filesName), mark: mark}
	return c.origin.check(c.makings)
}

// check also makes sure that no name in the folder leads elsewhere.
func (c *checkpoint) check(makings string) error {
	entries, err := os.ReadDir(c.dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		info, err := entry.Info()
		if err != nil {
			return err
		}
		if !info.Mode().IsRegular() || (entry.Name() == makingsName && info.Size() != int64(len(makings))) {
			return errStale
		}
		if path.Ext(entry.Name()) != ".tar" {
			c.bytes += info.Size()
		}
	}
	if noted, _ := os.ReadFile(path.Join(c.dir, makingsName)); string(noted) != makings {
		return errStale
	}
	return nil
}

// describeHost gives runsc's digest, and the features of the processor, which programs look up once and then rely on.
func (g *gVisor) describeHost() (string, error) {
	g.hashing.Lock()
	defer g.hashing.Unlock()
	program, err := os.Open(g.command[0])
	if err != nil {
		return "", err
	}
	defer func() { _ = program.Close() }()
	var stat unix.Stat_t
	if err := unix.Fstat(int(program.Fd()), &stat); err != nil {
		return "", err
	}
	// An operator may replace it while the spawner runs.
	file := fmt.Sprint(stat.Ino, stat.Size, stat.Ctim)
	if file == g.hashed {
		return g.digest, nil
	}
	hash := sha256.New()
	_, err = io.Copy(hash, program)
	processors, infoErr := os.ReadFile("/proc/cpuinfo")
	if err := errors.Join(err, infoErr); err != nil {
		return "", err
	}
	first, _, _ := strings.Cut(string(processors), "\n\n")
	for line := range strings.Lines(first) {
		if name, _, _ := strings.Cut(line, ":"); slices.Contains([]string{"vendor_id", "flags", "CPU implementer", "Features"}, strings.TrimSpace(name)) {
			hash.Write([]byte(line))
		}
	}
	g.hashed, g.digest = file, fmt.Sprintf("%x", hash.Sum(nil))
	return g.digest, nil
}

// restoreFiles unpacks a checkpoint's changes into the cell's own storage, in the calling thread's namespace. There they
// count against its limits, and stay a part of its changes.
func (s *spawner) restoreFiles(c *sandbox, ids idMap, tree runtimes.Tree, dir string) error {
	if c.origin == nil || !slices.Contains(writtenTrees(c.storage), tree) {
		return nil
	}
	changes, err := os.Open(path.Join(c.origin.dir, changesName(tree)))
	if err != nil {
		return fmt.Errorf("%w: %w", errStale, err)
	}
	defer func() { _ = changes.Close() }()
	process, err := s.startConfined(confinement{
		request: cell.Request{Operation: cell.Create, MaxBytes: mostChanges(c.size)}, namespace: -1, folders: map[string]string{unpackDir: dir},
		user: readerID, ids: withReader(ids), capabilities: unpackingRights, cgroup: c.cgroup,
	}, changes)
	if err == nil {
		_, err = process.wait(nil)
	}
	if err != nil {
		return fmt.Errorf("restore the %s: %w", tree, err)
	}
	return nil
}

// mostChanges bounds one tree's layer. That has headers too, and the holes of files, and all that is in a renamed folder of the image.
func mostChanges(size runtimes.Size) int64 {
	bytes, _ := guest.LayeredRoom(size)
	return 2*bytes + 1<<30
}

// checkpoint serves cell.Checkpoint. It goes through the host's disk, so that the cell need not wait for the worker.
func (s *spawner) checkpoint(request cell.Request, conn *net.UnixConn) {
	c := s.find(request.Cell)
	if c == nil || s.store == nil {
		answer(conn, cell.Reply{}, fmt.Errorf("there is no cell %q to save", request.Cell))
		return
	}
	dir, remove, err := s.store.scratch()
	if err == nil {
		defer remove()
		err = s.save(c, dir)
	}
	if answer(conn, cell.Reply{}, err); err == nil {
		// After a failure the body has no end, which tells the worker.
		_ = conn.SetDeadline(time.Now().Add(longestSend))
		_ = cell.WriteBody(conn, func(body io.Writer) error { return packFolder(body, dir) })
	}
}

// save keeps the whole cell still, its guest too, so that its memory and its files are of one moment.
func (s *spawner) save(c *sandbox, dir string) (err error) {
	c.saving.Lock()
	defer c.saving.Unlock()
	c.mutex.Lock()
	makings, size, runs := c.makings, c.size, !c.removed && c.first != nil
	c.mutex.Unlock()
	if makings == "" || !runs {
		return errors.New("only a live cell that runs on gVisor can be saved")
	}
	needed := c.cgroup.memoryUsed()
	others := s.store.promised.Add(needed) - needed
	defer s.store.promised.Add(-needed)
	if room := max(0, s.store.room()-others); room < needed {
		s.store.noteGrowth()
		return fmt.Errorf("%w: it has room for %d MB, and the memory takes %d MB", disk.ErrHostFull, room>>20, needed>>20)
	}
	g := s.kernel.(*gVisor)
	if err := g.control(c, "pause"); err != nil {
		return err
	}
	defer func() {
		if resumeErr := g.control(c, "resume"); resumeErr != nil {
			s.kill(c.first) // It would never answer again.
			err = errors.Join(err, resumeErr)
		}
	}()
	if err := g.control(c, "checkpoint", "--leave-running", "--compression=none", "--image-path="+dir); err != nil {
		return err
	}
	for _, tree := range writtenTrees(c.storage) {
		changes, err := os.Create(path.Join(dir, changesName(tree)))
		if err != nil {
			return err
		}
		request := cell.Request{Operation: cell.Checkpoint, Tree: tree, MaxBytes: min(mostChanges(size), s.store.room())}
		if err := errors.Join(s.diff(c, request, changes), changes.Close()); err != nil {
			return fmt.Errorf("save the %s: %w", tree, err)
		}
	}
	return os.WriteFile(path.Join(dir, makingsName), []byte(makings), 0o600)
}

// control has runsc act on a cell that runs. What it says of a failure comes from the cell, and so is hostile.
func (g *gVisor) control(c *sandbox, action ...string) error {
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer func() { _ = null.Close() }()
	argv := slices.Concat(g.command, ownFlags(c), action, []string{containerID})
	process, err := g.startHelper(confinement{namespace: -1}, null, argv, func(p *program) { p.forbidNewPrivileges() })
	if err == nil {
		overdue := time.AfterFunc(longestSave, func() { g.kill(process.process) })
		defer overdue.Stop()
		_, err = process.wait(c.first.exited)
	}
	if err != nil {
		return fmt.Errorf("runsc %s: %w", action[0], err)
	}
	return nil
}

// packFolder writes regular files in name order, as a layer has them.
func packFolder(to io.Writer, dir string) error {
	archive := tar.NewWriter(to)
	if err := archive.AddFS(os.DirFS(dir)); err != nil {
		return err
	}
	return archive.Close()
}
