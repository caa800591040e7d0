package config

import (
	"cmp"
	"fmt"
	"path"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"github.com/distribution/reference"
	"go.yaml.in/yaml/v3"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes/languages"
	"github.com/sandpit-run/sandpit/worker/plan"
)

// profileEntry is a profile as it is written.
type profileEntry struct {
	languages.Profile
	// Extends names the profile to start from: a built-in one, or one earlier in the file.
	Extends  string `json:"extends"`
	Disabled bool   `json:"disabled"`
}

var (
	profileName = regexp.MustCompile(`^[a-z0-9][a-z0-9+#._-]{0,63}$`)
	moduleName  = regexp.MustCompile(`^[A-Za-z_]\w*(\.[A-Za-z_]\w*)*$`)
)

// readProfiles changes and adds to the policy's profiles, in the file's order.
func readProfiles(node *yaml.Node, policy *plan.Policy) error {
	var disabled, written []string
	err := eachEntry("languages", node, func(field string, key, value *yaml.Node) error {
		name := strings.ToLower(key.Value)
		if !profileName.MatchString(name) {
			return errorAt(key, field, "a name is 1 to 64 of a-z 0-9 + # . _ -")
		}
		if slices.Contains(written, name) {
			return errorAt(key, field, "appears twice")
		}
		if owner, ok := policy.Profiles.Find(name); ok && owner != name {
			return errorAt(key, field, "is an alias of %s; use that name, or first change its aliases", owner)
		}
		written = append(written, name)
		entry, err := readProfile(field, name, value, policy.Profiles)
		if err != nil {
			return err
		}
		if entry.Disabled {
			disabled = append(disabled, name)
		}
		if entry.Mounts, err = resolveMounts(field+".mounts", entry.Mounts, policy.Mounts); err != nil {
			return err
		}
		policy.Profiles[name] = entry.Profile
		return checkProfile(field, entry.Profile, policy)
	})
	for _, name := range disabled {
		delete(policy.Profiles, name)
	}
	return cmp.Or(err, checkDistinct(policy.Profiles))
}

func readProfile(field, name string, node *yaml.Node, known languages.Profiles) (profileEntry, error) {
	var own profileEntry
	if err := decode(field, node, reflect.ValueOf(&own).Elem()); err != nil {
		return own, err
	}
	entry := profileEntry{Profile: known[name]}
	if own.Extends != "" {
		parent, ok := known.Find(own.Extends)
		if !ok {
			return own, errorAt(node, field+".extends", "%q is neither built in nor earlier in the file", own.Extends)
		}
		entry.Profile = known[parent]
		entry.Aliases, entry.Extensions = known[name].Aliases, known[name].Extensions
	}
	// Another image need not have bash, and another command need not start the same interpreter.
	if own.Image != "" && own.Image != entry.Image {
		entry.Shell = ""
	}
	if !own.Run.IsZero() {
		entry.Ahead, entry.Preload, entry.Stdio = "", nil, false
	}
	if own.Main != "" && own.Main != entry.Main {
		entry.Check = jobs.Command{}
	}
	err := decode(field, node, reflect.ValueOf(&entry).Elem())
	for i, alias := range entry.Aliases {
		entry.Aliases[i] = strings.ToLower(alias)
	}
	for i, extension := range entry.Extensions {
		entry.Extensions[i] = "." + strings.ToLower(strings.TrimLeft(extension, "*."))
	}
	if entry.Main != "" {
		entry.Main = path.Clean(entry.Main)
	}
	return entry, err
}

func checkProfile(field string, profile languages.Profile, policy *plan.Policy) error {
	if profile.Image == "" {
		return fmt.Errorf("%s.image: is required, unless the profile extends another", field)
	}
	if _, err := reference.ParseAnyReference(profile.Image); err != nil {
		return fmt.Errorf("%s.image: %q is not the name of an image: %w", field, profile.Image, err)
	}
	if (profile.Main == "") != profile.Run.IsZero() {
		return fmt.Errorf("%s: main and run go together: the file that code is saved as, and the command that runs it", field)
	}
	if profile.Main != "" {
		if err := checkAsInJob(field+".main", "files[0].path", jobs.Job{Files: []jobs.File{{Path: profile.Main}}}); err != nil {
			return err
		}
	}
	if profile.Ahead != "" && (profile.Ahead != "python" && profile.Ahead != "node" || len(profile.Run.Argv) != 2) {
		return fmt.Errorf(`%s.ahead: must be python, node or "", and needs run to be [interpreter, script]`, field)
	}
	for i, module := range profile.Preload {
		if profile.Ahead != "python" || !moduleName.MatchString(module) {
			return fmt.Errorf("%s.preload[%d]: must be a module's name, in a profile with `ahead: python`", field, i)
		}
	}
	return cmp.Or(
		checkAsInJob(field+".build", "command", jobs.Job{Command: profile.Build}),
		checkAsInJob(field+".check", "command", jobs.Job{Command: profile.Check}),
		checkAsInJob(field+".run", "command", jobs.Job{Command: profile.Run}),
		checkAsInJob(field+".env", "env", jobs.Job{Env: profile.Env}),
		checkAsInJob(field+".offline_env", "env", jobs.Job{Env: profile.OfflineEnv}),
		checkAsInJob(field+".caches", "caches", jobs.Job{Caches: profile.Caches}),
		checkDefaults(field+".limits", profile.Limits, policy.MaxLimits),
		checkDefaults(field+".build_limits", profile.BuildLimits, policy.MaxBuildLimits),
	)
}

// checkDistinct refuses an alias or an extension that could mean two profiles.
func checkDistinct(profiles languages.Profiles) error {
	owners := map[string]string{}
	for _, name := range profiles.Names() {
		for _, word := range slices.Concat([]string{name}, profiles[name].Aliases, profiles[name].Extensions) {
			if owner, taken := owners[word]; taken && owner != name {
				return fmt.Errorf("languages: %q belongs to both %s and %s", word, owner, name)
			}
			owners[word] = name
		}
	}
	return nil
}
