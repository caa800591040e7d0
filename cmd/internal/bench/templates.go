package bench

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
)

// benchDockerfile leaves 5,000 files of 4 KB, and has the last step's text put in.
const benchDockerfile = `FROM sandpit/bash
WORKDIR /testbed
COPY --chmod=644 settings .
RUN head -c 20480000 /dev/urandom | split -b 4096 -a 3
RUN echo %d >stamp
`

// templateCosts measures what a template adds to a job, and what a rebuild runs.
func templateCosts(ctx context.Context, s *stack) error {
	inTemplate := func(template string) workload {
		return func(int) Program {
			return Program{Job: jobs.Job{Language: "bash", Template: template, Command: jobs.Command{Argv: []string{"true"}}}}
		}
	}
	if _, err := s.warmWorker(ctx, inTemplate(""), "SANDPIT_WARM=none"); err != nil {
		return err
	}
	_, first, err := s.buildTemplate(ctx, 1)
	if err != nil {
		return err
	}
	rebuilt, again, err := s.buildTemplate(ctx, 2)
	if err != nil {
		return err
	}
	ran := 0
	for _, step := range rebuilt.Steps {
		if !step.Cached {
			ran++
		}
	}
	check, err := s.succeed(ctx, jobs.Job{Language: "bash", Template: "bench", Command: jobs.Command{Shell: "cat stamp settings; ls | wc -l"}})
	if err != nil {
		return err
	}
	if check.Stdout != "2\nset\n5002\n" {
		return fmt.Errorf("the rebuilt template holds %.100q", check.Stdout)
	}
	s.record(fmt.Sprintf("a build of %d steps", len(rebuilt.Steps)), first, "s")
	s.record("a rebuild with the last changed", again, "s")
	s.record("steps that it ran", float64(ran), "", atMost(1))

	// The two take turns, so that a change in the host's load meets both. The first round makes each much used.
	var times [2]sample
	for round := range 5 {
		for i, template := range []string{"", "bench"} {
			some, err := paced(ctx, s.count(20), s.interval(), s.sandpit(inTemplate(template), nil))
			if err != nil {
				return err
			}
			if round > 0 {
				times[i] = append(times[i], some...)
			}
		}
	}
	s.record("true in a default image", times[0].median(), "ms")
	s.record("true in a much-used template", times[1].median(), "ms")
	s.record("template / default image", times[1].median()/times[0].median(), "x", atMost(1.5))
	return nil
}

// buildTemplate builds as a user does, and gives the seconds that the command took.
func (s *stack) buildTemplate(ctx context.Context, stamp int) (result jobs.Result, seconds float64, err error) {
	dir := filepath.Join(s.dir, "template")
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return result, 0, err
	}
	for name, content := range map[string]string{"Dockerfile": fmt.Sprintf(benchDockerfile, stamp), "settings": "set\n"} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600); err != nil {
			return result, 0, err
		}
	}
	build := exec.CommandContext(ctx, s.Program, "template", "build", "bench", dir, "--json")
	build.Env = s.environment(nil)
	began := time.Now()
	stdout, err := output(build)
	if err != nil {
		return result, 0, err
	}
	err = json.Unmarshal([]byte(stdout), &result)
	return result, time.Since(began).Seconds(), err
}
