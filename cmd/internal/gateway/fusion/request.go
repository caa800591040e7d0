// Package fusion translates between jobs and SandboxFusion's run_code API, which RL trainers call.
package fusion

import (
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

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/intake"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/jsonstream"
)

const (
	defaultTimeoutS = 10
	// slackS is how long after both timeouts a caller is still answered. verl gives up after 10 s.
	slackS = 8
)

// RunCodeRequest is the body of POST /run_code. Unknown fields are ignored, and null is as good as absent.
type RunCodeRequest struct {
	Code           *string            `json:"code" nullable:"false"`
	Language       string             `json:"language" doc:"python, pytest, bash, cpp, go, rust, nodejs, typescript, or any other profile."`
	CompileTimeout float64            `json:"compile_timeout,omitempty" default:"10" doc:"Seconds."`
	RunTimeout     float64            `json:"run_timeout,omitempty" default:"10" doc:"Seconds."`
	MemoryLimitMB  float64            `json:"memory_limit_MB,omitempty" default:"-1" doc:"-1 is the worker's default."`
	Stdin          string             `json:"stdin,omitempty" nullable:"true"`
	Files          map[string]*string `json:"files,omitempty" doc:"Paths, and their content as base64."`
	FetchFiles     []string           `json:"fetch_files,omitempty"`
}

// Call is what must be remembered of a request until it is answered.
type Call struct {
	// Patience is how long after its arrival the caller must have an answer.
	Patience time.Duration
	fetch    []string
}

func invalid(field, format string, args ...any) error {
	return &jobs.InvalidError{Field: field, Problem: fmt.Sprintf(format, args...)}
}

// Read turns a request into a job. An error is the reader's, or a *jobs.InvalidError.
func Read(body io.Reader) (jobs.Job, Call, error) {
	request, err := decode(body)
	if err != nil {
		return jobs.Job{}, Call{}, err
	}
	job := jobs.Job{
		Language: request.Language,
		// A model's empty answer is a program too, where a job's empty code would count as missing.
		Code:        cmp.Or(*request.Code, "\n"),
		Stdin:       request.Stdin,
		Kind:        jobs.KindRun,
		Limits:      jobs.Limits{TimeoutS: request.RunTimeout, MemoryMB: int(max(request.MemoryLimitMB, 0))},
		BuildLimits: jobs.Limits{TimeoutS: request.CompileTimeout},
		// A job that started later could not be given its whole run time.
		StartWithinS: request.CompileTimeout + slackS - 1,
	}
	if strings.EqualFold(request.Language, "pytest") {
		job.Language, job.Command = "python", jobs.Command{Argv: []string{"python3", "-m", "pytest", "-p", "no:cacheprovider", "main.py"}}
	}
	for _, name := range slices.Sorted(maps.Keys(request.Files)) {
		if request.Files[name] == nil {
			continue
		}
		content, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(*request.Files[name], "=\r\n"))
		if err != nil {
			return jobs.Job{}, Call{}, invalid("files", "%.200q is not valid base64: %v", name, err)
		}
		job.Files = append(job.Files, jobs.File{Path: intake.Relative(name), Base64: content})
	}
	// The cap keeps an absurd timeout, which is refused later, from overflowing.
	call := Call{Patience: time.Duration(min(request.CompileTimeout+request.RunTimeout+slackS, math.MaxInt32) * float64(time.Second))}
	for _, name := range request.FetchFiles {
		// Any other path is missing from the workspace, and so is left out.
		if relative := intake.Relative(name); fs.ValidPath(relative) && relative != "." {
			job.Artifacts, call.fetch = append(job.Artifacts, intake.ExactGlob(relative)), append(call.fetch, name)
		}
	}
	return job, call, nil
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

// Field gives the request's name for a field of the job that was made from it.
func Field(jobField string) string {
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
