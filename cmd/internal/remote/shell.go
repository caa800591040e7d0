package remote

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"os/signal"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/term"

	"github.com/sandpit-run/sandpit/cmd/internal/terminal"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sandboxio"
	"github.com/sandpit-run/sandpit/runtimes/poll"
)

const (
	// usualShell is no login shell, whose profile would replace the image's PATH.
	usualShell = `command -v bash >/dev/null 2>&1 && exec bash || exec sh`
	// resetModes undoes what a program that was cut off may have left: the other screen, colours, a hidden cursor, and the modes of keys, mouse and paste.
	// It saves the cursor first, as leaving the other screen restores it.
	resetModes = "\x1b7\x1b[?1049l\x1b[m\x1b[?25h\x1b[?1l\x1b>\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1004l\x1b[?1006l\x1b[?2004l"

	// patience is how long a shell tries to reach a sandbox that should be running.
	patience      = 2 * time.Minute
	hangUpTimeout = 2 * time.Second
	// maxTyped is the most input that is sent at once.
	maxTyped = 1 << 20
	// So many reads of stdin may wait to be sent. A pipe then waits too, but a keyboard's further keys are dropped.
	pipeBacklog, keyboardBacklog = 32, 4096
)

// commonTerminals are those that any image with terminal descriptions knows.
var commonTerminals = []string{"dumb", "linux", "vt100", "vt220", "xterm", "xterm-256color", "screen", "screen-256color", "tmux", "tmux-256color"}

var errLeft = errors.New("left the sandbox's shell")

// session is one process in the sandbox, joined to the console.
type session struct {
	Sandbox
	process        sandboxio.Selector
	stdout, stderr io.Writer
	// screen is nil unless the process has a terminal.
	screen *os.File
	// offset is that of the next byte of output.
	offset int64
	// resized asks for the screen's size to be sent.
	resized chan os.Signal
}

// Shell runs a process, by default a shell, on the console until it ends. If stdin and stdout are terminals, so are the process's.
// If the session ends first, the process gets SIGHUP.
func (s Sandbox) Shell(ctx context.Context, process jobs.Process) (exit jobs.ProcessExit, err error) {
	if process.Command.IsZero() {
		process.Command.Argv = []string{"/bin/sh", "-c", usualShell}
	}
	// Unlike an id, a tag cannot name another process after a move that kept only files.
	process.Tag, process.OpenStdin = "shell-"+jobs.NewID(), true
	c := &session{
		Sandbox: s, process: sandboxio.ByTag(process.Tag), resized: make(chan os.Signal, 1),
		stdout: terminal.Output(terminal.Guard(s.Console.Stdout)), stderr: terminal.Output(terminal.Guard(s.Console.Stderr)),
	}
	if terminal.Is(s.Console.Stdin) && terminal.Is(s.Console.Stdout) {
		c.screen, _ = s.Console.Stdout.(*os.File)
		c.stdout, c.stderr = c.screen, c.screen
		signal.Notify(c.resized, syscall.SIGWINCH)
		defer signal.Stop(c.resized)
		env := map[string]string{"TERM": "xterm-256color"}
		if name := os.Getenv("TERM"); slices.Contains(commonTerminals, name) {
			env["TERM"] = name
		}
		maps.Copy(env, process.Env)
		process.Terminal, process.Env = new(c.size()), env
	}
	output, err := s.waking().StartAttached(ctx, process)
	if err != nil {
		return exit, err
	}
	defer func() {
		if err != nil {
			c.hangUp(ctx)
		}
	}()
	if c.screen != nil {
		keyboard, _ := s.Console.Stdin.(*os.File)
		before, rawErr := term.MakeRaw(int(keyboard.Fd()))
		if rawErr != nil {
			return exit, errors.Join(rawErr, output.Close())
		}
		defer func() {
			if err != nil || exit.Signal != "" {
				_, _ = io.WriteString(c.screen, resetModes+"\r\n\x1b[J") // The terminal itself may have gone.
			}
			_ = term.Restore(int(keyboard.Fd()), before)
		}()
	}
	return c.run(ctx, output)
}

func (c *session) run(ctx context.Context, output *sandboxio.Output) (jobs.ProcessExit, error) {
	var helpers sync.WaitGroup
	defer helpers.Wait()
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	backlog := pipeBacklog
	if c.screen != nil {
		backlog = keyboardBacklog
	}
	typed := make(chan []byte, backlog)
	// A read of stdin cannot be stopped, so this one is not waited for.
	go c.readInput(ctx, typed, stop)
	helpers.Go(func() { c.sendInput(ctx, typed, stop) })
	helpers.Go(func() { c.sendSizes(ctx) })
	for {
		cut, err := c.show(ctx, output)
		switch {
		case output.Exit != nil:
			return *output.Exit, nil
		case ctx.Err() != nil:
			err = context.Cause(ctx)
		case cut:
			output, err = c.reattach(ctx)
		}
		if err != nil {
			return jobs.ProcessExit{}, err
		}
	}
}

// show prints output until the process ends, the stream is cut, or the console fails.
func (c *session) show(ctx context.Context, output *sandboxio.Output) (cut bool, err error) {
	defer output.Close()
	defer context.AfterFunc(ctx, func() { _ = output.Close() })()
	for {
		piece, err := output.Next()
		if err != nil {
			return true, nil
		}
		if piece.Offset > c.offset {
			c.note("%d bytes of output were lost while the sandbox could not be reached", piece.Offset-c.offset)
		}
		c.offset = piece.Offset + int64(len(piece.Data))
		to := c.stdout
		if piece.Stderr {
			to = c.stderr
		}
		if _, err := to.Write(piece.Data); err != nil {
			return false, err
		}
	}
}

// reattach finds the process again. It resumes a sandbox whose worker has drained, and waits for any other that is paused.
func (c *session) reattach(ctx context.Context) (output *sandboxio.Output, err error) {
	deadline, told := time.Now().Add(patience), false
	err = poll.Every(ctx, retryPause, func() (bool, error) {
		state, err := c.state(ctx)
		switch {
		case err != nil:
		case state.State == jobs.SandboxRunning:
			output, err = c.running().Attach(ctx, c.process, c.offset)
		case state.Reason == jobs.ReasonDrained:
			output, err = c.waking().Attach(ctx, c.process, c.offset)
		default:
			if !told {
				c.note("the sandbox is paused; input or any other use resumes it")
			}
			deadline, told = time.Now().Add(patience), true
			return false, nil
		}
		if errors.Is(err, fs.ErrNotExist) {
			return true, errors.New("the process is gone: the sandbox was paused or moved, and has kept only its files")
		}
		if err == nil || gone(err) || time.Now().After(deadline) {
			return true, err
		}
		return false, nil
	})
	select {
	case c.resized <- syscall.SIGWINCH:
	default:
	}
	return output, err
}

// readInput closes typed at the end of stdin. With a screen it never waits for room, as it must go on looking for ~.
func (c *session) readInput(ctx context.Context, typed chan<- []byte, stop context.CancelCauseFunc) {
	var escape escapeKeys
	var dropping bool
	for buffer := make([]byte, 32<<10); ; {
		n, err := c.Console.Stdin.Read(buffer)
		keys, leave := bytes.Clone(buffer[:n]), false
		if c.screen != nil {
			keys, leave = escape.scan(keys)
		}
		if leave {
			stop(errLeft)
			return
		}
		switch {
		case ctx.Err() != nil:
			return
		case len(keys) == 0:
		case c.screen != nil && len(typed) == cap(typed):
			if !dropping {
				c.note("the process takes no input, so keys are dropped; Enter and ~. leaves")
			}
			dropping = true
		default:
			dropping = false
			select {
			case typed <- keys:
			case <-ctx.Done():
				return
			}
		}
		if errors.Is(err, io.EOF) && c.screen == nil {
			close(typed)
			return
		}
		if err != nil {
			stop(fmt.Errorf("read stdin: %w", err))
			return
		}
	}
}

// sendInput makes a call for each piece, and not one stream, as each is then known to have arrived when the sandbox moves.
// A piece that was under way just then may have arrived or not, and is never sent twice.
func (c *session) sendInput(ctx context.Context, typed <-chan []byte, stop context.CancelCauseFunc) {
	for {
		var keys []byte
		var open bool
		select {
		case <-ctx.Done():
			return
		case keys, open = <-typed:
		}
		if !open {
			// It does no harm to end the input twice, and the output tells of any other fault.
			_ = poll.Every(ctx, retryPause, func() (bool, error) {
				err := c.waking().CloseInput(ctx, c.process)
				return err == nil || unheard(err), nil
			})
			return
		}
		for len(typed) > 0 && len(keys) < maxTyped {
			keys = append(keys, <-typed...)
		}
		switch err := c.waking().Input(ctx, c.process, bytes.NewReader(keys)); {
		case err == nil || ctx.Err() != nil:
		case unheard(err):
			if c.screen == nil {
				return
			}
		case c.screen == nil:
			stop(fmt.Errorf("part of the input may be lost: %w", err))
		default:
			c.note("the last keys may be lost: %v", err)
		}
	}
}

// unheard tells that the process takes no more input, which is no fault, as with a pipe.
func unheard(err error) bool {
	return errors.Is(err, os.ErrProcessDone) || errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrInvalid) || gone(err)
}

func (c *session) sendSizes(ctx context.Context) {
	for c.screen != nil {
		select {
		case <-ctx.Done():
			return
		case <-c.resized:
			_ = c.running().Resize(ctx, c.process, c.size()) // It is sent again once the process has been found again.
		}
	}
}

func (c *session) size() jobs.Terminal {
	columns, rows, err := term.GetSize(int(c.screen.Fd()))
	if err != nil || columns == 0 || rows == 0 {
		return jobs.Terminal{Rows: 24, Columns: 80}
	}
	return jobs.Terminal{Rows: uint16(rows), Columns: uint16(columns)}
}

func (c *session) hangUp(ctx context.Context) {
	ctx, stop := context.WithTimeout(context.WithoutCancel(ctx), hangUpTimeout)
	defer stop()
	_ = c.running().Signal(ctx, c.process, "SIGHUP") // The process ends with its sandbox at the latest.
}

// note is Console.Note, also for a terminal in raw mode.
func (c *session) note(format string, args ...any) {
	if c.screen == nil {
		c.Console.Note(format, args...)
		return
	}
	fmt.Fprintf(c.screen, "\r\nsandpit: %s\r\n", terminal.Line(fmt.Sprintf(format, args...)))
}

// escapeKeys reads the keys as ssh does: at the start of a line, ~. leaves, and ~~ types one ~.
type escapeKeys struct{ midLine, held bool }

func (e *escapeKeys) scan(keys []byte) (passed []byte, leave bool) {
	for _, key := range keys {
		switch {
		case e.held && key == '.':
			return passed, true
		case e.held && key != '~':
			passed = append(passed, '~', key)
		case !e.held && !e.midLine && key == '~':
			e.held = true
			continue
		default:
			passed = append(passed, key)
		}
		e.held, e.midLine = false, key != '\r' && key != '\n'
	}
	return passed, false
}
