// Package terminal holds a command's standard streams. It prints text that came from a job so that the
// text cannot move the cursor, set the clipboard or reorder what is shown.
package terminal

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"syscall"
	"text/tabwriter"
	"unicode"
	"unicode/utf8"

	"golang.org/x/term"
)

// Is reports whether a reader or writer is a terminal.
func Is(stream any) bool {
	file, ok := stream.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

// isControl reports whether a terminal would act on a character instead of showing it.
func isControl(c rune) bool {
	return unicode.IsControl(c) || unicode.In(c, unicode.Bidi_Control, unicode.Zl, unicode.Zp)
}

// Line spells out every character that a terminal would act on, line ends among them.
func Line(text string) string { return escape(text, "") }

// Text is Line for a program's output, which keeps its tabs and line ends.
func Text(text string) string { return escape(text, "\t\r\n") }

func escape(text, kept string) string {
	var out strings.Builder
	for len(text) > 0 {
		c, size := utf8.DecodeRuneInString(text)
		if (c == utf8.RuneError && size == 1) || (isControl(c) && !strings.ContainsRune(kept, c)) {
			out.WriteString(strings.Trim(strconv.QuoteToASCII(text[:size]), `"`))
		} else {
			out.WriteString(text[:size])
		}
		text = text[size:]
	}
	return out.String()
}

// Guard passes bytes on unchanged, unless out is a terminal: there they go through Text.
func Guard(out io.Writer) io.Writer {
	if Is(out) {
		return guard{out}
	}
	return out
}

type guard struct{ out io.Writer }

func (g guard) Write(data []byte) (int, error) {
	_, err := io.WriteString(g.out, Text(string(data)))
	return len(data), err
}

// Table prints aligned columns, each cell through Line.
func Table(out io.Writer, heading []string, rows [][]string) error {
	var table bytes.Buffer
	columns := tabwriter.NewWriter(&table, 0, 0, 2, ' ', 0)
	for _, row := range append([][]string{heading}, rows...) {
		cells := make([]string, len(row))
		for i, cell := range row {
			cells[i] = Line(cell)
		}
		fmt.Fprintln(columns, strings.Join(cells, "\t"))
	}
	_ = columns.Flush() // a buffer cannot fail
	var trimmed strings.Builder
	for line := range strings.Lines(table.String()) {
		trimmed.WriteString(strings.TrimRight(line, " \n") + "\n")
	}
	_, err := io.WriteString(out, trimmed.String())
	return err
}

// EncodeJSON returns a value as JSON with a line end. It also escapes the characters that JSON allows
// but a terminal acts on, or that some readers take for the end of a line.
func EncodeJSON(value any, indent string) ([]byte, error) {
	var buffer bytes.Buffer
	encoder := json.NewEncoder(&buffer)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", indent)
	if err := encoder.Encode(value); err != nil {
		return nil, err
	}
	var safe []byte
	for rest := buffer.Bytes(); ; {
		i := bytes.IndexFunc(rest, func(c rune) bool { return c > '~' && isControl(c) })
		if i < 0 {
			return append(safe, rest...), nil
		}
		c, size := utf8.DecodeRune(rest[i:])
		safe, rest = fmt.Appendf(append(safe, rest[:i]...), `\u%04x`, c), rest[i+size:]
	}
}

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
