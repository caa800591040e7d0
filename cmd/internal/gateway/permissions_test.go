package gateway_test

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/rig"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/worker"
)

// confined moves a test deployment to a NATS server with the accounts of the example, and gives the URL of the user team.
func confined(t *testing.T, r *rig.Rig) (url string) {
	t.Helper()
	accounts, err := os.ReadFile(filepath.Join(testenv.Root(t), "deploy/examples/nats-accounts.conf"))
	must.Succeed(t, err)
	file := filepath.Join(t.TempDir(), "nats.conf")
	passwords := strings.NewReplacer("$SANDPIT_PASSWORD", "secret", "$TEAM_PASSWORD", "other")
	must.Succeed(t, os.WriteFile(file, []byte(passwords.Replace(string(accounts))), 0o600))
	options, err := server.ProcessConfigFile(file)
	must.Succeed(t, err)
	options.Host, options.Port, options.NoSigs, options.AuthTimeout = "127.0.0.1", server.RANDOM_PORT, true, testenv.Patience.Seconds()
	options.JetStream, options.StoreDir, options.JetStreamMaxStore, options.JetStreamMaxMemory = true, t.TempDir(), 1<<40, 1<<20
	started, err := server.NewServer(options)
	must.Succeed(t, err)
	started.Start()
	t.Cleanup(func() { started.Shutdown(); started.WaitForShutdown() })
	if !started.ReadyForConnections(testenv.Patience) {
		t.Fatal("NATS did not start")
	}
	r.Conn, err = broker.Dial("nats://sandpit:secret@" + started.Addr().String())
	must.Succeed(t, err)
	t.Cleanup(r.Conn.Close)
	r.Broker, err = broker.New(r.Conn)
	must.Succeed(t, err)
	r.Ledger.Broker = r.Broker
	for _, name := range []string{"default", "team"} {
		must.Succeed(t, r.Broker.Ensure(t.Context(), name, broker.Topology{}))
	}
	return "nats://team:other@" + started.Addr().String()
}

func TestDocumentedNATSPermissionsAllowAllOfOneQueue(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	url := confined(t, r)
	r.Worker(t, worker.Config{Runtimes: []runtimes.Runtime{testenv.Engine(t).Runtime(runtimes.Docker)}, Queues: []worker.Queue{{Name: "team", Weight: 1}}, Slots: 1})
	client, err := queue.Connect(url)
	must.Succeed(t, err)
	defer client.Close()
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	defer cancel()

	job := shell("large", "wc -c <in; head -c 1100000 /dev/zero >out")
	job.Queue, job.KeepWorkspace, job.Artifacts = "team", true, []string{"out"}
	job.Files = []jobs.File{{Path: "in", Base64: make([]byte, 1<<20)}}
	result, err := client.Run(ctx, job)
	must.Succeed(t, err)
	equal(t, "stdout", result.Stdout, "1048576\n")
	artifact, err := client.Artifact(ctx, result, "out")
	must.Succeed(t, err)
	size, err := io.Copy(io.Discard, artifact)
	must.Succeed(t, errors.Join(err, artifact.Close()))
	equal(t, "the artifact's size", size, 1100000)
	output := ""
	must.Succeed(t, client.Output(ctx, "team", "large", 0, func(frame jobs.Frame) error { output += frame.Data; return nil }))
	equal(t, "output", output, result.Stdout)
	must.Succeed(t, client.Release(ctx, "team", "large"))

	job = shell("slow", "sleep 1000")
	job.Queue = "team"
	_, err = client.Submit(ctx, job)
	must.Succeed(t, errors.Join(err, client.Cancel(ctx, "team", "slow")))
	result, err = client.Wait(ctx, "team", "slow")
	must.Succeed(t, err)
	equal(t, "status", result.Status, jobs.StatusCancelled)
}

func TestDocumentedNATSPermissionsAllowNothingOfAnother(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	conn, err := broker.Dial(confined(t, r))
	must.Succeed(t, err)
	defer conn.Close()
	for _, subject := range []string{
		"sandpit.jobs.default.a", "sandpit.cancel.default.a", "sandpit.results.team.a", "sandpit.output.team.a", "$O.sandpit-default.C.a",
		"$JS.API.STREAM.MSG.GET.SANDPIT_RESULTS_default", "$JS.API.STREAM.MSG.GET.OBJ_sandpit-default", "$JS.API.STREAM.NAMES",
		"$JS.API.CONSUMER.CREATE.OBJ_sandpit-team.a", "$JS.API.CONSUMER.MSG.NEXT.SANDPIT_JOBS_team.workers",
		"$JS.API.STREAM.UPDATE.OBJ_sandpit-team", "$JS.API.STREAM.CREATE.mirror",
	} {
		if _, err := conn.Request(subject, nil, testenv.Patience); !errors.Is(err, nats.ErrNoResponders) {
			t.Errorf("%s: got %v, want no responders", subject, err)
		}
	}

	// A reply goes out with the server's rights, so it must stay in the asker's account.
	received, err := conn.SubscribeSync(">")
	must.Succeed(t, err)
	next := func() string {
		message, err := received.NextMsg(testenv.Patience)
		must.Succeed(t, err)
		return message.Subject
	}
	for _, reply := range []string{"sandpit.cancel.default.a", "sandpit.jobs.default.a"} {
		must.Succeed(t, conn.PublishRequest("sandpit.jobs.team.a", reply, []byte("{}")))
		equal(t, "received", next()+" "+next(), "sandpit.jobs.team.a "+reply)
	}
	cancelled, err := r.Broker.Cancelled(t.Context(), "default", "a")
	must.Succeed(t, err)
	equal(t, "another queue's job is cancelled", cancelled, false)
	if _, err := r.Broker.Queued(t.Context(), "default", "a"); !errors.Is(err, broker.ErrNotFound) {
		t.Errorf("another queue has a job: %v", err)
	}

	for _, name := range []string{"default", "team"} {
		must.Succeed(t, r.Broker.PublishResult(t.Context(), broker.NewResult(name, "a", jobs.StatusSucceeded, nil), 0))
	}
	equal(t, "the first result received", next(), "sandpit.results.team.a")
}
