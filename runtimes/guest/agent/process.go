//go:build linux

package agent

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// process is a command's first process, with the guest's ends of its standard streams.
// A program never gets the guest's own streams.
type process struct {
	// pid is 0 if the command could not be run. exitCode and its stderr then say why.
	pid      int
	exitCode int
	stdin    *os.File
	outputs  [2]*os.File
}

func (p *process) close() {
	for _, file := range []*os.File{p.stdin, p.outputs[0], p.outputs[1]} {
		_ = file.Close()
	}
}

func closeAll(fds []int) {
	for _, fd := range fds {
		_ = unix.Close(fd)
	}
}

// openStreams gives a process yet to start, and its own ends of its streams.
func (a *agent) openStreams() (streams *process, theirs []int, err error) {
	var ours [3]*os.File
	for stream := range ours {
		file, other, err := a.pipe(stream == 0)
		if err != nil {
			closeAll(theirs)
			return nil, nil, err
		}
		ours[stream], theirs = file, append(theirs, other)
	}
	return &process{stdin: ours[0], outputs: [2]*os.File{ours[1], ours[2]}}, theirs, nil
}

// startProcess passes extra as the descriptors from 3 on.
func (a *agent) startProcess(argv, env []string, extra ...int) (*process, error) {
	if len(argv) == 0 {
		return nil, errors.New("the command is empty")
	}
	started, theirs, err := a.openStreams()
	if err != nil {
		return nil, err
	}
	defer closeAll(theirs)
	dir, files := a.storage.workspace.path, slices.Concat(theirs, extra)
	path, err := lookPath(argv[0], env, dir)
	if err == nil {
		started.pid, err = a.children.spawn(path, argv, env, dir, files)
	}
	if errors.Is(err, unix.ENOEXEC) { // As shells do for a script with no #! line.
		started.pid, err = a.children.spawn("/bin/sh", slices.Concat([]string{"sh", path}, argv[1:]), env, dir, files)
	}
	errno, fromKernel := errors.AsType[unix.Errno](err)
	switch {
	case err == nil:
		return started, nil
	case !fromKernel || errno == unix.EAGAIN || errno == unix.ENOMEM || errno == unix.EIO:
		started.close()
		return nil, fmt.Errorf("start the command: %w", err)
	case errno == unix.ENOENT:
		started.exitCode, err = 127, errors.New("command not found")
	default:
		started.exitCode = 126
	}
	_, err = unix.Write(theirs[2], fmt.Appendf(nil, "%.200s: %v\n", argv[0], err))
	return started, err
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
