package dashboard

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/web"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sender"
	"github.com/sandpit-run/sandpit/store"
)

type jobPage struct {
	jobs.Result
	Submitted    time.Time
	Token        string
	Input        input
	Attempts     []store.Attempt
	StepViews    []stepView
	TestViews    []jobs.TestResult
	DisplayViews []displayView
	Denied       int
	// Cancelling is set if a cancel was requested, and the job has not yet ended.
	Cancelling bool
	CSRFToken  string
	// ReplayID is the id that a replay from this page gets, so that a double click runs one job. It is empty if there can be none.
	ReplayID string
}

// input is the part of a job that its page may show. It has no field for the values of env, which can be secrets.
type input struct {
	// Missing says why the job cannot be shown.
	Missing                string
	Language, Code, Stdin  string
	From, Sandbox, Context string
	Commands, EnvNames     []string
	Allow                  []string
	Files                  []inputFile
}

type inputFile struct {
	Path, Text string
	Size       int64
}

// find looks up the job in the URL.
func (r *pageRequest) find(lookup broker.Lookup) (jobs.Result, error) {
	queue := r.request.PathValue("queue")
	if err := jobs.CheckQueue(queue); err != nil {
		return jobs.Result{}, err
	}
	return lookup(r.ctx, queue, r.request.PathValue("id"))
}

func (d *dashboard) job(r *pageRequest) error {
	if err := d.loads.Acquire(r.ctx, 1); err != nil {
		return err
	}
	defer d.loads.Release(1)
	result, err := r.find(d.ledger.Get)
	if err != nil {
		return err
	}
	page := jobPage{Result: result, CSRFToken: r.csrfToken, StepViews: viewSteps(result), TestViews: viewTests(result), DisplayViews: viewDisplays(result.Displays)}
	if page.Input, err = d.readInput(r.ctx, result); err != nil {
		return err
	}
	if result.Status.Finished() && page.Input.Missing == "" {
		page.ReplayID = jobs.NewID()
	}
	page.Language, page.Sandbox = cmp.Or(page.Language, page.Input.Language), cmp.Or(page.Sandbox, page.Input.Sandbox)
	if page.Attempts, err = d.store.Attempts(r.ctx, result.Queue, result.ID); err != nil {
		return err
	}
	// These two lookups can fail if the job has just moved on or NATS is down, and the page is still worth showing.
	if record, err := d.store.Summary(r.ctx, result.Queue, result.ID); err == nil {
		page.Submitted, page.Token = record.Submitted, record.Token
	} else if message, err := d.broker.Queued(r.ctx, result.Queue, result.ID); err == nil {
		page.Submitted = message.Submitted
	}
	if !result.Status.Finished() && d.broker.Check() == nil {
		page.Cancelling, _ = d.broker.Cancelled(r.ctx, result.Queue, result.ID)
	}
	for _, record := range result.Egress {
		if !record.Allowed {
			page.Denied++
		}
	}
	return r.render(http.StatusOK, "job", result.ID, page)
}

func (d *dashboard) readInput(ctx context.Context, result jobs.Result) (input, error) {
	if result.OutputExpired {
		return input{Missing: "The job's code has passed its retention."}, nil
	}
	var in input
	err := d.ledger.ReadJob(ctx, result.Queue, result.ID, func(text io.Reader) error {
		job, err := broker.DecodeJob(text)
		if _, invalid := errors.AsType[*jobs.InvalidError](err); invalid {
			in.Missing = "The job is not valid, so its code cannot be told from its env values, and is not shown."
			return nil
		}
		in = describe(job)
		return err
	})
	if errors.Is(err, broker.ErrNotFound) {
		return input{Missing: "The job's code is no longer stored."}, nil
	}
	return in, err
}

func describe(job jobs.Job) input {
	in := input{Language: job.Language, Code: job.Code, Stdin: job.Stdin, From: job.From, Sandbox: job.Sandbox, Context: job.Context}
	for _, step := range append([]jobs.Step{{Command: job.Command, Env: job.Env, Network: job.Network}}, job.Steps...) {
		if !step.Command.IsZero() {
			in.Commands = append(in.Commands, commandLine(step.Command))
		}
		if step.Network != nil {
			in.Allow = append(in.Allow, step.Network.Allow...)
		}
		in.EnvNames = slices.AppendSeq(in.EnvNames, maps.Keys(step.Env))
	}
	slices.Sort(in.EnvNames)
	slices.Sort(in.Allow)
	in.EnvNames, in.Allow = slices.Compact(in.EnvNames), slices.Compact(in.Allow)
	bytesLeft := 256 << 10
	for _, file := range job.Files {
		shown := inputFile{Path: file.Path, Size: int64(len(file.Content) + len(file.Base64))}
		if len(file.Content) <= bytesLeft {
			shown.Text, bytesLeft = file.Content, bytesLeft-len(file.Content)
		}
		in.Files = append(in.Files, shown)
	}
	return in
}

func commandLine(command jobs.Command) string {
	words := slices.Clone(command.Argv)
	for i, word := range words {
		if word == "" || strings.ContainsAny(word, " \t\n\"'\\") {
			words[i] = strconv.Quote(word)
		}
	}
	return command.Shell + strings.Join(words, " ")
}

type stepView struct {
	jobs.StepResult
	Gauges []gauge
}

// gauge shows how much of a limit was used.
type gauge struct {
	Name, Used, Limit string
	Percent           float64
}

func share(used, limit float64) float64 {
	if limit <= 0 {
		return 0
	}
	return tenths(min(100*used/limit, 100))
}

func viewSteps(result jobs.Result) (views []stepView) {
	for i, step := range result.Steps {
		counted := step.WallMS - step.StarvedMS
		limits, cpus := step.Limits, step.CPUMS/max(counted, 1)
		view := stepView{step, []gauge{
			{"Time", milliseconds(counted), milliseconds(limits.TimeoutS * 1000), share(counted, limits.TimeoutS*1000)},
			{"Memory", number(step.PeakMemoryMB) + " MB", count(int64(limits.MemoryMB)) + " MB", share(step.PeakMemoryMB, float64(limits.MemoryMB))},
			{"CPUs", strconv.FormatFloat(cpus, 'f', 2, 64), number(limits.CPUs), share(cpus, limits.CPUs)},
		}}
		if limits.CPUS > 0 {
			view.Gauges = append(view.Gauges, gauge{"CPU time", milliseconds(step.CPUMS), milliseconds(limits.CPUS * 1000), share(step.CPUMS, limits.CPUS*1000)})
		}
		output := step.Output
		if i == len(result.Steps)-1 {
			output = result.Output
		}
		if !result.OutputExpired {
			written := max(streamSize(output.Stdout, output.StdoutBase64)+output.StdoutDropped, streamSize(output.Stderr, output.StderrBase64)+output.StderrDropped)
			view.Gauges = append(view.Gauges,
				gauge{"Output", byteSize(written), byteSize(int64(limits.OutputBytes)), share(float64(written), float64(limits.OutputBytes))})
		}
		// The output of many steps is cut shorter, as the whole page is held in memory after escaping.
		if len(result.Steps) > 4 {
			maxBytes := 512 << 10 / len(result.Steps)
			view.Stdout, view.Stderr = clip(maxBytes, step.Stdout), clip(maxBytes, step.Stderr)
		}
		views = append(views, view)
	}
	return views
}

func streamSize(text string, exact []byte) int64 { return int64(cmp.Or(len(exact), len(text))) }

func (d *dashboard) cancel(r *pageRequest) error {
	result, err := r.find(d.ledger.State)
	if err != nil {
		return err
	}
	if !result.Status.Finished() {
		if err := d.broker.Cancel(r.ctx, result.Queue, result.ID); err != nil {
			return err
		}
		// Most cancels take effect at once. If this one does not, the page says that it is under way.
		ctx, stop := context.WithTimeout(r.ctx, time.Second)
		defer stop()
		_, _ = d.broker.Wait(ctx, result.Queue, result.ID, d.ledger.State)
	}
	return r.redirect(jobPath(result.Queue, result.ID))
}

// replay leads to the new job's page. What a worker would refuse is shown there, as that job's result.
func (d *dashboard) replay(r *pageRequest) error {
	original, err := r.find(d.ledger.State)
	if err != nil {
		return err
	}
	operator, err := d.sessions.secrets.Recheck(r.ctx, r.tokenID)
	if err != nil {
		return err
	}
	if err := d.loads.Acquire(r.ctx, 1); err != nil {
		return err
	}
	defer d.loads.Release(1)
	job, err := d.ledger.Replay(r.ctx, original.Queue, original.ID, nil)
	if err != nil {
		return err
	}
	job.ID = r.request.PostFormValue("new_id")
	message, err := broker.NewMessage(job)
	// The client would otherwise buffer the job, and send it after the page has said that it failed.
	if err = cmp.Or(err, d.broker.Check()); err != nil {
		return err
	}
	if _, err := d.broker.Publish(sender.NewContext(r.ctx, operator.Key()), message); err != nil {
		return err
	}
	return r.redirect(jobPath(message.Queue, message.ID))
}

// output sends frames as JSON Lines for one pageTimeout. The page then asks for more, so its session is checked again.
func (d *dashboard) output(r *pageRequest) error {
	after, err := strconv.ParseUint(cmp.Or(r.request.URL.Query().Get("after"), "0"), 10, 63)
	if err != nil {
		return web.Refuse(http.StatusBadRequest, "", "after: must be the seq of a frame")
	}
	result, err := r.find(d.ledger.State)
	if err != nil {
		return err
	}
	r.writer.Header().Set("Content-Type", "application/jsonl")
	r.writer.Header().Set("X-Accel-Buffering", "no")
	encoder, control := json.NewEncoder(r.writer), http.NewResponseController(r.writer)
	// After the end frame the page is loaded again, so it needs none of the result's output here.
	err = d.broker.Follow(r.ctx, result.Queue, result.ID, after, d.ledger.State, func(frame jobs.Frame) error {
		return cmp.Or(encoder.Encode(frame), control.Flush())
	})
	if err != nil && r.ctx.Err() == nil {
		d.log.Debug("live output was cut short", "error", err)
	}
	return nil
}

// artifact takes its path from the query, where no browser or router tidies it.
func (d *dashboard) artifact(r *pageRequest) error {
	name := r.request.URL.Query().Get("path")
	content, size, err := d.openArtifact(r, name)
	if err != nil {
		return err
	}
	defer content.Close()
	if err := web.Download(r.writer, r.request, name, size, content); err != nil {
		d.log.Debug("a download was cut short", "error", err)
	}
	return nil
}

func (d *dashboard) openArtifact(r *pageRequest, name string) (content io.ReadCloser, size int64, err error) {
	if err := d.loads.Acquire(r.ctx, 1); err != nil {
		return nil, 0, err
	}
	defer d.loads.Release(1)
	result, err := r.find(d.ledger.Get)
	if err != nil {
		return nil, 0, err
	}
	if result.OutputExpired {
		return nil, 0, web.Refuse(http.StatusGone, "", "The job's artifacts have passed their retention.")
	}
	// A download may take longer than a page.
	return d.broker.OpenArtifact(r.request.Context(), result, name)
}
