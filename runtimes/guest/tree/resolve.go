package tree

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// maxLinks is how many links Linux follows in one path.
const maxLinks = 40

// resolve follows every link in name, and gives a whole path that is dir or below it. Unlike
// filepath.EvalSymlinks, it takes a path whose end does not exist yet.
func resolve(dir, name string) (string, error) {
	at, links := dir, 0
	for rest := name; rest != ""; {
		var element string
		element, rest, _ = strings.Cut(rest, "/")
		next := filepath.Join(at, element)
		if next == at {
			continue
		}
		target, err := os.Readlink(next)
		switch {
		case errors.Is(err, unix.EINVAL), errors.Is(err, unix.ENOENT):
			at = next
			continue
		case err != nil && !within(dir, next):
			return "", leadsOut(next)
		case err != nil:
			return "", err
		case links == maxLinks:
			return "", unix.ELOOP
		case filepath.IsAbs(target):
			at = "/"
		}
		rest, links = target+"/"+rest, links+1
	}
	if !within(dir, at) {
		return "", leadsOut(at)
	}
	return at, nil
}

func within(dir, full string) bool { return dir == "/" || strings.HasPrefix(full+"/", dir+"/") }

func leadsOut(to string) error {
	return fmt.Errorf("a link in its path leads out of the workspace, to %.200q", to)
}
