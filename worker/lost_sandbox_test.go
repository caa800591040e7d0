package worker_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/rig"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/docker"
	"github.com/sandpit-run/sandpit/worker/plan"
)

func dockerCLI(t *testing.T, args ...string) string {
	t.Helper()
	output, err := exec.Command("docker", args...).CombinedOutput()
	if err != nil {
		t.Fatalf("docker %s: %v: %s", args, err, output)
	}
	return strings.TrimSpace(string(output))
}

func TestARemovedImageStopsOnlyItsOwnJobs(t *testing.T) {
	t.Parallel()
	registry := httptest.NewServer(http.NotFoundHandler())
	defer registry.Close()
	image := strings.TrimPrefix(registry.URL, "http://") + "/custom:1"
	source := dockerCLI(t, "create", testenv.Image(t, "bash"), "true")
	dockerCLI(t, "commit", source, image)
	dockerCLI(t, "rm", source)
	t.Cleanup(func() { _ = exec.Command("docker", "rmi", image).Run() })

	// A spawner would hold the image for a minute after its last cell.
	r, config := rig.New(t), onEngine(t, docker.Config{NoCells: true})
	config.Offer.Policy = plan.DefaultPolicy()
	custom := config.Offer.Profiles["bash"]
	custom.Image, custom.Aliases, custom.Extensions = image, nil, nil
	config.Offer.Profiles["custom"] = custom
	w, _ := r.Worker(t, config)
	job := oneTry("before")
	job.Language = "custom"
	wantRanOnce(t, r.Run(t, job))

	testenv.Eventually(t, "the image can be removed", func() bool { return exec.Command("docker", "rmi", image).Run() == nil })
	job.ID = "after"
	want(t, r.Run(t, job), jobs.StatusError, jobs.ReasonSandboxLost, image)
	must.Succeed(t, w.Ready())
	wantRanOnce(t, r.Run(t, oneTry("usual")))
}

// unwatched is a real runtime whose sandboxes can die without the pool's noticing.
type unwatched struct {
	runtimes.Runtime
	mutex   sync.Mutex
	started []runtimes.Sandbox
}

type neverDone struct{ runtimes.Sandbox }

func (neverDone) Done() <-chan struct{} { return nil }

func (u *unwatched) Start(ctx context.Context, spec runtimes.Spec) (runtimes.Sandbox, error) {
	sandbox, err := u.Runtime.Start(ctx, spec)
	if err != nil {
		return nil, err
	}
	u.mutex.Lock()
	defer u.mutex.Unlock()
	u.started = append(u.started, sandbox)
	return neverDone{sandbox}, nil
}

func (u *unwatched) ids() (ids []string) {
	u.mutex.Lock()
	defer u.mutex.Unlock()
	for _, sandbox := range u.started {
		select {
		case <-sandbox.Done():
		default:
			ids = append(ids, sandbox.ID())
		}
	}
	return ids
}

// containers gives those of the live sandboxes: their own, or their spawners.
func (u *unwatched) containers() (ids []string) {
	for _, id := range u.ids() {
		container, _, _ := strings.Cut(id, "/")
		ids = append(ids, container)
	}
	return slices.Compact(slices.Sorted(slices.Values(ids)))
}

func TestWarmSandboxesThatHaveDiedCostNoAttempt(t *testing.T) {
	inCellsAndContainers(t, loseWarmSandboxes)
}

func loseWarmSandboxes(t *testing.T, engine docker.Config) {
	r, config := rig.New(t), onEngine(t, engine)
	runtime := &unwatched{Runtime: config.Runtimes[0]}
	config.Runtimes[0], config.Warm, config.PoolMemoryMB = runtime, []string{"bash"}, 200
	w, _ := r.Worker(t, config)
	awaitPool := func(idle int) {
		testenv.Eventually(t, "the pool is full", func() bool {
			stats := w.State().Pools
			return len(stats) > 0 && stats[0].Idle >= idle && stats[0].Starting == 0 && len(runtime.ids()) == stats[0].Idle
		})
	}

	// A frozen sandbox takes what it is sent, so the worker learns of its death only after it has handed the job over.
	awaitPool(2)
	frozen := runtime.containers()
	dockerCLI(t, append([]string{"pause"}, frozen...)...)
	wait := r.Start(t, oneTry("frozen"))
	testenv.Eventually(t, "the job is claimed", func() bool {
		state, err := r.Ledger.State(t.Context(), queue, "frozen")
		return err == nil && state.Status != jobs.StatusQueued
	})
	_ = exec.Command("docker", append([]string{"rm", "--force"}, frozen...)...).Run() // The worker may remove one first.
	wantRanOnce(t, wait())

	// A burst makes the pool hold more sandboxes than a job would ever start for itself.
	var waits []func() jobs.Result
	for i := range 4 {
		waits = append(waits, r.Start(t, oneTry(fmt.Sprint("burst", i))))
	}
	for _, wait := range waits {
		wantRanOnce(t, wait())
	}
	awaitPool(3)
	dockerCLI(t, append([]string{"kill"}, runtime.containers()...)...)
	wantRanOnce(t, r.Run(t, oneTry("killed")))
}
