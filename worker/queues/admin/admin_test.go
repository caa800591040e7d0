package admin_test

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/rig"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/plan"
	"github.com/sandpit-run/sandpit/worker/queues/admin"
	"github.com/sandpit-run/sandpit/worker/sandboxes"
)

func TestMain(m *testing.M) { testenv.Main(m) }

type deployment struct {
	*rig.Rig
	queues  *admin.Admin
	control *sandboxes.Control
	db      *pgx.Conn
}

func newDeployment(t *testing.T) deployment {
	t.Parallel()
	r := rig.New(t)
	db, err := pgx.Connect(t.Context(), r.DatabaseURL)
	must.Succeed(t, err)
	t.Cleanup(func() { _ = db.Close(context.Background()) })
	control := &sandboxes.Control{Broker: r.Broker, Store: r.Store, Ledger: r.Ledger, Log: r.Log}
	return deployment{r, &admin.Admin{Broker: r.Broker, Store: r.Store, Ledger: r.Ledger, Sandboxes: control}, control, db}
}

func (d deployment) create(t *testing.T, queue string, change admin.Change) admin.Queue {
	t.Helper()
	created, err := d.queues.Create(t.Context(), queue, change)
	must.Succeed(t, err)
	return created
}

func (d deployment) column(t *testing.T, query string, arguments ...any) []string {
	t.Helper()
	rows, _ := d.db.Query(t.Context(), query, arguments...) // CollectRows gives the error.
	values, err := pgx.CollectRows(rows, pgx.RowTo[string])
	must.Succeed(t, err)
	return values
}

// streams lists those whose name has the queue's in it.
func (d deployment) streams(t *testing.T, queue string) (names []string) {
	t.Helper()
	listing := d.Broker.JetStream().StreamNames(t.Context())
	for name := range listing.Name() {
		if strings.Contains(name, queue) {
			names = append(names, name)
		}
	}
	must.Succeed(t, listing.Err())
	return names
}

// checkIn writes the row of a worker that does not run.
func (d deployment) checkIn(t *testing.T, id, state string, offer plan.Offer, served ...string) {
	t.Helper()
	text, err := json.Marshal(offer)
	must.Succeed(t, err)
	_, err = d.Store.CheckIn(t.Context(), store.Worker{ID: id, State: state, Queues: append([]string{}, served...), Offer: text, Pools: []byte("[]")})
	must.Succeed(t, err)
}

func yes(admin.Holdings) error { return nil }

func wantConflict(t *testing.T, err error, says string) {
	t.Helper()
	if !errors.As(err, new(admin.ConflictError)) || !strings.Contains(err.Error(), says) {
		t.Errorf("got %v, want a conflict with %q", err, says)
	}
}

func TestChangesThatComeTogetherAreAllKept(t *testing.T) {
	d := newDeployment(t)
	d.create(t, "acme", admin.Change{})
	for round := 1; round <= 5; round++ {
		var group sync.WaitGroup
		for _, change := range []admin.Change{{Weight: admin.To(round)}, {MaxRunning: admin.To(round)}, {MaxSandboxes: admin.To(round)}, {StorageMB: admin.To(int64(round))}} {
			group.Go(func() {
				if _, err := d.queues.Set(t.Context(), "acme", change); err != nil {
					t.Error(err)
				}
			})
		}
		group.Wait()
		if got, err := d.Store.QueueSettingsOf(t.Context(), "acme"); err != nil || got.Weight+got.MaxRunning+got.MaxSandboxes+int(got.StorageMB) != 4*round {
			t.Fatalf("round %d left %+v: %v", round, got, err)
		}
	}
}

func TestAQueueThatDoesNotFitLeavesNothing(t *testing.T) {
	d := newDeployment(t)
	_, err := d.queues.Create(t.Context(), "huge", admin.Change{ReserveMB: admin.To[int64](1 << 30)})
	if left := d.streams(t, "huge"); !broker.LacksStorage(err) || len(left) > 0 {
		t.Errorf("got %v, and %s are left", err, left)
	}
}

func TestTheWorkersOfAQueue(t *testing.T) {
	d := newDeployment(t)
	d.checkIn(t, "patterns", store.WorkerReady, plan.Offer{JobFormat: plan.JobFormat, QueueList: []string{"team-*", "named"}})
	d.checkIn(t, "first-release", store.WorkerReady, plan.Offer{}, "old", "free")
	d.checkIn(t, "stopped", store.WorkerStopped, plan.Offer{}, "lonely")
	capped := admin.Change{MaxRunning: admin.To(1)}
	for _, c := range []struct {
		queue             string
		change            admin.Change
		workers, warnings int
		namedBy           string
	}{
		{"team-a", capped, 1, 0, ""},
		{"named", capped, 1, 0, "patterns"},
		{"old", admin.Change{EgressAllow: admin.To([]string{})}, 1, 1, "first-release"},
		{"free", admin.Change{}, 1, 0, "first-release"},
		{"lonely", capped, 0, 0, ""},
	} {
		if got := d.create(t, c.queue, c.change); got.Workers != c.workers || len(got.Warnings) != c.warnings {
			t.Errorf("%s: got %+v, want %d workers and %d warnings", c.queue, got, c.workers, c.warnings)
		}
		_, err := d.queues.Remove(t.Context(), c.queue, yes)
		if kept := len(d.streams(t, c.queue)) > 0; kept != (c.namedBy != "") {
			t.Errorf("%s is kept: %t, after %v", c.queue, kept, err)
		} else if kept {
			wantConflict(t, err, "SANDPIT_QUEUES of "+c.namedBy)
		}
	}
}

func TestEnsureRegistersWhatNATSHas(t *testing.T) {
	d := newDeployment(t)
	must.Succeed(t, d.queues.Ensure(t.Context(), []string{"named"}, broker.Topology{Small: true}))
	if got := d.column(t, `SELECT queue FROM sandpit_queue_settings ORDER BY 1`); !slices.Equal(got, []string{"default", "named"}) {
		t.Errorf("registered: %s", got)
	}
}
