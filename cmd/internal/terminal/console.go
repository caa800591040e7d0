package terminal

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"
)

// ErrReported is a failure whose cause has been printed already.
var ErrReported = errors.New("see above")

// Console is a command's standard streams. Data goes to Stdout; notes and logs go to Stderr.
type Console struct {
	Stdin          io.Reader
	Stdout, Stderr io.Writer
}

// Note tells the user something, in one line.
func (c Console) Note(format string, args ...any) {
	fmt.Fprintln(c.Stderr, "sandpit:", Line(fmt.Sprintf(format, args...)))
}

// Println prints a line as it is.
func (c Console) Println(line string) error {
	_, err := fmt.Fprintln(Output(c.Stdout), line)
	return err
}

// PrintTable prints rows under a heading. Any cell may hold a job's text.
func (c Console) PrintTable(heading []string, rows [][]string) error {
	return Table(Output(c.Stdout), heading, rows)
}

// PrintJSON prints a value on one line, or indented at a terminal.
func (c Console) PrintJSON(value any) error {
	indent := ""
	if Is(c.Stdout) {
		indent = "  "
	}
	line, err := EncodeJSON(value, indent)
	if err == nil {
		_, err = Output(c.Stdout).Write(line)
	}
	return err
}

// Piped reports whether stdin is a pipe or a file, and so neither a terminal nor /dev/null.
func (c Console) Piped() bool {
	file, isFile := c.Stdin.(*os.File)
	if !isFile {
		return c.Stdin != nil
	}
	info, err := file.Stat()
	return err == nil && info.Mode()&os.ModeCharDevice == 0
}

// Open opens a file, or stdin for "-".
func (c Console) Open(name string) (io.ReadCloser, error) {
	if name == "-" {
		return io.NopCloser(c.Stdin), nil
	}
	return os.Open(name)
}

// Interruptible calls read, and stops waiting for it when ctx ends. A read of a pipe cannot itself be stopped.
func Interruptible[T any](ctx context.Context, read func() (T, error)) (none T, err error) {
	if ctx.Err() != nil {
		return none, context.Cause(ctx)
	}
	var value T
	done := make(chan error, 1)
	go func() {
		var err error
		value, err = read()
		done <- err
	}()
	select {
	case err := <-done:
		return value, err
	case <-ctx.Done():
		return none, context.Cause(ctx)
	}
}

// Output marks a writer as the command's own output, so that IsBrokenPipe knows its errors.
func Output(out io.Writer) io.Writer { return output{out} }

type output struct{ io.Writer }

type brokenPipe struct{ error }

func (o output) Write(data []byte) (int, error) {
	n, err := o.Writer.Write(data)
	if errors.Is(err, syscall.EPIPE) {
		err = brokenPipe{err}
	}
	return n, err
}

// IsBrokenPipe reports whether the reader of an Output has gone. A broken connection to a server does not count.
func IsBrokenPipe(err error) bool { return errors.As(err, new(brokenPipe)) }
