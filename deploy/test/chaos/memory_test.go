package chaos

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/fleet"
)

const (
	sampleInterval = 3 * time.Second
	// leastSamples is what it takes to tell a leak from a worker that is still warming up.
	leastSamples = 100
	mostGrowth   = 1.2
)

// measures are read from /metrics. Beyond mostGrowth, each may rise by its slack, as pools and live sandboxes come and go.
var measures = []struct {
	name, metric string
	unit, slack  float64
}{
	{"resident MB", "process_resident_memory_bytes", 1 << 20, 0},
	{"heap goal MB", "go_memstats_next_gc_bytes", 1 << 20, 2},
	{"goroutines", "go_goroutines", 1, 40},
	{"descriptors", "process_open_fds", 1, 20},
}

type sample map[string]float64

// watchMemory samples a worker until the function that it returns is called.
func watchMemory(t *testing.T, w *fleet.Worker) (stop func() []sample) {
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan []sample, 1)
	go func() {
		var samples []sample
		for {
			select {
			case <-ctx.Done():
				done <- samples
				return
			case <-time.After(sampleInterval):
				if values := w.Metrics(); len(values) > 0 {
					samples = append(samples, values)
				}
			}
		}
	}()
	return func() []sample { cancel(); return <-done }
}

// judgeMemory compares the medians of the last quarter of the samples with those of the second. The first is for warming up.
func judgeMemory(samples []sample) (summary string, growth []string) {
	if len(samples) < 4 {
		return "memory: too few samples", nil
	}
	var lines []string
	for _, m := range measures {
		var medians [4]float64
		for quarter := range medians {
			var values []float64
			for _, s := range samples[quarter*len(samples)/4 : (quarter+1)*len(samples)/4] {
				values = append(values, s[m.metric]/m.unit)
			}
			slices.Sort(values)
			medians[quarter] = values[len(values)/2]
		}
		lines = append(lines, fmt.Sprintf("%s %.0f", m.name, medians))
		if len(samples) >= leastSamples && (medians[1] == 0 || medians[3] > mostGrowth*medians[1]+m.slack) {
			growth = append(growth, lines[len(lines)-1])
		}
	}
	rule := fmt.Sprintf("the last may be %g times the second, and a little more", mostGrowth)
	if len(samples) < leastSamples {
		rule = fmt.Sprintf("not judged, as that takes %d", leastSamples)
	}
	return fmt.Sprintf("memory of the worker that was never ended, as the median in each quarter of %d samples (%s): %s", len(samples), rule, strings.Join(lines, ", ")), growth
}

func TestTheCheckerSeesALeak(t *testing.T) {
	for leak, want := range map[float64]int{0: 0, 1: len(measures)} {
		samples := make([]sample, leastSamples)
		for i := range samples {
			samples[i] = sample{}
			for _, m := range measures {
				// It warms up, and has spikes.
				samples[i][m.metric] = m.unit * (float64(min(i, 20)+100*(i%10/9)) + leak*float64(2*i))
			}
		}
		if summary, growth := judgeMemory(samples); len(growth) != want {
			t.Errorf("found %q in %s", growth, summary)
		}
	}
}
