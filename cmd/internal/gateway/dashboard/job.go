package dashboard

import (
	"cmp"
	"context"
	"errors"
	"io"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
)

type jobPage struct {
	jobs.Result
	Submitted time.Time
	Input     input
	Tries     []store.Attempt
	StepViews []stepView
	Denied    int
	// Cancelling is set while a cancel waits for its effect.
	Cancelling bool
	FormKey    string
}

// input is all of a job that a page is given. It has no place for the values of env.
type input struct {
	// Missing says why the job cannot be shown.
	Missing               string
	Language, Code, Stdin string
	From                  string
	Commands, EnvNames    []string
	Allow                 []string
	Files                 []inputFile
}

type inputFile struct {
	Path, Text string
	Size       int64
}

// find looks up the job in the URL.
func (v *visit) find(lookup broker.Lookup) (jobs.Result, error) {
	queue := v.request.PathValue("queue")
	if err := jobs.CheckQueue(queue); err != nil {
		return jobs.Result{}, err
	}
	return lookup(v.ctx, queue, v.request.PathValue("id"))
}

func (d *dashboard) job(v *visit) error {
	if err := d.loads.Acquire(v.ctx, 1); err != nil {
		return err
	}
	defer d.loads.Release(1)
	result, err := v.find(d.ledger.Get)
	if err != nil {
		return err
	}
	page := jobPage{Result: result, FormKey: v.formKey, StepViews: viewSteps(result)}
	if page.Input, err = d.readInput(v.ctx, result); err != nil {
		return err
	}
	page.Language = cmp.Or(page.Language, page.Input.Language)
	if page.Tries, err = d.store.Attempts(v.ctx, result.Queue, result.ID); err != nil {
		return err
	}
	// The page is worth showing without these two, which a job's next move or an outage of NATS can take away.
	if record, err := d.store.Summary(v.ctx, result.Queue, result.ID); err == nil {
		page.Submitted = record.Submitted
	} else if message, err := d.broker.Queued(v.ctx, result.Queue, result.ID); err == nil {
		page.Submitted = message.Submitted
	}
	if !result.Status.Finished() && d.broker.Check() == nil {
		page.Cancelling, _ = d.broker.Cancelled(v.ctx, result.Queue, result.ID)
	}
	for _, record := range result.Egress {
		if !record.Allowed {
			page.Denied++
		}
	}
	return d.render(v, http.StatusOK, "job", result.ID, page)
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
	in := input{Language: job.Language, Code: job.Code, Stdin: job.Stdin, From: job.From}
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
	room := 256 << 10
	for _, file := range job.Files {
		shown := inputFile{Path: file.Path, Size: int64(len(file.Content) + len(file.Base64))}
		if len(file.Content) <= room {
			shown.Text, room = file.Content, room-len(file.Content)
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

// gauge is use against a limit.
type gauge struct {
	Name, Used, Limit string
	Percent           float64
}

func viewSteps(result jobs.Result) (views []stepView) {
	share := func(used, limit float64) float64 {
		if limit <= 0 {
			return 0
		}
		return tenths(min(100*used/limit, 100))
	}
	for i, step := range result.Steps {
		limits, cpus := step.Limits, step.CPUMS/max(step.WallMS, 1)
		view := stepView{step, []gauge{
			{"Time", milliseconds(step.WallMS), milliseconds(limits.TimeoutS * 1000), share(step.WallMS, limits.TimeoutS*1000)},
			{"Memory", number(step.PeakMemoryMB) + " MB", count(int64(limits.MemoryMB)) + " MB", share(step.PeakMemoryMB, float64(limits.MemoryMB))},
			{"CPUs", strconv.FormatFloat(cpus, 'f', 2, 64), number(limits.CPUs), share(cpus, limits.CPUs)},
		}}
		output := step.Output
		if i == len(result.Steps)-1 {
			output = result.Output
		}
		if !result.OutputExpired {
			written := max(streamSize(output.Stdout, output.StdoutBase64)+output.StdoutDropped, streamSize(output.Stderr, output.StderrBase64)+output.StderrDropped)
			view.Gauges = append(view.Gauges,
				gauge{"Output", byteSize(written), byteSize(int64(limits.OutputBytes)), share(float64(written), float64(limits.OutputBytes))})
		}
		// Many steps share the room of a few, as a page is held whole, with its escapes.
		if len(result.Steps) > 4 {
			most := 512 << 10 / len(result.Steps)
			view.Stdout, view.Stderr = clip(most, step.Stdout), clip(most, step.Stderr)
		}
		views = append(views, view)
	}
	return views
}

func streamSize(text string, exact []byte) int64 { return int64(cmp.Or(len(exact), len(text))) }
