package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/jobfile"
	"github.com/sandpit-run/sandpit/cmd/internal/project"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes/languages"
)

// draft is what the command line gives. Close it when done.
type draft struct {
	*jobSource
	profiles languages.Profiles
	input    project.Input
	flags    func(*jobs.Job)
	// source is the source file's path, and code its text.
	source, code string
	stdin        []byte
	// A job file gives jobText or several.
	jobFile io.ReadCloser
	jobText []byte
	several *jobfile.Reader
}

// read reads the files that the command line names.
func (s *jobSource) read(ctx context.Context, console *console) (d *draft, err error) {
	d = &draft{jobSource: s, source: s.sortPaths(), code: s.Code}
	if d.source+s.Job+s.Code+s.Command+s.Project+s.From == "" {
		return nil, errors.New("there is no job: give a file, --code, --command, --job or --from")
	}
	if d.flags, err = s.Flags.amender(); err != nil {
		return nil, err
	}
	file, err := s.load()
	if err != nil {
		return nil, err
	}
	d.profiles = file.Offer().Profiles
	d.input.Skipped = func(path, why string) { console.note("%s is left out: %s", path, why) }
	if err := d.readFiles(); err != nil {
		return nil, err
	}
	if d.source != "" {
		return d, d.readSource(ctx, console)
	}
	if d.Job != "" {
		return d, d.readJobFile(ctx, console)
	}
	return d, nil
}

func (d *draft) Close() {
	if d.jobFile != nil {
		_ = d.jobFile.Close() // it was only read
	}
}

func (d *draft) readJobFile(ctx context.Context, console *console) error {
	file, err := console.open(d.Job)
	if err != nil {
		return err
	}
	d.jobFile = file
	if d.jobText, err = patiently(ctx, func() (text []byte, err error) {
		text, d.several, err = jobfile.Read(file)
		return text, err
	}); err != nil {
		d.Close()
	}
	return err
}

func (d *draft) readFiles() error {
	if d.Project != "" {
		if err := d.input.Add(d.Project+string(filepath.Separator), "."); err != nil {
			return err
		}
	}
	for _, entry := range d.File {
		target, source, renamed := strings.Cut(entry, "=")
		if _, err := os.Lstat(entry); err == nil || !renamed {
			if source, target = entry, entry; !filepath.IsLocal(entry) {
				target = filepath.Base(entry)
			}
		}
		if err := d.input.Add(source, target); err != nil {
			return err
		}
	}
	return nil
}

func (d *draft) readSource(ctx context.Context, console *console) error {
	if _, err := os.Stat(d.source); err != nil && d.Project != "" && filepath.IsLocal(d.source) {
		d.source = filepath.Join(d.Project, d.source)
	}
	file, err := console.open(d.source)
	if err != nil {
		return err
	}
	defer file.Close()
	text, err := patiently(ctx, func() ([]byte, error) { return d.input.Read(d.source, file) })
	if err != nil {
		return err
	}
	if d.code, err = languages.ReadSource(text); err != nil {
		return fmt.Errorf("%s: %w", d.source, err)
	}
	// A file with nothing but carriage returns would be one line to a shell: a comment, if it starts with #!.
	if !strings.Contains(d.code, "\n") {
		d.code = strings.ReplaceAll(d.code, "\r", "\n")
	}
	if d.code == "" {
		return fmt.Errorf("%s is empty", d.source)
	}
	if _, known := d.profiles.ForFile(d.source, d.code); !known && d.Flags.Language == "" {
		return fmt.Errorf("the language of %s cannot be told from its name: give --language, one of %s", d.source, strings.Join(d.profiles.Names(), ", "))
	}
	return nil
}

// readStdin reads piped input to its end, unless the job itself comes from there.
func (d *draft) readStdin(ctx context.Context, console *console) (err error) {
	if d.NoStdin || d.source == "-" || d.Job == "-" || !console.piped() {
		return nil
	}
	hint := time.AfterFunc(5*time.Second, func() { console.note("waiting for the end of the piped input; --no-stdin does without") })
	defer hint.Stop()
	d.stdin, err = patiently(ctx, func() ([]byte, error) { return d.input.Read("stdin", console.stdin) })
	return err
}

// amend lays the command line over a job, which may be empty.
func (d *draft) amend(job *jobs.Job) {
	job.ID, job.From, job.Reuse, job.Code = cmp.Or(d.ID, job.ID), cmp.Or(d.From, job.From), cmp.Or(d.Reuse, job.Reuse), cmp.Or(d.code, job.Code)
	job.BuildOnly, job.KeepWorkspace = job.BuildOnly || d.BuildOnly, job.KeepWorkspace || d.KeepWorkspace
	job.Files, job.Artifacts = slices.Concat(job.Files, d.input.Files), slices.Concat(job.Artifacts, d.Artifact)
	if d.Command != "" {
		job.Command = jobs.Command{Shell: d.Command}
	}
	if len(d.stdin) > 0 {
		job.Stdin, job.StdinBase64 = project.Encode(d.stdin)
	}
	d.flags(job)
}

// submission gives the one job. Only a job file's may be invalid: a mistake on the command line is an error.
func (d *draft) submission(ctx context.Context, console *console) (jobfile.Submission, error) {
	if d.several != nil {
		return jobfile.Submission{}, fmt.Errorf("%s holds several jobs: `sandpit batch` runs those", d.Job)
	}
	if own := jobfile.Parse(d.jobText, d.amend); d.Job != "" && (own.Invalid != nil || own.Job.Stdin != "" || len(own.Job.StdinBase64) > 0) {
		return own, nil
	}
	if err := d.readStdin(ctx, console); err != nil {
		return jobfile.Submission{}, err
	}
	if d.Job != "" {
		return jobfile.Parse(d.jobText, d.amend), nil
	}
	var job jobs.Job
	d.amend(&job)
	if err := d.settleLanguage(&job); err != nil {
		return jobfile.Submission{}, err
	}
	submission := jobfile.New(job)
	return submission, submission.Invalid
}
