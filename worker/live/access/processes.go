package access

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"maps"
	"math"
	"net/http"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sandboxio"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sender"
	"github.com/sandpit-run/sandpit/runtimes"
)

func (s *server) startProcess(c *call) error {
	attach, err := c.flag("attach")
	if err != nil {
		return err
	}
	var starter *follower
	if attach {
		if err := s.countAttached(); err != nil {
			return err
		}
		defer func() { <-s.attached }()
		starter = &follower{output: make(chan jobs.ProcessOutput), left: c.ctx.Done()}
	}
	var process jobs.Process
	var launched runtimes.Launched
	err = s.withJSON(c, &process, func() error {
		command, err := s.command(c.ctx, process)
		if err != nil {
			return err
		}
		if s.unrecorded.Load() >= maxUnrecorded {
			return refuse(sandboxio.KindTooMany, "%d of the sandbox's processes run or wait to be recorded; try again", maxUnrecorded)
		}
		// A caller that leaves just now must not leave a process that nobody records.
		if launched, err = s.Sandbox.Launch(s.ctx, command, process.Tag); err == nil {
			s.record(launched, Origin{process.Labels, c.request.Header.Get(sender.Header)}, starter)
		}
		return err
	})
	if err != nil {
		return err
	}
	if !attach {
		return c.json(http.StatusCreated, processState(launched))
	}

	if err := c.frame(sandboxio.Frame{Process: new(processState(launched))}); err != nil {
		return err
	}
	var next int64
	for {
		select {
		case <-c.ctx.Done():
			return c.ctx.Err()
		case piece, more := <-starter.output:
			if !more && starter.outcome != nil {
				return c.exit(*starter.outcome)
			} else if !more {
				return s.stream(c, launched.ID, next)
			}
			if err := c.output(piece); err != nil {
				return err
			}
			next = piece.Offset + int64(len(piece.Data))
		}
	}
}

func (s *server) command(ctx context.Context, process jobs.Process) (runtimes.Command, error) {
	if err := process.Validate(); err != nil {
		return runtimes.Command{}, refuse(sandboxio.KindInvalid, "%s", err.Error())
	}
	if strings.HasPrefix(process.Tag, sandboxio.ContextTag) {
		return runtimes.Command{}, refuse(sandboxio.KindInvalid, "tag: only a context's interpreter has one that starts with %q", sandboxio.ContextTag)
	}
	command := runtimes.Command{User: process.User, OpenStdin: process.OpenStdin && process.Terminal == nil}
	command.Argv, command.Dir, command.Env = process.Command.Argv, s.Dir, slices.Clone(s.Env())
	command.Timeout = time.Duration(process.TimeoutS * float64(time.Second))
	if command.Argv == nil {
		command.Argv = []string{cmp.Or(s.Shell, "/bin/sh"), "-c", process.Command.Shell}
	}
	for _, name := range slices.Sorted(maps.Keys(process.Env)) {
		command.Env = append(command.Env, name+"="+process.Env[name])
	}
	if process.Terminal != nil {
		command.Terminal = new(runtimes.TerminalSize(*process.Terminal))
	}
	if process.Cwd == "" {
		return command, nil
	}
	folder, err := resolve(ctx, s.Sandbox.FilesAs(process.User), process.Cwd)
	if errors.Is(err, fs.ErrNotExist) || (err == nil && !folder.Mode.IsDir()) {
		return command, refuse(sandboxio.KindInvalid, "cwd: there is no folder %.200q", process.Cwd)
	}
	if command.Dir = process.Cwd; !path.IsAbs(command.Dir) {
		command.Dir = folder.Path
	}
	return command, err
}

func (s *server) listProcesses(c *call) error {
	contexts, err := c.flag("contexts")
	if err != nil {
		return err
	}
	return s.inTurn(c, func() error {
		all, err := s.Sandbox.Launched(c.ctx)
		if err != nil {
			return err
		}
		list := sandboxio.ProcessList{Processes: []jobs.ProcessState{}}
		for _, launched := range all {
			if contexts || !isContext(launched) {
				list.Processes = append(list.Processes, processState(launched))
			}
		}
		return c.json(http.StatusOK, list)
	})
}

func (s *server) withProcess(serve func(*call, runtimes.Launched) error) func(*call) error {
	return func(c *call) error {
		selector := sandboxio.Selector(c.request.PathValue("process"))
		all, err := s.Sandbox.Launched(c.ctx)
		if err != nil {
			return err
		}
		for _, p := range slices.Backward(all) {
			if selector == sandboxio.ByID(p.ID) || selector == sandboxio.ByPID(p.PID) || (p.Tag != "" && selector == sandboxio.ByTag(p.Tag)) {
				return serve(c, p)
			}
		}
		return refuse(sandboxio.KindNotFound, "there is no process %.200q", selector)
	}
}

func describeProcess(c *call, p runtimes.Launched) error {
	return c.json(http.StatusOK, processState(p))
}

func (s *server) killProcess(c *call, p runtimes.Launched) error {
	return c.done(s.Sandbox.Process(p.ID).Kill(c.ctx))
}

func (s *server) input(c *call, p runtimes.Launched) error {
	thenClose, err := c.flag("close")
	if err != nil {
		return err
	}
	if p.Ended {
		return os.ErrProcessDone
	}
	process := s.Sandbox.Process(p.ID)
	if c.request.ContentLength != 0 {
		body := c.body(math.MaxInt64)
		err = body.blame(process.Input(c.ctx, body))
	}
	if err == nil && thenClose {
		// A process may well end on the input that it has just had.
		if err = process.CloseInput(c.ctx); errors.Is(err, os.ErrProcessDone) {
			err = nil
		}
	}
	return c.done(err)
}

func (s *server) resize(c *call, p runtimes.Launched) error {
	var size jobs.Terminal
	return s.withJSON(c, &size, func() error {
		if size.Rows == 0 || size.Columns == 0 {
			return refuse(sandboxio.KindInvalid, "a terminal needs rows and columns, each from 1 to 65535")
		}
		return c.done(s.Sandbox.Process(p.ID).Resize(c.ctx, runtimes.TerminalSize(size)))
	})
}

func (s *server) signal(c *call, p runtimes.Launched) error {
	var request sandboxio.SignalRequest
	return s.withJSON(c, &request, func() error { return c.done(s.Sandbox.Process(p.ID).Signal(c.ctx, request.Signal)) })
}

func (s *server) attach(c *call, p runtimes.Launched) error {
	from, err := p.Written, error(nil)
	if text := c.query("from"); text != "now" {
		if from, err = strconv.ParseInt(cmp.Or(text, "0"), 10, 64); err != nil || from < 0 || from > p.Written {
			return refuse(sandboxio.KindInvalid, `from must be "now" or an offset from 0 to %d, not %.32q`, p.Written, text)
		}
	}
	if err := s.countAttached(); err != nil {
		return err
	}
	defer func() { <-s.attached }()
	if err := c.frame(sandboxio.Frame{Process: new(processState(p))}); err != nil {
		return err
	}
	return s.stream(c, p.ID, from)
}

// countAttached leaves the guest room for the readers that record.
func (s *server) countAttached() error {
	select {
	case s.attached <- struct{}{}:
		return nil
	default:
		return refuse(sandboxio.KindTooMany, "a sandbox's processes have at most %d readers at a time", cap(s.attached))
	}
}

func (s *server) stream(c *call, id uint32, from int64) error {
	outcome, err := s.Sandbox.Attach(c.ctx, id, from, func(chunk runtimes.Chunk) error { return c.output(jobs.ProcessOutput(chunk)) })
	if err != nil {
		return err
	}
	return c.exit(outcome)
}

func (c *call) output(output jobs.ProcessOutput) error {
	const pieceBytes = 64 << 10
	for data := range slices.Chunk(output.Data, pieceBytes) {
		if err := c.frame(sandboxio.Frame{Output: &jobs.ProcessOutput{Offset: output.Offset, Stderr: output.Stderr, Data: data}}); err != nil {
			return err
		}
		output.Offset += int64(len(data))
	}
	return nil
}

func (c *call) exit(outcome runtimes.Outcome) error {
	exit := jobs.ProcessExit{
		ExitCode: outcome.ExitCode, Signal: outcome.Signal, Limit: string(outcome.Limit),
		WallMS: float64(outcome.Wall.Microseconds()) / 1000, CPUMS: float64(outcome.CPU.Microseconds()) / 1000,
	}
	if exit.Signal != "" {
		exit.ExitCode = -1
	}
	return c.frame(sandboxio.Frame{Exit: &exit})
}

func isContext(p runtimes.Launched) bool { return strings.HasPrefix(p.Tag, sandboxio.ContextTag) }

func processState(p runtimes.Launched) jobs.ProcessState {
	return jobs.ProcessState{
		ID: p.ID, PID: p.PID, Tag: p.Tag, Command: p.Argv, Cwd: p.Dir, User: p.User, Terminal: p.Terminal,
		StartedAt: printable(p.Started), Written: p.Written, Ended: p.Ended, Context: isContext(p),
	}
}
