package admin_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/janitor"
	"github.com/sandpit-run/sandpit/worker/queues/admin"
)

// everyRow gives a queue a row in each table, with more jobs than one batch deletes. Its job "lost" has no worker and no message.
const everyRow = `
INSERT INTO sandpit_jobs (queue, id, fingerprint, message_seq, epoch, claim_token, attempts, worker, status, language, runtime, labels, submitted_at, finished_at)
SELECT '%[1]s', 'job' || n, ''::bytea, n, 1, 1, 1, 'w', 'succeeded', 'bash', 'docker', '{}'::jsonb, now(), now() FROM generate_series(1, 2500) n
UNION ALL SELECT '%[1]s', 'lost', '', 0, 1, 1, 1, 'w', 'queued', 'bash', 'docker', '{}', now() - interval '1 hour', NULL;
INSERT INTO sandpit_job_bodies (queue, id, job) VALUES ('%[1]s', 'job1', '');
INSERT INTO sandpit_deadlines VALUES ('%[1]s', 'a', now() + interval '1 day');
INSERT INTO sandpit_builds (queue, key) VALUES ('%[1]s', 'k');
INSERT INTO sandpit_layers VALUES ('%[1]s', 'layer', '', 1, 1);
INSERT INTO sandpit_layer_holders (queue, name) VALUES ('%[1]s', 'template/shop/1'), ('%[1]s', 'layers/job1/1');
INSERT INTO sandpit_layer_holds VALUES ('%[1]s', 'template/shop/1', 'layer'), ('%[1]s', 'layers/job1/1', 'layer');
INSERT INTO sandpit_template_names VALUES ('%[1]s', 'shop', 1);
INSERT INTO sandpit_templates VALUES ('%[1]s', 'shop', 1, '', '', '{}', '', '', '[]', '[]', 1, '');
INSERT INTO sandpit_template_steps VALUES ('%[1]s', 'k', '[]', '[]', 1);
INSERT INTO sandpit_snapshots VALUES ('%[1]s', 'snap', 'box', 'files', '', '{}', now(), now() + interval '1 day');
INSERT INTO sandpit_secrets VALUES ('%[1]s', 'KEY', '{}', 'X-Key', false, '');
INSERT INTO sandpit_usage (queue, day, jobs) VALUES ('%[1]s', '2030-01-31', 7)`

// tablesWith finds the tables by their columns, so a new one cannot be forgotten. Those of usage are left out.
func (d deployment) tablesWith(t *testing.T, queue string) (with, without []string) {
	t.Helper()
	for _, table := range d.column(t, `
		SELECT table_name::text FROM information_schema.columns JOIN information_schema.tables USING (table_schema, table_name)
		WHERE table_schema = current_schema() AND table_type = 'BASE TABLE' AND column_name = 'queue' AND table_name NOT LIKE 'sandpit_usage%' ORDER BY 1`) {
		if len(d.column(t, `SELECT queue FROM `+table+` WHERE queue = $1 LIMIT 1`, queue)) > 0 {
			with = append(with, table)
		} else {
			without = append(without, table)
		}
	}
	return with, without
}

// failsHalfway deletes the streams, and then fails as an interrupted command would.
type failsHalfway struct{ *broker.Broker }

func (b failsHalfway) DeleteQueue(ctx context.Context, queue string) error {
	return errors.Join(b.Broker.DeleteQueue(ctx, queue), context.Canceled)
}

func TestARemovalThatIsCutShortIsFinishedAndLeavesOnlyUsage(t *testing.T) {
	d := newDeployment(t)
	ctx := t.Context()
	for _, queue := range []string{"acme", "neighbour"} {
		d.create(t, queue, admin.Change{MaxRunning: admin.To(1)})
		_, err := d.db.Exec(ctx, fmt.Sprintf(everyRow, queue))
		must.Succeed(t, err)
		_, err = d.control.Create(ctx, jobs.Sandbox{Queue: queue, ID: "box", Language: "bash"})
		must.Succeed(t, err)
		d.Start(t, jobs.Job{Queue: queue, Language: "bash", Code: ":"})
	}
	for id, queues := range map[string][]string{"own": {"acme"}, "shared": {"acme", "neighbour"}, "other": {"neighbour"}} {
		_, err := d.Store.CreateToken(ctx, store.Token{ID: id, Queues: queues}, []byte(id))
		must.Succeed(t, err)
	}

	no := errors.New("no")
	held, err := d.queues.Remove(ctx, "acme", func(admin.Holdings) error { return no })
	want := store.QueueRecords{LiveSandboxes: 1, FinishedJobs: 2500, Snapshots: 1, Templates: 1, Secrets: 1, Tokens: 2}
	if _, empty := d.tablesWith(t, "acme"); !errors.Is(err, no) || held.QueueRecords != want || held.WaitingJobs != 1 || held.StoredBytes == 0 || len(empty) > 0 {
		t.Fatalf("it holds %s, and has no rows in %s: %v", held, empty, err)
	}

	interrupted := *d.queues
	interrupted.Broker = failsHalfway{d.Broker}
	if _, err := interrupted.Remove(ctx, "acme", yes); !errors.Is(err, context.Canceled) {
		t.Fatal(err)
	}
	_, err = d.queues.Create(ctx, "acme", admin.Change{})
	wantConflict(t, err, "being removed")
	_, err = d.queues.Set(ctx, "acme", admin.Change{ReserveMB: admin.To[int64](50)})
	wantConflict(t, err, "being removed")
	wantConflict(t, d.queues.Ensure(ctx, []string{"acme"}, broker.Topology{}), "being removed")
	if _, err := janitor.New(janitor.Config{Ledger: d.Ledger, Broker: d.Broker, Store: d.Store, Sandboxes: d.control}).Sweep(ctx); err != nil {
		t.Errorf("the janitor: %v", err)
	}

	_, err = d.queues.Remove(ctx, "acme", yes)
	must.Succeed(t, err)
	if left, _ := d.tablesWith(t, "acme"); len(left) > 0 || len(d.streams(t, "acme")) > 0 {
		t.Errorf("it has left rows in %s, and the streams %s", left, d.streams(t, "acme"))
	}
	if _, emptied := d.tablesWith(t, "neighbour"); len(emptied) > 0 || len(d.streams(t, "neighbour")) != 8 {
		t.Errorf("its neighbour has lost its rows in %s, and has the streams %s", emptied, d.streams(t, "neighbour"))
	}
	if billed := d.column(t, `SELECT jobs::text FROM queue_usage WHERE queue = 'acme' AND day = '2030-01-31'`); !slices.Equal(billed, []string{"7"}) {
		t.Errorf("its usage is %s", billed)
	}
	if live := d.column(t, `SELECT id || queues::text FROM sandpit_tokens WHERE revoked_at IS NULL ORDER BY 1`); !slices.Equal(live, []string{"other{neighbour}", "shared{neighbour}"}) {
		t.Errorf("the live tokens are %s", live)
	}
	if again := d.create(t, "acme", admin.Change{}); again.MaxRunning != nil || again.Removing {
		t.Errorf("the next queue of its name is %+v", again)
	}
}
