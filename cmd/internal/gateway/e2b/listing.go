package e2b

import (
	"cmp"
	"context"
	"math"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

const (
	maxPage = 100
	// maxUnpaged bounds the listing of the route that has no pages.
	maxUnpaged = 10_000
)

// page is a request for up to limit things that come after the last of the page before, if that is set.
type page struct {
	limit    int
	before   time.Time
	beforeID string
}

func readPage(query url.Values) (p page, err error) {
	if p.limit, err = strconv.Atoi(cmp.Or(query.Get("limit"), strconv.Itoa(maxPage))); err != nil || p.limit < 1 || p.limit > maxPage {
		return p, invalid("limit must be from 1 to %d", maxPage)
	}
	if token := query.Get("nextToken"); token != "" {
		made, id, _ := strings.Cut(token, ".")
		micros, err := strconv.ParseInt(made, 10, 57)
		if err != nil || micros <= 0 || jobs.CheckID(id) != nil {
			return p, invalid("nextToken is not one that a listing gave")
		}
		p.before, p.beforeID = time.UnixMicro(micros), id
	}
	return p, nil
}

func (c call) offerNextPage(made time.Time, id string) {
	c.Header().Set("X-Next-Token", strconv.FormatInt(made.UnixMicro(), 10)+"."+id)
}

// search is what a listing asks for.
type search struct {
	page
	labels map[string]string
	states []string
	after  time.Time
}

func readSearch(query url.Values) (s search, err error) {
	if s.page, err = readPage(query); err != nil {
		return s, err
	}
	s.labels = map[string]string{}
	// The SDKs escape each name and value, and then make a query of them.
	metadata, err := url.ParseQuery(query.Get("metadata"))
	for name, values := range metadata {
		name, nameErr := url.PathUnescape(name)
		value, valueErr := url.PathUnescape(values[0])
		s.labels[name], err = value, cmp.Or(err, nameErr, valueErr)
	}
	if err != nil {
		return s, invalid("metadata cannot be read: %.200v", err)
	}
	if s.labels[labelDoor] = yes; query.Get("template") != "" {
		s.labels[labelTemplate] = query.Get("template")
	}
	s.states = strings.Split(cmp.Or(strings.Join(query["state"], ","), stateRunning+","+statePaused), ",")
	if slices.ContainsFunc(s.states, func(state string) bool { return state != stateRunning && state != statePaused }) {
		return s, invalid("state must be running or paused")
	}
	if order := query.Get("order"); order != "" && order != "desc" {
		return s, invalid("order can only be desc: Sandpit lists the newest first")
	}
	if after := query.Get("startedAfter"); after != "" {
		if s.after, err = time.Parse(time.RFC3339, after); err != nil {
			return s, invalid("startedAfter must be a time as in RFC 3339")
		}
	}
	return s, nil
}

// matching gives one more than the limit if there is a further page.
func (a *API) matching(ctx context.Context, queue string, s search) ([]detail, error) {
	filter := broker.SandboxFilter{Labels: s.labels, Before: s.before, BeforeID: s.beforeID, Limit: broker.MaxListed, States: []string{jobs.SandboxPaused}}
	if slices.Contains(s.states, stateRunning) {
		filter.States = append(filter.States, jobs.SandboxQueued, jobs.SandboxRunning)
	}
	found := []detail{}
	for {
		listed, err := a.Sandboxes.List(ctx, queue, filter)
		for _, state := range listed {
			if len(found) > s.limit || state.CreatedAt.Before(s.after) {
				return found, nil
			}
			if slices.Contains(s.states, stateOf(state.State, state.Reason)) && belongsTo(queue, state.ID) {
				found = append(found, a.describe(state))
			}
			filter.Before, filter.BeforeID = state.CreatedAt, state.ID
		}
		if err != nil || len(listed) < filter.Limit {
			return found, err
		}
	}
}

func (a *API) list(paged bool) func(call) error {
	return func(c call) error {
		s, err := readSearch(c.Query)
		if err != nil {
			return err
		}
		if !paged {
			s.limit, s.states = maxUnpaged, []string{stateRunning}
		}
		found, err := a.matching(c.Context(), c.queue, s)
		if err != nil {
			return err
		}
		if len(found) > s.limit {
			found = found[:s.limit]
			c.offerNextPage(found[s.limit-1].StartedAt, found[s.limit-1].SandboxID)
		}
		return c.Reply(http.StatusOK, found)
	}
}

type metric struct {
	Timestamp     time.Time `json:"timestamp"`
	TimestampUnix int64     `json:"timestampUnix"`
	CPUCount      int       `json:"cpuCount"`
	CPUUsedPct    float64   `json:"cpuUsedPct"`
	MemUsed       int64     `json:"memUsed"`
	MemTotal      int64     `json:"memTotal"`
	MemCache      int64     `json:"memCache"`
	DiskUsed      int64     `json:"diskUsed"`
	DiskTotal     int64     `json:"diskTotal"`
}

func (a *API) metrics(c call) error {
	start, startErr := strconv.ParseInt(cmp.Or(c.Query.Get("start"), "0"), 10, 64)
	end, endErr := strconv.ParseInt(cmp.Or(c.Query.Get("end"), strconv.Itoa(math.MaxInt64)), 10, 64)
	if startErr != nil || endErr != nil {
		return invalid("start and end must be whole seconds since 1970")
	}
	state, err := a.find(c)
	if err != nil {
		return err
	}
	metrics := []metric{}
	// Only its worker has the samples, and asking would resume it.
	if state.State != jobs.SandboxRunning {
		return c.Reply(http.StatusOK, metrics)
	}
	samples, err := a.inside(state.Queue, state.ID).Samples(c.Context())
	if err != nil {
		return err
	}
	for i, sample := range samples {
		m := metric{
			Timestamp: sample.At.UTC(), TimestampUnix: sample.At.Unix(), CPUCount: cpuCount(state),
			MemUsed: int64(sample.MemoryMB * (1 << 20)), MemTotal: int64(state.Limits.MemoryMB) << 20,
			DiskUsed: int64(sample.DiskMB * (1 << 20)), DiskTotal: int64(state.Limits.DiskMB) << 20,
		}
		if i > 0 {
			couldMS := sample.At.Sub(samples[i-1].At).Seconds() * 1000 * float64(m.CPUCount)
			m.CPUUsedPct = min(max(100*(sample.CPUMS-samples[i-1].CPUMS)/max(couldMS, 1), 0), 100)
		}
		if m.TimestampUnix >= start && m.TimestampUnix <= end {
			metrics = append(metrics, m)
		}
	}
	return c.Reply(http.StatusOK, metrics)
}
