package gateway

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/search"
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
	{"id", "", "Only jobs with this id."},
	{"language", "", "A profile's name, or an alias of a built-in one."},
	{"label", []string{}, "name=value. A job must have them all."},
	{"since", time.Time{}, "Submitted at or after this time."},
	{"until", time.Time{}, "Submitted before this time."},
	{"limit", 0, fmt.Sprintf("Jobs on a page: 1 to %d, by default %d.", store.MaxPageSize, store.DefaultPageSize)},
	{"cursor", "", "The next_cursor of the page before."},
}

func (g *Gateway) history(c *call) error {
	filter, err := search.Parse(c.query)
	if err != nil {
		return err
	}
	for _, queue := range filter.Queues {
		if _, err := c.caller.Queue(queue); err != nil {
			return err
		}
	}
	if len(filter.Queues) == 0 {
		filter.Queues = c.caller.Queues
	}
	// All tokens for the same queues are one reader, so more tokens give a queue no more connections.
	filter.Reader = "api " + strings.Join(slices.Sorted(slices.Values(c.caller.Queues)), ",")
	entries, cursor, err := search.Page(c.request.Context(), g.config.Store, filter)
	if err != nil {
		return err
	}
	page := Page{Jobs: append([]store.Entry{}, entries...)}
	if cursor != "" {
		page.NextCursor = &cursor
	}
	return c.reply(http.StatusOK, page)
}
