package bench

import (
	"context"
	"fmt"
	"math"
	"net/http"
	"os"
	"regexp"
	"strconv"
	"time"
)

// numberAfter finds the number on the line that starts with label, or gives NaN.
func numberAfter(text []byte, label string) float64 {
	match := regexp.MustCompile(`(?m)^` + label + `\s+([0-9.e+]+)`).FindSubmatch(text)
	if match == nil {
		return math.NaN()
	}
	number, _ := strconv.ParseFloat(string(match[1]), 64)
	return number
}

func procMB(pid int, file, label string) float64 {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, file))
	return numberAfter(text, label) / 1024
}

func (p *process) residentMB() float64 { return procMB(p.cmd.Process.Pid, "status", "VmRSS:") }

func (p *process) peakMB() float64 { return procMB(p.cmd.Process.Pid, "status", "VmHWM:") }

func (p *process) descriptors() float64 {
	open, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", p.cmd.Process.Pid))
	if err != nil {
		return math.NaN()
	}
	return float64(len(open))
}

func (s *stack) goroutines(ctx context.Context, p *process) float64 {
	metrics, _ := s.request(ctx, http.MethodGet, p.url+"/metrics", nil)
	return numberAfter(metrics, "go_goroutines")
}

func processIDs() map[int]bool {
	ids := map[int]bool{}
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			ids[pid] = true
		}
	}
	return ids
}

// newProcessesMB is the proportional memory of the processes that are not in before. It covers all
// that a sandbox brings, shims too, whatever its runtime. Reading other users' needs root.
func newProcessesMB(before map[int]bool) float64 {
	if os.Geteuid() != 0 {
		return math.NaN()
	}
	var added []int
	for pid := range processIDs() {
		if !before[pid] {
			added = append(added, pid)
		}
	}
	return totalMB(added, "Pss:")
}

func pause(ctx context.Context, duration time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(duration):
	}
}
