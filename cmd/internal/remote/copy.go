package remote

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/sandpit-run/sandpit/cmd/internal/project"
	"github.com/sandpit-run/sandpit/cmd/internal/terminal"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sandboxio"
	"github.com/sandpit-run/sandpit/runtimes/guest/tree"
)

// Stream, as a local path, stands for stdin or stdout.
const Stream = "-"

// destination says where a source goes, as cp does: into a target that is a folder, and otherwise to the target itself.
// A source with no name of its own, such as src/., gives its content.
func destination(source, target string, sourceIsFolder, targetIsFolder bool) string {
	name := path.Base(source)
	into := targetIsFolder || (!sourceIsFolder && strings.HasSuffix(target, "/"))
	if !into || name == "." || name == ".." || name == "/" || source == "~" || source == "~/" {
		return target
	}
	return strings.TrimSuffix(target, "/") + "/" + name
}

// Upload copies a local file or folder into the sandbox, with a user's rights.
func (s Sandbox) Upload(ctx context.Context, user, source, target string) error {
	files := s.waking().Files(user)
	if source == Stream {
		_, err := files.Write(ctx, target, 0, s.Console.Stdin)
		return err
	}
	file, err := os.Open(source)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	there, err := files.Resolve(ctx, target)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	target = destination(source, target, info.IsDir(), there.Type == jobs.TypeFolder)
	if info.IsDir() {
		return uploadFolder(ctx, files, source, target)
	}
	_, err = files.Write(ctx, target, info.Mode(), file)
	return err
}

func uploadFolder(ctx context.Context, files sandboxio.Files, source, target string) error {
	folder, err := filepath.Abs(source)
	if err == nil {
		folder, err = filepath.EvalSymlinks(folder)
	}
	if err != nil {
		return err
	}
	if folder == "/" {
		return errors.New("the root folder cannot be copied whole")
	}
	archive, packed := io.Pipe()
	defer archive.Close()
	go func() { packed.CloseWithError(tree.Pack(packed, folder, math.MaxInt64)) }()
	err = files.Unpack(ctx, target, archive)
	if errors.Is(err, tree.ErrUnreadable) {
		return fmt.Errorf("a file or folder in %s may not be read", source)
	}
	return err
}

// Download copies a file or folder out of the sandbox, with a user's rights. No local name comes from the sandbox but those below a folder.
func (s Sandbox) Download(ctx context.Context, user, source, target string, extractor *project.Extractor) error {
	files := s.waking().Files(user)
	info, err := files.Resolve(ctx, source)
	if err != nil {
		return err
	}
	isFolder, open := info.Type == jobs.TypeFolder, files.Read
	if isFolder && target == Stream {
		return fmt.Errorf("%s is a folder, and only a file can go to stdout", source)
	}
	if isFolder {
		open = files.Pack
	}
	content, err := open(ctx, info.Path)
	if err != nil {
		return err
	}
	defer content.Close()
	if target == Stream {
		return extractor.Copy(terminal.Output(terminal.Guard(s.Console.Stdout)), content)
	}
	here, err := os.Stat(target)
	target = destination(source, target, isFolder, err == nil && here.IsDir())
	if isFolder {
		return extractor.Extract(target, content)
	}
	return extractor.SaveFile(target, fs.FileMode(info.Mode), content)
}
