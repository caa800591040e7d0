package bench

import (
	"context"
	"errors"
	"math"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func taking(duration time.Duration) trial {
	return func(context.Context, int) (float64, error) {
		began := time.Now()
		time.Sleep(duration)
		return millisecondsSince(began), nil
	}
}

func TestTheRateOfAKnownLoad(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, duration := range []time.Duration{10 * time.Millisecond, 1700 * time.Millisecond, 20 * time.Second} {
			got, err := sustained(t.Context(), 4, 9*time.Second, taking(duration))
			if want := 4 / duration.Seconds(); err != nil || math.Abs(got/want-1) > 1e-6 {
				t.Errorf("trials of %v: %v a second, want %v; %v", duration, got, want, err)
			}
		}
	})
}

func TestArrivalsDoNotWaitForSlowAnswers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		began := time.Now()
		times, err := paced(t.Context(), 8, time.Second/4, taking(time.Second))
		if err != nil || times.median() != 1000 || time.Since(began) != 3*time.Second {
			t.Fatalf("%v after %v, %v", times, time.Since(began), err)
		}
	})
}

func TestAWrongOutputYieldsNoFigure(t *testing.T) {
	wrong := func(_ context.Context, number int) (float64, error) { return 1, pythonPrint(number).check("1\n") }
	times, err := together(t.Context(), 3, 1, wrong)
	rate, rateErr := sustained(t.Context(), 1, time.Minute, wrong)
	s := &stack{report: &Report{}}
	s.record("p50", times.median(), "ms")
	s.record("rate", rate, "jobs/s")
	if err == nil || rateErr == nil || len(s.report.Figures) != 0 {
		t.Fatalf("%+v, %v", s.report.Figures, errors.Join(err, rateErr))
	}
}

func TestQuantilesAreByRank(t *testing.T) {
	var times sample
	for i := range 500 {
		times = append(times, float64(500-i))
	}
	if times.median() != 250 || times.quantile(0.99) != 495 {
		t.Fatalf("p50 %v, p99 %v", times.median(), times.quantile(0.99))
	}
}

func TestTheHostsCPULeavesOutIdleAndStolenTime(t *testing.T) {
	if got := busySeconds("cpu  100 20 30 9000 800 4 6 700 0 0\ncpu0 1 2 3 4 5 6 7 8 0 0\n"); got != 1.6 || !math.IsNaN(busySeconds("")) {
		t.Fatalf("%v s", got)
	}
}

func TestASoakRunsOnlyWhenNamed(t *testing.T) {
	for names, want := range map[string]bool{"": false, "all": false, "soak": true, "all soak": true} {
		if chosen, err := Choose(strings.Fields(names)); err != nil || slices.Contains(chosen, "soak") != want {
			t.Errorf("%q gave %v, %v", names, chosen, err)
		}
	}
}

func TestOnlyAFullRunIsJudged(t *testing.T) {
	for scale, want := range map[float64]string{1: "MISSED", 0.1: ""} {
		s := &stack{Config: Config{Scale: scale}, report: &Report{}}
		// It rounds to the bound, and still misses it.
		s.record("ratio", 0.7004, "x", atMost(0.7))
		if _, rows := s.report.Table(); rows[0][2] != "0.7 x" || rows[0][4] != want {
			t.Errorf("at scale %v: %q", scale, rows[0])
		}
	}
}
