package gateway_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/api"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
)

func (client apiClient) replay(t *testing.T, id string) jobs.Result {
	t.Helper()
	return read[jobs.Result](t, client.send(t, "POST /v1/jobs/"+id+"/replay?wait=true", ""), http.StatusOK)
}

func testReplay(t *testing.T, client apiClient) {
	// The file sends the job through the bucket.
	judged := shell("judged", `echo "$(wc -c <large) $WORD $(cat)"`)
	judged.Env, judged.Files = map[string]string{"WORD": "word"}, []jobs.File{{Path: "large", Content: strings.Repeat("x", 2<<20)}}
	judged.Tests = []jobs.Test{{Stdin: "in", Expect: new("2097152 word in")}}
	equal(t, "the original", client.run(t, judged).Status, jobs.StatusSucceeded)
	again := client.withToken(t, store.Token{Name: "replayer", Queues: []string{jobs.DefaultQueue}}).replay(t, "judged")
	if again.ID == "judged" || again.Status != jobs.StatusSucceeded || len(again.Tests) != 1 || !again.Tests[0].Passed {
		t.Errorf("the replay gave %s", asJSON(t, again))
	}
	listed := read[api.Page](t, client.send(t, "GET /v1/jobs?token=replayer&label=replay_of=judged", ""), http.StatusOK).Jobs
	if len(listed) != 1 || listed[0].ID != again.ID {
		t.Errorf("history has %s", asJSON(t, listed))
	}

	keeper, follower := shell("leader", "echo kept >file"), shell("follower", "cat file")
	keeper.KeepWorkspace, follower.From = true, "leader"
	client.run(t, keeper)
	client.run(t, follower)
	equal(t, "the output from a kept workspace", client.replay(t, "follower").Stdout, "kept\n")
	client.send(t, "DELETE /v1/jobs/leader/workspace", "").want(t, http.StatusOK)
	late := client.replay(t, "follower")
	contains(t, string(late.Status)+" "+late.Message, "rejected from:", "expired")
}

func TestWhatAReplayQueues(t *testing.T) {
	t.Parallel()
	client, ctx := startGateway(t, gateway.Config{}), t.Context()
	first := client.withToken(t, store.Token{Queues: []string{jobs.DefaultQueue}, Reuse: true})
	second := client.withToken(t, store.Token{Queues: []string{jobs.DefaultQueue}, Reuse: true})
	original := shell("original", "echo <hello>")
	original.StartWithinS, original.Labels = 3600, map[string]string{"team": "a", "replay_of": "older"}
	first.send(t, "POST /v1/jobs", asJSON(t, original)).want(t, http.StatusAccepted)
	for caller, reuse := range map[*apiClient]string{&client: "", &second: "token-" + second.tokenID()} {
		answer := caller.send(t, "POST /v1/jobs/original/replay", "")
		receipt := read[api.Receipt](t, answer, http.StatusAccepted)
		equal(t, "location", answer.header.Get("Location"), "/v1/jobs/"+receipt.ID+"?queue=default")
		want := shell(receipt.ID, original.Code)
		want.Queue, want.Reuse, want.Labels = jobs.DefaultQueue, reuse, map[string]string{"team": "a", "replay_of": "original"}
		text, err := client.Ledger.Job(ctx, receipt.Queue, receipt.ID)
		must.Succeed(t, err)
		queued, err := jobs.Decode(text)
		must.Succeed(t, err)
		equal(t, "the job", asJSON(t, queued), asJSON(t, want))
	}
	for range 2 {
		equal(t, "id", read[api.Receipt](t, client.send(t, "POST /v1/jobs/original/replay?new_id=once", ""), http.StatusAccepted).ID, "once")
	}
	client.awaitBacklog(t, 4)
	client.send(t, "POST /v1/jobs/original/replay?new_id=original", "").problem(t, http.StatusConflict, "id")
	client.send(t, "POST /v1/jobs/original/replay?new_id=a.b", "").problem(t, http.StatusBadRequest, "new_id")
	client.send(t, "POST /v1/jobs/unknown/replay", "").problem(t, http.StatusNotFound, "")

	full := shell("", ":")
	full.Labels = map[string]string{}
	for i := range 64 {
		full.Labels[fmt.Sprint(i)] = ""
	}
	for id, c := range map[string]struct {
		body, says string
		status     int
	}{
		"invalid": {`{"language": "bash", "cdoe": ":"}`, "cdoe", http.StatusBadRequest},
		"build":   {`{"language": "dockerfile", "code": "FROM a", "build_template": {"name": "a"}}`, "build the template again", http.StatusBadRequest},
		"full":    {asJSON(t, full), "with the label replay_of", http.StatusBadRequest},
		"lost":    {`{"object": "job/lost/gone"}`, "passed its retention", http.StatusGone},
	} {
		_, err := client.Broker.Publish(ctx, broker.Message{Queue: jobs.DefaultQueue, ID: id, Body: []byte(c.body)})
		must.Succeed(t, err)
		client.send(t, "POST /v1/jobs/"+id+"/cancel?wait=true", "").want(t, http.StatusOK)
		contains(t, client.send(t, "POST /v1/jobs/"+id+"/replay", "").problem(t, c.status, "").Detail, c.says)
	}
	client.send(t, "POST /v1/jobs/original/cancel?wait=true", "").want(t, http.StatusOK)
	_, err := client.Store.DeleteOlder(ctx, store.AgingOutput, 0, 100)
	must.Succeed(t, err)
	contains(t, client.send(t, "POST /v1/jobs/original/replay", "").problem(t, http.StatusGone, "").Detail, "passed its retention")
}
