package fusion

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/danielgtaylor/huma/v2"
	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/intake"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/jsonstream"
)

const (
	defaultTimeoutS = 10
	// slackS is how long after both timeouts a caller is still answered. verl gives up after 10 s.
	slackS = 8
	// ignoredFile marks the names of files that SandboxFusion leaves out.
	ignoredFile = "IGNORE_THIS_FILE"
)

// RunCodeRequest is the body of POST /run_code. Unknown fields are ignored, and null is as good as absent.
type RunCodeRequest struct {
	Code           *string            `json:"code" nullable:"false"`
	Language       string             `json:"language" doc:"python, pytest, bash, cpp, go, go_test, rust, nodejs, typescript, java, junit, R, ruby, or any other profile."`
	CompileTimeout float64            `json:"compile_timeout,omitempty" default:"10" doc:"Seconds."`
	RunTimeout     float64            `json:"run_timeout,omitempty" default:"10" doc:"Seconds."`
	MemoryLimitMB  float64            `json:"memory_limit_MB,omitempty" default:"-1" doc:"-1 is the worker's default."`
	Stdin          string             `json:"stdin,omitempty" nullable:"true"`
	Files          map[string]*string `json:"files,omitempty" doc:"Paths, and their content as base64."`
	FetchFiles     []string           `json:"fetch_files,omitempty"`
}

// replyOptions is what must be remembered of a request until it is answered.
type replyOptions struct {
	// timeout is how long after its arrival the request's reply must begin, and overtime how much later it must end.
	timeout, overtime time.Duration
	fetchFiles        []string
}

func invalid(field, format string, args ...any) error {
	return &jobs.InvalidError{Field: field, Problem: fmt.Sprintf(format, args...)}
}

// readRequest turns a request into a job, which fit completes. An error is the reader's, or a *jobs.InvalidError.
func readRequest(body io.Reader) (jobs.Job, replyOptions, error) {
	request, err := decode(body)
	if err != nil {
		return jobs.Job{}, replyOptions{}, err
	}
	job := jobs.Job{
		Language: request.Language,
		// A model's empty answer is a program too, but a job with empty code would be refused.
		Code:        cmp.Or(*request.Code, "\n"),
		Stdin:       request.Stdin,
		Kind:        jobs.KindRun,
		Limits:      jobs.Limits{TimeoutS: request.RunTimeout, MemoryMB: int(max(request.MemoryLimitMB, 0))},
		BuildLimits: jobs.Limits{TimeoutS: request.CompileTimeout},
		// A job that started later than this could not be given its whole run time.
		StartWithinS: request.CompileTimeout + slackS - 1,
	}
	for _, name := range slices.Sorted(maps.Keys(request.Files)) {
		if request.Files[name] == nil || strings.Contains(name, ignoredFile) {
			continue
		}
		content, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(*request.Files[name], "=\r\n"))
		if err != nil {
			return jobs.Job{}, replyOptions{}, invalid("files", "%.200q is not valid base64: %v", name, err)
		}
		job.Files = append(job.Files, jobs.File{Path: intake.Relative(name), Base64: content})
	}
	options := replyOptions{timeout: seconds(request.CompileTimeout + request.RunTimeout + slackS)}
	options.overtime = overtime(seconds(request.CompileTimeout), seconds(request.RunTimeout))
	for _, name := range request.FetchFiles {
		// Any other path is missing from the workspace, and so is left out.
		if relative := intake.Relative(name); fs.ValidPath(relative) && relative != "." {
			job.Artifacts, options.fetchFiles = append(job.Artifacts, intake.ExactGlob(relative)), append(options.fetchFiles, name)
		}
	}
	return job, options, nil
}

// seconds has a cap, which keeps an absurd timeout from overflowing before it is refused.
func seconds(count float64) time.Duration {
	return time.Duration(min(count, math.MaxInt32) * float64(time.Second))
}

func decode(body io.Reader) (RunCodeRequest, error) {
	request := RunCodeRequest{CompileTimeout: defaultTimeoutS, RunTimeout: defaultTimeoutS}
	outline, err := jsonstream.ReadOutline(body)
	if err != nil {
		return request, err
	}
	err = outline.Unmarshal(bytes.TrimPrefix(outline.Text, []byte("\ufeff")), &request)
	wrongType, isWrongType := errors.AsType[*json.UnmarshalTypeError](err)
	switch memory := request.MemoryLimitMB; {
	case isWrongType && wrongType.Field != "":
		return request, invalid(wrongType.Field, "cannot be, or hold, this JSON %.40s", wrongType.Value)
	case isWrongType:
		return request, invalid("", "the request must be one JSON object")
	case err != nil:
		return request, invalid("", "the request is not valid JSON: %v", err)
	case request.Code == nil:
		return request, invalid("code", "is required")
	case request.RunTimeout <= 0:
		return request, invalid("run_timeout", "must be above 0")
	case request.CompileTimeout <= 0:
		return request, invalid("compile_timeout", "must be above 0")
	case memory < -1 || memory > math.MaxInt32 || memory != math.Trunc(memory):
		return request, invalid("memory_limit_MB", "must be a whole number of megabytes, or -1 for the default, not %g", memory)
	}
	return request, nil
}

// requestField returns the request's name for a field of the job that was made from it.
func requestField(jobField string) string {
	switch {
	case jobField == "limits.timeout_s":
		return "run_timeout"
	case jobField == "build_limits.timeout_s":
		return "compile_timeout"
	case jobField == "limits.memory_mb" || jobField == "limits":
		return "memory_limit_MB"
	case strings.HasPrefix(jobField, "artifacts"):
		return "fetch_files"
	case strings.HasPrefix(jobField, "files"):
		return "files"
	}
	return jobField
}

// RunCodeResponse is the answer to POST /run_code.
type RunCodeResponse struct {
	Status          string            `json:"status" enum:"Success,Failed,SandboxError"`
	Message         string            `json:"message"`
	CompileResult   *RunCodeStep      `json:"compile_result"`
	RunResult       *RunCodeStep      `json:"run_result"`
	ExecutorPodName string            `json:"executor_pod_name"`
	Files           map[string][]byte `json:"files"`
}

// TransformSchema makes the OpenAPI description say that either step can be null.
func (RunCodeResponse) TransformSchema(_ huma.Registry, schema *huma.Schema) *huma.Schema {
	for _, name := range []string{"compile_result", "run_result"} {
		schema.Properties[name] = &huma.Schema{OneOf: []*huma.Schema{schema.Properties[name], {Type: "null"}}}
	}
	return schema
}

// RunCodeStep is how the compiler or the program ended.
type RunCodeStep struct {
	Status        string  `json:"status" enum:"Finished,Error,TimeLimitExceeded"`
	ExecutionTime float64 `json:"execution_time" doc:"Seconds."`
	ReturnCode    *int    `json:"return_code"`
	Stdout        string  `json:"stdout"`
	Stderr        string  `json:"stderr"`
}

// newResponse translates a result. Files is left empty, for writeWithFiles to fill.
func newResponse(result jobs.Result) RunCodeResponse {
	response := RunCodeResponse{Message: result.Message, ExecutorPodName: result.Worker, Files: map[string][]byte{}}
	switch result.Status {
	case jobs.StatusSucceeded:
		response.Status = "Success"
	case jobs.StatusFailed, jobs.StatusTimeout, jobs.StatusOutOfMemory:
		response.Status = "Failed"
	default:
		// The program did not cause this, so nothing in the response may look like a verdict on it.
		response.Status = "SandboxError"
		return response
	}
	for i, step := range result.Steps {
		if i == len(result.Steps)-1 {
			step.Output = result.Output
		}
		response.Message = strings.TrimSpace(response.Message + describeCut(step, "stdout", step.StdoutDropped) + describeCut(step, "stderr", step.StderrDropped))
		// Only go test is detected as a build, and to SandboxFusion that is a run.
		if step.Kind == jobs.KindBuild && step.Rule == "" {
			response.CompileResult = translateStep(step)
		} else {
			response.RunResult = translateStep(step)
		}
	}
	return response
}

func describeCut(step jobs.StepResult, stream string, dropped int64) string {
	if dropped == 0 {
		return ""
	}
	return fmt.Sprintf(" The %s step's %s is past the limit of %d bytes, so %d bytes are missing from its middle.", step.Name, stream, step.Limits.OutputBytes, dropped)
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
		// Only a child process was killed, and the step must still not look like a success.
		translated.ReturnCode = new(signalled + int(unix.SIGKILL))
	}
	return translated
}

// writeWithFiles writes the response with these files, none of which is held in memory. After an error the JSON is unfinished.
func (r RunCodeResponse) writeWithFiles(to io.Writer, files map[string]io.Reader) error {
	// The buffer keeps its first error for Flush.
	out := bufio.NewWriterSize(to, 64<<10)
	// Files is the last field, so the last two bytes close it and the response.
	if err := jsonstream.Encode(&withoutEnd{to: out, size: len("}}")}, r, false); err != nil {
		return err
	}
	separator := ""
	for name, content := range files {
		key, _ := json.Marshal(name) // Any string can be marshalled.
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
