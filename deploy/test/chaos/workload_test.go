package chaos

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/jobs"
)

// maxAttempts is more than the faults can use up on one job, so every job must get its program's own verdict.
const maxAttempts = 10

// task is a job, what the caller does with it, and what must come of it.
type task struct {
	job              jobs.Job
	repeated, cancel bool
	status           jobs.Status
	exitCode         int
	stdout           string
}

// newTask makes a program whose stdout is known beforehand, and whose stderr differs from run to run, so that a second
// recorded run cannot pass for the first.
func newTask(id string, a, b int, rest string) task {
	return task{
		job: jobs.Job{
			ID: id, Language: "bash", MaxAttempts: maxAttempts, Stdin: fmt.Sprintln(a, b),
			Code:   `read -r a b; echo $((a * b)); echo "$SRANDOM$SRANDOM" >&2; ` + rest,
			Limits: jobs.Limits{TimeoutS: testenv.Patience.Seconds()},
		},
		status: jobs.StatusSucceeded, stdout: fmt.Sprintln(a * b),
	}
}

// draw makes the next jobs of the run, of which the first are long.
func (s *chaosRun) draw(random *rand.Rand, count, long int) (tasks []task) {
	for i := range count {
		tasks = append(tasks, randomTask(random, fmt.Sprint("job-", s.drawn), i < long, i < 30))
		s.drawn++
	}
	return tasks
}

// randomTask mostly takes a fresh sandbox. A long task is there to be running when a fault strikes.
// Those that are costly or sleep are common only near a fault, as they would take most of a long run's time.
func randomTask(random *rand.Rand, id string, long, nearFault bool) task {
	a, b := random.IntN(1e6), random.IntN(1e6)
	var t task
	switch draw, costly := random.IntN(100), nearFault || random.IntN(20) == 0; {
	case long:
		t = newTask(id, a, b, "sleep 1")
	case draw < 10:
		code := 1 + random.IntN(140)
		t = newTask(id, a, b, fmt.Sprint("exit ", code))
		t.status, t.exitCode = jobs.StatusFailed, code
	case draw < 11 && costly:
		// Too large for one NATS message.
		const size = 1_200_000
		t = newTask(id, a, b, fmt.Sprintf("head -c %d /dev/zero | tr '\\0' x", size))
		t.job.Limits.OutputBytes, t.stdout = 2*size, t.stdout+strings.Repeat("x", size)
	case draw < 30 && costly:
		t = newTask(id, a, b, fmt.Sprintf("sleep 0.%02d", random.IntN(30)))
	default:
		t = newTask(id, a, b, "")
	}
	if random.IntN(100) < *reuse {
		t.job.Reuse = "chaos"
	}
	t.repeated, t.cancel = random.IntN(100) < 5, random.IntN(100) < 3
	return t
}

func describeMix(tasks []task) string {
	count := func(has func(task) bool) int {
		return len(slices.DeleteFunc(slices.Clone(tasks), func(t task) bool { return !has(t) }))
	}
	return fmt.Sprintf("%d ask for a fresh sandbox, %d fail on purpose, %d sleep, %d print more than a message holds, %d are sent twice, and %d are cancelled",
		count(func(t task) bool { return t.job.Reuse == "" }), count(func(t task) bool { return t.exitCode != 0 }),
		count(func(t task) bool { return strings.Contains(t.job.Code, "sleep") }), count(func(t task) bool { return t.job.Limits.OutputBytes > 0 }),
		count(func(t task) bool { return t.repeated }), count(func(t task) bool { return t.cancel }))
}
