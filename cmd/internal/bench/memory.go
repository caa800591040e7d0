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
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/tools"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/jsonstream"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

// bulkyJob is a job whose input or output is as costly to hold as the limits allow.
type bulkyJob struct {
	name string
	job  jobs.Job
	// inputBytes is the size of the job's data, and stdout what it must print.
	inputBytes int
	stdout     string
}

// bulkyJobs have data of the given share of the full sizes.
func bulkyJobs(share float64) []bulkyJob {
	mebibytes := func(count float64) int { return max(int(count*share*(1<<20)), 1) }
	fill := func(letter string, size int) string { return strings.Repeat(letter, size/len(letter)) }
	counting := func(name, command string, size int, job jobs.Job) bulkyJob {
		job.Command, job.Limits = jobs.Command{Shell: command + " | wc -c"}, jobs.Limits{TimeoutS: 120}
		return bulkyJob{name, job, size, fmt.Sprintln(size)}
	}
	stdin := func(name, text string) bulkyJob { return counting(name, "cat", len(text), jobs.Job{Stdin: text}) }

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
	return []bulkyJob{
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

// memory gives each bulky job a new worker and gateway, and takes it through every way in and out of them.
// A peak may be 5 times the job's and result's data, plus 100 MB.
func memory(ctx context.Context, l *lab) error {
	for _, bulky := range bulkyJobs(min(l.Scale, 1)) {
		if err := l.peaks(ctx, bulky); err != nil {
			return fmt.Errorf("%s: %w", bulky.name, err)
		}
	}
	return nil
}

func (l *lab) peaks(ctx context.Context, bulky bulkyJob) error {
	worker, err := l.service(ctx, "worker", "SANDPIT_WARM=none")
	if err != nil {
		return err
	}
	defer worker.stop()
	gateway, err := l.service(ctx, "serve")
	if err != nil {
		return err
	}
	defer gateway.stop()
	bulky.job.Language, bulky.job.Runtime = "bash", l.Runtime
	result, err := l.everyWay(ctx, gateway.url, bulky)
	if err == nil && bulky.job.Stdin != "" {
		err = cmp.Or(l.overRunCode(ctx, gateway.url, bulky), l.overMCP(ctx, gateway.url, bulky))
	}
	if err != nil {
		return err
	}
	size := bulky.inputBytes + outputSize(result.Output)
	for _, step := range result.Steps {
		size += outputSize(step.Output)
	}
	const mebibyte = 1 << 20
	bound := (5*float64(size) + 100e6) / mebibyte
	l.record(bulky.name+": worker's peak", worker.peakMB(), "MB")
	l.record(bulky.name+": worker's peak / bound", worker.peakMB()/bound, "x", atMost(1))
	l.record(bulky.name+": gateway's peak", gateway.peakMB(), "MB")
	l.record(bulky.name+": gateway's peak / bound", gateway.peakMB()/bound, "x", atMost(1))
	return nil
}

func outputSize(output jobs.Output) int {
	return len(output.Stdout) + len(output.Stderr) + len(output.StdoutBase64) + len(output.StderrBase64)
}

// everyWay runs the job for a caller who waits, sends it again over HTTP and NATS, and fetches its result and its page.
// It then runs it for a caller who follows the output.
func (l *lab) everyWay(ctx context.Context, url string, bulky bulkyJob) (result jobs.Result, err error) {
	job := bulky.job
	job.ID = jobs.NewID()
	submit := func() error { return l.exchange(ctx, http.MethodPost, url+"/v1/jobs?wait=true", job, &result) }
	for _, way := range []func() error{
		submit,
		submit,
		func() error { return l.exchange(ctx, http.MethodGet, url+"/v1/jobs/"+job.ID, nil, &result) },
		func() (err error) { result, err = l.run(ctx, job); return err },
	} {
		result = jobs.Result{}
		if err := way(); err != nil {
			return result, err
		}
		if result.Status != jobs.StatusSucceeded || result.Stdout != bulky.stdout {
			return result, fmt.Errorf("the job ended as %s with %d bytes of stdout, %.40q: %s", result.Status, len(result.Stdout), result.Stdout, result.Message)
		}
	}
	if _, err := l.request(ctx, http.MethodGet, url+"/jobs/"+result.Queue+"/"+job.ID, nil); err != nil {
		return result, err
	}
	job.ID = jobs.NewID()
	message, err := broker.NewMessage(job)
	if err == nil {
		_, err = l.broker.Publish(ctx, message)
	}
	if err != nil {
		return result, err
	}
	events, err := l.request(ctx, http.MethodGet, url+"/v1/jobs/"+job.ID+"/output", nil)
	if err == nil && !bytes.Contains(events, []byte(`"status":"succeeded"`)) {
		err = errors.New("the job's output does not end in success")
	}
	return result, err
}

func (l *lab) overRunCode(ctx context.Context, url string, bulky bulkyJob) error {
	var answer fusion.RunCodeResponse
	request := fusion.RunCodeRequest{Language: "bash", Code: &bulky.job.Command.Shell, Stdin: bulky.job.Stdin, RunTimeout: 60, CompileTimeout: 60}
	err := l.exchange(ctx, http.MethodPost, url+"/run_code", request, &answer)
	if err == nil && (answer.RunResult == nil || answer.RunResult.Stdout != bulky.stdout) {
		err = fmt.Errorf("/run_code gave %s: %s", answer.Status, answer.Message)
	}
	return err
}

// overMCP leaves out a job that is too large for one message.
func (l *lab) overMCP(ctx context.Context, url string, bulky bulkyJob) error {
	arguments, _, err := jsonstream.Measure(map[string]string{"language": "bash", "code": bulky.job.Command.Shell, "stdin": bulky.job.Stdin}, tools.MaxMessageBytes)
	if arguments == nil {
		return err
	}
	call := fmt.Appendf(nil, `{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"run_code","arguments":%s}}`, arguments)
	answer, err := send(ctx, http.MethodPost, url+"/mcp", call, http.Header{
		"Authorization": {"Bearer " + l.settings["SANDPIT_TOKEN"]},
		"Content-Type":  {"application/json"}, "Accept": {"application/json, text/event-stream"},
	})
	if err == nil && !bytes.Contains(answer, []byte(`\n`+strings.TrimSpace(bulky.stdout)+`\n`)) {
		err = fmt.Errorf("MCP gave %.300s", answer)
	}
	return err
}

// exchange sends JSON without HTML escapes, which would take a job past the limit on its text.
func (l *lab) exchange(ctx context.Context, method, url string, body, answer any) error {
	var text bytes.Buffer
	if body != nil {
		if err := jsonstream.Encode(&text, body, false); err != nil {
			return err
		}
	}
	reply, err := l.request(ctx, method, url, text.Bytes())
	return cmp.Or(err, json.Unmarshal(reply, answer))
}
