package e2b

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/intake"
	"github.com/sandpit-run/sandpit/jobs"
)

const (
	// followAfter spares the quick cells, which are most, the reading of live output.
	followAfter = 100 * time.Millisecond
	// holdFor is how long output may be held back: part of a line, as one print must make one event, and stderr,
	// as only the result tells whether its end is a traceback, which belongs to the error.
	holdFor        = time.Second
	keepaliveEvery = 5 * time.Second
)

type executeRequest struct {
	Code      string            `json:"code"`
	ContextID string            `json:"context_id"`
	Language  string            `json:"language"`
	EnvVars   map[string]string `json:"env_vars"`
}

// execute runs a cell as a job.
func execute(v *visit) error {
	var request executeRequest
	if err := v.decode(&request); err != nil {
		return err
	}
	job, err := v.cellJob(request)
	if err != nil {
		return err
	}
	submitted, err := v.api.Submitter.Send(v.Call, job, true)
	if err != nil {
		return err
	}
	defer submitted.Close()
	v.Header().Del("Location")
	v.Header().Set("Content-Type", "application/x-ndjson")
	v.Header().Set("X-Accel-Buffering", "no")
	v.WriteHeader(http.StatusOK)
	reply := &execution{visit: v}
	result, err := reply.await(submitted)
	if err != nil {
		// A caller who leaves interrupts the cell.
		ctx, cancel := afterwards(v.Context())
		defer cancel()
		return errors.Join(err, v.api.Broker.Cancel(ctx, v.queue, submitted.ID))
	}
	if result.Status != jobs.StatusSucceeded && (result.Cell == nil || result.Cell.ErrorName == "") && v.hasStopped() {
		return cmp.Or[error](v.FlushError(), errGone)
	}
	return reply.finish(result)
}

func (v *visit) cellJob(request executeRequest) (job jobs.Job, err error) {
	var chosen codeContext
	switch {
	case request.ContextID != "" && request.Language != "":
		err = invalid("give context_id or language, not both")
	case request.ContextID != "":
		chosen, err = v.findContext(request.ContextID)
	default:
		chosen, err = v.defaultContext(request.Language)
	}
	if err != nil {
		return job, err
	}
	// E2B's interpreters are root's.
	job = jobs.Job{
		Queue: v.queue, Sandbox: v.sandbox.ID, Context: chosen.ID, Language: ourLanguages[chosen.Language], User: "root",
		Code: cmp.Or(request.Code, "\n"), Env: request.EnvVars,
	}
	// Later cells stay in whichever folder the code has moved to.
	if interpreter, err := v.inside.Process(v.Context(), chosen.interpreter()); errors.Is(err, fs.ErrNotExist) || interpreter.Ended {
		job.Cwd = chosen.Cwd
	} else if err != nil {
		return job, err
	}
	// The SDKs keep the time themselves, and leave when it is up.
	offers, err := v.api.offers(v.Context(), v.queue)
	job.Limits.TimeoutS = jobs.MaxTTLS
	for _, offer := range offers {
		job.Limits.TimeoutS = min(job.Limits.TimeoutS, offer.MaxLimits.TimeoutS, offer.MaxJobS)
	}
	return job, err
}

// execution is the reply to a cell, one event to a line.
type execution struct {
	*visit
	// stdoutSent and stderrSent count the bytes that went out while the cell ran.
	stdoutSent, stderrSent int
	err                    error
}

func (e *execution) emit(kind string, event map[string]any) {
	if event["type"] = kind; e.err == nil {
		e.err = json.NewEncoder(e).Encode(event)
	}
}

func (e *execution) emitText(kind string, text []byte) (sent int) {
	if len(text) > 0 {
		e.emit(kind, map[string]any{"text": string(text), "timestamp": time.Now().UnixNano()})
	}
	return len(text)
}

func exact(text string, notText []byte) []byte {
	if notText != nil {
		return notText
	}
	return []byte(text)
}

// await passes live output on until there is a result.
func (e *execution) await(submitted *intake.Submitted) (result jobs.Result, err error) {
	var group sync.WaitGroup
	defer group.Wait()
	ctx, cancel := context.WithCancel(e.Context())
	defer cancel()
	frames, finished := make(chan jobs.Frame), make(chan error, 1)
	var found jobs.Result
	group.Go(func() {
		var err error
		found, err = submitted.Result(ctx, e.Results.Load)
		finished <- err
	})
	follow := func() {
		// Whatever this misses is in the result.
		_ = e.api.Broker.Follow(ctx, e.queue, submitted.ID, 0, e.Results.State, func(frame jobs.Frame) error {
			select {
			case frames <- frame:
			case <-ctx.Done():
			}
			return ctx.Err()
		})
	}
	var line, stderr []byte
	var release <-chan time.Time
	for begin, keepalive := time.After(followAfter), time.Tick(keepaliveEvery); e.err == nil; e.err = cmp.Or(e.err, e.FlushError()) {
		select {
		case err := <-finished:
			return found, err
		case <-begin:
			group.Go(follow)
		case <-keepalive:
			e.emit("keepalive", map[string]any{})
		case <-release:
			e.stdoutSent, e.stderrSent = e.stdoutSent+e.emitText("stdout", line), e.stderrSent+e.emitText("stderr", stderr)
			line, stderr, release = nil, nil, nil
		case frame := <-frames:
			if data := exact(frame.Data, frame.Base64); frame.Type == jobs.FrameStdout {
				line = append(line, data...)
				sent := e.emitText("stdout", line[:bytes.LastIndexByte(line, '\n')+1])
				e.stdoutSent, line = e.stdoutSent+sent, line[sent:]
			} else {
				stderr = append(stderr, data...)
			}
			if len(line)+len(stderr) == 0 {
				release = nil
			} else if release == nil {
				release = time.After(holdFor)
			}
		}
	}
	return result, e.err
}

// unsent gives the rest of a stream. If some was dropped, what is kept is its first and last halves.
func unsent(kept []byte, dropped int64, sent int) []byte {
	if half := len(kept) / 2; sent > half {
		sent = max(half, sent-int(dropped))
	}
	return kept[min(sent, len(kept)):]
}

func (e *execution) finish(result jobs.Result) error {
	cell := *cmp.Or(result.Cell, &jobs.Cell{})
	if cell.Count > 0 {
		e.emit("number_of_executions", map[string]any{"execution_count": cell.Count})
	}
	e.emitText("stdout", unsent(exact(result.Stdout, result.StdoutBase64), result.StdoutDropped, e.stdoutSent))
	stderr := exact(result.Stderr, result.StderrBase64)
	traceback, rest := stderr[len(stderr)-min(max(cell.TracebackBytes, 0), len(stderr)):], unsent(stderr, result.StderrDropped, e.stderrSent)
	e.emitText("stderr", rest[:max(len(rest)-len(traceback), 0)])
	if dropped := result.StdoutDropped + result.StderrDropped; dropped > 0 || cell.DisplaysDropped > 0 {
		e.emitText("stderr", fmt.Appendf(nil, "Sandpit left out up to %d bytes of output and %d results, which were past its limits.\n", dropped, cell.DisplaysDropped))
	}
	for i, display := range result.Displays {
		e.emit("result", describeDisplay(display, cell.Value != nil && *cell.Value == i))
	}
	if result.Status != jobs.StatusSucceeded {
		name, value := cell.ErrorName, cell.ErrorValue
		if name == "" {
			name, value = cmp.Or(errorNames[result.Status], "ExecutionError"), result.Message
		}
		e.emit("error", map[string]any{"name": name, "value": value, "traceback": string(traceback)})
	}
	e.emit("end_of_execution", map[string]any{})
	return e.err
}

// errorNames are for a cell that ended with no exception.
var errorNames = map[jobs.Status]string{jobs.StatusTimeout: "TimeoutError", jobs.StatusOutOfMemory: "MemoryError"}

// formats gives a result's field for each media type that has one. The image of the interpreter adds the last two types.
var formats = map[string]string{
	"text/plain": "text", "text/html": "html", "text/markdown": "markdown", "text/latex": "latex",
	"image/svg+xml": "svg", "image/png": "png", "image/jpeg": "jpeg", "application/pdf": "pdf",
	"application/javascript": "javascript", "application/json": "json", "e2b/data": "data", "e2b/chart": "chart",
}

func describeDisplay(display jobs.Display, isMain bool) map[string]any {
	result, extra := map[string]any{"is_main_result": isMain}, map[string]any{}
	for mediaType, content := range display {
		var value any = content
		field := formats[mediaType]
		if field == "text" {
			value = unquote(content)
		} else if (slices.Contains([]string{"json", "data", "chart"}, field) || strings.HasSuffix(mediaType, "+json")) && json.Valid([]byte(content)) {
			value = json.RawMessage(content)
		}
		if field != "" {
			result[field] = value
		} else {
			extra[mediaType], result["extra"] = value, extra
		}
	}
	return result
}

// unquote drops the quotes around a string's representation, as E2B does.
func unquote(text string) string {
	if last := len(text) - 1; last > 0 && text[0] == text[last] && (text[0] == '\'' || text[0] == '"') {
		return text[1:last]
	}
	return text
}
