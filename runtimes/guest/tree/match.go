package tree

import (
	"archive/tar"
	"errors"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"
)

// Matches reports whether any of the globs matches a file's relative path, or a folder above it.
func Matches(globs []string, name string) bool {
	return matchesFile(globs, name) || slices.ContainsFunc(globs, func(glob string) bool {
		return doublestar.MatchUnvalidated(path.Join(glob, "**/*"), name)
	})
}

// matchesFile leaves out the globs that end in a slash, which are for folders alone.
func matchesFile(globs []string, name string) bool {
	return slices.ContainsFunc(globs, func(glob string) bool {
		return !strings.HasSuffix(glob, "/") && doublestar.MatchUnvalidated(path.Clean(glob), name)
	})
}

// PackMatches writes, in path order, the regular files below dir that match, and counts those
// that do not fit or may not be read. A link stands for its target if that is a regular file below dir.
func PackMatches(to io.Writer, dir string, globs []string, maxFiles int, maxBytes int64) (omitted int, err error) {
	type source struct {
		full string
		size int64
	}
	chosen := map[string]source{}
	for _, name := range findMatches(dir, globs) {
		full, err := resolve(dir, name)
		if err != nil {
			continue
		}
		info, err := os.Lstat(full)
		if err != nil || !info.Mode().IsRegular() {
			continue
		}
		if maxFiles <= 0 || info.Size() > maxBytes {
			omitted++
			continue
		}
		maxFiles, maxBytes, chosen[name] = maxFiles-1, maxBytes-info.Size(), source{full, info.Size()}
	}
	archive := tar.NewWriter(to)
	for _, name := range slices.Sorted(maps.Keys(chosen)) {
		if chosen[name].size == 0 { // It needs no right to read.
			if err := packFile(archive, &tar.Header{Name: name}, nil); err != nil {
				return omitted, err
			}
			continue
		}
		file, err := openFile(chosen[name].full, packFlags)
		switch { // Programs may run, and as other users.
		case hasChanged(err):
			continue
		case errors.Is(err, fs.ErrPermission):
			omitted++
			continue
		case err != nil:
			return omitted, err
		}
		info, err := file.Stat()
		if err == nil && info.Mode().IsRegular() {
			err = packFile(archive, &tar.Header{Name: name, Size: min(chosen[name].size, info.Size())}, file)
		}
		if err := errors.Join(err, file.Close()); err != nil {
			return omitted, err
		}
	}
	return omitted, archive.Close()
}

// findMatches lists the files that match by their own names first, so that a large folder cannot crowd them out.
func findMatches(dir string, globs []string) []string {
	var own, others []string
	for _, name := range candidates(dir, globs) {
		if matchesFile(globs, name) {
			own = append(own, name)
		} else {
			others = append(others, name)
		}
	}
	// Whoever asks for * and gets files does not also want all that is installed in the folders beside them.
	forFolders := slices.DeleteFunc(slices.Clone(globs), func(glob string) bool {
		return strings.Contains(path.Base(glob), "*") && slices.ContainsFunc(own, func(name string) bool { return matchesFile([]string{glob}, name) })
	})
	return append(own, slices.DeleteFunc(others, func(name string) bool { return !Matches(forFolders, name) })...)
}

// candidates lists, in path order, all that the globs match and that is no folder. It enters a linked
// folder only where a glob spells out the link's name, as links can form loops.
func candidates(dir string, globs []string) (names []string) {
	starts := map[string]bool{}
	for _, glob := range globs {
		starts[plainStart(glob)] = true
	}
	for start := range starts {
		top, err := resolve(dir, start)
		if err != nil {
			continue
		}
		// What cannot be walked, such as a path too long to name, matches nothing.
		_ = filepath.WalkDir(top, func(full string, entry fs.DirEntry, err error) error {
			if name := path.Join(start, full[len(top):]); err == nil && !entry.IsDir() && Matches(globs, name) {
				names = append(names, name)
			}
			return nil
		})
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// plainStart is the leading elements of a glob that have no special character.
func plainStart(glob string) string {
	if special := strings.IndexAny(glob, `*?[{\`); special >= 0 {
		return path.Dir(glob[:special])
	}
	return path.Clean(glob)
}
