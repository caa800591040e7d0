package bench

import (
	"fmt"
	"math"
	"os"
	"regexp"
	"runtime"
	"strconv"
	"strings"
)

// Report is all that one run measured.
type Report struct {
	Machine string   `json:"machine"`
	Runtime string   `json:"runtime"`
	Scale   float64  `json:"scale"`
	Figures []Figure `json:"figures"`
}

// Figure is one measurement. One that could not be taken has a Note and no Value.
type Figure struct {
	Suite  string   `json:"suite"`
	Name   string   `json:"name"`
	Value  *float64 `json:"value"`
	Unit   string   `json:"unit,omitempty"`
	Target string   `json:"target,omitempty"`
	// Met is absent where there is no target, or the run was too short to judge it.
	Met  *bool  `json:"met,omitempty"`
	Note string `json:"note,omitempty"`
}

// Table lays the figures out for a terminal.
func (r *Report) Table() (heading []string, rows [][]string) {
	for _, figure := range r.Figures {
		rows = append(rows, []string{figure.Suite, figure.Name, figure.shown(), figure.Target, figure.verdict()})
	}
	return []string{"SUITE", "MEASURE", "VALUE", "TARGET", "NOTE"}, rows
}

func (f Figure) shown() string {
	if f.Value == nil {
		return "-"
	}
	return strconv.FormatFloat(*f.Value, 'f', -1, 64) + " " + f.Unit
}

func (f Figure) verdict() string {
	switch {
	case f.Met == nil:
		return f.Note
	case *f.Met:
		return strings.TrimSpace("met " + f.Note)
	}
	return strings.TrimSpace("MISSED " + f.Note)
}

// target is a bound on a figure.
type target struct {
	text  string
	holds func(float64) bool
}

func atMost(bound float64) target {
	return target{fmt.Sprintf("<= %g", bound), func(value float64) bool { return value <= bound }}
}

func atLeast(bound float64) target {
	return target{fmt.Sprintf(">= %g", bound), func(value float64) bool { return value >= bound }}
}

func above(bound float64) target {
	return target{fmt.Sprintf("> %g", bound), func(value float64) bool { return value > bound }}
}

// record adds a figure, rounded to three digits. A value that is no number stands for one that was not taken.
func (s *stack) record(name string, value float64, unit string, targets ...target) {
	if math.IsNaN(value) || math.IsInf(value, 0) {
		return
	}
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(value, 'g', 3, 64), 64)
	figure := Figure{Suite: s.suite, Name: name, Value: &rounded, Unit: unit}
	for _, target := range targets {
		if figure.Target = target.text; s.Scale >= 1 {
			figure.Met = new(target.holds(value))
		}
	}
	s.add(figure)
}

// omit says why a figure is missing.
func (s *stack) omit(name string, why any) {
	s.add(Figure{Suite: s.suite, Name: name, Note: fmt.Sprintf("not measured: %.200v", why)})
}

func (s *stack) add(figure Figure) {
	s.report.Figures = append(s.report.Figures, figure)
	if s.Progress != nil {
		s.Progress(fmt.Sprintf("%s: %s: %s %s", figure.Suite, figure.Name, figure.shown(), figure.verdict()))
	}
}

func describeMachine() string {
	machine := fmt.Sprintf("%d CPUs, %s", runtime.NumCPU(), runtime.GOARCH)
	cpus, _ := os.ReadFile("/proc/cpuinfo")
	if model := regexp.MustCompile(`model name\s*: (.*)`).FindSubmatch(cpus); model != nil {
		machine += ", " + string(model[1])
	}
	if kernel, err := os.ReadFile("/proc/sys/kernel/osrelease"); err == nil {
		machine += ", Linux " + strings.TrimSpace(string(kernel))
	}
	return machine
}
