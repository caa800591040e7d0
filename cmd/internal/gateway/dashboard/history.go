package dashboard

import (
	"context"
	"errors"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/search"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/ledger"
)

// searchForm is the filters of a page that lists things, and the links to the pages beside it.
type searchForm struct {
	Query       url.Values
	Problem     string
	First, Next string
}

// All joins the values of a repeated parameter, for one field of the form.
func (f searchForm) All(name string) string { return strings.Join(f.Query[name], ",") }

// choices include the present filter, even if that is a list.
func (f searchForm) choices(name string, usual []string) []string {
	if chosen := f.All(name); chosen != "" && !slices.Contains(usual, chosen) {
		return append(slices.Clone(usual), chosen)
	}
	return usual
}

// LabelFields has a value for each field of the form: those in use, and one to add.
func (f searchForm) LabelFields() []string {
	return append(slices.DeleteFunc(slices.Clone(f.Query["label"]), func(label string) bool { return label == "" }), "")
}

// link takes the cursor of the next page, which is empty on the last.
func (f *searchForm) link(path, cursor string) {
	query := maps.Clone(f.Query)
	if delete(query, "cursor"); f.Query.Get("cursor") != "" {
		f.First = path + "?" + query.Encode()
	}
	if query.Set("cursor", cursor); cursor != "" {
		f.Next = path + "?" + query.Encode()
	}
}

type historyPage struct {
	searchForm
	Entries []store.Entry
	// Waiting are jobs with the id that was asked for, which have no row yet.
	Waiting []store.Entry
}

// Statuses returns the choices of the form.
func (p historyPage) Statuses() []string {
	var names []string
	for _, status := range store.Statuses {
		names = append(names, string(status))
	}
	return p.choices("status", names)
}

func (d *dashboard) history(r *pageRequest) error {
	query, err := url.ParseQuery(r.request.URL.RawQuery)
	page := historyPage{searchForm: searchForm{Query: query}}
	var filter store.Filter
	if err == nil {
		filter, err = search.Parse(query)
	}
	if err != nil {
		page.Problem = err.Error()
		return r.render(http.StatusBadRequest, "history", "History", page)
	}
	var cursor string
	if page.Entries, cursor, err = search.Page(r.ctx, d.store, filter); err != nil {
		return err
	}
	if len(page.Entries) == 0 && jobs.CheckID(filter.ID) == nil {
		if page.Waiting, err = d.findWaiting(r.ctx, filter); err != nil {
			return err
		}
	}
	page.link("/jobs", cursor)
	return r.render(http.StatusOK, "history", "History", page)
}

func (d *dashboard) findWaiting(ctx context.Context, filter store.Filter) (found []store.Entry, err error) {
	queues := filter.Queues
	if len(queues) == 0 {
		if queues, err = d.broker.Queues(ctx); err != nil {
			return nil, err
		}
	}
	for _, queue := range queues {
		message, err := d.broker.Queued(ctx, queue, filter.ID)
		if errors.Is(err, broker.ErrNotFound) || errors.Is(err, broker.ErrUnknownQueue) {
			continue
		}
		if err != nil {
			return nil, err
		}
		entry, err := d.entryOf(ctx, message)
		if err != nil {
			return nil, err
		}
		found = append(found, entry)
	}
	return found, nil
}

// entryOf describes a job that is still in its queue.
func (d *dashboard) entryOf(ctx context.Context, message broker.Message) (store.Entry, error) {
	entry := store.Entry{Queue: message.Queue, ID: message.ID, Status: jobs.StatusQueued, SubmittedAt: message.Submitted}
	record, err := d.store.Summary(ctx, message.Queue, message.ID)
	if errors.Is(err, store.ErrNotFound) {
		job := ledger.Glance(message.Body)
		entry.Language, entry.Labels = job.Language, job.Labels
		return entry, nil
	}
	entry.Status, entry.Language, entry.Labels = record.Result.Status, record.Result.Language, record.Result.Labels
	return entry, err
}

type queuePage struct {
	Name    string
	Entries []store.Entry
	More    bool
}

// queue lists the head of a queue, as a job that waits has no row in history.
func (d *dashboard) queue(r *pageRequest) error {
	page := queuePage{Name: r.request.PathValue("queue")}
	if err := jobs.CheckQueue(page.Name); err != nil {
		return err
	}
	var failure error
	err := d.broker.Scan(r.ctx, page.Name, 1, func(message broker.Message) bool {
		if page.More = len(page.Entries) == store.DefaultPageSize; page.More {
			return false
		}
		var entry store.Entry
		entry, failure = d.entryOf(r.ctx, message)
		page.Entries = append(page.Entries, entry)
		return failure == nil
	})
	if err := errors.Join(err, failure); err != nil {
		return err
	}
	return r.render(http.StatusOK, "queue", "Queue "+page.Name, page)
}
