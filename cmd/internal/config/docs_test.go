package config_test

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/jobs"
)

func TestTheManualsExamplesAreAccepted(t *testing.T) {
	example := regexp.MustCompile("(?s)```(json|yaml)\n(.*?)```")
	for _, page := range []string{"jobs", "config", "builds", "workspaces"} {
		text, err := os.ReadFile("../../../docs/" + page + ".md")
		examples := example.FindAllStringSubmatch(string(text), -1)
		if len(examples) == 0 {
			t.Fatalf("%s has no examples: %v", page, err)
		}
		for _, found := range examples {
			if found[1] == "yaml" {
				mustLoad(t, found[2])
				continue
			}
			job, err := jobs.Decode([]byte(found[2]))
			if err == nil {
				_, err = planWith(mustLoad(t, ""), job)
			}
			if err != nil {
				t.Errorf("%s: %v", found[2], err)
			}
		}
	}
}

func TestTheExampleConfigFileIsAccepted(t *testing.T) {
	text, err := os.ReadFile("../../../deploy/examples/config.yaml")
	if err != nil {
		t.Fatal(err)
	}
	if _, err := planWith(mustLoad(t, strings.ReplaceAll(string(text), "/srv/datasets", t.TempDir())), jobs.Job{Language: "php8", Code: "<?php"}); err != nil {
		t.Error(err)
	}
}
