package bench

import (
	"context"
	"fmt"
	"net/http"
	"time"

	"github.com/sandpit-run/sandpit/store"
)

// historyPages are the dashboard's pages, and searches that match many jobs, few and none.
var historyPages = []string{
	"/", "/?span=24h", "/limits", "/queues/default", "/jobs/default/sample-9", "/jobs", "/jobs?id=sample-9",
	"/jobs?status=failed", "/jobs?status=error", "/jobs?status=running", "/jobs?label=team=team-3", "/jobs?label=run=run-1",
	"/jobs?label=run=none", "/jobs?queue=default&language=node", "/jobs?language=rust&since=1d",
	"/jobs?language=rust", "/jobs?queue=default&language=rust", "/jobs?queue=none",
}

type reading struct {
	name string
	read func() error
}

// history times the same readings over 10 days of jobs, and again over 100.
func history(ctx context.Context, s *stack) error {
	var readings []reading
	for _, path := range historyPages {
		readings = append(readings, reading{"page " + path, func() error {
			_, err := s.request(ctx, http.MethodGet, s.settings["SANDPIT_URL"]+path, nil)
			return err
		}})
	}
	for _, recipe := range store.Cookbook() {
		readings = append(readings, reading{recipe.Question, func() error {
			_, err := s.store.Answer(ctx, recipe)
			return err
		}})
	}
	daily, newest := s.count(10_000), time.Now()
	sizes := []int{0, 10 * daily, 100 * daily}
	medians := make([][]float64, len(readings))
	for round, size := range sizes[1:] {
		if err := s.store.AddSampleHistory(ctx, sizes[round], size, newest, 24*time.Hour/time.Duration(daily)); err != nil {
			return err
		}
		times, err := timeReadings(readings, max(s.count(15), 5))
		if err != nil {
			return err
		}
		for i := range readings {
			medians[i] = append(medians[i], times[i].median())
		}
	}
	for i, reading := range readings {
		s.record(fmt.Sprintf("%s at %d jobs", reading.name, sizes[2]), medians[i][1], "ms")
		s.record(fmt.Sprintf("%s, against %d", reading.name, sizes[1]), medians[i][1]/medians[i][0], "x", atMost(3))
	}
	return nil
}

// timeReadings lets them take turns, so that a busy moment does not fall on all the repeats of one.
func timeReadings(readings []reading, repeats int) ([]sample, error) {
	times := make([]sample, len(readings))
	for range repeats {
		for i, reading := range readings {
			began := time.Now()
			if err := reading.read(); err != nil {
				return nil, fmt.Errorf("%s: %w", reading.name, err)
			}
			times[i] = append(times[i], millisecondsSince(began))
		}
	}
	return times, nil
}
