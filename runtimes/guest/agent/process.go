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

	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
)

// process is a command's first process, with the guest's ends of its standard streams.
// A program never gets the guest's own streams.
type process struct {
	// first is nil if the command could not be run. exitCode and its stderr then say why.
	first    *firstProcess
	exitCode int
	// stdin is a pipe, a terminal, or a file that the guest fills before the command may read it.
	stdin *os.File
	// outputs are stdout and stderr, or the one terminal.
	outputs []*os.File
	// childEnds are the process's own ends of the three streams, until it has them.
	childEnds []int
}

func (p *process) close() {
	p.handedOver()
	for _, file := range append(p.outputs, p.stdin) {
		_ = file.Close()
	}
}

func (p *process) handedOver() {
	closeAll(p.childEnds)
	p.childEnds = nil
}

func closeAll(fds []int) {
	for _, fd := range fds {
		_ = unix.Close(fd)
	}
}

// openStreams gives a process yet to start.
func (a *agent) openStreams(user account, openStdin bool) (*process, error) {
	makeStdin := inputFile
	if openStdin {
		makeStdin = func() (*os.File, int, error) { return a.pipe(user, true) }
	}
	stdin, theirs, err := makeStdin()
	if err != nil {
		return nil, fmt.Errorf("make stdin: %w", err)
	}
	p := &process{stdin: stdin, childEnds: []int{theirs}}
	for range 2 {
		output, theirs, err := a.pipe(user, false)
		if err != nil {
			p.close()
			return nil, err
		}
		p.outputs, p.childEnds = append(p.outputs, output), append(p.childEnds, theirs)
	}
	return p, nil
}

// openTerminal is openStreams with a new terminal, which belongs to the user.
func (a *agent) openTerminal(user account, size runtimes.TerminalSize) (*process, error) {
	var master, slave *os.File
	if err := a.children.withUserID(user, func() (err error) { master, slave, err = pty.Open(); return err }); err != nil {
		return nil, fmt.Errorf("open a terminal: %w", err)
	}
	defer func() { _, _ = master.Close(), slave.Close() }()
	err := pty.Setsize(master, &pty.Winsize{Rows: size.Rows, Cols: size.Columns})
	// Package pty leaves the master blocking, which would hold a thread. So the guest keeps copies that do not block.
	ends := []uintptr{master.Fd(), master.Fd(), slave.Fd(), slave.Fd(), slave.Fd()}
	err = errors.Join(err, unix.SetNonblock(int(ends[0]), true))
	var copies []int
	for _, end := range ends {
		fd, dupErr := unix.FcntlInt(end, unix.F_DUPFD_CLOEXEC, 0)
		copies, err = append(copies, fd), errors.Join(err, dupErr)
	}
	if err != nil {
		closeAll(copies)
		return nil, fmt.Errorf("prepare a terminal: %w", err)
	}
	input, output := os.NewFile(uintptr(copies[0]), "terminal"), os.NewFile(uintptr(copies[1]), "terminal")
	return &process{stdin: input, outputs: []*os.File{output}, childEnds: copies[2:]}, nil
}

// inputFile is in memory and in no folder, so it takes none of the disk and goes with its last descriptor.
// Programs can only read it: one that could shrink it would gain the memory that is allowed for it.
func inputFile() (ours *os.File, theirs int, err error) {
	fd, err := unix.MemfdCreate("stdin", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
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

// seal keeps an input file as it is, also against root, whom its mode does not stop.
func seal(input *os.File) error {
	_, err := unix.FcntlInt(input.Fd(), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_WRITE)
	return err
}

// start runs a program on the process's streams. Its own files follow them, from descriptor 3 on.
func (a *agent) start(p *process, run program) (err error) {
	defer p.handedOver()
	a.startCalls.Lock()
	defer a.startCalls.Unlock()
	if len(run.argv) == 0 {
		return errors.New("the command is empty")
	}
	name := run.argv[0]
	run.files = slices.Concat(p.childEnds, run.files)
	// In a cell the program may enter folders that the guest may not.
	err = a.children.asUser(run.user, func() (err error) { run.path, err = lookPath(name, run.env, run.dir); return err })
	if err == nil {
		p.first, err = a.children.spawn(run)
	}
	if errors.Is(err, unix.ENOEXEC) { // As shells do for a script with no #! line.
		run.path, run.argv = "/bin/sh", slices.Concat([]string{"sh", run.path}, run.argv[1:])
		p.first, err = a.children.spawn(run)
	}
	errno, fromKernel := errors.AsType[unix.Errno](err)
	switch {
	case err == nil:
		return nil
	case !fromKernel || errno == unix.EAGAIN || errno == unix.ENOMEM || errno == unix.EIO:
		return fmt.Errorf("start the command: %w", err)
	case errno == unix.ENOENT:
		return p.neverStart(127, fmt.Sprintf("%.200s: command not found", name))
	}
	return p.neverStart(126, fmt.Sprintf("%.200s: %v", name, err))
}

// neverStart ends a command that cannot be run as a shell would.
func (p *process) neverStart(exitCode int, reason string) error {
	defer p.handedOver()
	p.exitCode = exitCode
	_, err := unix.Write(p.childEnds[2], []byte(reason+"\n"))
	return err
}

// pipe gives the guest an end that blocks no thread, and the program an ordinary one.
func (a *agent) pipe(user account, guestWrites bool) (ours *os.File, theirs int, err error) {
	var ends [2]int
	// Only its owner can open a pipe again by a name such as /dev/stdout, and gVisor's cannot change hands.
	if err := a.children.withUserID(user, func() error { return unix.Pipe2(ends[:], unix.O_CLOEXEC) }); err != nil {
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
