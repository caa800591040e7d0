package plan_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/worker/plan"
)

func TestSecretsNeedAWorkerWithAKeyAndReachOnlyStepsWithoutANetworkOfTheirOwn(t *testing.T) {
	job := decode(t, `{"language":"bash","secrets":["KEY"],"steps":[{"command":"a"},{"command":"b","network":{"allow":[]}}]}`)
	o := offer()
	if _, err := plan.Make(job, o); err == nil || !strings.Contains(err.Error(), "SANDPIT_SECRETS_KEY") {
		t.Errorf("without a key: %v", err)
	}
	if old, current := plan.FieldUnknownTo(0, job), plan.FieldUnknownTo(plan.JobFormat, job); old != "secrets" || current != "" {
		t.Errorf("the first release lacks %q, and this one %q", old, current)
	}
	o.Secrets = true
	steps := mustMake(t, job, o).Steps
	if !steps[0].Online() || steps[1].Online() || !slices.Contains(steps[0].Env, "KEY=sandpit-secret.KEY.placeholder") {
		t.Errorf("the steps are %+v", steps)
	}
	for field, job := range map[string]jobs.Job{
		"secrets[0]:":     {Secrets: []string{"a=b"}},
		"secrets: has 17": {Secrets: slices.Repeat([]string{"KEY"}, 17)},
		"env.KEY:":        {Secrets: []string{"KEY"}, Env: map[string]string{"KEY": "own"}},
		"secrets: cannot": {Secrets: []string{"KEY"}, Sandbox: "box"},
	} {
		job.Language, job.Code = "bash", ":"
		if _, err := plan.Make(job, o); err == nil || !strings.HasPrefix(err.Error(), field) {
			t.Errorf("got %v, want %s", err, field)
		}
	}
}
