package config_test

import (
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/sandpit-run/sandpit/cmd/internal/config"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/worker/plan"
)

func load(t *testing.T, text string) (config.File, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "sandpit.yaml")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return config.Load(path)
}

func mustLoad(t *testing.T, text string) config.File {
	t.Helper()
	file, err := load(t, text)
	if err != nil {
		t.Fatal(err)
	}
	return file
}

func planWith(file config.File, job jobs.Job) (plan.Plan, error) {
	offer := file.Offer()
	offer.Runtimes, offer.DefaultRuntime = []string{"docker"}, "docker"
	return plan.Make(job, offer)
}

const sample = `
limits: {timeout_s: 5}
max_limits:
  memory_mb: 0512
env: {TZ: Europe/Oslo}
languages:
  Ruby:
    aliases: [RB]
    extensions: [rb]
    image: ruby:3.4-slim
    main: main.rb
    run: ruby main.rb
    limits: {pids: 32}
  seeded:
    extends: py
    env: {PYTHONHASHSEED: 0}
    caches: [wheels]
    preload: [numpy]
  bash: {image: busybox, run: [sh, main.sh]}
  rust: {disabled: true}
build_rules:
  - command: bundle install
  - {name: rake, command: make spec, also_runs: true}
chores: [tree]
`

func TestPreloadableIsInheritedOnlyWhereItCanWork(t *testing.T) {
	for changes, want := range map[string]int{
		"limits: {pids: 32}": 2, `ahead: ""`: 0, "image: pypy": 0, "run: pypy main.py": 0, "image: pypy, preloadable: [scipy]": 1,
	} {
		got := mustLoad(t, "languages: {python: {"+changes+"}}").Offer().Profiles["python"].Preloadable
		if len(got) != want {
			t.Errorf("%s: got %q", changes, got)
		}
	}
}

func TestRunCodeBuildIsInheritedOnlyWhereItCanWork(t *testing.T) {
	for changes, want := range map[string]bool{
		"limits: {pids: 32}": true, "image: gcc": false, "build: make": false, "main: a.cpp": false, "run: ./a": false, "image: gcc, run_code_build: make": true,
	} {
		if got := mustLoad(t, "languages: {cpp: {"+changes+"}}").Offer().Profiles["cpp"].RunCodeBuild; got.IsZero() == want {
			t.Errorf("%s: got %v", changes, got)
		}
	}
}

func TestAnOperatorsProfileOwesNothingToALaterBuiltInOne(t *testing.T) {
	for _, written := range []string{"{image: own}", "{image: own, main: a, run: [./a], env: {A: b}}", "{extends: python}"} {
		want := mustLoad(t, "languages: {other: "+written+"}").Offer().Profiles["other"]
		for _, name := range []string{"java", "r", "ruby", "jvm", "rb"} {
			if got := mustLoad(t, "languages: {"+name+": "+written+"}").Offer().Profiles[name]; !reflect.DeepEqual(got, want) {
				t.Errorf("%s: %s: got %+v", name, written, got)
			}
		}
	}
}

func TestALaterBuiltInProfileGivesUpWhatAnOperatorUses(t *testing.T) {
	for text, owners := range map[string]map[string]string{
		"truffle: {image: a, extensions: [rb]}":                     {".rb": "truffle", "rb": "ruby", "ruby": "ruby"},
		"kotlin: {image: a, aliases: [JVM]}":                        {"jvm": "kotlin", "java": "java", ".java": "java"},
		"jdk: {image: a, aliases: [java]}":                          {"java": "jdk", "jvm": "", ".java": ""},
		"rust: {aliases: [r]}, own: {extends: r, extensions: [.R]}": {"r": "rust", ".r": "own"},
		"rb: {image: a, disabled: true}":                            {"rb": "", "ruby": "ruby"},
		"ruby: {image: a}":                                          {"ruby": "ruby", "rb": "", ".rb": ""},
		"java: {disabled: true}":                                    {"java": "", "jvm": ""},
		"java: {limits: {pids: 64}}":                                {"jvm": "java", ".java": "java"},
		"java: {extends: java, image: a}":                           {"jvm": "java", ".java": "java"},
	} {
		profiles := mustLoad(t, "languages: {"+text+"}").Offer().Profiles
		for word, want := range owners {
			got, _ := profiles.Find(word)
			if word[0] == '.' {
				got, _ = profiles.ForFile("a"+word, "")
			}
			if got != want {
				t.Errorf("%s: %s belongs to %q, want %q", text, word, got, want)
			}
		}
	}
}

func TestAnOperatorAddsAndChangesLanguages(t *testing.T) {
	file := mustLoad(t, sample)
	stepOf := func(job jobs.Job) plan.Step {
		t.Helper()
		made, err := planWith(file, job)
		if err != nil {
			t.Fatal(err)
		}
		return made.Steps[0]
	}

	ruby := stepOf(jobs.Job{Language: "rb", Code: "1"})
	limits := jobs.Limits{TimeoutS: 5, MemoryMB: 256, CPUs: 0.5, Pids: 32, DiskMB: 128, OutputBytes: 1 << 20}
	if !slices.Equal(ruby.Argv, []string{"/bin/sh", "-c", "ruby main.rb"}) || ruby.Limits != limits ||
		!slices.Equal(ruby.Env, []string{"OMP_NUM_THREADS=1", "TZ=Europe/Oslo"}) {
		t.Errorf("ruby: %+v", ruby)
	}
	if name, _ := file.Offer().Profiles.ForFile("a.rb", ""); name != "ruby" {
		t.Errorf("a.rb is %q", name)
	}
	seeded, python := stepOf(jobs.Job{Language: "seeded", Code: "1"}), stepOf(jobs.Job{Language: "py", Code: "1"})
	if !slices.Contains(seeded.Env, "PYTHONHASHSEED=0") || len(seeded.Env) != len(python.Env)+1 ||
		!slices.Equal(seeded.Ahead.Preload, []string{"numpy"}) {
		t.Errorf("the extended profile has %q, and its parent %q", seeded.Env, python.Env)
	}
	if shell := stepOf(jobs.Job{Language: "sh", Command: jobs.Command{Shell: "ls"}}).Argv[0]; shell != "/bin/sh" {
		t.Errorf("the shell of another image is %s", shell)
	}
	if step := stepOf(jobs.Job{Language: "sh", Code: "bundle install && tree"}); step.Rule != "bundle install" || step.AlsoRuns {
		t.Errorf("an added rule: %+v", step)
	}
	if step := stepOf(jobs.Job{Language: "sh", Code: "make spec"}); step.Rule != "rake" || !step.AlsoRuns {
		t.Errorf("a rule ahead of a built-in one: %+v", step)
	}
	for message, job := range map[string]jobs.Job{
		`"rust" is not offered`: {Language: "rust", Code: "1"},
		"ceiling of 512":        {Language: "c", Code: "1", Limits: jobs.Limits{MemoryMB: 513}},
	} {
		if _, err := planWith(file, job); err == nil || !strings.Contains(err.Error(), message) {
			t.Errorf("got %v, want %s", err, message)
		}
	}
}

func TestAJobsCachesReplaceTheProfiles(t *testing.T) {
	file := mustLoad(t, sample)
	for want, caches := range map[string][]string{"wheels": nil, "": {}, "a b": {"b", "a", "b"}} {
		if made, err := planWith(file, jobs.Job{Language: "seeded", Code: "1", Caches: caches}); err != nil || strings.Join(made.Caches, " ") != want {
			t.Errorf("%q: got %q, %v", caches, made.Caches, err)
		}
	}
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	wide, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(sample)
	want := mustLoad(t, sample)
	for _, text := range []string{"\ufeff" + sample, strings.ReplaceAll(sample, "\n", "\r\n"), wide, "---" + sample + "---\n"} {
		if !reflect.DeepEqual(mustLoad(t, text), want) {
			t.Errorf("%.20q reads differently", text)
		}
	}
	defaults, _ := config.Load("")
	for _, text := range []string{"", "# nothing\n", "limits:\nlanguages:\n"} {
		if !reflect.DeepEqual(mustLoad(t, text), defaults) {
			t.Errorf("%q does not give the defaults", text)
		}
	}
}

func TestMistakesAreNamed(t *testing.T) {
	for text, want := range map[string]string{
		"\nlangauges: {}":                        `line 2: langauges: unknown setting; the nearest known name is "languages"`,
		"languages: {go: {imgae: a}}":            `languages.go.imgae: unknown setting; the nearest known name is "image"`,
		"- a":                                    "the file: must be a mapping",
		"env:\n\tA: b":                           "indent with spaces",
		"a: [":                                   "line 1",
		"env: {}\n---\nenv: {}":                  "line 2: a second YAML document",
		"limits: {pids: 1, pids: 2}":             "limits.pids: appears twice",
		"limits: {memory_mb: 1G}":                `limits.memory_mb: must be a number above 0, with no unit, not "1G"`,
		"limits: {cpus: 0}":                      "limits.cpus: must be a number above 0",
		"limits: {pids: 1.5}":                    "limits.pids: must be a whole number",
		"limits: {timeout_s: 4000}":              "limits.timeout_s: 4000 is above the operator's ceiling of 3600",
		"max_limits: {output_bytes: 99999999}":   "max_limits.output_bytes: must be from 1 to 16777216",
		"max_job_s: 10":                          "max_job_s: 10 leaves no room",
		"env: [A=hunter2]":                       "env: must be a mapping",
		"env: {A=hunter2}":                       "without =",
		"env: {A: {cpus}}":                       "env.A: must be text",
		"chores: ls":                             "chores: must be a list",
		"build_rules: [{name: a}]":               "build_rules[0].command: is empty",
		"build_rules: [{command: 'a [b'}]":       "not a valid glob",
		"build_rules: [{command: zig --build}]":  "is an option",
		"build_rules: [{command: ./b.sh}]":       "has a folder",
		"queues: {a.b: {}}":                      "queues: queue: must be 1 to 64",
		"queues: {a: {egress_allow: ['a b']}}":   "queues.a.egress_allow[0]: ",
		"languages: {a b: {}}":                   "a name is 1 to 64",
		"languages: {py: {image: a}}":            "is an alias of python",
		"languages: {go: {}, Go: {}}":            "appears twice",
		"languages: {a: {main: a}}":              "languages.a.image: is required",
		"languages: {a: {image: 'A b'}}":         "not the name of an image",
		"languages: {a: {image: a, main: a}}":    "main and run go together",
		"languages: {a: {extends: b}}":           "languages.a.extends: ",
		"languages: {go: {main: ../a}}":          "languages.go.main: ",
		"languages: {go: {run: []}}":             "languages.go.run: ",
		"languages: {c: {preloadable: [m]}}":     "languages.c.preloadable[0]: ",
		"languages: {node: {preload: [fs]}}":     "languages.node.preload[0]: ",
		"languages: {python: {preload: [a;b]}}":  "languages.python.preload[0]: ",
		"languages: {go: {ahead: go}}":           "languages.go.ahead: ",
		"languages: {go: {aliases: [sh]}}":       `"sh" belongs to both bash and go`,
		"languages: {go: {disabled: perhaps}}":   "must be true or false",
		"languages: {go: {limits: {cpus: 100}}}": "languages.go.limits.cpus: 100 is above",
		"#" + strings.Repeat("x", 1<<20):         "larger than 1 MiB",
	} {
		if _, err := load(t, text); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%.60q: got %v, want %s", text, err, want)
		}
	}
	if _, err := config.Load(filepath.Join(t.TempDir(), "absent.yaml")); err == nil {
		t.Error("a missing file was taken for an empty one")
	}
}

func TestAQueueOnlyNarrowsEgress(t *testing.T) {
	file := mustLoad(t, "queues: {docs: {egress_allow: [a.example.com]}, closed: {egress_allow: []}}")
	allow := []string{"*.example.com"}
	got, err := file.Egress(func(string) bool { return true }, allow)
	if want := (map[string][]string{"docs": {"a.example.com"}, "closed": {}}); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %v, %v", got, err)
	}
	if got, err := file.Egress(func(queue string) bool { return queue == "docs" }, []string{"example.org"}); err == nil {
		t.Errorf("the queue widened the list to %v", got)
	}
}
