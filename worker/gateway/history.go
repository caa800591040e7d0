package gateway

import (
	"context"
	"encoding/base64"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
)

// Page is a part of history.
type Page struct {
	Jobs       []store.Entry `json:"jobs"`
	NextCursor *string       `json:"next_cursor" doc:"Pass it as cursor, with the same filters, for the next page. Null on the last."`
}

var historyParameters = []parameter{
	{"queue", []string{}, "Defaults to all that the token reaches."},
	{"status", []string{}, "Any of these."},
	{"language", "", "A profile's own name."},
	{"label", []string{}, "name=value. A job must have them all."},
	{"since", time.Time{}, "Submitted at or after this time."},
	{"until", time.Time{}, "Submitted before this time."},
	{"limit", 0, fmt.Sprintf("Jobs on a page: 1 to %d, by default %d.", store.MaxPageSize, store.DefaultPageSize)},
	{"cursor", "", "The next_cursor of the page before."},
}

func (g *Gateway) history(c *call) error {
	filter, err := c.filter()
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(c.request.Context(), lookupTimeout)
	defer cancel()
	entries, err := g.ledger.Store.History(ctx, filter)
	if err != nil {
		return err
	}
	page := Page{Jobs: append([]store.Entry{}, entries...)}
	if len(entries) == filter.Limit {
		filter.After, filter.Limit = &entries[len(entries)-1], 1
		if entries, err = g.ledger.Store.History(ctx, filter); err != nil {
			return err
		}
		if len(entries) > 0 {
			page.NextCursor = new(cursorAfter(*filter.After))
		}
	}
	return c.reply(http.StatusOK, page)
}

// list reads a parameter that may be repeated, or hold commas.
func (c *call) list(name string) []string {
	return strings.FieldsFunc(strings.Join(c.query[name], ","), func(r rune) bool { return r == ',' })
}

func (c *call) filter() (filter store.Filter, err error) {
	filter = store.Filter{Queues: c.list("queue"), Language: c.query.Get("language"), Limit: store.DefaultPageSize, Labels: map[string]string{}}
	for _, queue := range filter.Queues {
		if _, err := c.caller.Queue(queue); err != nil {
			return filter, err
		}
	}
	if len(filter.Queues) == 0 {
		filter.Queues = c.caller.Queues
	}
	for _, status := range c.list("status") {
		if !slices.Contains(store.Statuses, jobs.Status(status)) {
			return filter, refuse(http.StatusBadRequest, "status", "%.32q is not one of %v", status, store.Statuses)
		}
		filter.Statuses = append(filter.Statuses, jobs.Status(status))
	}
	for _, label := range c.query["label"] {
		name, value, ok := strings.Cut(label, "=")
		if earlier, repeated := filter.Labels[name]; !ok || repeated && earlier != value {
			return filter, refuse(http.StatusBadRequest, "label", "must be name=value, with each name once, not %.80q", label)
		}
		filter.Labels[name] = value
	}
	if text := c.query.Get("limit"); text != "" {
		if filter.Limit, err = strconv.Atoi(text); err != nil || filter.Limit < 1 || filter.Limit > store.MaxPageSize {
			return filter, refuse(http.StatusBadRequest, "limit", "must be a whole number from 1 to %d, not %.32q", store.MaxPageSize, text)
		}
	}
	if filter.Since, err = c.moment("since"); err != nil {
		return filter, err
	}
	if filter.Until, err = c.moment("until"); err != nil {
		return filter, err
	}
	filter.After, err = readCursor(c.query.Get("cursor"))
	return filter, err
}

func (c *call) moment(name string) (time.Time, error) {
	// The plus of a time zone arrives as a space unless the caller escaped it.
	text := strings.ReplaceAll(c.query.Get(name), " ", "+")
	if text == "" {
		return time.Time{}, nil
	}
	for _, layout := range []string{time.RFC3339, time.DateOnly} {
		if moment, err := time.Parse(layout, text); err == nil {
			return moment, nil
		}
	}
	return time.Time{}, refuse(http.StatusBadRequest, name, "must be like 2030-01-31T12:00:00Z or 2030-01-31, not %.48q", c.query.Get(name))
}

func cursorAfter(entry store.Entry) string {
	return base64.RawURLEncoding.EncodeToString([]byte(entry.SubmittedAt.UTC().Format(time.RFC3339Nano) + " " + entry.Queue + " " + entry.ID))
}

func readCursor(cursor string) (*store.Entry, error) {
	if cursor == "" {
		return nil, nil
	}
	text, err := base64.RawURLEncoding.DecodeString(cursor)
	if parts := strings.SplitN(string(text), " ", 3); err == nil && len(parts) == 3 {
		if submitted, err := time.Parse(time.RFC3339Nano, parts[0]); err == nil {
			return &store.Entry{SubmittedAt: submitted, Queue: parts[1], ID: parts[2]}, nil
		}
	}
	return nil, refuse(http.StatusBadRequest, "cursor", "is not the next_cursor of a page")
}
