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

type historyPage struct {
	Query   url.Values
	Problem string
	Entries []store.Entry
	// Waiting are jobs with the id that was asked for, which have no row yet.
	Waiting      []store.Entry
	Newest, Next string
}

// All joins the values of a repeated parameter, for one field of the form.
func (p historyPage) All(name string) string { return strings.Join(p.Query[name], ",") }

// Statuses returns the choices of the form. They include the present filter, even if that is a list of statuses.
func (p historyPage) Statuses() (choices []string) {
	for _, status := range store.Statuses {
		choices = append(choices, string(status))
	}
	if chosen := p.All("status"); chosen != "" && !slices.Contains(choices, chosen) {
		choices = append(choices, chosen)
	}
	return choices
}

// Labels has a value for each field of the form: those in use, and one to add.
func (p historyPage) Labels() []string {
	return append(slices.DeleteFunc(slices.Clone(p.Query["label"]), func(label string) bool { return label == "" }), "")
}

func (d *dashboard) history(r *pageRequest) error {
	query, err := url.ParseQuery(r.request.URL.RawQuery)
	page := historyPage{Query: query}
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
	link := maps.Clone(query)
	if delete(link, "cursor"); filter.After != nil {
		page.Newest = "/jobs?" + link.Encode()
	}
	if link.Set("cursor", cursor); cursor != "" {
		page.Next = "/jobs?" + link.Encode()
	}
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
