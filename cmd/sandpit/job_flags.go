package main

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/sandpit-run/sandpit/cmd/internal/app"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/search"
	"github.com/sandpit-run/sandpit/cmd/internal/jobfile"
	"github.com/sandpit-run/sandpit/jobs"
)

// These flags describe a job. They are shared by run, submit and batch.

// jobSource says where the job comes from.
type jobSource struct {
	Paths []string `arg:"" optional:"" name:"file" help:"A source file, a project folder, a job (.json), or - for stdin. Further ones are added as with --file."`

	Job           string    `short:"j" group:"Job" placeholder:"FILE" help:"A job as JSON, or - for stdin. The other flags override its fields."`
	Code          string    `short:"c" group:"Job" placeholder:"TEXT" help:"The program itself, in Python unless --language says otherwise."`
	Command       string    `group:"Job" placeholder:"TEXT" help:"A shell command to run instead of the language's own steps."`
	Project       string    `short:"p" group:"Job" placeholder:"FOLDER" help:"A folder to start the workspace with, less what Git ignores."`
	File          []string  `short:"f" group:"Job" sep:"none" placeholder:"[NAME=]PATH" help:"A file or folder to add to the workspace."`
	Git           bool      `group:"Job" help:"Send a folder's .git too, with all its history and settings."`
	Artifact      []string  `short:"a" group:"Job" sep:"none" placeholder:"GLOB" help:"Workspace files or folders to return."`
	NoStdin       bool      `short:"n" group:"Job" help:"Do not pass on piped input."`
	ID            string    `group:"Job" placeholder:"ID" help:"The job's id. The same job under it runs only once."`
	BuildOnly     bool      `group:"Job" help:"Stop after the build."`
	KeepWorkspace bool      `group:"Job" help:"Keep the workspace, for --from."`
	From          string    `group:"Job" placeholder:"ID" help:"Start from the workspace that this job kept."`
	Reuse         string    `group:"Job" placeholder:"KEY" help:"Let jobs with this key follow each other in one scrubbed sandbox."`
	Sandbox       string    `group:"Job" placeholder:"ID" help:"Run in this live sandbox, whose language is then the default."`
	Context       string    `group:"Job" placeholder:"NAME" help:"Run the code in that sandbox's lasting interpreter of this name."`
	Flags         jobFlags  `embed:"" group:"Job"`
	Tests         testFlags `embed:"" group:"Tests"`
	app.ConfigSettings

	// argv is a command that no shell reads.
	argv []string
}

type testFlags struct {
	Folder        string  `name:"tests" short:"t" placeholder:"FOLDER" help:"Run the program on each NAME.in there, and compare its output with NAME.out or NAME.ans."`
	Check         string  `placeholder:"MODE" help:"lines, tokens or exact; by default lines, which ignores white space at the ends of lines and of the output."`
	Tolerance     float64 `placeholder:"N" help:"How far a number in the output may be off, absolutely or relatively, such as 1e-6."`
	StopOnFailure bool    `help:"Skip the tests after the first that does not pass."`
}

func (f testFlags) amend(job *jobs.Job) {
	job.Check = jobs.Check{Mode: cmp.Or(jobs.CheckMode(f.Check), job.Check.Mode), Tolerance: cmp.Or(f.Tolerance, job.Check.Tolerance)}
	job.StopOnFailure = job.StopOnFailure || f.StopOnFailure
}

// read reads the files that the command line names. The caller closes the draft.
func (s *jobSource) read(ctx context.Context, p *app.Process) (*jobfile.Draft, error) {
	amend, err := s.Flags.amender()
	if err != nil {
		return nil, err
	}
	file, err := s.Load()
	if err != nil {
		return nil, err
	}
	draft := &jobfile.Draft{
		Console: p.Console, Profiles: file.Offer().Profiles, Job: s.Job, Code: s.Code, Command: s.Command, Argv: s.argv, Project: s.Project,
		Files: s.File, From: s.From, Language: s.Flags.Language, NoStdin: s.NoStdin, Git: s.Git, Tests: s.Tests.Folder,
		Amend: func(job *jobs.Job) {
			job.ID, job.Reuse, job.Artifacts = cmp.Or(s.ID, job.ID), cmp.Or(s.Reuse, job.Reuse), slices.Concat(job.Artifacts, s.Artifact)
			job.BuildOnly, job.KeepWorkspace = job.BuildOnly || s.BuildOnly, job.KeepWorkspace || s.KeepWorkspace
			job.Sandbox, job.Context = cmp.Or(s.Sandbox, job.Sandbox), cmp.Or(s.Context, job.Context)
			s.Tests.amend(job)
			amend(job)
		},
	}
	return draft, draft.Load(ctx, s.Paths)
}

// jobFlags set a job's fields, over what a job file says.
type jobFlags struct {
	queueFlag
	Language    string   `short:"l" placeholder:"NAME" help:"The language."`
	Runtime     string   `placeholder:"NAME" help:"gvisor, docker, microvm or native; by default the worker's, but never native."`
	Env         []string `short:"e" sep:"none" placeholder:"NAME[=VALUE]" help:"A variable for the job. Without a value it has that of this shell."`
	Label       labels   `placeholder:"NAME=VALUE" help:"A label."`
	Allow       app.List `placeholder:"HOSTS" help:"Hosts that the job may reach. The worker must allow them too."`
	Secret      app.List `placeholder:"NAMES" help:"Secrets of the queue that the proxy adds to the job's requests. It may reach their hosts."`
	Cache       app.List `placeholder:"NAMES" help:"Package caches to mount, instead of the language's."`
	StartWithin seconds  `placeholder:"TIME" help:"End as expired unless started within this time."`
	MaxAttempts int      `min:"1" placeholder:"N" help:"Tries after faults of Sandpit's; 1 never starts the program twice."`

	Environment environmentFlags `embed:"" group:"Environment"`
	Limits      limitFlags       `embed:"" group:"Limits of a run step"`
	BuildLimits limitFlags       `embed:"" group:"Limits of a build step" prefix:"build-"`
}

type environmentFlags struct {
	Template     string `xor:"environment" placeholder:"NAME[:VERSION]" help:"Run in this template of the queue."`
	Image        string `xor:"environment" placeholder:"IMAGE" help:"Run in this OCI image. The worker must allow it."`
	Cwd          string `placeholder:"FOLDER" help:"Where the job's command runs; by default the WORKDIR of the template or image, or else /workspace."`
	User         string `placeholder:"NAME" help:"A user of the image, or root."`
	WritableRoot bool   `help:"Let the job change any file of its image, in a private layer."`
}

func (f environmentFlags) amend(job *jobs.Job) {
	// A job can have only one of the two, so either flag replaces both.
	if f.Template != "" || f.Image != "" {
		job.Template, job.Image = f.Template, f.Image
	}
	job.Cwd, job.User, job.WritableRoot = cmp.Or(f.Cwd, job.Cwd), cmp.Or(f.User, job.User), f.WritableRoot || job.WritableRoot
}

type limitFlags struct {
	Timeout     seconds `placeholder:"TIME" help:"Wall time, as seconds or as 1m30s."`
	CPUS        seconds `name:"cpu-s" placeholder:"TIME" help:"CPU time of all processes together."`
	MemoryMB    int     `name:"memory-mb" min:"1" placeholder:"MB" help:"Memory."`
	CPUs        cores   `name:"cpus" placeholder:"N" help:"CPUs; fractions are allowed."`
	Pids        int     `min:"1" placeholder:"N" help:"Processes and threads."`
	DiskMB      int     `name:"disk-mb" min:"1" placeholder:"MB" help:"Disk."`
	OutputBytes int     `min:"1" placeholder:"N" help:"What is kept of stdout and of stderr, each."`
}

func (f limitFlags) amend(limits *jobs.Limits) {
	*limits = jobs.Limits{
		TimeoutS: cmp.Or(float64(f.Timeout), limits.TimeoutS), CPUS: cmp.Or(float64(f.CPUS), limits.CPUS),
		MemoryMB: cmp.Or(f.MemoryMB, limits.MemoryMB),
		CPUs:     cmp.Or(float64(f.CPUs), limits.CPUs), Pids: cmp.Or(f.Pids, limits.Pids),
		DiskMB: cmp.Or(f.DiskMB, limits.DiskMB), OutputBytes: cmp.Or(f.OutputBytes, limits.OutputBytes),
	}
}

// amender checks the flags, and returns the function that applies them to a job.
func (f jobFlags) amender() (func(*jobs.Job), error) {
	env, err := readEnv(f.Env)
	if err != nil {
		return nil, err
	}
	amend := func(job *jobs.Job) {
		job.Queue, job.Language, job.Runtime = cmp.Or(string(f.Queue), job.Queue), cmp.Or(f.Language, job.Language), cmp.Or(f.Runtime, job.Runtime)
		if job.Sandbox == "" {
			job.Runtime = cmp.Or(job.Runtime, app.RuntimeFromEnv())
		}
		job.StartWithinS, job.MaxAttempts = cmp.Or(float64(f.StartWithin), job.StartWithinS), cmp.Or(f.MaxAttempts, job.MaxAttempts)
		job.Env, job.Labels = overlaid(job.Env, env), overlaid(job.Labels, f.Label)
		job.Network, job.Secrets = allowing(job.Network, f.Allow), slices.Concat(job.Secrets, f.Secret)
		if len(f.Cache) > 0 {
			job.Caches = f.Cache
		}
		f.Environment.amend(job)
		f.Limits.amend(&job.Limits)
		f.BuildLimits.amend(&job.BuildLimits)
	}
	sample := jobs.Job{Language: "bash", Code: ":"}
	amend(&sample)
	return amend, sample.Validate()
}

// readEnv reads the values of --env.
func readEnv(entries []string) (map[string]string, error) {
	env := map[string]string{}
	for _, entry := range entries {
		name, value, given := strings.Cut(entry, "=")
		if !given {
			if value, given = os.LookupEnv(name); !given {
				return nil, fmt.Errorf("--env: %.64q has no value, here or in this shell; the form is NAME=VALUE", name)
			}
		}
		env[name] = value
	}
	return env, nil
}

func allowing(network *jobs.Network, hosts []string) *jobs.Network {
	if len(hosts) == 0 {
		return network
	}
	return &jobs.Network{Allow: slices.Concat(cmp.Or(network, &jobs.Network{}).Allow, hosts)}
}

func overlaid(below, above map[string]string) map[string]string {
	if below == nil && len(above) > 0 {
		below = map[string]string{}
	}
	maps.Copy(below, above)
	return below
}

// labels is a flag that may be repeated. A value may hold any character.
type labels map[string]string

// UnmarshalText adds one NAME=VALUE.
func (l *labels) UnmarshalText(text []byte) error {
	name, value, found := strings.Cut(string(text), "=")
	if !found || name == "" {
		return fmt.Errorf("the form is NAME=VALUE, not %q", text)
	}
	*l = overlaid(*l, labels{name: value})
	return nil
}

type seconds float64

// UnmarshalText reads a number, or a duration with its unit.
func (s *seconds) UnmarshalText(text []byte) error {
	if duration, err := search.Duration(string(text)); err == nil && duration > 0 {
		*s = seconds(duration.Seconds())
		return nil
	}
	number, ok := positive(text)
	if *s = seconds(number); !ok {
		return fmt.Errorf("must be a time above zero, such as 2.5 or 1m30s, not %q", text)
	}
	return nil
}

type cores float64

// UnmarshalText refuses zero, which in a job would stand for the default.
func (c *cores) UnmarshalText(text []byte) error {
	number, ok := positive(text)
	if *c = cores(number); !ok {
		return fmt.Errorf("must be a number above zero, such as 0.5, not %q", text)
	}
	return nil
}

func positive(text []byte) (number float64, ok bool) {
	number, err := strconv.ParseFloat(string(text), 64)
	return number, err == nil && number > 0 && !math.IsInf(number, 0)
}

// queueFlag names the queue that a command is about.
type queueFlag struct {
	Queue queueName `short:"q" env:"SANDPIT_QUEUE" placeholder:"NAME" help:"The queue that client commands use."`
}

type queueName string

// UnmarshalText checks the name.
func (n *queueName) UnmarshalText(text []byte) error {
	*n = queueName(text)
	return jobs.CheckQueue(string(text))
}

func (f queueFlag) name() string { return cmp.Or(string(f.Queue), jobs.DefaultQueue) }
