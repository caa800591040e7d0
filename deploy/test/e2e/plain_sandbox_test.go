package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/fleet"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sandboxio"
)

// plainClient knows subjects and JSON, and nothing else of Sandpit.
type plainClient struct {
	t *testing.T
	*nats.Conn
}

func (c plainClient) listen(subject string) *nats.Subscription {
	subscription, err := c.SubscribeSync(subject)
	must.Succeed(c.t, err, c.Flush())
	return subscription
}

// publish waits for JetStream's acknowledgement.
func (c plainClient) publish(subject, body string) {
	c.t.Helper()
	reply, err := c.Request(subject, []byte(body), testenv.Patience)
	if must.Succeed(c.t, err); !strings.Contains(string(reply.Data), `"seq"`) || strings.Contains(string(reply.Data), `"error"`) {
		c.t.Fatalf("%s: %s", subject, reply.Data)
	}
}

// nextMessage skips the messages before the first that has the text.
func nextMessage[T any](t *testing.T, subscription *nats.Subscription, text string) (value T) {
	t.Helper()
	for {
		message, err := subscription.NextMsg(testenv.Patience)
		if must.Succeed(t, err); strings.Contains(string(message.Data), text) {
			must.Succeed(t, json.Unmarshal(message.Data, &value))
			return value
		}
	}
}

func (c plainClient) run(queue, id, job string) jobs.Result {
	c.t.Helper()
	results := c.listen("sandpit.results." + queue + "." + id)
	c.publish("sandpit.jobs."+queue+"."+id, job)
	return nextMessage[jobs.Result](c.t, results, "")
}

// The tenant has the account that the example gives it, and the worker one slot.
func TestATenantsPlainNATSClientHasLiveSandboxes(t *testing.T) {
	t.Parallel()
	testenv.Image(t, "bash")
	example, err := os.ReadFile(filepath.Join(testenv.Root(t), "deploy/examples/nats-accounts.conf"))
	must.Succeed(t, err)
	accounts := strings.NewReplacer("$SANDPIT_PASSWORD", "ours", "$TEAM_PASSWORD", "theirs").Replace(string(example)) + "authorization {timeout: 30}"
	address := fleet.StartNATS(t, 1, func(net.IP) string { return accounts })[0].Address
	env := []string{
		"SANDPIT_NATS_URL=nats://sandpit:ours@" + address, "SANDPIT_DATABASE_URL=" + testenv.Postgres(t), "SANDPIT_DEPLOYMENT=" + testenv.Deployment(t),
		"SANDPIT_QUEUES=default,team", "SANDPIT_SLOTS=1", "SANDPIT_LEASE=60s", "SANDPIT_RUNTIMES=docker", "SANDPIT_WARM=none",
	}
	if fleet.StartSandpit(t, env, "migrate").Wait() != 0 {
		t.Fatal("migrate failed")
	}
	fleet.StartSandpit(t, env, "worker")
	connect := func(login string) plainClient {
		conn, err := nats.Connect("nats://"+login+"@"+address, nats.Timeout(testenv.Patience))
		must.Succeed(t, err)
		t.Cleanup(conn.Close)
		return plainClient{t, conn}
	}
	operator, tenant := connect("sandpit:ours"), connect("team:theirs")
	const request = `{"language": "bash", "writable_root": false, "limits": {"memory_mb": 64, "disk_mb": 16}, "ttl_s": 86400, "files": [{"path": "secret", "content": "of QUEUE"}]}`
	states, others := tenant.listen("sandpit.states.*.*"), operator.listen("sandpit.states.default.*")
	operator.publish("sandpit.sandboxes.default.private", strings.Replace(request, "QUEUE", "default", 1))
	nextMessage[jobs.SandboxState](t, others, `"running"`)
	tenant.publish("sandpit.sandboxes.team.box", strings.Replace(request, "QUEUE", "team", 1))
	if state := nextMessage[jobs.SandboxState](t, states, `"running"`); state.ID != "box" || state.Worker == "" {
		t.Fatalf("the tenant heard of %+v", state)
	}

	// A job that waits gives its slot to the next, so these keep busy.
	const endless = `{"language": "bash", "code": "echo begun; while :; do :; done", "limits": {"timeout_s": 3600, "cpus": 0.05}}`
	output, backlog := tenant.listen("sandpit.output.team.*"), []string{"first", "second", "third", "fourth"}
	for _, id := range backlog {
		tenant.publish("sandpit.jobs.team."+id, endless)
	}
	nextMessage[jobs.Frame](t, output, "begun")
	if result := tenant.run("team", "passing", `{"sandbox": "box", "command": "cat secret", "limits": {"timeout_s": 300}}`); result.Stdout != "of team" {
		t.Errorf("behind a backlog, the command gave %+v", result)
	}
	for _, id := range backlog {
		tenant.publish("sandpit.cancel.team."+id, "")
	}

	client, err := broker.New(tenant.Conn)
	must.Succeed(t, err)
	file, err := sandboxio.Client{Dial: func(ctx context.Context) (net.Conn, error) { return client.DialSandbox(ctx, "team", "box") }}.Files("").Read(t.Context(), "secret")
	must.Succeed(t, err)
	content, err := io.ReadAll(file)
	if must.Succeed(t, err, file.Close()); string(content) != "of team" {
		t.Errorf("the file has %q", content)
	}
	snapshot, err := client.Sandboxes().Snapshot(t.Context(), "team", "box", "")
	if must.Succeed(t, err); snapshot.Queue != "team" {
		t.Errorf("the snapshot is %+v", snapshot)
	}

	for _, kind := range []string{"sandboxes", "end", "io", "control", "jobs"} {
		if _, err := tenant.Request("sandpit."+kind+".default.private", []byte("{}"), testenv.Patience); !errors.Is(err, nats.ErrNoResponders) {
			t.Errorf("%s of another queue: got %v, want no responders", kind, err)
		}
	}
	if result := tenant.run("team", "astray", `{"sandbox": "private", "command": "cat secret"}`); result.Status != jobs.StatusRejected {
		t.Errorf("a command for another queue's sandbox gave %+v", result)
	}
	if result := tenant.run("team", "disguised", `{"queue": "default", "sandbox": "private", "command": "cat secret"}`); result.Status != jobs.StatusRejected {
		t.Errorf("a command that names another queue gave %+v", result)
	}

	tenant.publish("sandpit.end.team.box", "")
	if state := nextMessage[jobs.SandboxState](t, states, `"ended"`); state.ID != "box" || state.Reason != jobs.ReasonEnded {
		t.Errorf("it ended as %+v", state)
	}
	if result := tenant.run("team", "late", `{"sandbox": "box", "command": "true"}`); result.Reason != jobs.ReasonSandboxEnded {
		t.Errorf("after the end, a command gave %+v", result)
	}
	if result := operator.run("default", "untouched", `{"sandbox": "private", "command": "cat secret", "limits": {"timeout_s": 300}}`); result.Stdout != "of default" {
		t.Errorf("the other queue's sandbox gave %+v", result)
	}
}
