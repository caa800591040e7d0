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
	"reflect"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/sandpit-run/sandpit/jobs"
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

// Egress gives Offer.Egress for a worker's queues: the operator's list, or what the file narrows it to.
func (f File) Egress(queues, allow []string) (map[string][]string, error) {
	lists := map[string][]string{}
	for _, name := range queues {
		lists[name] = allow
		narrowed := f.queues[name].EgressAllow
		if narrowed == nil {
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
