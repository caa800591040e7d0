package e2b

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/google/uuid"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/templates"
)

const (
	defaultTag = "default"
	maxTags    = 16

	baseImage = "sandpit/e2b-base"
	// settingsVariable is the one in which a template keeps its templateSettings.
	settingsVariable = "SANDPIT_E2B_TEMPLATE"
)

// defaultTemplates gives the image of each template that a queue gets when it first asks for it.
var defaultTemplates = map[string]string{"base": baseImage, "code-interpreter-v1": "sandpit/e2b-code-interpreter"}

// templateSettings are what E2B's templates have beyond Sandpit's.
type templateSettings struct {
	CPUs     int    `json:"cpus,omitempty"`
	MemoryMB int    `json:"memory_mb,omitempty"`
	User     string `json:"user,omitempty"`
	Workdir  string `json:"workdir,omitempty"`
	Start    string `json:"start,omitempty"`
	Ready    string `json:"ready,omitempty"`
}

func (s templateSettings) variable() string {
	text, _ := json.Marshal(s) // It holds only strings and numbers.
	return settingsVariable + "=" + base64.RawURLEncoding.EncodeToString(text)
}

func isOurImage(template store.Template) bool {
	return strings.HasPrefix(template.Image, "sandpit/e2b-")
}

// settingsOf also serves for a template that was built from a Dockerfile, whose user is then Sandpit's own.
func settingsOf(template store.Template) (settings templateSettings) {
	for _, variable := range template.Env {
		if value, ok := strings.CutPrefix(variable, settingsVariable+"="); ok {
			if text, err := base64.RawURLEncoding.DecodeString(value); err == nil && json.Unmarshal(text, &settings) == nil {
				return settings
			}
		}
	}
	if isOurImage(template) {
		settings.User = defaultUser
	}
	settings.Workdir = template.Dir
	return settings
}

// ourName gives Sandpit's name for name or name:tag. Each tag is a template of its own, since Sandpit's versions are only numbers.
func ourName(reference string) (string, error) {
	name, tag, _ := strings.Cut(reference, ":")
	if tag != "" && tag != defaultTag {
		name += "." + tag
	}
	if jobs.CheckTemplate(name) != nil {
		return "", invalid("a template's name and tag must together be up to 63 of A-Z a-z 0-9 _ . -, not %.140q", reference)
	}
	return name, nil
}

func errNoTemplate(reference string) error {
	return refuse(http.StatusNotFound, "template %.140q not found", reference)
}

// findTemplate builds a default one if need be.
func (a *API) findTemplate(ctx context.Context, queue, reference string) (store.Template, error) {
	name, err := ourName(reference)
	if err != nil {
		return store.Template{}, errNoTemplate(reference)
	}
	found, err := a.Store.Template(ctx, queue, name, 0)
	if image, isDefault := defaultTemplates[name]; isDefault && errors.Is(err, store.ErrNotFound) {
		if err := a.buildDefault(ctx, queue, name, image); err != nil {
			return found, err
		}
		found, err = a.Store.Template(ctx, queue, name, 0)
	}
	if errors.Is(err, store.ErrNotFound) {
		err = errNoTemplate(reference)
	}
	return found, err
}

// buildDefault takes minutes on a worker that lacks the image, and goes on for the next caller if this one cannot wait.
func (a *API) buildDefault(ctx context.Context, queue, name, image string) error {
	built := a.defaultBuilds.DoChan(queue+"/"+name, func() (any, error) {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Hour)
		defer cancel()
		return nil, a.copyTemplate(ctx, queue, jobs.NewID(), image, name)
	})
	select {
	case result := <-built:
		return result.Err
	case <-ctx.Done():
		return refuse(http.StatusServiceUnavailable, "the template %s is being built, which takes a few minutes the first time; try again", name)
	}
}

// copyTemplate gives an image or a template a further name, by a build that has no steps.
func (a *API) copyTemplate(ctx context.Context, queue, id, from, name string) error {
	job := jobs.Job{ID: id, Queue: queue, Language: templates.Language, Code: "FROM " + from, BuildTemplate: &jobs.TemplateBuild{Name: name}}
	message, err := broker.NewMessage(job)
	if err == nil {
		err = a.Submitter.Offers.Check(ctx, job)
	}
	if err != nil {
		return err
	}
	result, err := a.Broker.Run(ctx, message)
	if err == nil && result.Status != jobs.StatusSucceeded {
		err = refuse(http.StatusInternalServerError, "the template %s could not be built: %s", name, result.Message)
	}
	return err
}

// chooseOrigin sets all that a new sandbox has from its template or snapshot.
func (a *API) chooseOrigin(ctx context.Context, sandbox *jobs.Sandbox, reference string) (settings templateSettings, err error) {
	snapshot, err := a.Store.Snapshot(ctx, sandbox.Queue, snapshotID(reference))
	var sudo string
	switch labels := snapshot.Request.Labels; {
	case err == nil:
		sandbox.From = snapshot.ID
		settings.User, settings.Workdir, sudo = labels[labelUser], labels[labelWorkdir], labels[labelSudo]
	case errors.Is(err, store.ErrNotFound):
		template, err := a.findTemplate(ctx, sandbox.Queue, reference)
		if err != nil {
			return settings, err
		}
		if settings = settingsOf(template); isOurImage(template) {
			sudo = yes
		}
		sandbox.Language, sandbox.Template, sandbox.User, sandbox.WritableRoot = "bash", template.Ref(), settings.User, new(true)
		sandbox.Limits = jobs.Limits{CPUs: float64(settings.CPUs), MemoryMB: settings.MemoryMB}
	default:
		return settings, err
	}
	for label, value := range map[string]string{labelUser: settings.User, labelWorkdir: settings.Workdir, labelSudo: sudo} {
		if value != "" {
			sandbox.Labels[label] = value
		}
	}
	return settings, nil
}

// sudoTag is that of the server which stands in for the setuid bit.
const sudoTag = "e2b/sudo"

// startSudo starts that server unless it runs. It only waits until a sudo needs it.
func (a *API) startSudo(ctx context.Context, state jobs.SandboxState) error {
	if state.Labels[labelSudo] != yes || state.Runtime != runtimes.GVisor {
		return nil
	}
	server := jobs.Process{Command: jobs.Command{Argv: []string{"/usr/libexec/e2b-sudo", "--serve"}}, User: "root", Cwd: "/", Tag: sudoTag}
	_, err := a.inside(state.Queue, state.ID).Start(ctx, server)
	return unlessRefusal(err)
}

// runStartCommand does for each sandbox what E2B does once for a template, whose snapshot then has the command running.
func (a *API) runStartCommand(ctx context.Context, state jobs.SandboxState, settings templateSettings) error {
	inside := a.inside(state.Queue, state.ID)
	process := func(script string, arguments ...string) jobs.Process {
		return jobs.Process{Command: jobs.Command{Argv: append([]string{"/bin/bash", "-l", "-c", script}, arguments...)}, Cwd: workingFolder("", settings.Workdir)}
	}
	if settings.Start != "" {
		if _, err := inside.Start(ctx, process(settings.Start)); err != nil {
			return err
		}
	}
	if settings.Ready == "" {
		return nil
	}
	complaint, err := runToEnd(ctx, inside, process(`until (eval "$0"); do sleep 0.2; done`, settings.Ready))
	if complaint != "" || ctx.Err() != nil {
		return refuse(http.StatusInternalServerError, "the template's ready command did not succeed within %v: %.300q", a.patience(), cmp.Or(complaint, settings.Ready))
	}
	return err
}

type tagInfo struct {
	Tag       string    `json:"tag"`
	BuildID   string    `json:"buildID"`
	CreatedAt time.Time `json:"createdAt"`
}

// buildUUID gives the UUID that begins the id of a build's job, or else makes one from it, as the SDKs insist on that form.
func buildUUID(jobID string) string {
	const length = 36
	if id := jobID[:min(length, len(jobID))]; len(id) == length && uuid.Validate(id) == nil {
		return id
	}
	return uuid.NewSHA1(uuid.Nil, []byte(jobID)).String()
}

// tagsOf counts NAME.x only if it was built here, as its build's id shows. Any other just has a dot in its name.
func (a *API) tagsOf(ctx context.Context, queue, name string) (tags []tagInfo, err error) {
	all, err := a.Store.Templates(ctx, queue)
	for _, template := range all {
		if tag, ok := strings.CutPrefix(template.Name, name+"."); ok && strings.HasPrefix(template.BuildID, buildUUID(template.BuildID)) {
			tags = append(tags, tagInfo{tag, buildUUID(template.BuildID), template.BuiltAt})
		} else if template.Name == name {
			tags = append(tags, tagInfo{defaultTag, buildUUID(template.BuildID), template.BuiltAt})
		}
	}
	return tags, err
}

// describeTemplate serves two routes, as their paths overlap.
func (a *API) describeTemplate(c call) error {
	reference, part := c.Request.PathValue("id"), c.Request.PathValue("part")
	isAlias := reference == "aliases"
	if isAlias {
		reference = part
	} else if part != "tags" {
		return refuse(http.StatusNotImplemented, "a template has only its tags to show")
	}
	name, tag, _ := strings.Cut(reference, ":")
	tags, err := a.tagsOf(c.Context(), c.queue, name)
	found := slices.ContainsFunc(tags, func(has tagInfo) bool { return tag == "" || has.Tag == tag })
	switch {
	case err != nil:
		return err
	case !found && defaultTemplates[reference] == "":
		return errNoTemplate(reference)
	case isAlias:
		return c.Reply(http.StatusOK, map[string]any{"templateID": name, "public": false})
	}
	return c.Reply(http.StatusOK, append([]tagInfo{}, tags...))
}

// removeTemplate removes a snapshot, or else a template with all its tags.
func (a *API) removeTemplate(c call) error {
	reference := c.Request.PathValue("id")
	if id := snapshotID(reference); jobs.CheckID(id) == nil {
		if err := a.Sandboxes.RemoveSnapshot(c.Context(), c.queue, id); !errors.Is(err, broker.ErrNotFound) {
			return c.done(err)
		}
	}
	name, only, _ := strings.Cut(reference, ":")
	found, err := a.tagsOf(c.Context(), c.queue, name)
	if err != nil {
		return err
	}
	var tags []string
	for _, has := range found {
		if only == "" || has.Tag == only {
			tags = append(tags, has.Tag)
		}
	}
	return c.done(a.removeEach(c, name, tags))
}

// removeEach fails if there was none to remove.
func (a *API) removeEach(c call, name string, tags []string) error {
	outcome := errNoTemplate(name)
	for _, tag := range tags {
		ours, err := ourName(name + ":" + tag)
		if err == nil {
			_, err = a.Store.RemoveTemplate(c.Context(), c.queue, ours, 0)
		}
		if err == nil {
			outcome = nil
		} else if !errors.Is(err, store.ErrNotFound) {
			return err
		}
	}
	return outcome
}

func (a *API) removeTags(c call) error {
	var request struct {
		Name string   `json:"name"`
		Tags []string `json:"tags"`
	}
	if err := c.decode(&request); err != nil {
		return err
	}
	if _, err := namesFor(request.Name, request.Tags); err != nil {
		return err
	}
	return c.done(a.removeEach(c, request.Name, request.Tags))
}

// namesFor gives Sandpit's name for each of a template's tags.
func namesFor(name string, tags []string) (names []string, err error) {
	if len(tags) == 0 || len(tags) > maxTags {
		return nil, invalid("there must be from 1 to %d tags", maxTags)
	}
	for _, tag := range tags {
		ours, err := ourName(name + ":" + tag)
		if err != nil {
			return nil, err
		}
		names = append(names, ours)
	}
	return names, nil
}

func (a *API) assignTags(c call) error {
	var request struct {
		Target string   `json:"target"`
		Tags   []string `json:"tags"`
	}
	if err := c.decode(&request); err != nil {
		return err
	}
	name, _, _ := strings.Cut(request.Target, ":")
	names, err := namesFor(name, request.Tags)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(c.Context(), a.patience())
	defer cancel()
	target, err := a.findTemplate(ctx, c.queue, request.Target)
	if err != nil {
		return err
	}
	build := buildUUID(target.BuildID)
	for _, ours := range names {
		if err := a.copyTemplate(ctx, c.queue, build+"-"+jobs.NewID(), target.Ref(), ours); err != nil {
			return err
		}
	}
	return c.Reply(http.StatusCreated, map[string]any{"tags": request.Tags, "buildID": build})
}
