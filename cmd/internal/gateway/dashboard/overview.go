package dashboard

import (
	"cmp"
	"net/http"
	"slices"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/web"
	"github.com/sandpit-run/sandpit/store"
)

// span is a stretch of time up to now, cut into intervals for charts.
type span struct {
	Name             string
	length, interval time.Duration
}

var spans = []span{
	{"15m", 15 * time.Minute, 15 * time.Second},
	{"1h", time.Hour, time.Minute},
	{"6h", 6 * time.Hour, 5 * time.Minute},
	{"24h", 24 * time.Hour, 20 * time.Minute},
	{"7d", 7 * 24 * time.Hour, 2 * time.Hour},
}

// Choices lists every span, for the links between them.
func (span) Choices() []span { return spans }

func (r *pageRequest) span(defaultName string) (span, error) {
	name := cmp.Or(r.request.URL.Query().Get("span"), defaultName)
	index := slices.IndexFunc(spans, func(s span) bool { return s.Name == name })
	if index < 0 {
		return span{}, web.Refuse(http.StatusBadRequest, "span", "must be 15m, 1h, 6h, 24h or 7d, not %.32q", name)
	}
	return spans[index], nil
}

type overviewPage struct {
	Span                    span
	Queues                  []store.QueueStatus
	Workers                 []store.Worker
	Pools                   []store.Pool
	Total                   store.Trend
	Charts                  []chart
	Backlog, Running, Slots int64
	OldestS                 float64
}

func (d *dashboard) overview(r *pageRequest) (err error) {
	var page overviewPage
	if page.Span, err = r.span("1h"); err != nil {
		return err
	}
	if page.Queues, err = d.store.Queues(r.ctx); err != nil {
		return err
	}
	if page.Workers, err = d.store.Workers(r.ctx); err != nil {
		return err
	}
	if page.Pools, err = d.store.Pools(r.ctx); err != nil {
		return err
	}
	for _, queue := range page.Queues {
		page.Backlog, page.Running, page.OldestS = page.Backlog+queue.Backlog, page.Running+queue.Running, max(page.OldestS, queue.BacklogAgeS)
	}
	for _, worker := range page.Workers {
		if worker.State == store.WorkerReady {
			page.Slots += int64(worker.Slots)
		}
	}

	// Intervals begin at round times, so that bars keep their height from one refresh to the next.
	interval := page.Span.interval
	line := timeline{axis: axis{time.Now().Truncate(interval).Add(interval - page.Span.length), interval, int(page.Span.length / interval)}}
	line.trends = make([]store.Trend, line.intervals)
	trends, err := d.store.Trends(r.ctx, line.from, interval)
	if err != nil {
		return err
	}
	for _, trend := range trends {
		if trend.Interval == store.WholeSpan {
			page.Total = trend
		} else if trend.Interval < len(line.trends) {
			line.trends[trend.Interval] = trend
		}
	}
	page.Charts = []chart{line.rateChart(), line.latencyChart(), line.outcomeChart(page.Total)}
	return r.render(http.StatusOK, "overview", "Overview", page)
}

type limitsPage struct {
	Span span
	Hits []store.LimitHits
}

func (d *dashboard) limits(r *pageRequest) (err error) {
	const maxRows = 100
	var page limitsPage
	if page.Span, err = r.span("24h"); err != nil {
		return err
	}
	if page.Hits, err = d.store.LimitsHit(r.ctx, time.Now().Add(-page.Span.length), maxRows); err != nil {
		return err
	}
	return r.render(http.StatusOK, "limits", "Limits", page)
}
