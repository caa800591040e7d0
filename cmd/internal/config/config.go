// Package config reads the one optional YAML file: language profiles, limits, build rules and mounts.
package config

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"github.com/distribution/reference"
	"go.yaml.in/yaml/v3"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes/languages"
	"github.com/sandpit-run/sandpit/worker/egress"
	"github.com/sandpit-run/sandpit/worker/plan"
)

const maxFileBytes = 1 << 20

// File is a checked config file, laid over the defaults.
type File struct {
	policy plan.Policy
	queues map[string]queue
}

// document is the file as it is written.
type document struct {
	// Languages comes first, and so hides Policy.Profiles: each is read later, over the profile that it changes or extends.
	Languages yaml.Node `json:"languages"`
	plan.Policy
	Queues map[string]queue `json:"queues"`
}

type queue struct {
	// EgressAllow narrows the operator's list. Empty but not nil means no network.
	EgressAllow []string `json:"egress_allow"`
}

// Load reads and checks the file at path. An empty path gives the defaults.
func Load(path string) (File, error) {
	if path == "" {
		return File{policy: plan.DefaultPolicy()}, nil
	}
	file, err := os.Open(path)
	if err != nil {
		return File{}, fmt.Errorf("read the config file: %w", err)
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, maxFileBytes+1))
	if err != nil {
		return File{}, fmt.Errorf("read the config file: %w", err)
	}
	loaded, err := parse(text)
	if err != nil {
		return File{}, fmt.Errorf("config file %s: %w", path, err)
	}
	return loaded, nil
}

func parse(text []byte) (File, error) {
	root, err := onlyDocument(text)
	if err != nil {
		return File{}, err
	}
	builtIn := plan.DefaultPolicy()
	doc := document{Policy: builtIn}
	// These are checked as written, and only then joined with the built-in ones, which give way to a lower ceiling.
	doc.Limits, doc.BuildLimits, doc.BuildRules, doc.Chores = jobs.Limits{}, jobs.Limits{}, nil, nil
	if err := decode("", root, reflect.ValueOf(&doc).Elem()); err != nil {
		return File{}, err
	}
	if err := doc.check(); err != nil {
		return File{}, err
	}
	policy := doc.Policy
	policy.Limits, policy.BuildLimits = plan.Overlay(builtIn.Limits, doc.Limits), plan.Overlay(builtIn.BuildLimits, doc.BuildLimits)
	policy.BuildRules, policy.Chores = slices.Concat(doc.BuildRules, builtIn.BuildRules), slices.Concat(doc.Chores, builtIn.Chores)
	if policy.Mounts, err = resolveMounts("mounts", doc.Mounts, nil); err != nil {
		return File{}, err
	}
	if err := readProfiles(&doc.Languages, &policy); err != nil {
		return File{}, err
	}
	return File{policy: policy, queues: doc.Queues}, checkJobTime(policy)
}

func onlyDocument(text []byte) (*yaml.Node, error) {
	if len(text) > maxFileBytes {
		return nil, fmt.Errorf("it is larger than %d MiB", maxFileBytes>>20)
	}
	root := &yaml.Node{}
	documents := yaml.NewDecoder(bytes.NewReader(text))
	for {
		var next yaml.Node
		switch err := documents.Decode(&next); {
		case errors.Is(err, io.EOF):
			return root, nil
		case err != nil && strings.Contains(err.Error(), "cannot start any token"):
			return nil, fmt.Errorf("%w: indent with spaces, not tabs, and quote a value that starts with ` @ or %%", err)
		case err != nil:
			return nil, err
		case isNull(next.Content[0]):
		case !isNull(root):
			return nil, fmt.Errorf("line %d: a second YAML document begins; put all settings in one", next.Line)
		default:
			root = next.Content[0]
		}
	}
}

// Offer returns what a worker with this file offers. The caller fills in the runtimes, the capacity and the egress lists.
func (f File) Offer() plan.Offer { return plan.Offer{Policy: f.policy} }

// Egress gives Offer.Egress for those of a worker's queues for which the file narrows the operator's list.
func (f File) Egress(serves func(queue string) bool, allow []string) (map[string][]string, error) {
	lists := map[string][]string{}
	for _, name := range slices.Sorted(maps.Keys(f.queues)) {
		narrowed := f.queues[name].EgressAllow
		if narrowed == nil || !serves(name) {
			continue
		}
		for _, entry := range narrowed {
			if !egress.Covers(allow, entry) {
				return nil, fmt.Errorf("config file: queues.%s.egress_allow: %q is not covered by SANDPIT_EGRESS_ALLOW, "+
					"which a queue's list can only narrow", name, entry)
			}
		}
		lists[name] = narrowed
	}
	return lists, nil
}

func (d document) check() error {
	const year = 365 * 24 * 60 * 60
	if d.MaxJobS > year {
		return fmt.Errorf("max_job_s: must be at most %d", year)
	}
	for i, rule := range d.BuildRules {
		if err := rule.Command.Check(); err != nil {
			return fmt.Errorf("build_rules[%d].command: %w", i, err)
		}
	}
	for i, chore := range d.Chores {
		if err := chore.Check(); err != nil {
			return fmt.Errorf("chores[%d]: %w", i, err)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(d.Queues)) {
		if err := jobs.CheckQueue(name); err != nil {
			return fmt.Errorf("queues: %w", err)
		}
		for i, entry := range d.Queues[name].EgressAllow {
			if err := egress.CheckEntry(entry); err != nil {
				return fmt.Errorf("queues.%s.egress_allow[%d]: %w", name, i, err)
			}
		}
	}
	return cmp.Or(
		checkAsInJob("max_limits", "limits", jobs.Job{Limits: d.MaxLimits}),
		checkAsInJob("max_build_limits", "limits", jobs.Job{Limits: d.MaxBuildLimits}),
		checkDefaults("limits", d.Limits, d.MaxLimits),
		checkDefaults("build_limits", d.BuildLimits, d.MaxBuildLimits),
		checkAsInJob("env", "env", jobs.Job{Env: d.Env}),
	)
}

// checkJobTime refuses a max_job_s under which a compiled job with no limits of its own would be refused.
func checkJobTime(policy plan.Policy) error {
	build, run := min(policy.BuildLimits.TimeoutS, policy.MaxBuildLimits.TimeoutS), min(policy.Limits.TimeoutS, policy.MaxLimits.TimeoutS)
	if build+run > policy.MaxJobS {
		return fmt.Errorf("max_job_s: %v leaves no room for the default timeouts of a build (%v) and a run (%v)", policy.MaxJobS, build, run)
	}
	return nil
}

func checkDefaults(field string, limits, ceilings jobs.Limits) error {
	return cmp.Or(checkAsInJob(field, "limits", jobs.Job{Limits: limits}), plan.CheckCeilings(field, limits, ceilings))
}

// checkAsInJob holds a setting to the rules of the job's field that it is put in.
func checkAsInJob(field, jobField string, job jobs.Job) error {
	job.Language, job.Code = "any", "any"
	var invalid *jobs.InvalidError
	if errors.As(job.Validate(), &invalid) {
		return fmt.Errorf("%s%s: %s", field, strings.TrimPrefix(invalid.Field, jobField), invalid.Problem)
	}
	return nil
}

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
	// yielding holds the later built-in profiles that the file has not yet touched.
	yielding := slices.DeleteFunc(policy.Profiles.Names(), func(name string) bool { return !languages.GivesWay(name) })
	err := eachEntry("languages", node, func(field string, key, value *yaml.Node) error {
		name := strings.ToLower(key.Value)
		if !profileName.MatchString(name) {
			return errorAt(key, field, "a name is 1 to 64 of a-z 0-9 + # . _ -")
		}
		if slices.Contains(written, name) {
			return errorAt(key, field, "appears twice")
		}
		if owner, ok := policy.Profiles.Find(name); ok && owner != name && !slices.Contains(yielding, owner) {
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
		yielding = slices.DeleteFunc(yielding, func(other string) bool { return other == name })
		giveWay(policy.Profiles, yielding, name)
		return checkProfile(field, entry.Profile, policy)
	})
	for _, name := range disabled {
		delete(policy.Profiles, name)
	}
	return cmp.Or(err, checkDistinct(policy.Profiles))
}

// giveWay takes from the yielding profiles each name, alias and extension that the operator's profile has.
func giveWay(profiles languages.Profiles, yielding []string, operators string) {
	words := slices.Concat([]string{operators}, profiles[operators].Aliases, profiles[operators].Extensions)
	isTaken := func(word string) bool { return slices.Contains(words, word) }
	for _, name := range yielding {
		if profile, offered := profiles[name]; offered && !isTaken(name) {
			profile.Aliases, profile.Extensions = slices.DeleteFunc(profile.Aliases, isTaken), slices.DeleteFunc(profile.Extensions, isTaken)
			profiles[name] = profile
		} else {
			delete(profiles, name)
		}
	}
}

func readProfile(field, name string, node *yaml.Node, known languages.Profiles) (profileEntry, error) {
	var own profileEntry
	if err := decode(field, node, reflect.ValueOf(&own).Elem()); err != nil {
		return own, err
	}
	previous := known[name]
	if parent, _ := known.Find(own.Extends); languages.GivesWay(name) && parent != name && own.Image+own.Extends != "" {
		// This was a whole profile before there was a built-in one, and it still is.
		previous = languages.Profile{}
	}
	entry := profileEntry{Profile: previous}
	if own.Extends != "" {
		parent, ok := known.Find(own.Extends)
		if !ok {
			return own, errorAt(node, field+".extends", "%q is neither built in nor earlier in the file", own.Extends)
		}
		entry.Profile = known[parent]
		entry.Aliases, entry.Extensions = previous.Aliases, previous.Extensions
	}
	// Another image need not have bash or the same modules, and another command need not start the same interpreter.
	if own.Image != "" && own.Image != entry.Image {
		entry.Shell, entry.Preloadable = "", nil
	}
	if !own.Run.IsZero() {
		entry.Ahead, entry.Preload, entry.Preloadable, entry.Stdio = "", nil, nil, false
	}
	if own.Main != "" && own.Main != entry.Main {
		entry.Check = jobs.Command{}
	}
	if own.Image != "" && own.Image != entry.Image || own.Main != "" && own.Main != entry.Main || !own.Build.IsZero() || !own.Run.IsZero() {
		entry.RunCodeBuild = jobs.Command{}
	}
	err := decode(field, node, reflect.ValueOf(&entry).Elem())
	if entry.Ahead != "python" {
		// Only a list that the file itself gives is a mistake.
		entry.Preloadable = own.Preloadable
	}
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
	if !profile.RunCodeBuild.IsZero() && profile.Run.IsZero() {
		return fmt.Errorf("%s.run_code_build: needs main and run", field)
	}
	if profile.Main != "" {
		if err := checkAsInJob(field+".main", "files[0].path", jobs.Job{Files: []jobs.File{{Path: profile.Main}}}); err != nil {
			return err
		}
	}
	if profile.Ahead != "" && (profile.Ahead != "python" && profile.Ahead != "node" || len(profile.Run.Argv) != 2) {
		return fmt.Errorf(`%s.ahead: must be python, node or "", and needs run to be [interpreter, script]`, field)
	}
	if len(profile.Preloadable) > maxPreloadable {
		return fmt.Errorf("%s.preloadable: has more than %d modules", field, maxPreloadable)
	}
	return cmp.Or(
		checkModules(field+".preload", profile.Preload, profile),
		checkModules(field+".preloadable", profile.Preloadable, profile),
		checkAsInJob(field+".build", "command", jobs.Job{Command: profile.Build}),
		checkAsInJob(field+".run_code_build", "command", jobs.Job{Command: profile.RunCodeBuild}),
		checkAsInJob(field+".check", "command", jobs.Job{Command: profile.Check}),
		checkAsInJob(field+".run", "command", jobs.Job{Command: profile.Run}),
		checkAsInJob(field+".env", "env", jobs.Job{Env: profile.Env}),
		checkAsInJob(field+".offline_env", "env", jobs.Job{Env: profile.OfflineEnv}),
		checkAsInJob(field+".caches", "caches", jobs.Job{Caches: profile.Caches}),
		checkDefaults(field+".limits", profile.Limits, policy.MaxLimits),
		checkDefaults(field+".build_limits", profile.BuildLimits, policy.MaxBuildLimits),
	)
}

// maxPreloadable is small, as each set of these modules that jobs import needs a fork server.
const maxPreloadable = 8

func checkModules(field string, modules []string, profile languages.Profile) error {
	for i, module := range modules {
		if profile.Ahead != "python" || !moduleName.MatchString(module) {
			return fmt.Errorf("%s[%d]: must be a module's name, in a profile with `ahead: python`", field, i)
		}
	}
	return nil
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
