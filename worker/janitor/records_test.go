package janitor

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/rig"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
)

const queue = jobs.DefaultQueue

func TestMain(m *testing.M) { testenv.Main(m) }

// deployment is a deployment with no worker.
type deployment struct {
	*rig.Rig
	t *testing.T
}

func newDeployment(t *testing.T) deployment { return deployment{rig.New(t), t} }

func (s deployment) sweep(config Config) []Action {
	s.t.Helper()
	config.Ledger, config.Broker, config.Store = s.Ledger, s.Broker, s.Store
	actions, err := New(config).Sweep(s.t.Context())
	must.Succeed(s.t, err)
	return actions
}

// sweepTwice checks that a dry run foretells the sweep, and that the sweep leaves nothing for the next.
func (s deployment) sweepTwice(want ...string) {
	s.t.Helper()
	expectActions(s.t, s.sweep(Config{DryRun: true}), want...)
	expectActions(s.t, s.sweep(Config{}), want...)
	expectActions(s.t, s.sweep(Config{}))
}

func (s deployment) sql(query string, into ...any) {
	s.t.Helper()
	conn, err := pgx.Connect(s.t.Context(), s.DatabaseURL)
	must.Succeed(s.t, err)
	defer func() { _ = conn.Close(context.Background()) }()
	if len(into) > 0 {
		err = conn.QueryRow(s.t.Context(), query).Scan(into...)
	} else {
		_, err = conn.Exec(s.t.Context(), query)
	}
	must.Succeed(s.t, err)
}

func (s deployment) claim(id string, lease time.Duration) store.Claim {
	claim, err := s.Store.Claim(s.t.Context(), store.ClaimRequest{
		Queue: queue, ID: id, Fingerprint: []byte(id), Seq: 1 << 40, Submitted: time.Now(), Worker: "gone", Lease: lease, Attempt: true,
	})
	must.Succeed(s.t, err)
	return claim
}

// finished records a job that ended some days ago, with a workspace that expires as given, if at all.
func (s deployment) finished(id string, days int, workspaceExpires *time.Time) {
	result, object := broker.NewResult(queue, id, jobs.StatusSucceeded, nil), ""
	result.Stdout = "output"
	if workspaceExpires != nil {
		result.Workspace, object = &jobs.Workspace{Kept: true, ExpiresAt: workspaceExpires}, s.put(broker.ObjectWorkspace, id, "")
	}
	must.Succeed(s.t, s.Store.Commit(s.t.Context(), s.claim(id, time.Minute), result, object))
	for _, table := range []string{"sandpit_jobs", "sandpit_job_bodies"} {
		s.sql(fmt.Sprintf("UPDATE %s SET finished_at = now() - interval '%d days' WHERE id = '%s'", table, days, id))
	}
}

func (s deployment) put(kind broker.ObjectKind, id, content string) (name string) {
	name = kind.Name(id, "1")
	must.Succeed(s.t, s.Broker.PutObject(s.t.Context(), queue, name, strings.NewReader(content)))
	return name
}

func (s deployment) publish(id, body string) broker.Message {
	message := broker.Message{Queue: queue, ID: id, Body: []byte(body)}
	var err error
	message.Seq, err = s.Broker.Publish(s.t.Context(), message)
	must.Succeed(s.t, err)
	return message
}

func TestJobsThatNoWorkerWillFinishAreSettled(t *testing.T) {
	t.Parallel()
	s := newDeployment(t)
	s.publish("late", `{"language":"bash","code":":","start_within_s":0.001}`)
	s.publish("patient", `{"language":"bash","code":":","start_within_s":3600}`)
	s.claim("lost", time.Millisecond)
	s.claim("running", time.Hour)
	// No lease lapses within one lease of the database's start.
	s.Ledger.Lease = 100 * time.Millisecond
	time.Sleep(s.Ledger.Lease)
	s.sweepTwice("job default/late expired", "job default/lost lost")

	s.publish("unwanted", `{"language":"bash","code":":"}`)
	must.Succeed(t, s.Broker.Cancel(t.Context(), queue, "unwanted"))
	expectActions(t, s.sweep(Config{}), "job default/unwanted cancelled")
	for id, want := range map[string]jobs.Status{"late": "expired", "patient": "queued", "lost": "error", "running": "running", "unwanted": "cancelled"} {
		if result, err := s.Ledger.Get(t.Context(), queue, id); err != nil || result.Status != want {
			t.Errorf("%s is %s (%v), want %s", id, result.Status, err, want)
		}
	}
}

func TestOutputGoesBeforeHistory(t *testing.T) {
	t.Parallel()
	s := newDeployment(t)
	s.finished("recent", 6, nil)
	s.finished("older", 8, nil)
	s.finished("oldest", 31, nil)
	s.finished("kept", 31, new(time.Now().Add(time.Hour)))
	s.claim("running", time.Hour)
	s.sql(`UPDATE sandpit_jobs SET submitted_at = now() - interval '99 days'`)
	s.sql(`INSERT INTO sandpit_workers (id, host, version, queues, slots, busy, state, problem, memory_mb, offer, pools, seen_at)
		SELECT n, '', '', '{}', 1, 0, 'ready', '', 1, '{}', '[]', now() - n * interval '2 days' FROM generate_series(0, 1) n`)
	s.sweepTwice("output  retention", "history  retention", "worker  retention")

	for id, output := range map[string]string{"recent": "output", "older": "", "kept": ""} {
		result, err := s.Ledger.Get(t.Context(), queue, id)
		if err != nil || result.Status != jobs.StatusSucceeded || result.Stdout != output || result.OutputExpired != (output == "") {
			t.Errorf("%s: %+v, %v", id, result, err)
		}
	}
	var rows, workers string
	s.sql(`SELECT string_agg(id, ' ' ORDER BY id), (SELECT string_agg(id, ' ') FROM sandpit_workers) FROM job_history`, &rows, &workers)
	if rows != "kept older recent running" || workers != "0" {
		t.Errorf("left the jobs %q and the workers %q", rows, workers)
	}
}

func TestAnUnusedBuildGoesWithinTheOutputRetention(t *testing.T) {
	t.Parallel()
	s := newDeployment(t)
	s.sql(`INSERT INTO sandpit_builds (queue, key, workspace, used_at)
		SELECT 'default', int4send(hours), '', now() - hours * interval '1 hour' FROM unnest(ARRAY[0, 23, 25]) hours`)
	var left int
	s.sweepTwice("build  retention")
	if s.sql(`SELECT count(*) FROM sandpit_builds`, &left); left != 2 {
		t.Errorf("%d builds are left by default, want 2", left)
	}
	expectActions(t, s.sweep(Config{OutputRetention: time.Hour}), "build  retention")
	if s.sql(`SELECT count(*) FROM sandpit_builds`, &left); left != 1 {
		t.Errorf("%d builds are left under a short retention, want 1", left)
	}
}

func TestAnUnfinishedJobKeepsItsObjects(t *testing.T) {
	t.Parallel()
	s := newDeployment(t)
	past, future := new(time.Now()), new(time.Now().Add(time.Hour))
	s.finished("parent", 0, past)
	s.finished("childless", 0, past)
	s.finished("alive", 0, future)
	s.finished("repeated", 0, nil)
	s.put(broker.ObjectArtifact, "repeated", "")
	s.put(broker.ObjectArtifact, s.claim("running", time.Hour).ID, "")
	// The job that needs the workspace is itself an object, and one whose first job is long done.
	child := s.publish("child", fmt.Sprintf(`{"object":%q}`, s.put(broker.ObjectJob, "repeated", `{"language":"bash","from":"parent"}`)))

	brief := Config{OutputRetention: time.Microsecond}
	expectActions(t, s.sweep(brief),
		"object default/workspace/childless/1 expired", "object default/artifact/repeated/1 retention", "output  retention")
	must.Succeed(t, s.Broker.Remove(t.Context(), child))
	expectActions(t, s.sweep(brief), "object default/workspace/parent/1 expired", "object default/job/repeated/1 retention")

	objects, err := s.Broker.Objects(queue).List(t.Context())
	must.Succeed(t, err)
	parent, err := s.Store.Summary(t.Context(), queue, "parent")
	if err != nil || parent.WorkspaceObject != "" || len(objects) != 2 {
		t.Errorf("left %+v, and the pointer %q (%v)", objects, parent.WorkspaceObject, err)
	}
}

func TestChunksOfABrokenUploadAreFound(t *testing.T) {
	t.Parallel()
	s := newDeployment(t)
	whole := s.put(broker.ObjectJob, "whole", "content")
	_, err := s.Broker.JetStream().Publish(t.Context(), "$O.sandpit-default.C.broken", []byte("chunk"))
	must.Succeed(t, err)
	expectActions(t, s.sweep(Config{}))
	for _, want := range []string{"broken", ""} {
		uploads, err := s.Broker.Objects(queue).BrokenUploads(t.Context(), time.Now().Add(time.Hour))
		if err != nil || strings.Join(uploads, " ") != want {
			t.Fatalf("got %q, %v; want %q", uploads, err, want)
		}
		must.Succeed(t, s.Broker.Objects(queue).DeleteUpload(t.Context(), "broken"))
	}
	if body, err := s.Broker.JobBody(t.Context(), queue, fmt.Appendf(nil, `{"object":%q}`, whole)); string(body) != "content" {
		t.Errorf("the whole object reads %q, %v", body, err)
	}
}

func TestJanitorsSweepTogetherAndRecordEachThingOnce(t *testing.T) {
	t.Parallel()
	const old = 3*batchSize + 7
	s := newDeployment(t)
	s.finished("parent", 0, new(time.Now()))
	s.publish("late", `{"language":"bash","code":":","start_within_s":0.001}`)
	s.sql(fmt.Sprintf(`INSERT INTO sandpit_jobs (queue, id, fingerprint, message_seq, epoch, claim_token, attempts, worker, status,
		language, runtime, labels, submitted_at, finished_at)
		SELECT 'default', n, '', n, 1, 1, 1, '', 'succeeded', '', '', '{}', now(), now() - interval '31 days' FROM generate_series(1, %d) n`, old))
	errs := make([]error, 4)
	var janitors sync.WaitGroup
	for i := range errs {
		janitors.Go(func() {
			_, errs[i] = New(Config{Ledger: s.Ledger, Broker: s.Broker, Store: s.Store}).Sweep(t.Context())
		})
	}
	janitors.Wait()
	must.Succeed(t, errors.Join(errs...))
	var counts string
	s.sql(`SELECT string_agg(kind || '=' || total, ' ' ORDER BY kind) FROM (SELECT kind, sum(count) total FROM janitor_actions GROUP BY 1) t`, &counts)
	if want := fmt.Sprintf("history=%d job=1 object=1", old); counts != want {
		t.Errorf("recorded %s, want %s", counts, want)
	}
	for _, want := range []bool{true, false} {
		if ours, err := s.Store.TakeTurn(t.Context(), "part", time.Hour); ours != want || err != nil {
			t.Errorf("a turn gave %v, %v; want %v", ours, err, want)
		}
	}
}
