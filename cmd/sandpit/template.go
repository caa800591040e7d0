package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/app"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/intake"
	"github.com/sandpit-run/sandpit/cmd/internal/printer"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/templates"
)

type templateCommand struct {
	Build  templateBuildCommand  `cmd:"" help:"Build a Dockerfile into the next version of a template."`
	List   templateListCommand   `cmd:"" aliases:"ls" help:"Show a queue's templates."`
	Remove templateRemoveCommand `cmd:"" aliases:"rm" help:"Remove a template, or one version of it."`
}

func (*templateCommand) Help() string {
	return `A job that names a template in "template" runs with all that its Dockerfile has installed.

Examples:

	sandpit template build shop ./shop
	sandpit template list
	sandpit template remove shop`
}

type templateBuildCommand struct {
	Name string `arg:"" help:"The name by which the queue's jobs ask for the template."`
	Dir  string `arg:"" optional:"" default:"." help:"The folder that has the Dockerfile, and that COPY reads; by default this one."`

	File     string   `short:"f" placeholder:"FILE" help:"The Dockerfile, or - for stdin; by default DIR/Dockerfile."`
	BuildArg []string `sep:"none" placeholder:"NAME[=VALUE]" help:"The value of an ARG. Without a value it has that of this shell."`
	NoCache  bool     `help:"Run every step again."`
	queueFlag
	Runtime string   `placeholder:"NAME" help:"gvisor or docker, to build on; by default the worker's."`
	Allow   app.List `placeholder:"HOSTS" help:"Hosts that RUN may reach; by default all that the worker allows the queue."`
	Label   labels   `placeholder:"NAME=VALUE" help:"A label for the build's job."`
	JSON    bool     `name:"json" help:"Print the build's result as JSON, instead of the log."`
	app.ConfigSettings

	Limits limitFlags         `embed:"" group:"Limits of each step"`
	Client app.ClientSettings `embed:"" group:"Servers"`
}

func (*templateBuildCommand) Help() string {
	return `A worker builds it, as a job, from FROM, RUN, COPY, ENV, ARG, WORKDIR and USER. The log goes to stderr, and NAME:VERSION to stdout. Unchanged steps are not run again, and a failed build leaves the previous version in use. Ctrl-C cancels the build.

Examples:

	sandpit template build shop
	sandpit template build shop ./shop --build-arg COMMIT=4f2a9c1 --timeout 20m
	sandpit run --template shop --command 'pytest -q'`
}

func (c *templateBuildCommand) Run(ctx context.Context, p *app.Process) error {
	job, dockerfile, err := c.describe(p)
	if err != nil {
		return err
	}
	for _, name := range dockerfile.UnusedArgs() {
		p.Note("--build-arg %s has no effect, as the Dockerfile has no ARG %[1]s", name)
	}
	ctx, servers, err := c.Client.Connect(ctx, p, app.Needs{NATS: true, Database: c.Client.DatabaseURL != "", Worker: true, WorkerEnv: c.WorkerEnv()})
	if err != nil {
		return err
	}
	// Only the database knows what the workers offer. Without it, a refusal comes after the upload.
	if servers.Store != nil {
		if err := (&intake.Offers{Store: servers.Store}).Check(ctx, job); err != nil {
			return err
		}
	}
	if dockerfile.ReadsContext() {
		if err := templates.Upload(ctx, servers.Broker, &job, func(archive io.Writer) error { return templates.Pack(c.Dir, archive) }); err != nil {
			return err
		}
	}
	message, err := broker.NewMessage(job)
	if err != nil {
		return err
	}
	var live *printer.Printer
	if !c.JSON {
		live = printer.New(p.Console)
		live.Stdout = live.Stderr
	}
	stopWarning := servers.WarnIfUnserved(ctx, job.Queue)
	result, err := printer.Run(ctx, servers.Broker, message, live)
	stopWarning()
	if err == nil && c.JSON {
		err = p.PrintJSON(result)
	}
	switch {
	case err != nil:
		return err
	case result.Status != jobs.StatusSucceeded:
		p.Note("%s: %s", result.Status, result.Message)
		return cmp.Or(context.Cause(ctx), error(exitStatus(exitFailure)))
	case c.JSON:
		return nil
	}
	return p.Println(result.Template)
}

// describe finds mistakes before any server is started.
func (c *templateBuildCommand) describe(p *app.Process) (job jobs.Job, _ *templates.Dockerfile, err error) {
	if err := jobs.CheckTemplate(c.Name); err != nil {
		return job, nil, err
	}
	build := &jobs.TemplateBuild{Name: c.Name, NoCache: c.NoCache}
	job = jobs.Job{ID: jobs.NewID(), Queue: c.name(), Language: templates.Language, BuildTemplate: build, Runtime: c.Runtime, Labels: c.Label}
	c.Limits.amend(&job.BuildLimits)
	if len(c.Allow) > 0 {
		job.Network = &jobs.Network{Allow: c.Allow}
	}
	for _, argument := range c.BuildArg {
		name, value, given := strings.Cut(argument, "=")
		if !given {
			if value, given = os.LookupEnv(name); !given {
				return job, nil, fmt.Errorf("--build-arg: %.64q has no value, here or in this shell; the form is NAME=VALUE", name)
			}
		}
		build.Args = overlaid(build.Args, map[string]string{name: value})
	}
	if info, err := os.Stat(c.Dir); err != nil || !info.IsDir() {
		return job, nil, cmp.Or(err, fmt.Errorf("%s is not a folder; name a Dockerfile with --file", c.Dir))
	}
	file, err := p.Open(cmp.Or(c.File, filepath.Join(c.Dir, "Dockerfile")))
	if err != nil {
		return job, nil, err
	}
	defer file.Close()
	if job.Code, err = templates.ReadText("Dockerfile", file); err != nil {
		return job, nil, err
	}
	dockerfile, err := templates.Parse(job.Code, build.Args)
	return job, dockerfile, cmp.Or(err, job.Validate())
}

type templateListCommand struct {
	queueFlag
	JSON    bool               `name:"json" help:"Print JSON Lines."`
	Servers app.ClientSettings `embed:"" group:"Servers"`
}

func (*templateListCommand) Help() string {
	return `A job that gives only the name gets the latest version.

Examples:

	sandpit template list
	sandpit template list --queue agents --json`
}

func (c *templateListCommand) Run(ctx context.Context, p *app.Process) error {
	ctx, servers, err := c.Servers.Connect(ctx, p, app.Needs{Database: true, Migrated: true})
	if err != nil {
		return err
	}
	listed, err := servers.Store.Templates(ctx, c.name())
	if err != nil {
		return err
	}
	var rows [][]string
	for _, t := range listed {
		if c.JSON {
			if err := p.PrintJSON(t); err != nil {
				return err
			}
		}
		rows = append(rows, []string{
			t.Name, strconv.Itoa(t.Version), strings.Trim(fmt.Sprint(t.Versions[:len(t.Versions)-1]), "[]"), t.Image,
			fmt.Sprintf("%.1f MiB", float64(t.Bytes)/(1<<20)), t.BuiltAt.Local().Format(time.DateTime),
		})
	}
	if c.JSON {
		return nil
	}
	return p.PrintTable([]string{"NAME", "VERSION", "EARLIER", "IMAGE", "SIZE", "BUILT"}, rows)
}

type templateRemoveCommand struct {
	Template string `arg:"" help:"NAME for all its versions, or NAME:VERSION."`
	queueFlag
	Servers app.ClientSettings `embed:"" group:"Servers"`
}

func (*templateRemoveCommand) Help() string {
	return `Jobs that name it are rejected from then on. Running jobs, kept workspaces and templates that were made from it are not harmed.

Examples:

	sandpit template remove shop
	sandpit template remove shop:3`
}

func (c *templateRemoveCommand) Run(ctx context.Context, p *app.Process) error {
	name, version, err := templates.SplitRef(c.Template)
	if err != nil {
		return err
	}
	ctx, servers, err := c.Servers.Connect(ctx, p, app.Needs{Database: true, Migrated: true})
	if err != nil {
		return err
	}
	versions, err := servers.Store.RemoveTemplate(ctx, c.name(), name, version)
	if errors.Is(err, store.ErrNotFound) {
		return fmt.Errorf("the queue %s has no template %q", c.name(), c.Template)
	}
	for _, version := range versions {
		p.Note("removed %s:%d", name, version)
	}
	return err
}
