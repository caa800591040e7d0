package main

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// jobSource makes one job from a command line.
type jobSource struct {
	Paths []string `arg:"" optional:"" name:"file" help:"A source file, a project folder, a job (.json), or - for stdin. Further ones are added as with --file."`

	Job           string   `short:"j" group:"Job" placeholder:"FILE" help:"A job as JSON, or - for stdin. The other flags override its fields."`
	Code          string   `short:"c" group:"Job" placeholder:"TEXT" help:"The program itself, in Python unless --language says otherwise."`
	Command       string   `group:"Job" placeholder:"TEXT" help:"A shell command to run instead of the language's own steps."`
	Project       string   `short:"p" group:"Job" placeholder:"FOLDER" help:"A folder to start the workspace with, less what Git ignores."`
	File          []string `short:"f" group:"Job" sep:"none" placeholder:"[NAME=]PATH" help:"A file or folder to add to the workspace."`
	Artifact      []string `short:"a" group:"Job" sep:"none" placeholder:"GLOB" help:"Workspace files or folders to return."`
	NoStdin       bool     `short:"n" group:"Job" help:"Do not pass on piped input."`
	ID            string   `group:"Job" placeholder:"ID" help:"The job's id. The same job under it runs only once."`
	BuildOnly     bool     `group:"Job" help:"Stop after the build."`
	KeepWorkspace bool     `group:"Job" help:"Keep the workspace, for --from."`
	From          string   `group:"Job" placeholder:"ID" help:"Start from the workspace that this job kept."`
	Reuse         string   `group:"Job" placeholder:"KEY" help:"Let jobs with this key follow each other in one scrubbed sandbox."`
	Flags         jobFlags `embed:"" group:"Job"`
	configFlag
}

// sortPaths decides what the first argument is, and gives the source file if there is one.
func (s *jobSource) sortPaths() (source string) {
	if len(s.Paths) == 0 {
		return ""
	}
	first, rest := s.Paths[0], s.Paths[1:]
	info, err := os.Stat(first)
	switch {
	case s.Job != "" || s.Code != "":
		rest = s.Paths
	case err == nil && info.IsDir() && s.Project == "":
		s.Project = first
	case isJobFile(first) || (first == "-" && s.Flags.Language == ""):
		s.Job = first
	case s.Command != "":
		rest = s.Paths
	default:
		source = first
	}
	s.Paths, s.File = nil, slices.Concat(rest, s.File)
	return source
}

func isJobFile(name string) bool {
	return slices.Contains([]string{".json", ".jsonl", ".ndjson", ".gz"}, strings.ToLower(filepath.Ext(name)))
}
