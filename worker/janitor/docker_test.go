package janitor

import (
	"context"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes"
)

func startSandbox(t *testing.T, runtime runtimes.Runtime) runtimes.Sandbox {
	t.Helper()
	sandbox, err := runtime.Start(t.Context(), runtimes.Spec{
		Image: testenv.Image(t, "bash"), Size: runtimes.Size{MemoryMB: 64, CPUs: 1, Pids: 16, DiskMB: 1, CarryMB: 1},
	})
	must.Succeed(t, err)
	t.Cleanup(func() { must.Succeed(t, sandbox.Destroy(context.Background())) })
	return sandbox
}

// admit opens or closes the site's database, and ends its connections.
func (s deployment) admit(allowed bool) {
	address, err := url.Parse(s.DatabaseURL)
	must.Succeed(s.t, err)
	name := strings.TrimPrefix(address.Path, "/")
	address.Path = "/postgres"
	admin, err := pgx.Connect(s.t.Context(), address.String())
	must.Succeed(s.t, err)
	defer func() { _ = admin.Close(context.Background()) }()
	_, err = admin.Exec(s.t.Context(), fmt.Sprintf("ALTER DATABASE %s ALLOW_CONNECTIONS %v", name, allowed))
	must.Succeed(s.t, err)
	_, err = admin.Exec(s.t.Context(), "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE datname = $1", name)
	must.Succeed(s.t, err)
}

func TestAnOverdueSandboxIsKilledWhilePostgresAndNATSAreDown(t *testing.T) {
	t.Parallel()
	s, engine := newDeployment(t), testenv.Engine(t)
	ours, theirs := engine.Runtime(runtimes.Docker), testenv.Engine(t).Runtime(runtimes.Docker)
	overdue := startSandbox(t, ours)
	spared := map[string]runtimes.Sandbox{"warm": startSandbox(t, ours), "building": startSandbox(t, ours), "foreign": startSandbox(t, theirs)}
	spared["building"].SetDeadline(time.Now().Add(time.Hour))
	spared["foreign"].SetDeadline(time.Now())
	overdue.SetDeadline(time.Now())
	s.admit(false)
	s.Conn.Close()

	j := New(Config{Inventories: []runtimes.Inventory{engine}, Ledger: s.Ledger, Broker: s.Broker, Store: s.Store})
	testenv.Eventually(t, "the janitor acts", func() bool {
		actions, err := j.Sweep(t.Context())
		if err == nil || !strings.Contains(err.Error(), "cannot reach Postgres") {
			t.Errorf("the sweep gave the error %v", err)
		}
		return slices.ContainsFunc(actions, func(a Action) bool { return a.Reason == "overdue" })
	})
	<-overdue.Done()
	for name, sandbox := range spared {
		if outcome, err := sandbox.Exec(t.Context(), runtimes.Exec{Argv: []string{"true"}, Timeout: time.Minute}); err != nil || outcome.ExitCode != 0 {
			t.Errorf("the %s sandbox gave %+v, %v", name, outcome, err)
		}
	}

	s.admit(true)
	testenv.Eventually(t, "the kill is recorded", func() bool {
		_, _ = j.Sweep(t.Context()) // NATS is still away.
		var reasons string
		s.sql(`SELECT coalesce(string_agg(reason, ' '), '') FROM janitor_actions WHERE kind <> 'image'`, &reasons)
		sweeps, _ := s.Store.JanitorSweeps(t.Context())
		problems := map[string]string{}
		for _, sweep := range sweeps {
			problems[sweep.Part] = sweep.Problem
		}
		return reasons == "overdue" && problems["sandboxes"] == "" && strings.Contains(problems["queues"], "NATS")
	})
}
