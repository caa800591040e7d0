package e2b

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"path"
	"strings"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sandboxio"
)

type processConfig struct {
	Cmd  string            `json:"cmd"`
	Args []string          `json:"args"`
	Envs map[string]string `json:"envs,omitempty"`
	Cwd  string            `json:"cwd,omitempty"`
}

type pty struct {
	Size struct {
		Cols uint16 `json:"cols"`
		Rows uint16 `json:"rows"`
	} `json:"size"`
}

func (p *pty) terminal() *jobs.Terminal {
	if p == nil {
		return nil
	}
	return &jobs.Terminal{Rows: cmp.Or(p.Size.Rows, 24), Columns: cmp.Or(p.Size.Cols, 80)}
}

type startRequest struct {
	Process processConfig `json:"process"`
	PTY     *pty          `json:"pty"`
	Tag     string        `json:"tag"`
	Stdin   *bool         `json:"stdin"`
}

// processRequest serves for all procedures on a process that runs.
type processRequest struct {
	Process struct {
		PID int    `json:"pid"`
		Tag string `json:"tag"`
	} `json:"process"`
	PTY   *pty `json:"pty"`
	Input struct {
		Stdin []byte `json:"stdin"`
		PTY   []byte `json:"pty"`
	} `json:"input"`
	// Signal is an enum, which may come as its name or its number.
	Signal any `json:"signal"`
}

func (r processRequest) selector() sandboxio.Selector {
	if r.Process.Tag != "" {
		return sandboxio.ByTag(r.Process.Tag)
	}
	return sandboxio.ByPID(r.Process.PID)
}

func processEvent(kind string, content any) any {
	return map[string]any{"event": map[string]any{kind: content}}
}

// workingFolder takes a relative one from the user's home.
func workingFolder(given, fromTemplate string) string {
	folder := cmp.Or(given, fromTemplate, "~")
	if path.IsAbs(folder) || folder == "~" || strings.HasPrefix(folder, "~/") {
		return folder
	}
	return "~/" + folder
}

func startProcess(s *stream, request startRequest) error {
	if request.Process.Cmd == "" {
		return invalid("process.cmd is required")
	}
	// The holder keeps the timeout, so that it also ends a process whose caller has left.
	output, err := s.inside.StartAttached(s.Context(), jobs.Process{
		Command: jobs.Command{Argv: append([]string{request.Process.Cmd}, request.Process.Args...)},
		Cwd:     workingFolder(request.Process.Cwd, s.sandbox.Labels[labelWorkdir]), User: s.user, Env: request.Process.Envs,
		Tag: request.Tag, Terminal: request.PTY.terminal(), OpenStdin: request.Stdin == nil || *request.Stdin,
		TimeoutS: min(s.timeout.Seconds(), jobs.MaxTTLS),
	})
	if errors.Is(err, fs.ErrNotExist) {
		return invalid("%v", err)
	}
	if err != nil {
		return err
	}
	return s.relayOutput(s.Context(), output)
}

func connectToProcess(s *stream, request processRequest) error {
	ctx, cancel := s.bounded()
	defer cancel()
	output, err := s.inside.Attach(ctx, request.selector(), sandboxio.FromNow)
	if err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	if output.Process.Ended {
		_ = output.Close()
		return refuse(http.StatusNotFound, "the process has ended")
	}
	return s.relayOutput(ctx, output)
}

func (s *stream) relayOutput(ctx context.Context, output *sandboxio.Output) error {
	defer output.Close()
	if err := s.send(processEvent("start", map[string]int{"pid": output.Process.PID})); err != nil {
		return err
	}
	err := s.relay(ctx, processEvent("keepalive", none{}), func() (any, error) {
		piece, err := output.Next()
		kind := "stdout"
		if output.Process.Terminal {
			kind = "pty"
		} else if piece.Stderr {
			kind = "stderr"
		}
		return processEvent("data", map[string][]byte{kind: piece.Data}), err
	})
	switch {
	case err != nil:
		return err
	case output.Exit.Limit == "time":
		return errDeadline
	case output.Exit.Signal != "" && s.hasStopped():
		return errGone
	}
	return s.send(processEvent("end", describeExit(*output.Exit)))
}

func describeExit(exit jobs.ProcessExit) map[string]any {
	status := fmt.Sprint("exit status ", exit.ExitCode)
	if exit.Signal != "" {
		status = "signal: " + cmp.Or(map[string]string{"SIGKILL": "killed", "SIGTERM": "terminated"}[exit.Signal], exit.Signal)
	}
	end := map[string]any{"exitCode": exit.ExitCode, "exited": exit.Signal == "", "status": status}
	if exit.ExitCode != 0 {
		if end["error"] = status; exit.Limit != "" {
			end["error"] = fmt.Sprintf("%s, at the sandbox's limit on %s", status, exit.Limit)
		}
	}
	return end
}

func listProcesses(v *visit, _ none) (any, error) {
	type info struct {
		PID    int           `json:"pid"`
		Tag    string        `json:"tag,omitempty"`
		Config processConfig `json:"config"`
	}
	all, err := v.inside.Processes(v.Context(), false)
	running := []info{}
	for _, process := range all {
		if !process.Ended && process.Tag != sudoTag && len(process.Command) > 0 {
			running = append(running, info{process.PID, process.Tag, processConfig{Cmd: process.Command[0], Args: process.Command[1:], Cwd: process.Cwd}})
		}
	}
	return map[string]any{"processes": running}, err
}

func sendInput(v *visit, request processRequest) (any, error) {
	return none{}, v.inside.Input(v.Context(), request.selector(), bytes.NewReader(append(request.Input.Stdin, request.Input.PTY...)))
}

func closeStdin(v *visit, request processRequest) (any, error) {
	return none{}, v.inside.CloseInput(v.Context(), request.selector())
}

func resizeTerminal(v *visit, request processRequest) (any, error) {
	if request.PTY == nil {
		return none{}, nil
	}
	return none{}, v.inside.Resize(v.Context(), request.selector(), *request.PTY.terminal())
}

func sendSignal(v *visit, request processRequest) (any, error) {
	switch fmt.Sprint(request.Signal) {
	case "SIGNAL_SIGTERM", "15":
		return none{}, v.inside.Signal(v.Context(), request.selector(), "SIGTERM")
	case "SIGNAL_SIGKILL", "9":
		// Unlike a signal, Kill waits for the process to be gone, which callers count on.
		process, err := v.inside.Process(v.Context(), request.selector())
		if err == nil && process.Ended {
			err = refuse(http.StatusNotFound, "the process has ended")
		}
		if err != nil {
			return nil, err
		}
		return none{}, v.inside.Kill(v.Context(), sandboxio.ByID(process.ID))
	}
	return nil, invalid("signal must be SIGNAL_SIGTERM or SIGNAL_SIGKILL")
}

// runToEnd runs a process for the door's own purposes. If that fails, complaint has its last output.
func runToEnd(ctx context.Context, inside sandboxio.Client, process jobs.Process) (complaint string, err error) {
	output, err := inside.StartAttached(ctx, process)
	if err != nil {
		return "", err
	}
	defer output.Close()
	var last []byte
	for output.Exit == nil {
		piece, err := output.Next()
		if err != nil && output.Exit == nil {
			return "", err
		}
		last = append(last, piece.Data...)
		last = last[max(len(last)-500, 0):]
	}
	if output.Exit.ExitCode == 0 {
		return "", nil
	}
	return fmt.Sprintf("%s: %s", describeExit(*output.Exit)["error"], bytes.TrimSpace(last)), nil
}
