package fleet

import (
	"encoding/json"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
)

// SmallSandbox is a live sandbox that costs little, and outlasts any test.
func SmallSandbox(id string) jobs.Sandbox {
	return jobs.Sandbox{ID: id, Language: "bash", WritableRoot: new(false), Limits: jobs.Limits{MemoryMB: 64, DiskMB: 16}, TTLS: jobs.MaxTTLS}
}

// CreateSandbox returns once the default queue has accepted the request.
func (f *Fleet) CreateSandbox(sandbox jobs.Sandbox) {
	f.t.Helper()
	body, err := json.Marshal(sandbox)
	must.Succeed(f.t, err)
	f.publish("sandpit.sandboxes.default."+sandbox.ID, body)
}

// EndSandbox returns once the request is stored.
func (f *Fleet) EndSandbox(id string) {
	f.t.Helper()
	f.publish("sandpit.end.default."+id, nil)
}

// SandboxRow is a row of sandbox_history.
type SandboxRow struct{ ID, State, Reason, Worker, Message string }

// SandboxHistory gives the rows of sandbox_history, by id.
func (f *Fleet) SandboxHistory() map[string]SandboxRow {
	f.t.Helper()
	history := map[string]SandboxRow{}
	f.retry("sandbox_history can be read", func() error {
		rows, _ := f.DB.Query(f.t.Context(), "SELECT id, state, reason, worker, message FROM sandbox_history")
		found, err := pgx.CollectRows(rows, pgx.RowToStructByPos[SandboxRow]) // it reports Query's error too
		for _, row := range found {
			history[row.ID] = row
		}
		return err
	})
	return history
}

// AwaitSandbox gives a live sandbox's row once it is in that state. It fails the test if the sandbox ends instead.
func (f *Fleet) AwaitSandbox(id, state string) (row SandboxRow) {
	f.t.Helper()
	testenv.Eventually(f.t, "the sandbox "+id+" is "+state, func() bool {
		row = f.SandboxHistory()[id]
		return row.State == state || row.State == jobs.SandboxEnded
	})
	if row.State != state {
		f.t.Fatalf("the sandbox should be %s: %+v", state, row)
	}
	return row
}

// SandboxRemains gives the live sandboxes that have not ended, and the holders of layers, that a running janitor has not removed in good time.
func (f *Fleet) SandboxRemains() (left []string) {
	f.t.Helper()
	for deadline := time.Now().Add(testenv.Patience); ; time.Sleep(500 * time.Millisecond) {
		f.retry("the remains can be read", func() (err error) {
			rows, _ := f.DB.Query(f.t.Context(), `SELECT 'the ' || state || ' sandbox ' || id FROM sandbox_history WHERE state <> 'ended'
				UNION ALL SELECT 'the holder ' || name FROM sandpit_layer_holders`)
			left, err = pgx.CollectRows(rows, pgx.RowTo[string]) // it reports Query's error too
			return err
		})
		if len(left) == 0 || time.Now().After(deadline) {
			return left
		}
	}
}
