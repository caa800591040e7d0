package e2b

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/google/uuid"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/templates"
)

// A build's job has these labels, from which its status is told.
const (
	// labelNames lists Sandpit's names for the template, one for each tag. The job builds the first.
	labelNames = labelPrefix + "names"
	// labelSteps lists the step of each line of the Dockerfile.
	labelSteps = labelPrefix + "steps"
)

// order is what the first request of a build says. It waits for the second in the queue's bucket, which the janitor tidies.
type order struct {
	Names    []string `json:"names"`
	CPUs     int      `json:"cpus"`
	MemoryMB int      `json:"memory_mb"`
}

func orderObject(build string) string { return broker.ObjectJob.Name(build, "e2b-order") }

func (a *API) requestBuild(c call) error {
	var request struct {
		Name     string   `json:"name"`
		Alias    string   `json:"alias"`
		Tags     []string `json:"tags"`
		CPUCount int      `json:"cpuCount"`
		MemoryMB int      `json:"memoryMB"`
	}
	if err := c.decode(&request); err != nil {
		return err
	}
	name, tag, _ := strings.Cut(cmp.Or(request.Name, request.Alias), ":")
	tags := request.Tags
	if tag = cmp.Or(tag, defaultTag); (tag != defaultTag || len(tags) == 0) && !slices.Contains(tags, tag) {
		tags = append([]string{tag}, tags...)
	}
	names, err := namesFor(name, tags)
	if err != nil {
		return err
	}
	// Sizes that no worker would give are refused now, and not with each sandbox.
	sized := jobs.Sandbox{Queue: c.queue, Language: "bash", Limits: jobs.Limits{CPUs: float64(request.CPUCount), MemoryMB: request.MemoryMB}}
	if err := cmp.Or(sized.Validate(), a.Submitter.Offers.CheckSandbox(c.Context(), sized)); err != nil {
		return err
	}
	build := uuid.NewString()
	text, _ := json.Marshal(order{names, request.CPUCount, request.MemoryMB}) // It holds only strings and numbers.
	if err := a.Broker.PutObject(c.Context(), c.queue, orderObject(build), bytes.NewReader(text)); err != nil {
		return err
	}
	return c.Reply(http.StatusAccepted, map[string]any{
		"templateID": name, "buildID": build, "public": false, "names": []string{name}, "aliases": []string{name}, "tags": tags,
	})
}

// readSmall reads an object that the queue's publishers could have written too.
func (a *API) readSmall(ctx context.Context, queue, name string) ([]byte, error) {
	content, _, err := a.Broker.OpenObject(ctx, queue, name)
	if err != nil {
		return nil, err
	}
	defer content.Close()
	return io.ReadAll(io.LimitReader(content, 4<<10))
}

func (a *API) readOrder(c call) (build string, o order, err error) {
	build = c.Request.PathValue("build")
	unknown := refuse(http.StatusNotFound, "the build %.64q does not exist", build)
	if uuid.Validate(build) != nil || jobs.CheckID(build) != nil {
		return build, o, unknown
	}
	text, err := a.readSmall(c.Context(), c.queue, orderObject(build))
	if errors.Is(err, broker.ErrNotFound) || err == nil && (json.Unmarshal(text, &o) != nil || len(o.Names) == 0) {
		err = unknown
	}
	return build, o, err
}

type buildRequest struct {
	FromImage         string                     `json:"fromImage"`
	FromTemplate      string                     `json:"fromTemplate"`
	FromImageRegistry map[string]json.RawMessage `json:"fromImageRegistry"`
	Force             bool                       `json:"force"`
	Steps             []buildStep                `json:"steps"`
	StartCmd          string                     `json:"startCmd"`
	ReadyCmd          string                     `json:"readyCmd"`
}

// base gives what the Dockerfile starts from, and the settings that come with that.
func (a *API) base(c call, request buildRequest) (from string, inherited templateSettings, err error) {
	switch image := strings.TrimSuffix(request.FromImage, ":latest"); {
	case request.FromImageRegistry != nil:
		return "", inherited, invalid("fromImageRegistry is not supported: the operator gives the workers their credentials")
	case request.FromTemplate == "" && (image == "" || image == "e2bdev/base"):
		return baseImage, templateSettings{User: defaultUser}, nil
	case request.FromTemplate == "":
		return request.FromImage, inherited, nil
	}
	name, err := ourName(request.FromTemplate)
	if err != nil {
		return "", inherited, err
	}
	parent, err := a.Store.Template(c.Context(), c.queue, name, 0)
	if !errors.Is(err, store.ErrNotFound) {
		return parent.Ref(), settingsOf(parent), err
	}
	if image, isDefault := defaultTemplates[name]; isDefault {
		return image, templateSettings{User: defaultUser}, nil
	}
	return "", inherited, errNoTemplate(request.FromTemplate)
}

func (a *API) startBuild(c call) error {
	var request buildRequest
	if err := c.decode(&request); err != nil {
		return err
	}
	build, o, err := a.readOrder(c)
	if err != nil {
		return err
	}
	var d dockerfile
	from, inherited, err := a.base(c, request)
	if err != nil {
		return err
	}
	d.settings = inherited
	d.settings.CPUs, d.settings.MemoryMB = o.CPUs, o.MemoryMB
	d.settings.Start, d.settings.Ready = cmp.Or(request.StartCmd, inherited.Start), cmp.Or(request.ReadyCmd, inherited.Ready)
	text, stepOfLine, err := d.write(from, request.Steps)
	if err != nil {
		return err
	}
	// Sandpit's cache goes by content, and can only be skipped as a whole.
	force := request.Force || slices.ContainsFunc(request.Steps, func(step buildStep) bool { return step.Force })
	job := jobs.Job{
		ID: build, Queue: c.queue, Language: templates.Language, Code: text, BuildTemplate: &jobs.TemplateBuild{Name: o.Names[0], NoCache: force},
		Labels: map[string]string{labelNames: strings.Join(o.Names, " "), labelSteps: fmt.Sprintf("%.1000s", strings.Join(stepOfLine, " "))},
	}
	if _, err := templates.Parse(text, nil); err != nil {
		return err
	}
	if len(d.hashes) > 0 {
		if err := templates.Upload(c.Context(), a.Broker, &job, func(to io.Writer) error { return a.joinUploads(c, d.hashes, to) }); err != nil {
			return err
		}
	}
	submitted, err := a.Submitter.Send(c.Call, job, false)
	if err != nil {
		return err
	}
	submitted.Close()
	c.WriteHeader(http.StatusAccepted)
	return nil
}

type logEntry struct {
	Timestamp time.Time `json:"timestamp"`
	Level     string    `json:"level"`
	Message   string    `json:"message"`
}

type buildInfo struct {
	TemplateID string            `json:"templateID"`
	BuildID    string            `json:"buildID"`
	Status     string            `json:"status"`
	Logs       []string          `json:"logs"`
	LogEntries []logEntry        `json:"logEntries"`
	Reason     map[string]string `json:"reason,omitempty"`
}

// buildStatus has the log once the build has ended.
func (a *API) buildStatus(c call) error {
	offset, err := strconv.Atoi(cmp.Or(c.Query.Get("logsOffset"), "0"))
	if err != nil || offset < 0 {
		return invalid("logsOffset must be a whole number")
	}
	info := buildInfo{TemplateID: c.Request.PathValue("id"), BuildID: c.Request.PathValue("build"), Status: "building", Logs: []string{}, LogEntries: []logEntry{}}
	result, err := jobs.Result{}, broker.ErrNotFound
	if jobs.CheckID(info.BuildID) == nil {
		result, err = c.Results.Load(c.Context(), c.queue, info.BuildID)
	}
	switch {
	case errors.Is(err, broker.ErrNotFound):
		info.Status = "waiting"
		_, _, err = a.readOrder(c)
	case result.Status == jobs.StatusSucceeded:
		info.Status, err = "ready", a.tagBuild(c, result)
	case result.Status.Finished():
		info.Status, info.Reason = "error", explainBuild(result)
	}
	if err != nil {
		return err
	}
	if result.Status.Finished() {
		info.addLog(result, offset)
	}
	return c.Reply(http.StatusOK, info)
}

// tagBuild gives a template its further tags. A job's id is used once, so asking again changes nothing.
func (a *API) tagBuild(c call, result jobs.Result) error {
	ctx, cancel := context.WithTimeout(c.Context(), a.patience())
	defer cancel()
	names := strings.Fields(result.Labels[labelNames])
	for i := 1; i < min(len(names), maxTags); i++ {
		if err := a.copyTemplate(ctx, c.queue, fmt.Sprint(result.ID, "-", i), result.Template, names[i]); err != nil {
			return err
		}
	}
	return nil
}

var failedLine = regexp.MustCompile(`^Dockerfile: line (\d+): `)

func explainBuild(result jobs.Result) map[string]string {
	reason, steps := map[string]string{"message": result.Message}, strings.Fields(result.Labels[labelSteps])
	if found := failedLine.FindStringSubmatch(result.Message); found != nil {
		if line, _ := strconv.Atoi(found[1]); line >= 1 && line <= len(steps) {
			reason["message"], reason["step"] = result.Message[len(found[0]):], steps[line-1]
		}
	}
	return reason
}

func (info *buildInfo) addLog(result jobs.Result, offset int) {
	const pageLines = 1000
	for i, step := range result.Steps {
		if i == len(result.Steps)-1 {
			step.Output = result.Output
		}
		// Each step's heading is the first line of its stderr.
		heading, stderr, _ := strings.Cut(step.Stderr, "\n")
		for _, text := range []string{heading, step.Stdout, stderr} {
			for line := range strings.Lines(text) {
				if offset--; offset >= 0 {
					continue
				}
				line = strings.TrimRight(line, "\r\n")
				info.Logs, info.LogEntries = append(info.Logs, line), append(info.LogEntries, logEntry{time.Now().UTC(), "info", line})
				if len(info.Logs) == pageLines {
					return
				}
			}
		}
	}
}
