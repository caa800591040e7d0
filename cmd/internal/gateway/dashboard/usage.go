package dashboard

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/web"
	"github.com/sandpit-run/sandpit/store"
)

const (
	day = 24 * time.Hour
	// namedSeries have a colour each in a chart, and firstRows are shown of a table until all are asked for.
	namedSeries, firstRows = 5, 8
)

// UsageStore is what the page of usage needs of Postgres.
type UsageStore interface {
	Spenders(ctx context.Context, filter store.UsageFilter, by store.Dimension) ([]store.Spender, error)
	DailyUse(ctx context.Context, filter store.UsageFilter, by store.Dimension, names []string) ([]store.DailyUse, error)
	QuotaUse(ctx context.Context, queues []string) ([]store.QuotaUse, error)
	QueueSettings(ctx context.Context) ([]store.QueueSettings, error)
}

// measure is what the charts show, and the tables are sorted by.
type measure struct {
	Name, Title string
	of          func(store.Used) float64
	// units are those of a chart's axis.
	units []unit
}

var (
	timeUnits = []unit{{3600e3, "h"}, {60e3, "min"}, {1e3, "s"}, {1, "ms"}}
	measures  = []measure{
		{"cpu", "CPU time", func(u store.Used) float64 { return u.CPUMS }, timeUnits},
		{"jobs", "Jobs", func(u store.Used) float64 { return float64(u.Jobs) }, []unit{{1e6, "M"}, {1e3, "k"}, {1, ""}}},
		{"sandboxes", "Sandbox time", func(u store.Used) float64 { return u.SandboxS * 1000 }, timeUnits},
	}
	dayChoices = []int{1, 7, 30, 90}
)

// hours is milliseconds for a sum of use, where a day would be taken for one of the calendar.
func hours(ms float64) string {
	if ms == 0 {
		return "–"
	}
	return inUnits(ms, timeUnits...)
}

type usagePage struct {
	store.UsageFilter
	Days       int
	Measure    measure
	Total      store.Used
	Breakdowns []breakdown
	Quotas     quotaTable
	query      url.Values
}

// Measures and DayChoices are for the links between them.
func (usagePage) Measures() []measure { return measures }
func (usagePage) DayChoices() []int   { return dayChoices }

// With links to this page with one parameter changed. An empty value removes it.
func (p usagePage) With(name string, value any) string {
	query := maps.Clone(p.query)
	query.Set(name, fmt.Sprint(value))
	maps.DeleteFunc(query, func(_ string, values []string) bool { return values[0] == "" })
	return "/usage?" + query.Encode()
}

// History links to the jobs that the page counts, as far as history can select them.
func (p usagePage) History() string {
	return "/jobs?" + url.Values{"queue": {p.Queue}, "token": {p.Token}, "since": {p.Since.Format(time.DateOnly)}}.Encode()
}

func readUsageQuery(query url.Values) (page usagePage, err error) {
	page.query = query
	days, by := cmp.Or(query.Get("days"), "30"), cmp.Or(query.Get("by"), measures[0].Name)
	const mostDays = 366
	if page.Days, err = strconv.Atoi(days); err != nil || page.Days < 1 || page.Days > mostDays {
		return page, web.Refuse(http.StatusBadRequest, "days", "must be a whole number from 1 to %d, not %.32q", mostDays, days)
	}
	index := slices.IndexFunc(measures, func(m measure) bool { return m.Name == by })
	if index < 0 {
		return page, web.Refuse(http.StatusBadRequest, "by", "must be cpu, jobs or sandboxes, not %.32q", by)
	}
	page.Measure, page.Since = measures[index], time.Now().UTC().Truncate(day).AddDate(0, 0, 1-page.Days)
	page.Queue, page.Token = strings.TrimSpace(query.Get("queue")), query.Get("token")
	return page, nil
}

func (d *dashboard) usage(r *pageRequest) error {
	page, err := readUsageQuery(r.request.URL.Query())
	if err != nil {
		return err
	}
	// A breakdown by what has been chosen would have one row. With both chosen, one is kept for its chart.
	if page.Queue == "" {
		page.Breakdowns = append(page.Breakdowns, breakdown{Kind: "queue", by: store.ByQueue})
	}
	if page.Token == "" || page.Queue != "" {
		page.Breakdowns = append(page.Breakdowns, breakdown{Kind: "token", by: store.ByToken})
	}
	for i := range page.Breakdowns {
		if page.Total, err = d.breakDown(r.ctx, page, &page.Breakdowns[i]); err != nil {
			return err
		}
	}
	if page.Quotas, err = d.quotas(r.ctx, page); err != nil {
		return err
	}
	return r.render(http.StatusOK, "usage", "Usage", page)
}

// breakdown is the use of each queue, or of each token.
type breakdown struct {
	// Kind is also the parameter that selects one of them.
	Kind string
	by   store.Dimension
	Rows []spenderRow
	// Count includes those that have no row.
	Count int
	Chart chart
}

type spenderRow struct {
	store.Spender
	// Class gives the colour that it has in the chart.
	Class string
	// Percent is its share of the page's measure.
	Percent float64
}

func seriesClass(rank int) string { return "series-" + strconv.Itoa(min(rank, namedSeries)) }

// spenderName is a queue's or a token's name as the page gives it.
func spenderName(kind, name string) string {
	if kind == "token" && name == store.NoToken {
		return "(no token)"
	}
	return name
}

// firstOrAll cuts a table, unless it is the one that the parameter all names.
func firstOrAll[Row any](p usagePage, table string, rows []Row) []Row {
	if p.query.Get("all") == table {
		return rows
	}
	return rows[:min(len(rows), firstRows)]
}

// breakDown fills a breakdown in, and gives the sum of it.
func (d *dashboard) breakDown(ctx context.Context, page usagePage, b *breakdown) (total store.Used, err error) {
	spenders, err := d.store.Spenders(ctx, page.UsageFilter, b.by)
	if err != nil {
		return total, err
	}
	of := page.Measure.of
	slices.SortFunc(spenders, func(a, b store.Spender) int {
		return cmp.Or(cmp.Compare(of(b.Used), of(a.Used)), cmp.Compare(a.Name, b.Name))
	})
	for _, s := range spenders {
		total = store.Used{Jobs: total.Jobs + s.Jobs, CPUMS: total.CPUMS + s.CPUMS, SandboxS: total.SandboxS + s.SandboxS}
	}
	var names, labels []string
	for rank, s := range firstOrAll(page, b.Kind, spenders) {
		b.Rows = append(b.Rows, spenderRow{s, seriesClass(rank), share(of(s.Used), of(total))})
		if rank < namedSeries {
			names, labels = append(names, s.Name), append(labels, spenderName(b.Kind, s.Name))
		}
	}
	if b.Count = len(spenders); b.Count == 0 || page.Days == 1 {
		return total, nil
	}
	daily, err := d.store.DailyUse(ctx, page.UsageFilter, b.by, names)
	b.Chart = axis{page.Since, day, page.Days}.usageChart(page.Measure, daily, append(labels, "all others"))
	return total, err
}

// usageChart stacks the ranks of each day.
func (t axis) usageChart(m measure, daily []store.DailyUse, labels []string) chart {
	// The database's clock may be ahead of ours.
	daily = slices.DeleteFunc(daily, func(use store.DailyUse) bool { return use.Day >= t.intervals || m.of(use.Used) == 0 })
	sums := make([]float64, t.intervals)
	for _, use := range daily {
		sums[use.Day] += m.of(use.Used)
	}
	scale := unitFor(slices.Max(sums), m.units)
	top := roundUp(slices.Max(sums) / scale.size)
	c := t.newChart(m.Title+" a day", "0", number(top/2)+" "+scale.name, number(top)+" "+scale.name)
	c.Empty = len(daily) == 0
	clear(sums)
	for _, use := range daily {
		bottom, amount := sums[use.Day], m.of(use.Used)
		sums[use.Day] += amount
		tip := labels[use.Rank] + ": " + inUnits(amount, m.units...)
		c.Bars = append(c.Bars, t.bar(use.Day, bottom/scale.size/top, sums[use.Day]/scale.size/top, seriesClass(use.Rank), tip))
	}
	return c
}
