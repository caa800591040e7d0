package main

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes/languages"
)

// settleLanguage finds the language of a job that names none, and runs a project's file where it lies.
func (d *draft) settleLanguage(job *jobs.Job) (err error) {
	if job.Language == "" {
		if job.Language, err = d.guessLanguage(job); err != nil {
			return err
		}
	}
	if name, known := d.profiles.Find(job.Language); known && d.source != "" {
		d.runInPlace(job, d.profiles[name])
	}
	return nil
}

func (d *draft) guessLanguage(job *jobs.Job) (string, error) {
	if name, known := d.profiles.ForFile(d.source, job.Code); known {
		return name, nil
	}
	if job.Code != "" {
		return "python", nil
	}
	var withMain, present []string
	for _, file := range job.Files {
		if name, known := d.profiles.ForFile(file.Path, ""); known && file.Path == d.profiles[name].Main {
			withMain = append(withMain, name)
		} else if known && name != "bash" && !slices.Contains(present, name) {
			present = append(present, name)
		}
	}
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

// runInPlace keeps a source file that is also among the job's files under its own name, so that it
// finds its neighbours and does not take the place of the project's main file.
func (d *draft) runInPlace(job *jobs.Job, profile languages.Profile) {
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
	default:
		// It is built as the main file, and a second copy would be built with it.
		job.Files = slices.Delete(job.Files, file, file+1)
		return
	}
	job.Files[file].Content, job.Files[file].Base64, job.Code = languages.CleanSource(job.Code), nil, ""
}
