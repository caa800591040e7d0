// Package project moves files between the caller's disk and a job: input in, artifacts out.
package project

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/bmatcuk/doublestar/v4"

	"github.com/sandpit-run/sandpit/jobs"
)

// These are the limits of jobs.Job.Validate.
const (
	maxInputBytes = 64 << 20
	maxFiles      = 10000
)

// Input gathers a job's files, and stops as soon as they pass what a job may hold.
type Input struct {
	Files []jobs.File
	// Skipped is called for each entry of a folder that is left out, unless Git would ignore it too.
	Skipped func(path, why string)
	// Git has folders added with their .git.
	Git bool

	index map[string]int
	bytes int64
	// withheld holds real paths.
	withheld map[string]bool
}

// Withhold keeps a file out of the folders that are added later, under any name that leads to it.
func (in *Input) Withhold(file string) {
	if in.withheld == nil {
		in.withheld = map[string]bool{}
	}
	in.withheld[realPath(file)] = true
}

// realPath is empty for a file that cannot be reached, and so cannot be added either.
func realPath(file string) string {
	absolute, _ := filepath.Abs(file)
	resolved, _ := filepath.EvalSymlinks(absolute)
	return resolved
}

// Read reads something else that counts as input, such as code or stdin.
func (in *Input) Read(name string, content io.Reader) ([]byte, error) {
	data, err := io.ReadAll(io.LimitReader(content, maxInputBytes-in.bytes+1))
	if in.bytes += int64(len(data)); in.bytes > maxInputBytes {
		return nil, fmt.Errorf("with %s the job's input passes its limit of %d MiB", name, maxInputBytes>>20)
	}
	return data, err
}

// Add takes in a file or a folder under the name target, which is "." for the workspace itself.
// A later file replaces an earlier one of the same name.
func (in *Input) Add(source, target string) error {
	file, err := os.Open(source)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	if info.IsDir() {
		return in.addFolder(source, target)
	}
	return in.addFile(file, source, target, info.Mode())
}

func (in *Input) addFile(content io.Reader, source, target string, mode fs.FileMode) error {
	if !utf8.ValidString(target) {
		return fmt.Errorf("the name %q is not UTF-8: rename the file, or list it in .gitignore", source)
	}
	data, err := in.Read(source, content)
	if err != nil {
		return err
	}
	file := jobs.File{Path: path.Clean(target), Executable: mode&0o100 != 0}
	if file.Content, file.Base64 = Encode(data); in.index == nil {
		in.index = map[string]int{}
	}
	if i, known := in.index[file.Path]; known {
		in.Files[i] = file
		return nil
	}
	if len(in.Files) == maxFiles {
		return fmt.Errorf("with %s the job passes its limit of %d files: list what it does not need in .gitignore", source, maxFiles)
	}
	in.index[file.Path], in.Files = len(in.Files), append(in.Files, file)
	return nil
}

// Encode gives data as text, or as bytes where it is not text or would swell more in a JSON string than in base64.
func Encode(data []byte) (text string, exact []byte) {
	escapes := 0
	for _, b := range data {
		if b == '\n' || b == '\r' || b == '\t' || b == '"' || b == '\\' {
			escapes++
		} else if b < ' ' {
			escapes += len(`u0000`)
		}
	}
	const small = 1024
	if !utf8.Valid(data) || escapes > max(small, len(data)/3) {
		return "", data
	}
	return string(data), nil
}

// addFolder follows no link that leads out of the folder.
func (in *Input) addFolder(source, target string) error {
	folder, err := filepath.Abs(source)
	if err != nil {
		return err
	}
	root, err := os.OpenRoot(folder)
	if err != nil {
		return err
	}
	defer root.Close()
	rules, _ := inherited(folder)
	return filepath.WalkDir(folder+string(filepath.Separator), func(full string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		name, err := filepath.Rel(folder, full)
		switch {
		case err != nil:
			return err
		case in.Git && slices.Contains(strings.Split(name, string(filepath.Separator)), ".git"):
			// No .gitignore holds in there.
			if entry.IsDir() {
				return in.keepGitFolder(full, path.Join(target, name))
			}
		case name != "." && (entry.Name() == ".git" || rules.ignore(full, entry.IsDir())):
			if entry.IsDir() {
				return fs.SkipDir
			}
			return nil
		case entry.IsDir():
			return rules.read(root, name)
		}
		return in.addEntry(root, name, filepath.Join(source, name), path.Join(target, name))
	})
}

// keepGitFolder puts a file into the two folders without which Git sees no repository, as a job cannot hold an empty one.
// Git takes a name that ends in .lock for neither a ref nor an object.
func (in *Input) keepGitFolder(folder, target string) error {
	if name := filepath.Base(folder); name != "refs" && name != "objects" {
		return nil
	}
	if _, err := os.Lstat(filepath.Join(folder, "..", "config")); err != nil {
		return nil
	}
	empty := true
	err := filepath.WalkDir(folder, func(_ string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			empty = false
			return fs.SkipAll
		}
		return err
	})
	if err != nil || !empty {
		return err
	}
	return in.addFile(strings.NewReader(""), folder, path.Join(target, "keep.lock"), 0)
}

// HasRepository reports whether a .git folder is among the files.
func (in *Input) HasRepository() bool {
	return slices.ContainsFunc(in.Files, func(file jobs.File) bool { return strings.HasSuffix("/"+file.Path, "/.git/HEAD") })
}

func (in *Input) addEntry(root *os.Root, name, source, target string) error {
	info, err := root.Stat(name)
	switch {
	case errors.Is(err, fs.ErrPermission):
		return err
	case err != nil:
		in.Skipped(source, "it is a link that leads out of the folder, or nowhere")
		return nil
	case !info.Mode().IsRegular():
		in.Skipped(source, "it is not a plain file")
		return nil
	case in.withheld != nil && in.withheld[realPath(source)]:
		return nil
	}
	file, err := root.Open(name)
	if err != nil {
		return err
	}
	defer file.Close()
	return in.addFile(file, source, target, info.Mode())
}

// rule is one line of a .gitignore.
type rule struct {
	// base is the absolute folder that glob is relative to, with a slash at its end.
	base, glob          string
	foldersOnly, except bool
}

// rules are in the order of Git's precedence, the strongest last.
type rules []rule

// add reads the text of a .gitignore that holds for the folder base.
func (r *rules) add(base string, text []byte) {
	for line := range strings.Lines(strings.TrimPrefix(string(text), "\ufeff")) {
		line = strings.TrimRight(line, "\r\n")
		for strings.HasSuffix(line, " ") && !strings.HasSuffix(line, `\ `) {
			line = line[:len(line)-1]
		}
		if line == "" || line[0] == '#' {
			continue
		}
		next := rule{base: strings.TrimSuffix(base, "/") + "/"}
		line, next.except = strings.CutPrefix(line, "!")
		line, next.foldersOnly = strings.CutSuffix(line, "/")
		if !strings.Contains(line, "/") {
			line = "**/" + line
		}
		// To Git, a/** is what a holds and not a itself, and braces are plain characters.
		if strings.HasSuffix(line, "/**") {
			line += "/*"
		}
		next.glob = strings.NewReplacer(`\\`, `\\`, `\{`, `\{`, `\}`, `\}`, "{", `\{`, "}", `\}`).Replace(strings.TrimPrefix(line, "/"))
		*r = append(*r, next)
	}
}

func (r rules) ignore(path string, isFolder bool) (ignored bool) {
	for _, rule := range r {
		if relative, below := strings.CutPrefix(path, rule.base); below && (isFolder || !rule.foldersOnly) {
			// As for Git, a malformed pattern matches nothing.
			if matches, _ := doublestar.Match(rule.glob, relative); matches {
				ignored = !rule.except
			}
		}
	}
	return ignored
}

// inherited gives the rules of the repository that a folder lies in, down to the folder's parent.
func inherited(folder string) (found rules, inRepository bool) {
	if _, err := os.Lstat(filepath.Join(folder, ".git")); err == nil {
		text, _ := os.ReadFile(filepath.Join(folder, ".git", "info", "exclude")) // it is optional
		found.add(folder, text)
		return found, true
	}
	parent := filepath.Dir(folder)
	if parent == folder {
		return nil, false
	}
	if found, inRepository = inherited(parent); inRepository {
		text, _ := os.ReadFile(filepath.Join(parent, ".gitignore")) // it is optional
		found.add(parent, text)
	}
	return found, inRepository
}

// read adds the .gitignore of a folder in root. One that cannot be read is an error, as it may keep secrets out.
func (r *rules) read(root *os.Root, folder string) error {
	name := filepath.Join(folder, ".gitignore")
	if info, err := root.Lstat(name); errors.Is(err, fs.ErrNotExist) || (err == nil && !info.Mode().IsRegular()) {
		return nil
	}
	text, err := root.ReadFile(name)
	r.add(filepath.Join(root.Name(), folder), text)
	return err
}

// WriteArtifacts saves artifacts below folder, and returns how many it saved. Their names come from
// the job: none can leave the folder, write through a link or enter .git, and none is executable.
// One that fails stops no other.
func WriteArtifacts(folder string, artifacts []jobs.Artifact, open func(path string) (io.ReadCloser, error)) (saved int, err error) {
	if err := os.MkdirAll(folder, 0o777); err != nil {
		return 0, err
	}
	root, err := os.OpenRoot(folder)
	if err != nil {
		return 0, err
	}
	defer root.Close()
	var first error
	for _, artifact := range artifacts {
		if err := writeArtifact(root, artifact, open); err == nil {
			saved++
		} else if first == nil {
			first = fmt.Errorf("%q: %w", artifact.Path, err)
		}
	}
	if first != nil {
		return saved, fmt.Errorf("%d of %d artifacts were not saved in %s; the first is %w", len(artifacts)-saved, len(artifacts), folder, first)
	}
	return saved, nil
}

func writeArtifact(root *os.Root, artifact jobs.Artifact, open func(path string) (io.ReadCloser, error)) error {
	if !filepath.IsLocal(artifact.Path) {
		return errors.New("its path leads out of the folder")
	}
	// Git runs what it finds there.
	if slices.Contains(strings.Split(strings.ToLower(artifact.Path), "/"), ".git") {
		return errors.New("its path has .git in it")
	}
	content, err := open(artifact.Path)
	if err != nil {
		return err
	}
	defer content.Close()
	if err := root.MkdirAll(filepath.Dir(artifact.Path), 0o777); err != nil {
		return err
	}
	return replace(root, artifact.Path, func(partial string) error {
		file, err := root.OpenFile(partial, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
		if err != nil {
			return err
		}
		// Reading on to the end has the object store check its digest.
		size, err := io.Copy(file, io.LimitReader(content, artifact.Size+1))
		if err == nil && size != artifact.Size {
			err = fmt.Errorf("it should have %d bytes, and has not", artifact.Size)
		}
		return errors.Join(err, file.Close())
	})
}
