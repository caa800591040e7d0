package worker_test

import (
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/rig"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/worker"
)

func TestAJobRunsThroughPgBouncer(t *testing.T) {
	testenv.Image(t, "bash")
	for name, parameter := range map[string]string{"plain": "", "exec": "&default_query_exec_mode=exec"} {
		t.Run(name, func(t *testing.T) {
			r := rig.Open(t, testenv.NATS(t), testenv.PgBouncer(t, testenv.Postgres(t))+parameter)
			r.Worker(t, worker.Config{Runtimes: []runtimes.Runtime{testenv.Engine(t).Runtime(runtimes.Docker)}, Slots: 1})
			answer := r.Run(t, jobs.Job{ID: "a", Language: "bash", Code: "echo pooled", Labels: map[string]string{"via": "pgbouncer"}, Limits: jobs.Limits{TimeoutS: 120}})
			stored, err := r.Ledger.Get(t.Context(), jobs.DefaultQueue, "a")
			if err != nil || answer.Status != jobs.StatusSucceeded || stored.Stdout != "pooled\n" || stored.Labels["via"] != "pgbouncer" {
				t.Errorf("answered %+v, and stored %+v: %v", answer, stored, err)
			}
		})
	}
}
