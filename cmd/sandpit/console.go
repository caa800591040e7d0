package main

import (
	"fmt"
	"io"
	"log/slog"
	"os"
	"time"

	"github.com/lmittmann/tint"

	"github.com/sandpit-run/sandpit/deploy/terminal"
)

// console is what every command is given. Data goes to stdout; notes and logs go to stderr.
type console struct {
	stdin          io.Reader
	stdout, stderr io.Writer
	log            *slog.Logger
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
	return slog.New(tint.NewHandler(out, &tint.Options{Level: level, TimeFormat: time.TimeOnly, NoColor: !atTerminal || os.Getenv("NO_COLOR") != ""}))
}

// progress is where an image build reports. A service's log stays in one format.
func (c *console) progress() io.Writer {
	if _, isJSON := c.log.Handler().(*slog.JSONHandler); isJSON {
		return slog.NewLogLogger(c.log.Handler(), slog.LevelInfo).Writer()
	}
	return c.stderr
}
