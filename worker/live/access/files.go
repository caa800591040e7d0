package access

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"net/http"
	"path"
	"strconv"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sandboxio"
	"github.com/sandpit-run/sandpit/runtimes"
)

// fileCall is a call about one path, with its user's rights.
type fileCall struct {
	*call
	files runtimes.LiveFiles
	path  string
}

func (s *server) withFiles(serve func(fileCall) error) func(*call) error {
	return func(c *call) error {
		if c.query("path") == "" {
			return refuse(sandboxio.KindInvalid, `path is required; "." is the workspace`)
		}
		if err := (jobs.Job{Language: "bash", Code: ":", User: c.query("user")}).Validate(); err != nil {
			return refuse(sandboxio.KindUnknownUser, "%s", err.Error())
		}
		return serve(fileCall{c, s.Sandbox.FilesAs(c.query("user")), c.query("path")})
	}
}

// choice reports whether a parameter has its one possible value.
func (c fileCall) choice(name, value string) (bool, error) {
	if given := c.query(name); given != "" && given != value {
		return false, refuse(sandboxio.KindInvalid, "%s can only be %q, not %.32q", name, value, given)
	}
	return c.query(name) == value, nil
}

func (s *server) readFile(c fileCall) error {
	archive, archiveErr := c.choice("archive", "tar")
	onlyFile, typeErr := c.choice("type", jobs.TypeFile)
	if err := cmp.Or(archiveErr, typeErr); err != nil {
		return err
	}
	if archive {
		c.contentType("application/x-tar")
		return c.files.Pack(c.ctx, c.path, c)
	}
	if !onlyFile {
		if info, err := resolve(c.ctx, c.files, c.path); err == nil && info.Mode.IsDir() {
			return s.listFolder(c)
		}
	}
	c.contentType("application/octet-stream")
	return c.files.ReadFile(c.ctx, c.path, c, s.MaxFileBytes)
}

func (s *server) writeFile(c fileCall) error {
	archive, err := c.choice("archive", "tar")
	if err != nil {
		return err
	}
	mode, err := strconv.ParseUint(cmp.Or(c.query("mode"), "0"), 8, 9)
	if err != nil {
		return refuse(sandboxio.KindInvalid, "mode must be octal and at most 777, not %.32q", c.query("mode"))
	}
	body := c.body(s.MaxFileBytes)
	if archive {
		err = c.files.Unpack(c.ctx, c.path, body)
	} else {
		err = c.files.WriteFile(c.ctx, c.path, fs.FileMode(mode), body)
	}
	return c.describe(c.path, body.blame(err))
}

func removeFile(c fileCall) error { return c.done(c.files.Remove(c.ctx, c.path)) }

func makeFolder(c fileCall) error { return c.describe(c.path, c.files.MakeFolder(c.ctx, c.path)) }

func moveFile(c fileCall) error {
	to := c.query("to")
	if to == "" {
		return refuse(sandboxio.KindInvalid, "to is required")
	}
	return c.describe(to, c.files.Move(c.ctx, c.path, to))
}

// describe answers a change that has worked with the file that it left.
func (c fileCall) describe(name string, err error) error {
	if err != nil {
		return err
	}
	info, err := c.files.Stat(c.ctx, name)
	if _, refused := errors.AsType[*runtimes.RefusedError](err); refused {
		// A program has taken it away already, which does not undo the change.
		info, err = runtimes.FileInfo{Name: path.Base(name), Path: name, Mode: fs.ModeIrregular}, nil
	}
	if err != nil {
		return err
	}
	return c.json(http.StatusOK, fileInfo(info))
}

func statFile(c fileCall) error {
	follow, err := c.flag("follow")
	var info runtimes.FileInfo
	if err == nil && follow {
		info, err = resolve(c.ctx, c.files, c.path)
	} else if err == nil {
		info, err = c.files.Stat(c.ctx, c.path)
	}
	if err != nil {
		return err
	}
	return c.json(http.StatusOK, fileInfo(info))
}

// resolve describes what a path finally leads to.
func resolve(ctx context.Context, files runtimes.Files, name string) (runtimes.FileInfo, error) {
	const maxLinks = 40
	for next, links := name, 0; links <= maxLinks; links++ {
		info, err := files.Stat(ctx, next)
		if err != nil || info.Mode&fs.ModeSymlink == 0 {
			return info, err
		}
		// It is not cleaned, as .. after a link to a folder is for the kernel to follow.
		if next = info.Target; !path.IsAbs(next) {
			folder, _ := path.Split(info.Path)
			next = folder + next
		}
	}
	return runtimes.FileInfo{}, refuse(sandboxio.KindInvalid, "%.200q leads through more than %d links", name, maxLinks)
}

func (s *server) listFolder(c fileCall) error {
	depth, err := strconv.Atoi(cmp.Or(c.query("depth"), "1"))
	if err != nil || depth < 1 {
		return refuse(sandboxio.KindInvalid, "depth must be a number from 1 up, not %.32q", c.query("depth"))
	}
	return s.inTurn(c.call, func() error {
		folder, err := resolve(c.ctx, c.files, c.path)
		if err != nil {
			return err
		}
		entries, err := c.files.List(c.ctx, c.path)
		if err != nil {
			return err
		}
		list := listing{fileCall: c, encoded: []byte(`{"entries":[`)}
		if err := list.add(folder.Path, entries, depth); err != nil {
			return err
		}
		return c.encoded(http.StatusOK, append(list.encoded, "]}"...))
	})
}

// listing encodes as it goes, so that its limits bound its memory.
type listing struct {
	fileCall
	encoded        []byte
	found, written int
}

func (l *listing) add(folder string, entries []runtimes.FileInfo, depth int) error {
	l.found += len(entries)
	for _, entry := range entries {
		if l.found > sandboxio.MaxEntries || len(l.encoded) > sandboxio.MaxReplyBytes {
			return refuse(sandboxio.KindTooLarge, "a listing has at most %d entries and %d MiB", sandboxio.MaxEntries, sandboxio.MaxReplyBytes>>20)
		}
		entry.Path = path.Join(folder, entry.Name)
		var inner []runtimes.FileInfo
		var err error
		if entry.Mode&fs.ModeSymlink != 0 {
			var link runtimes.FileInfo
			link, err = l.files.Stat(l.ctx, entry.Path)
			entry.Target = link.Target
		} else if entry.Mode.IsDir() && depth > 1 {
			inner, err = l.files.List(l.ctx, entry.Path)
		}
		// What has just been removed, or is closed to this user, is listed without its content.
		if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, fs.ErrPermission) {
			return err
		}
		data, err := json.Marshal(fileInfo(entry))
		if err != nil {
			return err
		}
		if l.written++; l.written > 1 {
			l.encoded = append(l.encoded, ',')
		}
		l.encoded = append(l.encoded, data...)
		if err := l.add(entry.Path, inner, depth-1); err != nil {
			return err
		}
	}
	return nil
}

func fileInfo(info runtimes.FileInfo) jobs.FileInfo {
	described := jobs.FileInfo{
		Name: info.Name, Path: info.Path, Type: jobs.TypeOther, Size: info.Size, Mode: uint32(info.Mode.Perm()),
		Owner: info.Owner, Group: info.Group, ModifiedAt: printable(info.Modified), Target: info.Target,
	}
	switch info.Mode.Type() {
	case 0:
		described.Type = jobs.TypeFile
	case fs.ModeDir:
		described.Type = jobs.TypeFolder
	case fs.ModeSymlink:
		described.Type = jobs.TypeLink
	}
	for flag, bit := range map[fs.FileMode]uint32{fs.ModeSetuid: 0o4000, fs.ModeSetgid: 0o2000, fs.ModeSticky: 0o1000} {
		if info.Mode&flag != 0 {
			described.Mode |= bit
		}
	}
	return described
}

// printable gives the zero time for a year that JSON cannot hold, which any program can give a file.
func printable(t time.Time) time.Time {
	if t = t.UTC(); t.Year() < 1 || t.Year() > 9999 {
		return time.Time{}
	}
	return t
}

func readAttributes(c fileCall) error {
	values, err := c.files.Attributes(c.ctx, c.path, c.query("prefix"))
	if err != nil {
		return err
	}
	if values == nil {
		values = map[string]string{}
	}
	return c.json(http.StatusOK, values)
}

func (s *server) writeAttributes(c fileCall) error {
	var values map[string]string
	return s.withJSON(c.call, &values, func() error {
		return c.done(c.files.SetAttributes(c.ctx, c.path, c.query("prefix"), values))
	})
}
