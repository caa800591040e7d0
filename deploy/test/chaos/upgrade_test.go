package chaos

import (
	"math/rand/v2"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
)

// upgrade replaces the workers of the earlier release one at a time, while the first of the run's jobs flow. The first new one migrates the schema
// under the others. One is killed and not drained, so that its jobs are taken over. Live sandboxes come later, as that release has none.
func (s *chaosRun) upgrade(random *rand.Rand, total int) {
	count, later := min(total/4, 200), min(total/4, 600)
	earlier := map[string]bool{}
	for place, w := range s.workers {
		earlier[w.ID] = true
		tasks := s.draw(random, count/workerCount, slots)
		s.submit(tasks...)
		s.workUntil(w.ID+" has finished a job, and runs another", func() bool {
			return len(s.History("worker = $1 AND finished_at IS NOT NULL", w.ID)) > 0 && len(s.History("worker = $1 AND status = 'running'", w.ID)) > 0
		})
		s.report("upgrade %s", w.ID)
		if place == 0 {
			w.Kill()
		} else {
			w.Drain()
		}
		s.workers[place] = s.startAt(place).AwaitReady()
	}
	// A queue refuses live sandboxes until the killed worker counts as lost, and for the second that this is remembered.
	s.submit(s.draw(random, later, 0)...)
	testenv.Eventually(s.t, "the killed worker is lost", func() (lost bool) {
		return s.DB.QueryRow(s.t.Context(), "SELECT true FROM worker_status WHERE state = 'lost'").Scan(&lost) == nil
	})
	time.Sleep(2 * time.Second)
	s.collect()
	for _, results := range s.results {
		if earlier[results[0].Worker] {
			s.byRelease++
		}
	}
}

// keepImages gives each default image a container that never runs. An earlier release's janitor would take them for superseded.
func keepImages(t *testing.T) {
	images, err := exec.Command("docker", "images", "--quiet", "sandpit/*").Output()
	must.Succeed(t, err)
	for image := range strings.FieldsSeq(string(images)) {
		id, err := exec.Command("docker", "create", image, "true").Output()
		must.Succeed(t, err)
		t.Cleanup(func() {
			must.Succeed(t, exec.Command("docker", "rm", "--volumes", strings.TrimSpace(string(id))).Run())
		})
	}
}
