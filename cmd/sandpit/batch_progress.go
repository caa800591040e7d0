package main

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/schollz/progressbar/v3"

	"github.com/sandpit-run/sandpit/cmd/internal/terminal"
	"github.com/sandpit-run/sandpit/jobs"
)

const (
	// maxFaultsTold keeps a file of bad lines from burying the summary.
	maxFaultsTold = 10
	// progressInterval is the time between two lines of progress in a log.
	progressInterval = 5 * time.Second
)

// progress shows a bar at a terminal, and a line now and then elsewhere.
type progress struct {
	console *console
	// total is -1 if it is not known.
	total int
	began time.Time

	mutex        sync.Mutex
	bar          *progressbar.ProgressBar
	statuses     map[jobs.Status]int
	done, faults int
	told         time.Time
	midLine      bool
}

func newProgress(console *console, total int) *progress {
	p := &progress{console: console, total: total, began: time.Now(), statuses: map[jobs.Status]int{}}
	if terminal.Is(console.stderr) && total != 0 {
		p.bar = progressbar.NewOptions(total, progressbar.OptionSetWriter(console.stderr), progressbar.OptionShowCount(),
			progressbar.OptionShowIts(), progressbar.OptionSetItsString("jobs"), progressbar.OptionSetWidth(24),
			progressbar.OptionThrottle(50*time.Millisecond), progressbar.OptionSetRenderBlankState(true), progressbar.OptionSetSpinnerChangeInterval(0))
	}
	return p
}

func (p *progress) add(number int, result jobs.Result) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.done++
	p.statuses[result.Status]++
	if result.Status == jobs.StatusRejected || result.Status == jobs.StatusError {
		if p.faults++; p.faults <= maxFaultsTold {
			p.clearBar()
			p.console.note("line %d: %s: %s", number, result.Status, strings.Replace(result.Message, "line 1, column", "column", 1))
		}
	}
	if p.bar != nil {
		_ = p.bar.Add(1) // the bar is a courtesy
	} else if time.Since(p.told) >= progressInterval && p.done != p.total {
		p.told = time.Now()
		p.console.note("%s done", p.count())
	}
}

func (p *progress) count() string {
	if p.total < 0 {
		return fmt.Sprint(p.done)
	}
	return fmt.Sprintf("%d/%d", p.done, p.total)
}

func (p *progress) clearBar() {
	if p.bar != nil {
		fmt.Fprint(p.console.stderr, "\r\x1b[K")
	}
}

func (p *progress) note(format string, args ...any) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.clearBar()
	p.console.note(format, args...)
}

// output is where the results go. On the bar's terminal, each clears the bar first.
func (p *progress) output() io.Writer {
	if p.bar == nil || !terminal.Is(p.console.stdout) {
		return output{p.console.stdout}
	}
	return output{p}
}

func (p *progress) Write(data []byte) (int, error) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	if !p.midLine {
		p.clearBar()
	}
	p.midLine = !strings.HasSuffix(string(data), "\n")
	return p.console.stdout.Write(data)
}

// finish prints the summary.
func (p *progress) finish() (allSucceeded bool) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	if p.bar != nil {
		p.clearBar()
		fmt.Fprintln(p.console.stderr, strings.TrimSpace(p.bar.String()))
	}
	parts := []string{fmt.Sprint(p.statuses[jobs.StatusSucceeded], " ", jobs.StatusSucceeded)}
	for _, status := range slices.Sorted(maps.Keys(p.statuses)) {
		if status != jobs.StatusSucceeded {
			parts = append(parts, fmt.Sprint(p.statuses[status], " ", status))
		}
	}
	took := time.Since(p.began).Seconds()
	p.console.note("%s jobs in %.1f s (%.1f/s): %s", p.count(), took, float64(p.done)/took, strings.Join(parts, ", "))
	return p.statuses[jobs.StatusSucceeded] == p.done
}
