package disk

import (
	"archive/tar"
	"context"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest"
)

// systemMountPoints become folders, whatever the image has there. Files in them stay, hidden by the
// mounts, because others may be hard links to them.
var systemMountPoints = []string{"/proc", "/sys", "/dev", "/tmp", runtimes.WorkspaceDir, runtimes.CachesDir}

// edits give the files that every sandbox needs, from the image's own.
var edits = map[string]func(original string) string{
	"/etc/passwd":   guest.Passwd,
	"/etc/group":    guest.Group,
	"/etc/hosts":    func(string) string { return guest.Hosts },
	"/etc/hostname": func(string) string { return guest.Hostname + "\n" },
}

// Root is an image as a root disk. Nothing can be added to that later, so it also gets the
// program's user, and a folder for each mount point.
func Root(ref, digest string, export func(context.Context, io.Writer) error, mountPoints []string) Disk {
	samples := map[string]string{}
	for name, edit := range edits {
		samples[name] = edit("")
	}
	return newDisk("root disk of "+ref, fmt.Sprintf("%s %q %q", digest, samples, mountPoints), func(ctx context.Context, tree *tree) error {
		root := rootTree{tree: tree, links: map[string]string{}, originals: map[string]string{}}
		err := throughPipe(func(to io.Writer) error { return export(ctx, to) }, func(from io.Reader) error { return eachEntry(from, root.addFromImage) })
		if err != nil {
			return err
		}
		return root.complete(mountPoints)
	})
}

type rootTree struct {
	*tree
	// links holds each symbolic link's target, and originals the content of each file that is to be edited.
	links, originals map[string]string
}

func (r rootTree) addFromImage(header *tar.Header, content io.Reader) error {
	const maxEditedBytes = 1 << 20
	name := path.Join("/", header.Name)
	switch {
	case edits[name] != nil:
		if header.Size > maxEditedBytes {
			return fmt.Errorf("its %s is larger than 1 MiB", name)
		}
		original, err := io.ReadAll(content)
		r.originals[name] = string(original)
		return err
	case slices.Contains(systemMountPoints, name):
		return nil
	case header.Typeflag == tar.TypeSymlink:
		r.links[name] = header.Linkname
	}
	return r.add(header, content)
}

func (r rootTree) complete(mountPoints []string) error {
	for _, dir := range slices.Concat([]string{"/"}, systemMountPoints, mountPoints) {
		if err := r.add(&tar.Header{Typeflag: tar.TypeDir, Name: resolve(dir, r.links), Mode: 0o755}, nil); err != nil {
			return err
		}
	}
	for name, edit := range edits {
		content := edit(r.originals[name])
		header := &tar.Header{Typeflag: tar.TypeReg, Name: resolve(name, r.links), Mode: 0o644, Size: int64(len(content))}
		if err := r.add(header, strings.NewReader(content)); err != nil {
			return err
		}
	}
	return nil
}

// resolve follows the image's symbolic links, as the machine's kernel will.
func resolve(name string, links map[string]string) string {
	const maxLinks = 40
	resolved, rest := "/", strings.Split(name, "/")
	for followed := 0; len(rest) > 0; {
		next := path.Join(resolved, rest[0])
		rest = rest[1:]
		target, isLink := links[next]
		if !isLink || followed == maxLinks {
			resolved = next
			continue
		}
		followed++
		if path.IsAbs(target) {
			resolved = "/"
		}
		rest = append(strings.Split(target, "/"), rest...)
	}
	return resolved
}
