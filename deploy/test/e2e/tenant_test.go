package e2e

import (
	"crypto/rand"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
)

func TestATenantComesAndGoesWithNothingRestarted(t *testing.T) {
	t.Parallel()
	// The tenant's API takes only the real key, and holds its answers back until they are released.
	key, released := rand.Text(), make(chan struct{})
	var calls atomic.Int32
	api := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		calls.Add(1)
		<-released
		fmt.Fprintln(w, "authorized:", r.Header.Get("X-Api-Key") == key)
	}))
	defer api.Close()
	release := sync.OnceFunc(func() { close(released) })
	defer release()
	host := api.Listener.Addr().String()

	dev := StartDev(t, "SANDPIT_NO_WORKER=true")
	shell := dev.Shell(t)
	certificate, _ := savePEM(t, shell, api.TLS.Certificates[0])
	processes := []*Call{dev.Call}
	for range 2 {
		worker := shell.With(Frugal...).With("SANDPIT_QUEUES=*", "SANDPIT_SLOTS=4", "SANDPIT_POOL_MEMORY_MB=1", "SANDPIT_DRAIN=0s",
			"SANDPIT_EGRESS_ALLOW="+host, "SANDPIT_EGRESS_PRIVATE=127.0.0.1", "SANDPIT_EGRESS_CA="+certificate).Start(nil, "worker")
		defer func() { worker.Signal(syscall.SIGTERM); worker.Wait() }()
		processes = append(processes, worker)
	}
	for _, worker := range processes[1:] {
		worker.Await("worker started")
	}
	db, err := pgx.Connect(t.Context(), dev.Env["SANDPIT_DATABASE_URL"])
	must.Succeed(t, err)
	defer db.Close(t.Context())
	sql := func(query string) (answer string) {
		t.Helper()
		must.Succeed(t, db.QueryRow(t.Context(), query).Scan(&answer))
		return answer
	}
	bash := func(id, code string, secrets ...string) jobs.Job {
		return jobs.Job{ID: id, Language: "bash", Code: code, Secrets: secrets, Limits: jobs.Limits{TimeoutS: testenv.Patience.Seconds()}}
	}

	if created := shell.Run("queue", "create", "acme", "--max-running", "1", "--egress-allow", host).Want(0); created.Stderr != "" {
		t.Errorf("two workers match the queue, yet: %s", created.Stderr)
	}
	shell.Pipe(key, "secret", "set", "API_KEY", "--queue", "acme", "--host", host, "--header", "X-Api-Key").Want(0)
	token := shell.Run("token", "create", "acme-ci", "--queue", "acme", "--expires", "1d").Want(0).Stdout
	acme := &agent{t: t, gateways: []string{dev.Env["SANDPIT_URL"]}, token: strings.TrimSpace(token)}
	testenv.Eventually(t, "both workers serve the queue", func() bool { return sql(`SELECT workers::text FROM queue_status WHERE queue = 'acme'`) == "2" })

	// Over a count, work waits, though each worker has slots to spare.
	ids := []string{"a", "b", "c"}
	for _, id := range ids {
		acme.send("POST /v1/jobs", bash(id, `curl -sS https://`+host+` -H "X-Api-Key: $API_KEY"; env`, "API_KEY"), http.StatusAccepted)
	}
	for _, most := range []int32{1, 2} {
		shell.Run("queue", "set", "acme", "--max-running", fmt.Sprint(most)).Want(0)
		testenv.Eventually(t, "the quota is used", func() bool { return calls.Load() >= most })
		shell.Run("run", "-l", "bash", "--timeout=300", "-c", "echo others go on").Want(0).Prints("others go on\n")
		acme.same("jobs that have started", sql(`SELECT count(started_at)::text FROM job_history WHERE queue = 'acme'`), fmt.Sprint(most))
	}
	release()
	for _, id := range ids {
		result := ask[jobs.Result](acme, "GET /v1/jobs/"+id+"?wait=true", "", http.StatusOK)
		if !strings.HasPrefix(result.Stdout, "authorized: true\n") || !strings.Contains(result.Stdout, "API_KEY=") || strings.Contains(result.Stdout, key) {
			t.Errorf("%s: %s %s: %s%s", id, result.Status, result.Message, result.Stdout, result.Stderr)
		}
	}

	// Over a budget, it is refused.
	burn := bash("burn", "while :; do :; done")
	burn.Limits.CPUS, burn.Limits.CPUs = 1, 1
	acme.same("the job that burns", ask[jobs.Result](acme, "POST /v1/jobs?wait=true", burn, http.StatusOK).Reason, "cpu_limit")
	acme.same("usage", sql(`SELECT format('%s %s', sum(jobs), sum(cpu_ms) >= 1000) FROM queue_usage WHERE queue = 'acme'`), "4 t")
	acme.same("tokens", sql(`SELECT string_agg(token, ' ') FROM job_history WHERE queue = 'acme'`), "acme-ci acme-ci acme-ci acme-ci")
	acme.send("POST /v1/sandboxes?wait_s=300", jobs.Sandbox{ID: "box", Language: "bash", WritableRoot: new(false), Limits: jobs.Limits{MemoryMB: 64, DiskMB: 16}}, http.StatusCreated)
	acme.send("POST /v1/jobs", bash("endless", "sleep infinity"), http.StatusAccepted)
	testenv.Eventually(t, "the last job runs", func() bool {
		return ask[jobs.Result](acme, "GET /v1/jobs/endless", "", http.StatusOK).Status == jobs.StatusRunning
	})
	shell.Run("queue", "set", "acme", "--cpu-s-per-day", "1").Want(0)
	var refusal string
	testenv.Eventually(t, "the gateway refuses a job", func() bool {
		refusal = curl(t, acme.token, acme.gateways[0]+"/v1/jobs?wait=true", "-d", `{"language":"bash","code":":"}`)
		return strings.HasSuffix(refusal, "429")
	})
	if !strings.Contains(refusal, "cpu_s_per_day is 1") || !strings.Contains(refusal, "resets") {
		t.Errorf("the refusal is %s", refusal)
	}

	// The operator is asked first, and the next tenant of that name finds nothing.
	shell.Run("queue", "remove", "acme").Want(1, "live sandboxes: 1", "secrets: 1, tokens: 1", "--yes")
	for _, c := range [][2]string{{"n", "nothing was removed"}, {"y", "removed acme"}} {
		sandpit := shell.Command()
		typed := exec.Command("script", "--quiet", "--command", `"$PROGRAM" queue remove acme`, "/dev/null")
		typed.Env, typed.Stdin = append(sandpit.Env, "PROGRAM="+sandpit.Path, "SHELL=/bin/sh"), strings.NewReader(c[0]+"\n")
		if screen, err := typed.Output(); err != nil || !strings.Contains(string(screen), "[y/N]") || !strings.Contains(string(screen), c[1]) {
			t.Fatalf("after %q the screen has %q: %v", c[0], screen, err)
		}
	}
	acme.same("usage after the removal", sql(`SELECT format('%s %s', sum(jobs) >= 5, sum(sandbox_s) > 0) FROM queue_usage WHERE queue = 'acme'`), "t t")
	shell.Run("queue", "create", "acme").Want(0)
	acme.send("GET /v1/jobs", "", http.StatusUnauthorized)
	shell.Run("run", "-q", "acme", "--id", "a", "-l", "bash", "--timeout=300", "-c", "echo anew").Want(0).Prints("anew\n")
	shell.Run("run", "-q", "acme", "--secret", "API_KEY", "-l", "bash", "-c", ":").Want(125, "API_KEY")
	for _, process := range processes {
		if process.Exited() {
			t.Errorf("%s has exited: %s", process.cmd.Args, process.Log())
		}
	}
}
