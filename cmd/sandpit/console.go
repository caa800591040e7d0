package main

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"os"
	"time"

	"github.com/lmittmann/tint"

	"github.com/sandpit-run/sandpit/cmd/internal/metrics"
	"github.com/sandpit-run/sandpit/cmd/internal/terminal"
)

// console is what every command is given. Data goes to stdout; notes and logs go to stderr.
type console struct {
	stdin          io.Reader
	stdout, stderr io.Writer
	log            *slog.Logger
	metrics        *metrics.Metrics
}

// note tells the user something, in one line.
func (c *console) note(format string, args ...any) {
	fmt.Fprintln(c.stderr, "sandpit:", terminal.Line(fmt.Sprintf(format, args...)))
}

// printJSON prints a value on one line, or indented at a terminal.
func (c *console) printJSON(value any) error { return outputFailure(terminal.JSON(c.stdout, value)) }

func (c *console) println(line string) error {
	_, err := fmt.Fprintln(c.stdout, line)
	return outputFailure(err)
}

// printTable prints rows under a heading. Any cell may hold a job's text.
func (c *console) printTable(heading []string, rows [][]string) error {
	return outputFailure(terminal.Table(c.stdout, heading, rows))
}

// outputError tells a closed stdout from a broken connection to a server.
type outputError struct{ error }

func (e outputError) Unwrap() error { return e.error }

func outputFailure(err error) error {
	if err == nil {
		return nil
	}
	return outputError{err}
}

type logSettings struct {
	Level  string `name:"log-level" env:"SANDPIT_LOG_LEVEL" enum:"debug,info,warn,error" default:"info" help:"The least level that is logged: debug, info, warn or error."`
	Format string `name:"log-format" env:"SANDPIT_LOG_FORMAT" enum:"auto,text,json" default:"auto" help:"text, json, or auto: text at a terminal and JSON elsewhere."`
}

func (s logSettings) logger(out io.Writer) *slog.Logger {
	var level slog.Level
	_ = level.UnmarshalText([]byte(s.Level)) // the parser has checked it
	atTerminal := terminal.Is(out)
	if s.Format == "json" || (s.Format == "auto" && !atTerminal) {
		return slog.New(slog.NewJSONHandler(out, &slog.HandlerOptions{Level: level}))
	}
	return slog.New(tint.NewTextHandler(out, &tint.Options{Level: level, TimeFormat: time.TimeOnly, NoColor: !atTerminal || os.Getenv("NO_COLOR") != ""}))
}

// progress is where an image build reports. A service's log stays in one format.
func (c *console) progress() io.Writer {
	if _, isJSON := c.log.Handler().(*slog.JSONHandler); isJSON {
		return slog.NewLogLogger(c.log.Handler(), slog.LevelInfo).Writer()
	}
	return c.stderr
}

// output is a writer whose faults are those of the command's own output.
type output struct{ io.Writer }

func (o output) Write(data []byte) (int, error) {
	n, err := o.Writer.Write(data)
	return n, outputFailure(err)
}

// piped reports whether stdin is a pipe or a file, and so neither a terminal nor /dev/null.
func (c *console) piped() bool {
	file, isFile := c.stdin.(*os.File)
	if !isFile {
		return c.stdin != nil
	}
	info, err := file.Stat()
	return err == nil && info.Mode()&os.ModeCharDevice == 0
}

// open opens a file, or stdin for "-".
func (c *console) open(name string) (io.ReadCloser, error) {
	if name == "-" {
		return io.NopCloser(c.stdin), nil
	}
	return os.Open(name)
}

// patiently stops waiting for a read when ctx ends, as a read of a pipe cannot be stopped.
func patiently(ctx context.Context, read func() ([]byte, error)) ([]byte, error) {
	var data []byte
	done := make(chan error, 1)
	go func() {
		var err error
		data, err = read()
		done <- err
	}()
	select {
	case err := <-done:
		return data, err
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}
