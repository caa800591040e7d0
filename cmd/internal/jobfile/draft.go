package jobfile

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/project"
	"github.com/sandpit-run/sandpit/cmd/internal/terminal"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/languages"
)

// Draft makes a job from what a command line names. Set the exported fields, call Load, and then
// Submission or Submissions.
type Draft struct {
	Console  terminal.Console
	Profiles languages.Profiles
	// These hold the flags of the same names.
	Job, Code, Command, Project, From, Language, Tests string
	Files, Argv                                        []string
	NoStdin, Git                                       bool
	// Amend applies all the other flags to a job.
	Amend func(*jobs.Job)

	// source is the path of the source file, whose text is read into Code.
	source string
	input  project.Input
	stdin  []byte
	tests  []jobs.Test
	// A job file with one job is read into jobText. One with more is read through several.
	jobFile io.ReadCloser
	jobText []byte
	several *Reader
}

// Load reads the files that the flags and the arguments name.
func (d *Draft) Load(ctx context.Context, args []string) error {
	if len(args) > 0 {
		d.classify(args)
	}
	if d.source+d.Job+d.Code+d.Command+d.Project+d.From == "" && d.Argv == nil {
		return errors.New("there is no job: give a file, --code, --command, --job or --from")
	}
	if d.Tests != "" {
		if err := d.readTests(); err != nil {
			return err
		}
	}
	switch err := d.readFiles(); {
	case err != nil:
		return err
	case d.source != "":
		return d.readSource(ctx)
	case d.Job != "":
		return d.readJobFile(ctx)
	}
	return nil
}

// classify decides whether the first argument is a project, a job file or a source file. The other
// arguments are files for the workspace.
func (d *Draft) classify(args []string) {
	first, rest := args[0], args[1:]
	info, err := os.Stat(first)
	isJobFile := slices.Contains([]string{".json", ".jsonl", ".ndjson", ".gz"}, strings.ToLower(filepath.Ext(first)))
	switch {
	case d.Job != "" || d.Code != "":
		rest = args
	case err == nil && info.IsDir() && d.Project == "":
		d.Project = first
	case isJobFile || (first == "-" && d.Language == ""):
		d.Job = first
	case d.Command != "":
		rest = args
	default:
		d.source = first
	}
	d.Files = slices.Concat(rest, d.Files)
}

// Close closes the job file, if there is one.
func (d *Draft) Close() {
	if d.jobFile != nil {
		_ = d.jobFile.Close() // it was only read
	}
}

func (d *Draft) readJobFile(ctx context.Context) error {
	file, err := d.Console.Open(d.Job)
	if err != nil {
		return err
	}
	d.jobFile = file
	if d.jobText, err = terminal.Interruptible(ctx, func() (text []byte, err error) {
		text, d.several, err = Read(file)
		return text, err
	}); err != nil {
		d.Close()
	}
	return err
}

func (d *Draft) readFiles() error {
	d.input.Git = d.Git
	d.input.Skipped = func(path, why string) { d.Console.Note("%s is left out: %s", path, why) }
	if d.Project != "" {
		if err := d.input.Add(d.Project+string(filepath.Separator), "."); err != nil {
			return err
		}
	}
	for _, entry := range d.Files {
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
	if d.Git && !d.input.HasRepository() {
		return errors.New("--git: none of the job's folders has a .git folder; that of a worktree, a submodule or a subfolder lies elsewhere")
	}
	return nil
}

func (d *Draft) readSource(ctx context.Context) error {
	if _, err := os.Stat(d.source); err != nil && d.Project != "" && filepath.IsLocal(d.source) {
		d.source = filepath.Join(d.Project, d.source)
	}
	file, err := d.Console.Open(d.source)
	if err != nil {
		return err
	}
	defer file.Close()
	text, err := terminal.Interruptible(ctx, func() ([]byte, error) { return d.input.Read(d.source, file) })
	if err != nil {
		return err
	}
	if d.Code, err = languages.ReadSource(text); err != nil {
		return fmt.Errorf("%s: %w", d.source, err)
	}
	// A file with nothing but carriage returns would be one line to a shell: a comment, if it starts with #!.
	if !strings.Contains(d.Code, "\n") {
		d.Code = strings.ReplaceAll(d.Code, "\r", "\n")
	}
	if d.Code == "" {
		return fmt.Errorf("%s is empty", d.source)
	}
	if _, known := d.Profiles.ForFile(d.source, d.Code); !known && d.Language == "" {
		return fmt.Errorf("the language of %s cannot be told from its name: give --language, one of %s", d.source, strings.Join(d.Profiles.Names(), ", "))
	}
	return nil
}

// readStdin reads piped input to its end, unless the job itself comes from there, or tests bring their own.
func (d *Draft) readStdin(ctx context.Context) (err error) {
	if d.NoStdin || d.Tests != "" || d.source == "-" || d.Job == "-" || !d.Console.Piped() {
		return nil
	}
	hint := time.AfterFunc(5*time.Second, func() { d.Console.Note("waiting for the end of the piped input; --no-stdin does without") })
	defer hint.Stop()
	d.stdin, err = terminal.Interruptible(ctx, func() ([]byte, error) { return d.input.Read("stdin", d.Console.Stdin) })
	return err
}

// amend applies the command line to a job, which may be empty.
func (d *Draft) amend(job *jobs.Job) {
	job.From, job.Code, job.Files = cmp.Or(d.From, job.From), cmp.Or(d.Code, job.Code), slices.Concat(job.Files, d.input.Files)
	if d.Command != "" || d.Argv != nil {
		job.Command = jobs.Command{Shell: d.Command, Argv: d.Argv}
	}
	if d.tests != nil {
		job.Tests = d.tests
	}
	if len(d.stdin) > 0 {
		job.Stdin, job.StdinBase64 = project.Encode(d.stdin)
	}
	d.Amend(job)
}

// Submissions returns a function that gives each job in turn, and then io.EOF.
func (d *Draft) Submissions(ctx context.Context) (next func() (Submission, error), err error) {
	if d.several != nil {
		return func() (Submission, error) {
			entry, err := d.several.Next()
			return Parse(entry.Text, d.amend), err
		}, nil
	}
	only, err := d.Submission(ctx)
	var end error
	return func() (Submission, error) {
		defer func() { end = io.EOF }()
		return only, end
	}, err
}

// Submission returns the one job. Only a job file's may be invalid: a mistake on the command line is an error.
func (d *Draft) Submission(ctx context.Context) (Submission, error) {
	if d.several != nil {
		return Submission{}, fmt.Errorf("%s holds several jobs: `sandpit batch` runs those", d.Job)
	}
	if own := Parse(d.jobText, d.amend); d.Job != "" && (own.Invalid != nil || own.Job.Stdin != "" || len(own.Job.StdinBase64) > 0 || len(own.Job.Tests) > 0) {
		return own, nil
	}
	if err := d.readStdin(ctx); err != nil {
		return Submission{}, err
	}
	if d.Job != "" {
		return Parse(d.jobText, d.amend), nil
	}
	var job jobs.Job
	d.amend(&job)
	if err := d.applyLanguage(&job); err != nil {
		return Submission{}, err
	}
	submission := New(job)
	return submission, submission.Invalid
}

// applyLanguage finds the language of a job that names none, and makes a project's file run in place.
func (d *Draft) applyLanguage(job *jobs.Job) (err error) {
	if job.Language == "" {
		if job.Language, err = d.guessLanguage(job); err != nil {
			return err
		}
	}
	if name, known := d.Profiles.Find(job.Language); known && d.source != "" && job.Context == "" {
		d.runInPlace(job, d.Profiles[name])
	}
	return nil
}

func (d *Draft) guessLanguage(job *jobs.Job) (string, error) {
	if name, known := d.Profiles.ForFile(d.source, job.Code); known {
		return name, nil
	}
	// The sandbox's own language then holds.
	if job.Sandbox != "" && (job.Code != "" || !job.Command.IsZero()) {
		return "", nil
	}
	if job.Code != "" {
		return "python", nil
	}
	var withMain, present []string
	for _, file := range job.Files {
		if name, known := d.Profiles.ForFile(file.Path, ""); known && file.Path == d.Profiles[name].Main {
			withMain = append(withMain, name)
		} else if known && name != "bash" && !slices.Contains(present, name) {
			present = append(present, name)
		}
	}
	withMain, present = withoutYielding(withMain), withoutYielding(present)
	switch {
	case len(withMain) == 1:
		return withMain[0], nil
	case len(withMain) > 1 || (d.Command != "" && len(present) > 1):
		return "", fmt.Errorf("the files are in several languages (%s): give --language", strings.Join(slices.Compact(slices.Sorted(slices.Values(append(withMain, present...)))), ", "))
	case job.From != "" && len(present) == 0:
		return "", errors.New("--from needs --language, as only files are inherited")
	case d.Command == "" && job.From == "":
		return "", errors.New("there is no main file, such as main.py: name the file to run, or give --command")
	case len(present) == 1:
		return present[0], nil
	}
	return "bash", nil
}

// withoutYielding drops the languages that give way, unless there are no others.
func withoutYielding(names []string) []string {
	if others := slices.DeleteFunc(slices.Clone(names), languages.GivesWay); len(others) > 0 {
		return others
	}
	return names
}

// runInPlace keeps a source file that is also among the job's files under its own name, so that it
// finds the files beside it and does not take the place of the project's main file.
func (d *Draft) runInPlace(job *jobs.Job, profile languages.Profile) {
	folder, _ := filepath.Abs(d.Project) // without a working folder the file could not have been read
	source, _ := filepath.Abs(d.source)
	name, _ := filepath.Rel(folder, source)
	file := slices.IndexFunc(job.Files, func(file jobs.File) bool { return file.Path == name })
	if file < 0 {
		return
	}
	word := slices.Index(profile.Run.Argv, profile.Main)
	switch {
	case name == profile.Main:
	case profile.Build.IsZero() && word >= 0 && job.Command.IsZero() && !job.BuildOnly:
		job.Command.Argv = slices.Replace(slices.Clone(profile.Run.Argv), word, word+1, "./"+name)
		// The file is in the workspace, and a command may start elsewhere.
		if job.Cwd+job.Template+job.Image+job.From+job.Sandbox != "" && !strings.EqualFold(job.Runtime, runtimes.Native) {
			job.Command.Argv[word] = path.Join(runtimes.WorkspaceDir, name)
		}
	default:
		// It is built as the main file, and a second copy would be built with it.
		job.Files = slices.Delete(job.Files, file, file+1)
		return
	}
	job.Files[file].Content, job.Files[file].Base64, job.Code = languages.CleanSource(job.Code), nil, ""
}
