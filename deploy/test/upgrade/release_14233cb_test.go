package upgrade_test

import (
	"encoding/json"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/rig"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker"
	"github.com/sandpit-run/sandpit/worker/queues/admin"
)

const listing = `find . ! -type d -printf '%p %m %T@ %l %s\n' | sort`

// The files in testdata/14233cb are what the program built at that commit wrote. If a test fails, mend the code and leave them.
func TestTheJobsOf14233cbAreFoundWholeAndRunOnce(t *testing.T) {
	const release, schema = "14233cb", 5
	r, ctx := rig.Open(t, restoreStreams(t, release, "tenant"), restoreDatabase(t, release, schema)), t.Context()
	testenv.Image(t, "bash")
	published, err := r.Broker.JetStream().Stream(ctx, "SANDPIT_RESULTS_default")
	must.Succeed(t, err)
	// Only NATS knows of the queue "tenant".
	listed, err := (&admin.Admin{Broker: r.Broker, Store: r.Store}).List(ctx, func(string) bool { return true })
	if err != nil || len(listed) != 2 || listed[0].Queue != "default" || listed[1].Queue != "tenant" {
		t.Errorf("the queues are %+v: %v", listed, err)
	}
	waiting := r.Start(t, jobs.Job{Queue: "tenant", Language: "bash", Code: "echo served"})
	r.Worker(t, worker.Config{
		Runtimes: []runtimes.Runtime{testenv.Engine(t).Runtime(runtimes.Docker)}, Slots: 1, Queues: []worker.Queue{{Name: "*", Weight: 1}},
	})
	if result := waiting(); result.Stdout != "served\n" {
		t.Errorf("the job of a queue that only a pattern matches gave %+v", result)
	}

	for line := range strings.Lines(string(frozen(t, release+"/jobs.txt"))) {
		id, body, _ := strings.Cut(strings.TrimSuffix(line, "\n"), " ")
		first, err := published.GetLastMsgForSubject(ctx, "sandpit.results.default."+id)
		must.Succeed(t, err)
		stored, err := r.Ledger.Get(ctx, "default", id)
		must.Succeed(t, err)
		sent := broker.Message{Queue: "default", ID: id, Body: []byte(body)}
		if conflicts, err := r.Ledger.Conflicts(ctx, sent); conflicts || err != nil {
			t.Errorf("%s is taken for another job: %v", id, err)
		}
		for what, result := range map[string]jobs.Result{"stored": stored, "sent again": r.StartMessage(t, sent)()} {
			now, err := json.Marshal(result)
			must.Succeed(t, err)
			var got, want any
			must.Succeed(t, json.Unmarshal(now, &got))
			must.Succeed(t, json.Unmarshal(first.Data, &want))
			if !holds(got, want) {
				t.Errorf("%s, %s:\n got %s\nwant %s", id, what, now, first.Data)
			}
		}
	}
	if other := r.Run(t, jobs.Job{ID: "kept", Language: "bash", Code: ":"}); other.Reason != jobs.ReasonIDConflict {
		t.Errorf("another job under a known id gave %+v", other)
	}
	// It starts from the kept workspace, and shows a link, a mode, a time and bytes.
	queued, err := r.Broker.Wait(ctx, "default", "queued", r.Ledger.Get)
	if err != nil || queued.Stdout != "ran\n750\n1000000000\n 00 ff\n" {
		t.Errorf("the job that waited gave %+v: %v", queued, err)
	}
	// The archive is carried on as layers, with or without a root.
	for id, writableRoot := range map[string]bool{"carried": false, "carried-with-root": true} {
		carry := jobs.Job{ID: id, Language: "bash", From: "kept", Command: jobs.Command{Shell: listing}, KeepWorkspace: true, WritableRoot: writableRoot}
		before, after := r.Run(t, carry), r.Run(t, jobs.Job{Language: "bash", From: id, Command: carry.Command})
		if !strings.Contains(before.Stdout, "./d/run.sh 750") || after.Stdout != before.Stdout {
			t.Errorf("%s had %+v, and its child %+v", id, before, after)
		}
	}
	wantAgentToken(t, r, release)
}

func TestMigratingChangesNoViewAndAdmitsTheReplicasOf14233cb(t *testing.T) {
	const schema = 5
	url, ctx := restoreDatabase(t, "14233cb", schema), t.Context()
	conn, err := pgx.Connect(ctx, url)
	must.Succeed(t, err)
	defer conn.Close(ctx)
	s, err := store.Open(ctx, url)
	must.Succeed(t, err)
	defer s.Close()
	column := func(query string) []string {
		t.Helper()
		rows, _ := conn.Query(ctx, query) // CollectRows gives the error.
		values, err := pgx.CollectRows(rows, pgx.RowTo[string])
		must.Succeed(t, err)
		return values
	}
	// Each query names the columns of the release, as more may be added. The other views are empty, or change with the clock.
	queries := column(`
		SELECT format('SELECT ROW(%s)::text FROM %I ORDER BY 1', string_agg(format('%I, pg_typeof(%1$I)', column_name), ', '), table_name)
		FROM information_schema.columns WHERE table_name IN ('job_history', 'job_steps', 'job_limit_hits', 'job_attempts', 'janitor_sweeps')
		GROUP BY table_name`)
	before := map[string][]string{}
	for _, query := range queries {
		before[query] = column(query)
	}
	_, err = s.Migrate(ctx)
	must.Succeed(t, err)
	for query, want := range before {
		if got := column(query); len(want) == 0 || !slices.Equal(got, want) {
			t.Errorf("%s:\n got %q\nwant %q", query, got, want)
		}
	}
	used, recorded := column(`SELECT ROW(sum(jobs), round(sum(cpu_ms)))::text FROM queue_usage`), column(`SELECT ROW(count(finished_at), round(sum(cpu_ms)))::text FROM job_history`)
	if !slices.Equal(used, recorded) {
		t.Errorf("the jobs and CPU time in queue_usage are %s, and in the history %s", used, recorded)
	}
	var oldest int
	if err := conn.QueryRow(ctx, `SELECT oldest_version FROM sandpit_compatibility`).Scan(&oldest); err != nil || oldest > schema || len(before) != 5 {
		t.Errorf("%d views were compared, and replicas need schema %d: %v", len(before), oldest, err)
	}
}

// holds reports whether decoded JSON is as wanted, but for fields that have been added.
func holds(got, want any) bool {
	switch want := want.(type) {
	case map[string]any:
		fields, ok := got.(map[string]any)
		for name, value := range want {
			field, present := fields[name]
			ok = ok && present && holds(field, value)
		}
		return ok
	case []any:
		items, ok := got.([]any)
		return ok && slices.EqualFunc(items, want, holds)
	}
	return reflect.DeepEqual(got, want)
}
