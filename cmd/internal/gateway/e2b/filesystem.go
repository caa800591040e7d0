package e2b

import (
	"cmp"
	"errors"
	"io/fs"
	"net/http"
	"path"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sandboxio"
)

const defaultUser, defaultHome = "user", "/home/user"

type entry struct {
	Name          string            `json:"name"`
	Type          string            `json:"type,omitempty"`
	Path          string            `json:"path"`
	Size          int64             `json:"size,string"`
	Mode          uint32            `json:"mode"`
	Permissions   string            `json:"permissions"`
	Owner         string            `json:"owner"`
	Group         string            `json:"group"`
	ModifiedTime  time.Time         `json:"modifiedTime"`
	SymlinkTarget string            `json:"symlinkTarget,omitempty"`
	Metadata      map[string]string `json:"metadata,omitempty"`
}

type pathRequest struct {
	Path  string `json:"path"`
	Depth int    `json:"depth"`
}

// root is how files are reached. E2B lets a caller at any file, and uses the user only for the home and for owning what is made.
func (v *visit) root() sandboxio.Files { return v.inside.Files("root") }

// absolute takes a relative path from the user's home. It also finds out an unknown user.
func (v *visit) absolute(name string) (string, error) {
	home := defaultHome
	if v.user != defaultUser || v.sandbox.Labels[labelUser] != defaultUser {
		info, err := v.inside.Files(v.user).Stat(v.Context(), "~")
		if err != nil && (!path.IsAbs(name) || !errors.Is(err, fs.ErrNotExist)) {
			return "", err
		}
		home = info.Path
	}
	switch {
	case path.IsAbs(name):
		return path.Clean(name), nil
	case name == "~" || strings.HasPrefix(name, "~/"):
		return path.Join(home, name[1:]), nil
	case name == "":
		return cmp.Or(v.sandbox.Labels[labelWorkdir], home), nil
	}
	return path.Join(home, name), nil
}

// describe gives a link the type and mode of what it leads to.
func (v *visit) describe(info jobs.FileInfo) (e entry, err error) {
	e = entry{Name: info.Name, Path: info.Path, Size: info.Size, Owner: info.Owner, Group: info.Group, ModifiedTime: info.ModifiedAt.UTC()}
	e.Permissions = (fs.FileMode(info.Mode).Perm() | map[string]fs.FileMode{jobs.TypeFolder: fs.ModeDir, jobs.TypeLink: fs.ModeSymlink}[info.Type]).String()
	if info.Type == jobs.TypeLink {
		target, err := v.root().Resolve(v.Context(), info.Path)
		if e.SymlinkTarget = cmp.Or(target.Path, info.Target, info.Path); err != nil {
			return e, unlessRefusal(err)
		}
		info = target
	}
	switch e.Mode = info.Mode & 0o777; info.Type {
	case jobs.TypeFolder:
		// Some file systems give a folder no size, which programs take for a fault.
		e.Type, e.Size = "FILE_TYPE_DIRECTORY", cmp.Or(e.Size, 4096)
	case jobs.TypeFile:
		e.Type = "FILE_TYPE_FILE"
	default:
		return e, nil
	}
	e.Metadata, err = v.metadataOf(info)
	return e, err
}

// unlessRefusal drops an error that only concerns one file, which may have just gone or be on a file system without attributes.
func unlessRefusal(err error) error {
	if refusal, ok := errors.AsType[*sandboxio.Error](err); ok && refusal.Kind != sandboxio.KindUnavailable && refusal.Kind != sandboxio.KindTooMany {
		return nil
	}
	return err
}

func (v *visit) entryReply(info jobs.FileInfo, err error) (any, error) {
	if err != nil {
		return nil, err
	}
	described, err := v.describe(info)
	return map[string]entry{"entry": described}, err
}

func stat(v *visit, request pathRequest) (any, error) {
	name, err := v.absolute(request.Path)
	if err != nil {
		return nil, err
	}
	return v.entryReply(v.root().Stat(v.Context(), name))
}

func listFolder(v *visit, request pathRequest) (any, error) {
	name, err := v.absolute(request.Path)
	if err != nil {
		return nil, err
	}
	listed, err := v.root().List(v.Context(), name, request.Depth)
	if err != nil {
		return nil, err
	}
	entries := make([]entry, len(listed))
	group, failed := errgroup.WithContext(v.Context())
	group.SetLimit(8)
	for i := 0; i < len(listed) && failed.Err() == nil; i++ {
		group.Go(func() (err error) {
			entries[i], err = v.describe(listed[i])
			return err
		})
	}
	return map[string][]entry{"entries": entries}, cmp.Or(group.Wait(), v.Context().Err())
}

// maker is who makes or replaces a file, or makes a folder.
type maker struct {
	sandboxio.Files
	// exists is what is there now, if anything is.
	exists *jobs.FileInfo
	// strangers are the paths that root will have made, and must hand to the user.
	strangers []string
}

// makerOf is the user wherever that one surely has the right, as root then needs a further process to hand things over.
func (v *visit) makerOf(name string) (m maker, err error) {
	m = maker{Files: v.inside.Files(v.user), strangers: []string{name}}
	mayWrite := func(info jobs.FileInfo) bool {
		return v.user == "root" || info.Owner == v.user && info.Mode&0o200 != 0 || info.Type == jobs.TypeFolder && info.Mode&0o003 == 0o003
	}
	if info, err := v.root().Resolve(v.Context(), name); err == nil {
		m.exists = &info
	} else if !errors.Is(err, fs.ErrNotExist) {
		return m, err
	}
	for folder := path.Dir(name); ; folder = path.Dir(folder) {
		info, err := v.root().Resolve(v.Context(), folder)
		switch {
		case errors.Is(err, fs.ErrNotExist) && folder != "/":
			m.strangers = append(m.strangers, folder)
			continue
		case err == nil && mayWrite(info) && (m.exists == nil || mayWrite(*m.exists)):
			m.strangers = nil
		default:
			m.Files = v.root()
		}
		return m, err
	}
}

func (v *visit) handOver(m maker) error {
	if len(m.strangers) == 0 {
		return nil
	}
	argv := append([]string{"/bin/sh", "-c", `chown -- "$0:$(id -g "$0")" "$@"`, v.user}, m.strangers...)
	complaint, err := runToEnd(v.Context(), v.inside, jobs.Process{Command: jobs.Command{Argv: argv}, User: "root", Cwd: "/", TimeoutS: v.api.patience().Seconds()})
	if complaint != "" {
		return refuse(http.StatusInternalServerError, "cannot give the file to %s: %q", v.user, complaint)
	}
	return err
}

// ensureFolder reports whether it had to make the folder.
func (v *visit) ensureFolder(name string) (made bool, err error) {
	m, err := v.makerOf(name)
	switch {
	case err != nil:
		return false, err
	case m.exists != nil && m.exists.Type != jobs.TypeFolder:
		return false, invalid("%.200q exists, and is not a folder", name)
	case m.exists != nil:
		return false, nil
	}
	if _, err := m.MakeFolder(v.Context(), name); err != nil {
		return false, err
	}
	return true, v.handOver(m)
}

func makeFolder(v *visit, request pathRequest) (any, error) {
	name, err := v.absolute(request.Path)
	if err != nil {
		return nil, err
	}
	if made, err := v.ensureFolder(name); !made || err != nil {
		return nil, cmp.Or[error](err, refuse(http.StatusConflict, "the folder %.200q exists already", name))
	}
	return v.entryReply(v.root().Stat(v.Context(), name))
}

type moveRequest struct {
	Source      string `json:"source"`
	Destination string `json:"destination"`
}

func move(v *visit, request moveRequest) (any, error) {
	if request.Source == "" || request.Destination == "" {
		return nil, invalid("source and destination are required")
	}
	from, fromErr := v.absolute(request.Source)
	to, err := v.absolute(request.Destination)
	if err = cmp.Or(fromErr, err); err == nil {
		_, err = v.ensureFolder(path.Dir(to))
	}
	if err != nil {
		return nil, err
	}
	moved, err := v.root().Move(v.Context(), from, to)
	if err == nil && from != to {
		err = v.moveNotes(from, moved)
	}
	return v.entryReply(moved, err)
}

func remove(v *visit, request pathRequest) (any, error) {
	if request.Path == "" {
		return nil, invalid("path is required")
	}
	name, err := v.absolute(request.Path)
	if err != nil {
		return nil, err
	}
	if err := v.root().Remove(v.Context(), name); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	return none{}, v.removeNotes(name)
}
