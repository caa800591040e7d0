// Package languages says how each language's code is saved, built and run. Profiles are data.
package languages

import (
	_ "embed"
	"encoding/json"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
)

// Profile is one language.
type Profile struct {
	Aliases []string `json:"aliases,omitempty"`
	// Extensions, with their dots, pick the profile for a source file.
	Extensions []string `json:"extensions,omitempty"`
	Image      string   `json:"image"`
	// Shell runs string commands. Empty means /bin/sh, which every image has.
	Shell string `json:"shell,omitempty"`
	// Main is the file that a job's code is saved as.
	Main string `json:"main,omitempty"`
	// CodeIsShell has a job's code searched for builds, like a command.
	CodeIsShell bool         `json:"code_is_shell,omitempty"`
	Build       jobs.Command `json:"build,omitzero"`
	// RunCodeBuild replaces Build for /run_code, whose programs were written for SandboxFusion's compiler flags.
	RunCodeBuild jobs.Command `json:"run_code_build,omitzero"`
	// Check serves build_only in a language that needs no build.
	Check jobs.Command `json:"check,omitzero"`
	Run   jobs.Command `json:"run,omitzero"`
	// Stdio says that Run prints through the C library, whose buffer a crash would lose.
	Stdio bool `json:"stdio,omitempty"`
	// Ahead names the kind of interpreter that Run starts, if it may be started before the job arrives.
	Ahead string `json:"ahead,omitempty"`
	// Preload names the modules that Python's fork server imports, in a reused sandbox.
	Preload []string `json:"preload,omitempty"`
	// Preloadable names the modules that a fork server may import ahead of a program that begins by importing them.
	Preloadable []string `json:"preloadable,omitempty"`
	// In the values of Env, {cpus} and {memory_mb} stand for the step's limits.
	Env map[string]string `json:"env,omitempty"`
	// OfflineEnv is added for a step with no network, so that installers fail at once.
	OfflineEnv  map[string]string `json:"offline_env,omitempty"`
	Caches      []string          `json:"caches,omitempty"`
	Mounts      []runtimes.Mount  `json:"mounts,omitempty"`
	Limits      jobs.Limits       `json:"limits,omitzero"`
	BuildLimits jobs.Limits       `json:"build_limits,omitzero"`
}

// Profiles holds profiles under their own names. Names, aliases and extensions are in lower case.
type Profiles map[string]Profile

//go:embed languages.yaml
var builtIn []byte

// BuiltIn returns a new copy of the profiles that need no config file.
func BuiltIn() Profiles { return FromYAML[Profiles](builtIn) }

// GivesWay is true of the profiles that were not built in at first. Config files may have their own use for the
// names, aliases and extensions of these, and projects in other languages may hold such files.
func GivesWay(name string) bool { return name == "java" || name == "r" || name == "ruby" }

// FromYAML reads data that is embedded in the program, by its type's JSON names. It panics on a mistake.
func FromYAML[T any](text []byte) (value T) {
	var tree any
	err := yaml.Unmarshal(text, &tree)
	if err == nil {
		text, err = json.Marshal(tree)
	}
	if err == nil {
		err = json.Unmarshal(text, &value)
	}
	if err != nil {
		panic(fmt.Sprintf("embedded %T: %v", value, err))
	}
	return value
}

// Names lists the profiles' own names, in order.
func (p Profiles) Names() []string { return slices.Sorted(maps.Keys(p)) }

// Find returns the own name of the profile that has this name or alias, in any letter case.
func (p Profiles) Find(language string) (name string, ok bool) {
	language = strings.ToLower(strings.TrimSpace(language))
	if _, ok := p[language]; ok {
		return language, true
	}
	return p.first(func(profile Profile) bool { return slices.Contains(profile.Aliases, language) })
}

// ForFile returns the name of the profile for a source file, by its extension or else its #! line.
func (p Profiles) ForFile(filename, code string) (name string, ok bool) {
	extension := strings.ToLower(filepath.Ext(filename))
	if name, ok := p.first(func(profile Profile) bool { return slices.Contains(profile.Extensions, extension) }); ok {
		return name, true
	}
	line, _, _ := strings.Cut(code, "\n")
	if interpreter, ok := strings.CutPrefix(line, "#!"); ok {
		for _, word := range strings.Fields(interpreter) {
			if name, ok := p.Find(strings.TrimRight(filepath.Base(word), "0123456789.")); ok {
				return name, true
			}
		}
	}
	return "", false
}

func (p Profiles) first(matches func(Profile) bool) (name string, ok bool) {
	for _, name := range p.Names() {
		if matches(p[name]) {
			return name, true
		}
	}
	return "", false
}

// RunOn gives Run for a runtime. Only the default C image keeps printed lines without flushing each.
func (p Profile) RunOn(runtime string) jobs.Command {
	if !p.Stdio || p.Run.IsZero() || strings.HasPrefix(p.Image, "sandpit/gcc:") && runtime != runtimes.Native {
		return p.Run
	}
	return jobs.Command{Argv: slices.Concat([]string{"stdbuf", "-oL"}, p.Argv(p.Run))}
}

// Argv turns a command into the arguments of a process.
func (p Profile) Argv(command jobs.Command) []string {
	switch {
	case command.Argv != nil:
		return command.Argv
	case p.Shell == "":
		return []string{"/bin/sh", "-c", command.Shell}
	}
	return []string{p.Shell, "-c", command.Shell}
}
