package fusion

import (
	"bufio"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/intake"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/jsonstream"
)

// RunCodeResponse is the answer to POST /run_code.
type RunCodeResponse struct {
	Status          string            `json:"status" enum:"Success,Failed,SandboxError"`
	Message         string            `json:"message"`
	CompileResult   *RunCodeStep      `json:"compile_result"`
	RunResult       *RunCodeStep      `json:"run_result"`
	ExecutorPodName string            `json:"executor_pod_name"`
	Files           map[string][]byte `json:"files"`
}

// RunCodeStep is how the compiler or the program ended.
type RunCodeStep struct {
	Status        string  `json:"status" enum:"Finished,Error,TimeLimitExceeded"`
	ExecutionTime float64 `json:"execution_time" doc:"Seconds."`
	ReturnCode    *int    `json:"return_code"`
	Stdout        string  `json:"stdout"`
	Stderr        string  `json:"stderr"`
}

// Respond translates a result. Files is left empty, for Stream to fill.
func Respond(result jobs.Result) RunCodeResponse {
	response := RunCodeResponse{Message: result.Message, ExecutorPodName: result.Worker, Files: map[string][]byte{}}
	switch result.Status {
	case jobs.StatusSucceeded:
		response.Status = "Success"
	case jobs.StatusFailed, jobs.StatusTimeout, jobs.StatusOutOfMemory:
		response.Status = "Failed"
	default:
		// Not the program's doing, so nothing here may look like a verdict on it.
		response.Status = "SandboxError"
		return response
	}
	for i, step := range result.Steps {
		if i == len(result.Steps)-1 {
			step.Output = result.Output
		}
		if step.Kind == jobs.KindBuild {
			response.CompileResult = translateStep(step)
		} else {
			response.RunResult = translateStep(step)
		}
	}
	return response
}

func translateStep(step jobs.StepResult) *RunCodeStep {
	const signalled = 128
	translated := &RunCodeStep{Status: "Finished", ExecutionTime: step.WallMS / 1000, ReturnCode: step.ExitCode, Stdout: step.Stdout, Stderr: step.Stderr}
	switch {
	case step.Status == jobs.StatusTimeout:
		translated.Status, translated.ReturnCode = "TimeLimitExceeded", nil
	case step.Signal != nil:
		translated.ReturnCode = new(signalled + int(unix.SignalNum(*step.Signal)))
	case step.Status == jobs.StatusOutOfMemory && (step.ExitCode == nil || *step.ExitCode == 0):
		// It was a child that was killed.
		translated.ReturnCode = new(signalled + int(unix.SIGKILL))
	}
	return translated
}

// Fetched gives the artifact for each of fetch_files that exists, by the name that the caller wrote.
func (c Call) Fetched(result jobs.Result) map[string]jobs.Artifact {
	found := map[string]jobs.Artifact{}
	for _, name := range c.fetch {
		if i := slices.IndexFunc(result.Artifacts, func(a jobs.Artifact) bool { return a.Path == intake.Relative(name) }); i >= 0 {
			found[name] = result.Artifacts[i]
		}
	}
	return found
}

// Stream writes the response with these files, none of which is held in memory. After an error the JSON is unfinished.
func (r RunCodeResponse) Stream(to io.Writer, files map[string]io.Reader) error {
	// The buffer keeps its first error for Flush.
	out := bufio.NewWriterSize(to, 64<<10)
	// Files is the last field, so the last two bytes close it and the response.
	if err := jsonstream.Encode(&withoutEnd{to: out, size: len("}}")}, r, false); err != nil {
		return err
	}
	separator := ""
	for name, content := range files {
		key, _ := json.Marshal(name) // any string can be
		fmt.Fprintf(out, `%s%s:"`, separator, key)
		encoder := base64.NewEncoder(base64.StdEncoding, out)
		_, err := io.Copy(encoder, content)
		if err := errors.Join(err, encoder.Close(), out.WriteByte('"')); err != nil {
			return err
		}
		separator = ","
	}
	_, _ = out.WriteString("}}\n")
	return out.Flush()
}

// withoutEnd passes on all but the last size bytes that are written to it.
type withoutEnd struct {
	to   io.Writer
	size int
	held []byte
}

func (w *withoutEnd) Write(p []byte) (int, error) {
	w.held = append(w.held, p...)
	passed, err := w.to.Write(w.held[:max(len(w.held)-w.size, 0)])
	w.held = slices.Delete(w.held, 0, passed)
	return len(p), err
}
