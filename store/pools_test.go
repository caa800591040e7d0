package store_test

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
)

func TestEveryQueryWorksInEveryModeAndThroughPgBouncer(t *testing.T) {
	for _, pooled := range []bool{false, true} {
		for _, mode := range []string{"", "cache_describe", "describe_exec", "exec", "simple_protocol"} {
			t.Run(fmt.Sprintf("mode=%s,pooled=%t", mode, pooled), func(t *testing.T) {
				address := testenv.Postgres(t)
				if pooled {
					address = testenv.PgBouncer(t, address)
				}
				if mode != "" {
					address += "&default_query_exec_mode=" + mode
				}
				// There are more replicas than the pooler has sessions.
				var group sync.WaitGroup
				for i := range 5 {
					s := open(t, address)
					if prepared, err := s.Prepared(t.Context()); err != nil || prepared != (mode == "" && !pooled) {
						t.Errorf("statements are prepared: %t, %v", prepared, err)
					}
					group.Go(func() {
						if err := useEverything(t, s, fmt.Sprint("n", i)); err != nil {
							t.Error(err)
						}
					})
				}
				group.Wait()
				s := open(t, address)
				must.Succeed(t, s.AddSampleHistory(t.Context(), 0, 3, time.Now(), time.Second))
				for _, recipe := range store.Cookbook() {
					_, err := s.Answer(t.Context(), recipe)
					must.Succeed(t, err)
				}
			})
		}
	}
}

// useEverything calls each method that has a query, under a name of its own.
func useEverything(t *testing.T, s *store.Store, name string) error {
	ctx, now := t.Context(), time.Now()
	s.SetReportTimes(testenv.Patience, testenv.Patience)
	if _, err := s.Migrate(ctx); err != nil {
		return err
	}
	var errs []error
	do := func(err error) { errs = append(errs, err) }
	ask := func(_ any, err error) { do(err) }

	asked := request(name, time.Hour)
	asked.Labels, asked.Body = map[string]string{"by": name}, []byte("\x00\xff'")
	claim, err := s.Claim(ctx, asked)
	do(err)
	ask(s.Claim(ctx, asked))
	do(s.Renew(ctx, claim, time.Hour))
	do(s.Release(ctx, claim, store.Fault{Reason: "lost"}, true))
	asked.Token++
	claim, err = s.Claim(ctx, asked)
	do(err)
	outputs := []string{"\x00'"}
	if name == "n0" { // One replica is enough for a result that is streamed, which is slow under the race detector.
		outputs = append(outputs, strings.Repeat("\x00", 700<<10))
	}
	for _, stdout := range outputs {
		result := finished(name, stdout)
		result.Workspace = &jobs.Workspace{Kept: true, ExpiresAt: &now}
		do(s.Commit(ctx, claim, result, "workspace"))
		if record, err := s.Record(ctx, "q", name); record.Result.Stdout != stdout {
			do(errors.Join(errors.New("the output changed"), err))
		}
	}
	if body, err := s.JobBody(ctx, "q", name); string(body) != string(asked.Body) {
		do(errors.Join(errors.New("the job changed"), err))
	}
	for _, filter := range []store.Filter{{}, {ID: name}, {Labels: asked.Labels}, {Queues: []string{"q"}, Since: now.Add(-time.Hour)}} {
		if found, err := s.History(ctx, filter); len(found) == 0 {
			do(errors.Join(fmt.Errorf("%+v finds nothing", filter), err))
		}
	}
	ask(s.Deployment(ctx))
	ask(s.Abandoned(ctx, "q", 1))
	ask(s.Attempts(ctx, "q", name))
	ask(s.Trends(ctx, now, time.Minute))
	ask(s.LimitsHit(ctx, now, 1))

	ask(s.CheckIn(ctx, store.Worker{ID: name, Host: name, Queues: []string{"q"}, Offer: []byte("{}"), Pools: []byte("[]")}))
	ask(s.Borrow(ctx, name, name, 1))
	ask(s.Workers(ctx))
	ask(s.Pools(ctx))
	deadline := store.Deadline{ID: name, StartBy: now}
	do(s.SaveBacklog(ctx, name, 1, now))
	do(s.SaveDeadlines(ctx, name, now, 1, []store.Deadline{deadline}))
	ask(s.Scanned(ctx, name, now))
	ask(s.DueDeadlines(ctx, name, 1))
	do(s.ForgetDeadline(ctx, name, deadline))
	ask(s.Queues(ctx))
	ask(s.Running(ctx, "q"))

	ask(s.CreateToken(ctx, store.Token{ID: name, Operator: true}, []byte(name)))
	ask(s.LiveToken(ctx, []byte(name)))
	ask(s.OperatorHash(ctx, name))
	ask(s.Tokens(ctx))
	ask(s.RevokeToken(ctx, name))
	ask(s.AddCache(ctx, store.Cache{Name: name, Version: "1"}))
	ask(s.Cache(ctx, name, ""))
	ask(s.Caches(ctx))
	ask(s.RemoveCache(ctx, name, ""))

	do(s.SaveSweep(ctx, store.JanitorSweep{Janitor: name}, []store.JanitorAction{{At: now, Name: name}}))
	ask(s.JanitorSweeps(ctx))
	ask(s.TakeTurn(ctx, name, time.Hour))
	ask(s.CountOlder(ctx, store.AgingHistory, time.Hour))
	ask(s.DeleteOlder(ctx, store.AgingHistory, time.Hour, 1))
	ask(s.ObjectOwners(ctx, "q", []string{name}))
	do(s.ExpireWorkspace(ctx, "q", name, now))
	ask(s.ExpiredWorkspaces(ctx, 1))
	do(s.ForgetWorkspace(ctx, store.KeptWorkspace{Queue: "q", ID: name, Object: "workspace"}))
	return errors.Join(errs...)
}
