package worker

import "time"

// Stage is a part of a job's path: queue, admit, claim, sandbox, load, share, exec, collect, commit or publish.
type Stage struct {
	Name       string
	Start, End time.Time
}

// timeline lists a delivery's stages. Each begins where the one before ended.
type timeline []Stage

func newTimeline(submitted time.Time) timeline {
	now := time.Now()
	// The time of submission is by the clock of NATS, which may be ahead.
	return timeline{{Name: "queue", Start: now.Add(-max(now.Sub(submitted), 0)), End: now}}
}

// lap ends a stage now.
func (t *timeline) lap(name string) { t.lapAt(name, time.Now()) }

func (t *timeline) lapAt(name string, end time.Time) {
	*t = append(*t, Stage{Name: name, Start: (*t)[len(*t)-1].End, End: end})
}

// totals gives the milliseconds spent in the stages of each name.
func (t timeline) totals() map[string]float64 {
	totals := map[string]float64{}
	for _, stage := range t {
		totals[stage.Name] += float64(stage.End.Sub(stage.Start).Microseconds())
	}
	for name := range totals {
		totals[name] /= 1000
	}
	return totals
}
