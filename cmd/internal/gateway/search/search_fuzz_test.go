package search_test

import (
	"errors"
	"net/url"
	"testing"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/search"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
)

// FuzzParse holds that a refusal names its parameter, that a filter is within bounds, and that a cursor survives a round trip.
func FuzzParse(f *testing.F) {
	f.Add("queue=a,b&status=Failed&label=a=b&language=py&limit=5&since=7d&until=2130-01-31 12:00:00 01:00")
	f.Add("id=a&state=running&cursor=" + search.Cursor(store.Position{Queue: "a", ID: "b"}))
	f.Fuzz(func(t *testing.T, text string) {
		query, _ := url.ParseQuery(text)
		filter, err := search.Parse(query)
		_, forSandboxes := search.ParseSandboxes(query)
		for _, err := range []error{err, forSandboxes} {
			if _, invalid := errors.AsType[*jobs.InvalidError](err); err != nil && (!invalid || len(err.Error()) > 2048) {
				t.Fatalf("unfit error %q", err)
			}
		}
		if err == nil && (filter.Limit < 1 || filter.Limit > store.MaxPageSize || !filter.Until.IsZero() && filter.Until.Before(filter.Since)) {
			t.Fatalf("got %+v", filter)
		}
		if at, err := search.ReadCursor(query.Get("cursor")); err == nil && at.At.Year() > 0 && at.At.Year() < 9999 {
			if again, err := search.ReadCursor(search.Cursor(at)); err != nil || !again.At.Equal(at.At) || again.Queue != at.Queue || again.ID != at.ID {
				t.Fatalf("%+v became %+v, %v", at, again, err)
			}
		}
	})
}
