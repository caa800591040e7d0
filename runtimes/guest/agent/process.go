//go:build linux

package agent

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// process is a command's first process, with the guest's ends of its standard streams.
// A program never gets the guest's own streams.
type process struct {
	// pid is 0 if the command could not be run. exitCode and its stderr then say why.
	pid      int
	exitCode int
	// stdin is a file, which the guest fills before the command may read it.
	stdin   *os.File
	outputs [2]*os.File
	// theirs are the process's own ends of the three streams, until it has them.
	theirs []int
}

func (p *process) close() {
	p.handedOver()
	for _, file := range []*os.File{p.stdin, p.outputs[0], p.outputs[1]} {
		_ = file.Close()
	}
}

func (p *process) handedOver() {
	closeAll(p.theirs)
	p.theirs = nil
}

func closeAll(fds []int) {
	for _, fd := range fds {
		_ = unix.Close(fd)
	}
}

// openStreams gives a process yet to start.
func (a *agent) openStreams() (*process, error) {
	stdin, theirs, err := inputFile()
	if err != nil {
		return nil, fmt.Errorf("make a file for stdin: %w", err)
	}
	p := &process{stdin: stdin, theirs: []int{theirs}}
	for stream := range p.outputs {
		if p.outputs[stream], theirs, err = a.pipe(false); err != nil {
			p.close()
			return nil, err
		}
		p.theirs = append(p.theirs, theirs)
	}
	return p, nil
}

// inputFile is in memory and in no folder, so it takes none of the disk and goes with its last descriptor.
// Programs can only read it: one that could shrink it would gain the memory that is allowed for it.
func inputFile() (ours *os.File, theirs int, err error) {
	fd, err := unix.MemfdCreate("stdin", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, 0, err
	}
	if err = unix.Fchmod(fd, 0o444); err == nil {
		theirs, err = unix.Open("/proc/self/fd/"+strconv.Itoa(fd), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	}
	if err != nil {
		return nil, 0, errors.Join(err, unix.Close(fd))
	}
	return os.NewFile(uintptr(fd), "stdin"), theirs, nil
}

// start passes extra as the descriptors from 3 on.
func (a *agent) start(p *process, argv, env []string, extra ...int) error {
	defer p.handedOver()
	if len(argv) == 0 {
		return errors.New("the command is empty")
	}
	dir, files := a.storage.workspace.path, slices.Concat(p.theirs, extra)
	path, err := lookPath(argv[0], env, dir)
	if err == nil {
		p.pid, err = a.children.spawn(path, argv, env, dir, files)
	}
	if errors.Is(err, unix.ENOEXEC) { // As shells do for a script with no #! line.
		p.pid, err = a.children.spawn("/bin/sh", slices.Concat([]string{"sh", path}, argv[1:]), env, dir, files)
	}
	errno, fromKernel := errors.AsType[unix.Errno](err)
	switch {
	case err == nil:
		return nil
	case !fromKernel || errno == unix.EAGAIN || errno == unix.ENOMEM || errno == unix.EIO:
		return fmt.Errorf("start the command: %w", err)
	case errno == unix.ENOENT:
		p.exitCode, err = 127, errors.New("command not found")
	default:
		p.exitCode = 126
	}
	_, err = unix.Write(p.theirs[2], fmt.Appendf(nil, "%.200s: %v\n", argv[0], err))
	return err
}

// pipe gives the guest an end that blocks no thread, and the program an ordinary one.
func (a *agent) pipe(guestWrites bool) (ours *os.File, theirs int, err error) {
	var ends [2]int
	// Only its owner can open a pipe again by a name such as /dev/stdout, and gVisor's cannot change hands.
	if err := a.children.asProgram(func() error { return unix.Pipe2(ends[:], unix.O_CLOEXEC) }); err != nil {
		return nil, 0, fmt.Errorf("make a pipe: %w", err)
	}
	if guestWrites {
		ends[0], ends[1] = ends[1], ends[0]
	}
	if err := unix.SetNonblock(ends[0], true); err != nil {
		return nil, 0, errors.Join(fmt.Errorf("prepare a pipe: %w", err), unix.Close(ends[0]), unix.Close(ends[1]))
	}
	return os.NewFile(uintptr(ends[0]), "pipe"), ends[1], nil
}

func lookPath(name string, env []string, dir string) (string, error) {
	if strings.Contains(name, "/") {
		return name, nil
	}
	failure := unix.ENOENT
	for folder := range strings.SplitSeq(envValue(env, "PATH"), ":") {
		if !filepath.IsAbs(folder) {
			folder = filepath.Join(dir, folder)
		}
		path := filepath.Join(folder, name)
		if info, err := os.Stat(path); err == nil && info.Mode().IsRegular() {
			if info.Mode()&0o111 != 0 {
				return path, nil
			}
			failure = unix.EACCES
		}
	}
	return "", failure
}

func envValue(env []string, name string) string {
	for _, entry := range env {
		if value, found := strings.CutPrefix(entry, name+"="); found {
			return value
		}
	}
	return ""
}

func replaceAll(texts []string, from, to string) []string {
	replaced := make([]string, len(texts))
	for i, text := range texts {
		replaced[i] = strings.ReplaceAll(text, from, to)
	}
	return replaced
}
