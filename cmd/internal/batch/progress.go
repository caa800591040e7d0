package batch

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
	// maxErrorsShown keeps a file of bad lines from burying the summary.
	maxErrorsShown = 10
	// progressInterval is the time between two lines of progress in a log.
	progressInterval = 5 * time.Second
)

// Progress reports a batch's progress: as a bar at a terminal, and elsewhere as a line now and then.
type Progress struct {
	console terminal.Console
	total   int
	began   time.Time

	mutex          sync.Mutex
	bar            *progressbar.ProgressBar
	statuses       map[jobs.Status]int
	done, failures int
	lastLine       time.Time
	midLine        bool
}

// NewProgress takes the number of jobs, or -1 if that is not known.
func NewProgress(console terminal.Console, total int) *Progress {
	p := &Progress{console: console, total: total, began: time.Now(), statuses: map[jobs.Status]int{}}
	if terminal.Is(console.Stderr) && total != 0 {
		p.bar = progressbar.NewOptions(total, progressbar.OptionSetWriter(console.Stderr), progressbar.OptionShowCount(),
			progressbar.OptionShowIts(), progressbar.OptionSetItsString("jobs"), progressbar.OptionSetWidth(24),
			progressbar.OptionThrottle(50*time.Millisecond), progressbar.OptionSetRenderBlankState(true), progressbar.OptionSetSpinnerChangeInterval(0))
	}
	return p
}

func (p *Progress) add(number int, result jobs.Result) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.done++
	p.statuses[result.Status]++
	if result.Status == jobs.StatusRejected || result.Status == jobs.StatusError {
		if p.failures++; p.failures <= maxErrorsShown {
			p.clearBar()
			p.console.Note("line %d: %s: %s", number, result.Status, strings.Replace(result.Message, "line 1, column", "column", 1))
		}
	}
	if p.bar != nil {
		_ = p.bar.Add(1) // The batch goes on if the bar cannot be drawn.
	} else if time.Since(p.lastLine) >= progressInterval && p.done != p.total {
		p.lastLine = time.Now()
		p.console.Note("%s done", p.count())
	}
}

func (p *Progress) count() string {
	if p.total < 0 {
		return fmt.Sprint(p.done)
	}
	return fmt.Sprintf("%d/%d", p.done, p.total)
}

func (p *Progress) clearBar() {
	if p.bar != nil {
		fmt.Fprint(p.console.Stderr, "\r\x1b[K")
	}
}

func (p *Progress) note(format string, args ...any) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.clearBar()
	p.console.Note(format, args...)
}

// output returns the writer for the results, which must clear the bar if they share its terminal.
func (p *Progress) output() io.Writer {
	if p.bar == nil || !terminal.Is(p.console.Stdout) {
		return terminal.Output(p.console.Stdout)
	}
	return terminal.Output(p)
}

// Write clears the bar, and writes to stdout.
func (p *Progress) Write(data []byte) (int, error) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	if !p.midLine {
		p.clearBar()
	}
	p.midLine = !strings.HasSuffix(string(data), "\n")
	return p.console.Stdout.Write(data)
}

// Finish prints the summary.
func (p *Progress) Finish() (allSucceeded bool) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	if p.bar != nil {
		p.clearBar()
		fmt.Fprintln(p.console.Stderr, strings.TrimSpace(p.bar.String()))
	}
	parts := []string{fmt.Sprint(p.statuses[jobs.StatusSucceeded], " ", jobs.StatusSucceeded)}
	for _, status := range slices.Sorted(maps.Keys(p.statuses)) {
		if status != jobs.StatusSucceeded {
			parts = append(parts, fmt.Sprint(p.statuses[status], " ", status))
		}
	}
	took := time.Since(p.began).Seconds()
	p.console.Note("%s jobs in %.1f s (%.1f/s): %s", p.count(), took, float64(p.done)/took, strings.Join(parts, ", "))
	return p.statuses[jobs.StatusSucceeded] == p.done
}
