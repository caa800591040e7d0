package config

import (
	"encoding/json"
	"errors"
	"reflect"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/worker/plan"
)

// FuzzParse holds that a file leaves the built-in settings alone, means the same with CRLF and a BOM, and gives languages that can be planned.
func FuzzParse(f *testing.F) {
	f.Add("limits: &a {timeout_s: 5, memory_mb: 128}\nbuild_limits: *a\nenv: {A: b}\nqueues:\n  q: {egress_allow: [example.com]}\n")
	f.Add("languages:\n  python: {env: {A: b}}\n  mine:\n    extends: python\n    run: [python3, main.py]\nbuild_rules: [{command: 'a|b ... c', also_runs: true}]\nchores: [d]\n")
	f.Add("---\nlanguages: {a: {image: b, main: c.d, build: e f, run: ./g, aliases: [h]}}\n---\n")
	builtIn, _ := json.Marshal(plan.DefaultPolicy())
	f.Fuzz(func(t *testing.T, text string) {
		// A mount's source is searched, and would be a folder of this machine.
		if strings.Contains(text, "source") {
			return
		}
		file, err := parse([]byte(text))
		if err != nil {
			return
		}
		if again, _ := json.Marshal(plan.DefaultPolicy()); string(again) != string(builtIn) {
			t.Fatal("the built-in settings have changed")
		}
		if utf8.ValidString(text) && !strings.ContainsAny(text, "\r\ufeff") {
			if windows, err := parse([]byte("\ufeff" + strings.ReplaceAll(text, "\n", "\r\n"))); err != nil || !reflect.DeepEqual(windows, file) {
				t.Fatalf("it means something else as Windows saves it: %v", err)
			}
		}
		offer := file.Offer()
		offer.DefaultRuntime, offer.Runtimes = "docker", []string{"docker"}
		for name := range offer.Profiles {
			made, err := plan.Make(jobs.Job{Language: name, Code: "a"}, offer)
			if _, invalid := errors.AsType[*jobs.InvalidError](err); invalid || err == nil && len(made.Steps) == 0 {
				t.Fatalf("%q cannot be planned: %v", name, err)
			}
		}
	})
}
