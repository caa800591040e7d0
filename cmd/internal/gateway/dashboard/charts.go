package dashboard

import (
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/sandpit-run/sandpit/store"
)

// These constants place the plot within the view box of the template "plot".
const (
	plotLeft, plotWidth = 52.0, 340.0
	plotTop, plotHeight = 8.0, 140.0
	// barWidth is a fraction of an interval.
	barWidth = 0.82
)

// chart is drawn as SVG. Colours come from classes, as the content policy allows no inline style.
type chart struct {
	Title        string
	Empty        bool
	Bars         []bar
	Lines        []curve
	Levels, Time []tick
	Legend       []legendEntry
}

type bar struct {
	X, Y, Width, Height float64
	Class, Tip          string
}

type curve struct{ Class, Path string }

type tick struct {
	At    float64
	Label string
}

type legendEntry struct{ Class, Label, Link string }

// axis is the time that a chart spans.
type axis struct {
	from      time.Time
	interval  time.Duration
	intervals int
}

// timeline has a trend for every interval, empty or not.
type timeline struct {
	axis
	trends []store.Trend
}

func tenths(value float64) float64 { return math.Round(value*10) / 10 }

func (t axis) x(interval float64) float64 {
	return tenths(plotLeft + plotWidth*interval/float64(t.intervals))
}

// y returns the coordinate of a fraction of the plot's height.
func y(share float64) float64 { return tenths(plotTop + plotHeight*(1-share)) }

func (t axis) start(interval int) time.Time {
	return t.from.Add(time.Duration(interval) * t.interval).UTC()
}

func (t axis) newChart(title string, levels ...string) chart {
	c := chart{Title: title}
	for i, label := range levels {
		c.Levels = append(c.Levels, tick{y(float64(i) / float64(len(levels)-1)), label})
	}
	layout := "15:04"
	if t.interval > time.Hour {
		layout = "Jan 2"
	}
	// A time stands where its interval begins, and a whole day under its bar.
	var offset float64
	if t.interval == day {
		offset = barWidth / 2
	}
	for i := 0; i < t.intervals; i += (t.intervals + 3) / 4 {
		c.Time = append(c.Time, tick{t.x(float64(i) + offset), t.start(i).Format(layout)})
	}
	return c
}

// bar makes a bar between two fractions of the height. It is never too thin to see.
func (t axis) bar(interval int, bottom, top float64, class, tip string) bar {
	layout := "Jan 2 15:04:05 · "
	if t.interval == day {
		layout = "Mon Jan 2 · "
	}
	return bar{
		X: t.x(float64(interval)), Y: min(y(top), y(bottom)-1), Width: tenths(barWidth * plotWidth / float64(t.intervals)),
		Height: max(tenths(y(bottom)-y(top)), 1), Class: class, Tip: t.start(interval).Format(layout) + tip,
	}
}

// roundUp returns a round maximum for an axis, whose half is round too.
func roundUp(value float64) float64 {
	if value <= 0 {
		return 1
	}
	power := math.Pow(10, math.Floor(math.Log10(value)))
	for _, factor := range []float64{1, 2, 3, 4, 6, 8} {
		if value <= factor*power {
			return factor * power
		}
	}
	return 10 * power
}

func (t timeline) rateChart() chart {
	rate := func(trend store.Trend) float64 { return float64(trend.Jobs()) / t.interval.Minutes() }
	var most float64
	for _, trend := range t.trends {
		most = max(most, rate(trend))
	}
	top := roundUp(most)
	c := t.newChart("Rate", "0", number(top/2), number(top))
	c.Empty, c.Legend = most == 0, []legendEntry{{Class: "rate", Label: "jobs finished a minute"}}
	for i, trend := range t.trends {
		if trend.Jobs() > 0 {
			c.Bars = append(c.Bars, t.bar(i, 0, rate(trend)/top, "rate", count(trend.Jobs())+" finished"))
		}
	}
	return c
}

// latencyChart has a logarithmic axis from 1 ms, as waits and runs can lie far apart.
func (t timeline) latencyChart() chart {
	values := func(trend store.Trend) []float64 { return slices.Concat(trend.RunMS, trend.QueueMS) }
	decades, empty := 2.0, true
	for _, trend := range t.trends {
		for _, ms := range values(trend) {
			decades, empty = max(decades, math.Ceil(math.Log10(max(ms, 1)))), false
		}
	}
	var levels []string
	for decade := range int(decades) + 1 {
		levels = append(levels, inUnits(math.Pow10(decade), unit{1e3, "s"}, unit{1, "ms"}))
	}
	c := t.newChart("Latency", levels...)
	c.Empty = empty
	c.Legend = []legendEntry{
		{Class: "run", Label: "run p50"}, {Class: "run faint", Label: "run p95"},
		{Class: "wait", Label: "wait p50"}, {Class: "wait faint", Label: "wait p95"},
	}
	for series, entry := range c.Legend {
		var path []byte
		pen := "M"
		for i, trend := range t.trends {
			measured := values(trend)
			if series >= len(measured) {
				pen = "M"
				continue
			}
			// The stroke of no length shows a point that has no neighbours.
			path = fmt.Appendf(path, "%s%g %gh0", pen, t.x(float64(i)+0.5), y(math.Log10(max(measured[series], 1))/decades))
			pen = "L"
		}
		c.Lines = append(c.Lines, curve{entry.Class, string(path)})
	}
	return c
}

type outcome struct {
	class, name, statuses string
	jobs                  int64
}

func outcomes(trend store.Trend) []outcome {
	return []outcome{
		{"succeeded", "succeeded", "succeeded", trend.Succeeded},
		{"failed", "failed", "failed", trend.Failed},
		{"timeout", "hit a limit", "timeout,out_of_memory", trend.Limited},
		{"cancelled", "called off", "rejected,cancelled,expired", trend.Unrun},
		{"error", "error", "error", trend.Errors},
	}
}

func (t timeline) outcomeChart(total store.Trend) chart {
	c := t.newChart("Outcomes", "0", "50%", "100%")
	c.Empty = total.Jobs() == 0
	for _, o := range outcomes(total) {
		c.Legend = append(c.Legend, legendEntry{o.class, count(o.jobs) + " " + o.name, "/jobs?status=" + o.statuses})
	}
	for i, trend := range t.trends {
		var bottom float64
		for _, o := range outcomes(trend) {
			if o.jobs > 0 {
				top := bottom + float64(o.jobs)/float64(trend.Jobs())
				c.Bars, bottom = append(c.Bars, t.bar(i, bottom, top, o.class, count(o.jobs)+" "+o.name)), top
			}
		}
	}
	return c
}
