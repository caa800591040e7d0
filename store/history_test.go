package store_test

import (
	"encoding/json"
	"fmt"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
)

func TestHistoryFiltersAndPages(t *testing.T) {
	s, ctx := migrated(t), t.Context()
	base := time.Now().Truncate(time.Second)
	for i := range 6 {
		asked := request(fmt.Sprint(i), time.Hour)
		// Pairs share a time, so that paging must break ties.
		asked.Submitted, asked.Labels = base.Add(time.Duration(i/2)*time.Second), map[string]string{"odd": fmt.Sprint(i%2 == 1)}
		asked.Sandbox = []string{"", "a", "a"}[i%3]
		claim, err := s.Claim(ctx, asked)
		must.Succeed(t, err)
		if i < 2 {
			must.Succeed(t, s.Commit(ctx, claim, jobs.Result{Status: jobs.StatusTimeout, Language: "go"}, ""))
		}
	}
	for _, test := range []struct {
		filter store.Filter
		want   string
	}{
		{store.Filter{}, "543210"},
		{store.Filter{Queues: []string{"other"}}, ""},
		{store.Filter{Statuses: []jobs.Status{jobs.StatusTimeout}}, "10"},
		{store.Filter{Language: "python", Labels: map[string]string{"odd": "true"}}, "53"},
		{store.Filter{Language: "' OR ''='"}, ""},
		{store.Filter{ID: "4"}, "4"},
		{store.Filter{Sandbox: "a"}, "5421"},
		{store.Filter{Sandbox: "a", Queues: []string{"q"}, Labels: map[string]string{"odd": "true"}}, "51"},
		{store.Filter{Sandbox: "a", ID: "3"}, ""},
		{store.Filter{Since: base.Add(time.Second), Until: base.Add(2 * time.Second)}, "32"},
	} {
		must.Succeed(t, s.SaveBacklog(ctx, "q", 0, time.Time{}))
		got, filter := "", test.filter
		for filter.Limit = 1; ; {
			page, err := s.History(ctx, filter)
			must.Succeed(t, err)
			if len(page) == 0 {
				break
			}
			got, filter.After = got+page[0].ID, &page[0]
		}
		if got != test.want {
			t.Errorf("%+v: got %q, want %q", test.filter, got, test.want)
		}
	}
}

func TestReplicasOfAHostSeeEachOther(t *testing.T) {
	s, ctx := migrated(t), t.Context()
	checkIn := func(id, host string, borrowedMB int) store.Neighbours {
		neighbours, err := s.CheckIn(ctx, store.Worker{
			ID: id, Host: host, Queues: []string{"q"}, Slots: 4, State: store.WorkerReady, BorrowedMB: borrowedMB,
			Offer: json.RawMessage("{}"), Pools: json.RawMessage("[]"),
		})
		must.Succeed(t, err)
		return neighbours
	}
	borrow := func(id, host string) bool {
		granted, err := s.Borrow(ctx, id, host, 900)
		must.Succeed(t, err)
		return granted
	}
	checkIn("a", "one", 0)
	checkIn("b", "one", 0)
	checkIn("c", "two", 0)
	if !borrow("a", "one") || borrow("b", "one") || !borrow("c", "two") {
		t.Fatal("each host must have exactly one borrower")
	}
	checkIn("a", "one", 900)
	if got := checkIn("b", "one", 0); got != (store.Neighbours{Count: 1, BorrowedMB: 900}) {
		t.Fatalf("b sees %+v", got)
	}
	if checkIn("a", "one", 0); !borrow("b", "one") {
		t.Fatal("the loan did not end")
	}

	must.Succeed(t, s.SaveBacklog(ctx, "q", 7, time.Now().Add(-time.Minute)))
	queues, err := s.Queues(ctx)
	must.Succeed(t, err)
	if q := queues[0]; q.Backlog != 7 || q.BacklogAgeS < 60 || q.Workers != 3 || q.Slots != 12 {
		t.Fatalf("queue_status has %+v", q)
	}
}
