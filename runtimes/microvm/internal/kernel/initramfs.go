package kernel

import (
	"bufio"
	"bytes"
	"context"
	"debug/elf"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/sandpit-run/sandpit/runtimes/microvm/vminit"
)

type module struct {
	name    string
	content []byte
}

// findModules gives the drivers, each after those that it needs. One that has no file is taken to be built in.
func findModules(ctx context.Context, dir string, drivers []string) ([]module, error) {
	paths, err := modulePaths(dir)
	if err != nil {
		return nil, fmt.Errorf("read the kernel's modules: %w", err)
	}
	var modules []module
	var add func(names []string) error
	add = func(names []string) error {
		for _, name := range names {
			name = strings.ReplaceAll(name, "-", "_")
			path, wanted := paths[name]
			if !wanted {
				continue
			}
			delete(paths, name)
			content, needs, err := readModule(ctx, path)
			if err != nil {
				return fmt.Errorf("read the module %s: %w", path, err)
			}
			if err := add(needs); err != nil {
				return err
			}
			modules = append(modules, module{name: name, content: content})
		}
		return nil
	}
	err = add(drivers)
	return modules, err
}

func modulePaths(dir string) (map[string]string, error) {
	paths := map[string]string{}
	if dir == "" {
		return paths, nil
	}
	return paths, filepath.WalkDir(dir+"/", func(path string, entry fs.DirEntry, err error) error {
		if name, _, isModule := strings.Cut(filepath.Base(path), ".ko"); err == nil && isModule && entry.Type().IsRegular() {
			paths[strings.ReplaceAll(name, "-", "_")] = path
		}
		return err
	})
}

func readModule(ctx context.Context, path string) (content []byte, needs []string, err error) {
	if content, err = os.ReadFile(path); err == nil {
		content, err = decompress(ctx, content)
	}
	if err != nil {
		return nil, nil, err
	}
	object, err := elf.NewFile(bytes.NewReader(content))
	if err != nil {
		return nil, nil, err
	}
	var facts []byte
	if section := object.Section(".modinfo"); section != nil {
		facts, err = section.Data()
	}
	for fact := range strings.SplitSeq(string(facts), "\x00") {
		if names, found := strings.CutPrefix(fact, "depends="); found {
			needs = strings.Split(names, ",")
		}
	}
	return content, needs, err
}

// writeInitramfs does not compress: the kernel would only have to undo that at every boot.
func writeInitramfs(to io.Writer, guestPath string, modules []module) error {
	guest, err := os.ReadFile(guestPath)
	if err != nil {
		return err
	}
	archive := bufio.NewWriter(to)
	writeCPIO(archive, vminit.Path, syscall.S_IFREG|0o755, guest)
	writeCPIO(archive, vminit.ModulesDir, syscall.S_IFDIR|0o755, nil)
	for order, module := range modules {
		writeCPIO(archive, fmt.Sprintf("%s/%02d-%s", vminit.ModulesDir, order, module.name), syscall.S_IFREG|0o644, module.content)
	}
	writeCPIO(archive, "TRAILER!!!", 0, nil)
	return archive.Flush()
}

// writeCPIO writes one entry in the "newc" format. Errors wait for Flush.
func writeCPIO(archive *bufio.Writer, name string, mode int, content []byte) {
	name = strings.TrimPrefix(name, "/") + "\x00"
	entry := []byte("070701")
	// Inode, mode, user, group, links, time, size, four device numbers, the name's size, checksum.
	for _, field := range []int{0, mode, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(name), 0} {
		entry = fmt.Appendf(entry, "%08x", field)
	}
	for _, part := range [][]byte{append(entry, name...), content} {
		_, _ = archive.Write(part)
		_, _ = archive.Write(make([]byte, -len(part)&3))
	}
}
