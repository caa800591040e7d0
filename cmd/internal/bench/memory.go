package bench

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/fusion"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/mcp"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/jsonstream"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

// largeJob is a job whose input or output is as costly to hold as the limits allow.
type largeJob struct {
	name string
	job  jobs.Job
	// inputBytes is the size of the job's data, and stdout what it must print.
	inputBytes int
	stdout     string
}

// largeJobs have data of the given share of the full sizes.
func largeJobs(share float64) []largeJob {
	mebibytes := func(count float64) int { return max(int(count*share*(1<<20)), 1) }
	fill := func(letter string, size int) string { return strings.Repeat(letter, size/len(letter)) }
	counting := func(name, command string, size int, job jobs.Job) largeJob {
		job.Command, job.Limits = jobs.Command{Shell: command + " | wc -c"}, jobs.Limits{TimeoutS: 120}
		return largeJob{name, job, size, fmt.Sprintln(size)}
	}
	stdin := func(name, text string) largeJob { return counting(name, "cat", len(text), jobs.Job{Stdin: text}) }

	files := make([]jobs.File, 5000)
	for i := range files {
		files[i] = jobs.File{Path: fmt.Sprint("in/", i), Content: fill("\x00", mebibytes(15)/len(files)+1)}
	}
	binary := bytes.Repeat([]byte{0xff}, mebibytes(63))

	outputBytes := mebibytes(16)
	limits := jobs.Limits{TimeoutS: 120, OutputBytes: outputBytes}
	nuls := fmt.Sprintf("head -c %d /dev/zero", outputBytes)
	both := func(command string) string { return command + "; " + command + " >&2" }
	step := jobs.Step{Command: jobs.Command{Shell: both(nuls)}, Limits: limits}
	quotes := fmt.Sprintf(`head -c %d /dev/zero | tr '\0' '"'`, outputBytes/128)
	quoting := jobs.Step{Command: jobs.Command{Shell: both(quotes)}, Limits: limits}
	word := fill("\x01", 21)
	words := slices.Repeat([]string{word}, int(9999*share))
	wordy := slices.Repeat([]jobs.Step{{Command: jobs.Command{Argv: append([]string{"true"}, words...)}}}, 24)
	return []largeJob{
		stdin("stdin of <", fill("<", mebibytes(40))),
		stdin("stdin of NUL", fill("\x00", mebibytes(15.9))),
		stdin("stdin of U+2028", fill("\u2028", mebibytes(47))),
		stdin("stdin of < that fits MCP", fill("<", mebibytes(15.9))),
		stdin("stdin of NUL that fits MCP", fill("\x00", mebibytes(2.6))),
		{"many short arguments", jobs.Job{Steps: wordy}, len(wordy) * len(words) * len(word), ""},
		counting("many files of NUL", "cat in/*", len(files)*len(files[0].Content), jobs.Job{Files: files}),
		counting("a binary file", "cat in", len(binary), jobs.Job{Files: []jobs.File{{Path: "in", Base64: binary}}}),
		{"output of NUL", jobs.Job{Code: both(nuls), Limits: limits}, 0, fill("\x00", outputBytes)},
		{"output that is not UTF-8", jobs.Job{Code: both(nuls + ` | tr '\0' '\377'`), Limits: limits}, 0, "\ufffd"},
		{"steps' output of NUL", jobs.Job{Steps: []jobs.Step{step, step}}, 0, fill("\x00", outputBytes)},
		{"many steps' output of quotes", jobs.Job{Steps: slices.Repeat([]jobs.Step{quoting}, 64)}, 0, fill(`"`, outputBytes/128)},
	}
}

// memory gives each large job a new worker and gateway, and takes it through every way in and out of them.
// A peak may be 5 times the job's and result's data, plus 100 MB.
func memory(ctx context.Context, s *stack) error {
	for _, large := range largeJobs(min(s.Scale, 1)) {
		if err := s.peaks(ctx, large); err != nil {
			return fmt.Errorf("%s: %w", large.name, err)
		}
	}
	return nil
}

func (s *stack) peaks(ctx context.Context, large largeJob) error {
	worker, err := s.service(ctx, "worker", "SANDPIT_WARM=none")
	if err != nil {
		return err
	}
	defer worker.stop()
	gateway, err := s.service(ctx, "serve")
	if err != nil {
		return err
	}
	defer gateway.stop()
	large.job.Language, large.job.Runtime = "bash", s.Runtime
	result, err := s.throughEveryRoute(ctx, gateway.url, large)
	if err == nil && large.job.Stdin != "" {
		err = cmp.Or(s.overRunCode(ctx, gateway.url, large), s.overMCP(ctx, gateway.url, large))
	}
	if err != nil {
		return err
	}
	size := large.inputBytes + outputSize(result.Output)
	for _, step := range result.Steps {
		size += outputSize(step.Output)
	}
	const mebibyte = 1 << 20
	bound := (5*float64(size) + 100e6) / mebibyte
	s.record(large.name+": worker's peak", worker.peakMB(), "MB")
	s.record(large.name+": worker's peak / bound", worker.peakMB()/bound, "x", atMost(1))
	s.record(large.name+": gateway's peak", gateway.peakMB(), "MB")
	s.record(large.name+": gateway's peak / bound", gateway.peakMB()/bound, "x", atMost(1))
	return nil
}

func outputSize(output jobs.Output) int {
	return len(output.Stdout) + len(output.Stderr) + len(output.StdoutBase64) + len(output.StderrBase64)
}

// throughEveryRoute runs the job for a caller who waits, sends it again over HTTP and NATS, and fetches its result and its page.
// It then runs it for a caller who follows the output.
func (s *stack) throughEveryRoute(ctx context.Context, url string, large largeJob) (result jobs.Result, err error) {
	job := large.job
	job.ID = jobs.NewID()
	submit := func() error { return s.exchange(ctx, http.MethodPost, url+"/v1/jobs?wait=true", job, &result) }
	for _, way := range []func() error{
		submit,
		submit,
		func() error { return s.exchange(ctx, http.MethodGet, url+"/v1/jobs/"+job.ID, nil, &result) },
		func() (err error) { result, err = s.run(ctx, job); return err },
	} {
		result = jobs.Result{}
		if err := way(); err != nil {
			return result, err
		}
		if result.Status != jobs.StatusSucceeded || result.Stdout != large.stdout {
			return result, fmt.Errorf("the job ended as %s with %d bytes of stdout, %.40q: %s", result.Status, len(result.Stdout), result.Stdout, result.Message)
		}
	}
	if _, err := s.request(ctx, http.MethodGet, url+"/jobs/"+result.Queue+"/"+job.ID, nil); err != nil {
		return result, err
	}
	job.ID = jobs.NewID()
	message, err := broker.NewMessage(job)
	if err == nil {
		_, err = s.broker.Publish(ctx, message)
	}
	if err != nil {
		return result, err
	}
	events, err := s.request(ctx, http.MethodGet, url+"/v1/jobs/"+job.ID+"/output", nil)
	if err == nil && !bytes.Contains(events, []byte(`"status":"succeeded"`)) {
		err = errors.New("the job's output does not end in success")
	}
	return result, err
}

func (s *stack) overRunCode(ctx context.Context, url string, large largeJob) error {
	var answer fusion.RunCodeResponse
	request := fusion.RunCodeRequest{Language: "bash", Code: &large.job.Command.Shell, Stdin: large.job.Stdin, RunTimeout: 60, CompileTimeout: 60}
	err := s.exchange(ctx, http.MethodPost, url+"/run_code", request, &answer)
	if err == nil && (answer.RunResult == nil || answer.RunResult.Stdout != large.stdout) {
		err = fmt.Errorf("/run_code gave %s: %s", answer.Status, answer.Message)
	}
	return err
}

// overMCP leaves out a job that is too large for one message.
func (s *stack) overMCP(ctx context.Context, url string, large largeJob) error {
	arguments, _, err := jsonstream.Measure(map[string]string{"language": "bash", "code": large.job.Command.Shell, "stdin": large.job.Stdin}, mcp.MaxMessageBytes)
	if arguments == nil {
		return err
	}
	call := fmt.Appendf(nil, `{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"run_code","arguments":%s}}`, arguments)
	answer, err := send(ctx, http.MethodPost, url+"/mcp", call, http.Header{
		"Authorization": {"Bearer " + s.settings["SANDPIT_TOKEN"]},
		"Content-Type":  {"application/json"}, "Accept": {"application/json, text/event-stream"},
	})
	if err == nil && !bytes.Contains(answer, []byte(`\n`+strings.TrimSpace(large.stdout)+`\n`)) {
		err = fmt.Errorf("MCP gave %.300s", answer)
	}
	return err
}

// exchange sends JSON without HTML escapes, which would take a job past the limit on its text.
func (s *stack) exchange(ctx context.Context, method, url string, body, answer any) error {
	var text bytes.Buffer
	if body != nil {
		if err := jsonstream.Encode(&text, body, false); err != nil {
			return err
		}
	}
	reply, err := s.request(ctx, method, url, text.Bytes())
	return cmp.Or(err, json.Unmarshal(reply, answer))
}
