package worker_test

import (
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/rig"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/docker"
	"github.com/sandpit-run/sandpit/worker"
)

func keeping(id, code string) jobs.Job {
	job := bash(id, code)
	job.KeepWorkspace = true
	return job
}

func from(origin, line string) jobs.Job {
	return jobs.Job{Language: "bash", From: origin, Command: shell(line)}
}

func TestAnotherWorkerContinuesFromAKeptWorkspace(t *testing.T) {
	t.Parallel()
	r, config := rig.New(t), onDocker(t)
	_, stop := r.Worker(t, config)
	kept := r.Run(t, keeping("origin", `head -c 5M /dev/urandom > big; sha256sum big > sum; echo old > a; echo old > b; chmod 640 sum
		ln -s sum link; touch -d @1000000000 sum; exit 1`))
	if want(t, kept, jobs.StatusFailed, jobs.ReasonExit, ""); !kept.Workspace.Kept || kept.Workspace.Bytes < 5<<20 {
		t.Fatalf("workspace %+v", kept.Workspace)
	}
	stop()
	r.Worker(t, config)

	fork := from("origin", "sha256sum -c link; stat -c '%a %Y' sum; cat a; test ! -e b && head -c 900K /dev/zero > new && echo changed > a")
	fork.Remove, fork.Files, fork.Limits.DiskMB = []string{"b"}, []jobs.File{{Path: "a", Content: "laid over\n"}}, 1
	result := r.Run(t, fork)
	if want(t, result, jobs.StatusSucceeded, "", ""); result.Stdout != "big: OK\n640 1000000000\nlaid over\n" || result.Worker == kept.Worker {
		t.Fatalf("got %q on %s", result.Stdout, result.Worker)
	}
	if result := r.Run(t, from("origin", "cat a b")); result.Stdout != "old\nold\n" {
		t.Fatalf("a fork changed its origin: %+v", result)
	}

	_, err := r.Broker.Release(t.Context(), queue, "origin")
	must.Succeed(t, err)
	want(t, r.Run(t, from("origin", ":")), jobs.StatusRejected, jobs.ReasonInvalidJob, "expired")
}

func TestABadOriginIsNamed(t *testing.T) {
	t.Parallel()
	r, config := rig.New(t, "other", "unserved"), onDocker(t)
	config.Queues, config.WorkspaceMB = []worker.Queue{{Name: queue}, {Name: "other"}}, 1
	r.Worker(t, config)

	foreign, slow := keeping("foreign", ":"), keeping("slow", "echo started; sleep 300")
	foreign.Queue, slow.Limits.TimeoutS = "other", 300
	r.Run(t, foreign)
	r.Run(t, bash("plain", ":"))
	oversized := r.Run(t, keeping("oversized", "head -c 2M /dev/zero > big"))
	if want(t, oversized, jobs.StatusSucceeded, "", ""); oversized.Workspace.Kept || !strings.Contains(oversized.Workspace.Reason, "1 MB") {
		t.Fatalf("workspace %+v", oversized.Workspace)
	}
	waitSlow := r.Start(t, slow)
	for origin, cause := range map[string]string{
		"nothing": "unknown", "foreign": "another queue", "plain": "keep_workspace", "oversized": "1 MB", "slow": "unfinished",
	} {
		want(t, r.Run(t, from(origin, ":")), jobs.StatusRejected, jobs.ReasonInvalidJob, cause)
	}
	must.Succeed(t, r.Broker.Cancel(t.Context(), queue, "slow"))
	want(t, waitSlow(), jobs.StatusCancelled, jobs.ReasonCancelled, "")
}

func TestAWorkspaceThatCannotMoveFailsTheProgramUnlessItNeedNot(t *testing.T) {
	inCellsAndContainers(t, func(t *testing.T, engine docker.Config) {
		r := rig.New(t)
		r.Worker(t, onEngine(t, engine))
		for _, line := range []string{"truncate -s 10T sparse", "mkdir -p " + strings.Repeat(strings.Repeat("d", 200)+"/", 25)} {
			result := r.Run(t, jobs.Job{Language: "bash", Steps: []jobs.Step{
				{Command: shell(line), Limits: jobs.Limits{DiskMB: 1, TimeoutS: 120}}, {Command: shell("ls | wc -l")},
			}})
			if !engine.NoCells {
				if want(t, result, jobs.StatusSucceeded, "", ""); result.Stdout != "1\n" {
					t.Fatalf("got %+v", result)
				}
			} else if want(t, result, jobs.StatusFailed, jobs.ReasonDiskFull, "cannot move"); result.Attempts != 1 || len(result.Steps) != 1 {
				t.Fatalf("got %+v", result)
			}
		}
	})
}

func TestWhatIsKeptCanBeStartedFromAndEdited(t *testing.T) {
	t.Parallel()
	r, config := rig.New(t), onDocker(t)
	config.Runtimes = append(config.Runtimes, testenv.Engine(t).Runtime(runtimes.GVisor))
	r.Worker(t, config)
	for _, runtime := range []string{runtimes.Docker, runtimes.GVisor} {
		run := func(job jobs.Job) jobs.Result {
			job.Runtime, job.Reuse, job.Limits = runtime, "edits", jobs.Limits{TimeoutS: 120, DiskMB: 4, CPUs: 1}
			return r.Run(t, job)
		}
		deep := strings.Repeat("a/", 400)
		kept := run(keeping(runtime, `set -e; mkdir -p v1 locked `+deep+`; ln -s $PWD/v1 current; ln -s /tmp scratch; ln -s .. up
			echo 'echo one' > run.sh; chmod 750 run.sh; echo same > same; touch -d @1000 same; echo secret > locked/file; ln locked/file twin
			chmod 0 locked/file locked; mkfifo fifo; touch $'odd\n\xff'; truncate -s 24M sparse; echo end >> sparse`))
		if want(t, kept, jobs.StatusSucceeded, "", ""); !kept.Workspace.Kept {
			t.Fatalf("%s: %+v", runtime, kept.Workspace)
		}
		edit := from(runtime, `./run.sh; cat v1/conf; stat -c %Y same; stat -c '%a %h' twin; stat -c %a locked run.sh; tail -c 4 sparse; ls -d odd* `+deep+` | wc -l`)
		edit.Files = []jobs.File{{Path: "run.sh", Content: "echo two\n"}, {Path: "current/conf", Content: "new\n"}, {Path: "same", Content: "same\n"}}
		edit.Artifacts = []string{"current/"}
		result := run(edit)
		if want(t, result, jobs.StatusSucceeded, "", ""); result.Stdout != "two\nnew\n1000\n0 2\n0\n750\nend\n3\n" || len(result.Artifacts) != 1 {
			t.Errorf("%s: got %q, %q and %v", runtime, result.Stdout, result.Stderr, result.Artifacts)
		}
		sending, removing := from(runtime, ":"), from(runtime, ":")
		sending.Files, removing.Remove = []jobs.File{{Path: "scratch/note"}}, []string{"up/tmp/note"}
		want(t, run(sending), jobs.StatusRejected, jobs.ReasonInvalidJob, "leads out of the workspace")
		want(t, run(removing), jobs.StatusRejected, jobs.ReasonInvalidJob, "leads out of the workspace")

		for line, cause := range map[string]string{
			"mkdir -p " + strings.Repeat(strings.Repeat("d", 200)+"/", 25): "4,095 bytes", "truncate -s 10T sparse": "sparse",
		} {
			if kept := run(keeping("", line)).Workspace; kept.Kept || !strings.Contains(kept.Reason, cause) {
				t.Errorf("%s: %.20s: %+v", runtime, line, kept)
			}
		}
	}
}
