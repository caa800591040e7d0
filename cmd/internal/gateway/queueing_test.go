package gateway_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/api"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/fusion"
	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/ledger"
	"github.com/sandpit-run/sandpit/worker/plan"
)

func TestARepeatIsNotQueuedAndAnotherJobConflicts(t *testing.T) {
	t.Parallel()
	client := startGateway(t, gateway.Config{})
	const trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
	first := client.send(t, "POST /v1/jobs", `{"id":"a","language":"bash","code":"true"}`, "traceparent", trace)
	equal(t, "receipt", read[api.Receipt](t, first, http.StatusAccepted), api.Receipt{ID: "a", Queue: "default", Status: jobs.StatusQueued})
	client.send(t, "GET "+first.header.Get("Location"), "").want(t, http.StatusOK)
	message, err := client.Broker.Queued(t.Context(), "default", "a")
	must.Succeed(t, err)
	equal(t, "traceparent", message.TraceParent, trace)

	const same, another = "\ufeff{\"code\": \"true\",\r\n\"language\": \"bash\", \"id\": \"a\"}", `{"id":"a","language":"bash","code":"false"}`
	client.send(t, "POST /v1/jobs", same).want(t, http.StatusAccepted)
	client.send(t, "POST /v1/jobs", another).problem(t, http.StatusConflict, "id")
	client.send(t, "POST /v1/jobs?wait=true", another).problem(t, http.StatusConflict, "id")
	client.awaitBacklog(t, 1)

	equal(t, "status", read[jobs.Result](t, client.send(t, "POST /v1/jobs/a/cancel?wait=true", ""), http.StatusOK).Status, jobs.StatusCancelled)
	equal(t, "a late repeat", read[api.Receipt](t, client.send(t, "POST /v1/jobs", same), http.StatusAccepted).Status, jobs.StatusCancelled)
	equal(t, "its result", read[jobs.Result](t, client.send(t, "POST /v1/jobs?wait=true", same), http.StatusOK).Status, jobs.StatusCancelled)
	client.send(t, "POST /v1/jobs", another).problem(t, http.StatusConflict, "id")
	client.send(t, "POST /v1/jobs/unknown/cancel", "").problem(t, http.StatusNotFound, "")
}

func TestOnlyOneOfTheJobsThatRaceForAnIDIsAccepted(t *testing.T) {
	t.Parallel()
	client := startGateway(t, gateway.Config{})
	var answers []<-chan answer
	for i := range 16 {
		answers = append(answers, client.sendAsync(t, "POST /v1/jobs", asJSON(t, shell("a", fmt.Sprint("echo ", i)))))
	}
	counts := map[int]int{}
	for _, answered := range answers {
		counts[(<-answered).status]++
	}
	equal(t, "statuses", fmt.Sprint(counts), "map[202:1 409:15]")
}

func TestAFullQueueAsksForARetry(t *testing.T) {
	t.Parallel()
	client := startGateway(t, gateway.Config{})
	must.Succeed(t, client.Broker.Ensure(t.Context(), "default", broker.Topology{MaxJobs: 1}))
	client.send(t, "POST /v1/jobs", asJSON(t, shell("a", "true"))).want(t, http.StatusAccepted)
	for _, line := range []string{"POST /v1/jobs", "POST /v1/jobs?wait=true"} {
		full := client.send(t, line, asJSON(t, shell("", "true")))
		full.problem(t, http.StatusTooManyRequests, "")
		equal(t, "Retry-After", full.header.Get("Retry-After"), "1")
	}
	client.send(t, "POST /v1/jobs", asJSON(t, shell("a", "true"))).want(t, http.StatusAccepted)
	client.send(t, "POST /run_code", `{"language":"bash","code":"true"}`).problem(t, http.StatusGatewayTimeout, "")
}

func TestAJobOutlivesItsCallerAndItsGateway(t *testing.T) {
	t.Parallel()
	client := startGateway(t, gateway.Config{})
	left := make(chan int, 1)
	leaving := client.anotherGateway(t, gateway.Config{Grace: time.Millisecond, Observe: func(_ string, status int, _ time.Duration) { left <- status }})
	ctx, hangUp := context.WithCancel(t.Context())
	go func() {
		if response, err := leaving.open(ctx, "POST /v1/jobs?wait=true", asJSON(t, shell("a", "true"))); err == nil {
			response.Body.Close()
		}
	}()
	client.awaitBacklog(t, 1)
	hangUp()
	equal(t, "the status of a caller who left", <-left, 499)

	waiting := leaving.sendAsync(t, "POST /v1/jobs?wait=true", asJSON(t, shell("", "true")))
	client.awaitBacklog(t, 2)
	leaving.stop()
	turnedAway := <-waiting
	turnedAway.problem(t, http.StatusServiceUnavailable, "")
	for _, path := range []string{"/v1/jobs/a?queue=default", turnedAway.header.Get("Location")} {
		equal(t, "status", read[jobs.Result](t, client.send(t, "GET "+path+"&wait_s=0.01", ""), http.StatusOK).Status, jobs.StatusQueued)
	}
	client.send(t, "POST /v1/jobs?wait_s=0.01", asJSON(t, shell("", "true"))).want(t, http.StatusAccepted)
}

func TestAnOutageGivesAQuickAnswer(t *testing.T) {
	t.Parallel()
	client := startGateway(t, gateway.Config{})
	offer := []byte(asJSON(t, plan.Offer{Policy: plan.DefaultPolicy(), Runtimes: []string{"docker"}, DefaultRuntime: "docker"}))
	_, err := client.Store.CheckIn(t.Context(), store.Worker{ID: "w", Queues: []string{"silent"}, Offer: offer, Pools: []byte("[]")})
	must.Succeed(t, err)
	client.withToken(t, store.Token{Queues: []string{"silent"}}).send(t, "POST /v1/jobs", asJSON(t, shell("", "true"))).problem(t, http.StatusServiceUnavailable, "")

	client.Conn.Close()
	client.send(t, "POST /v1/jobs", asJSON(t, shell("", "true"))).problem(t, http.StatusServiceUnavailable, "")
	client.send(t, "GET /v1/jobs/a", "").problem(t, http.StatusServiceUnavailable, "")
	client.send(t, "GET /readyz", "").problem(t, http.StatusServiceUnavailable, "")
	client.send(t, "GET /healthz", "").want(t, http.StatusOK)

	unseen := client.withToken(t, store.Token{Operator: true})
	client.Store.Close()
	unseen.send(t, "GET /v1/ping", "").problem(t, http.StatusServiceUnavailable, "")
}

func TestHistoryIsFilteredAndPaged(t *testing.T) {
	t.Parallel()
	operator := startGateway(t, gateway.Config{})
	operator = operator.withToken(t, store.Token{Operator: true})
	for i, queue := range []string{"default", "default", "other", "default"} {
		job := shell(fmt.Sprint("j", i), "true")
		job.Queue, job.Labels = queue, map[string]string{"odd": fmt.Sprint(i%2 == 1), "text": "a=b, 'c'"}
		operator.send(t, "POST /v1/jobs", asJSON(t, job)).want(t, http.StatusAccepted)
		operator.send(t, "POST /v1/jobs/"+job.ID+"/cancel?wait=true&queue="+queue, "").want(t, http.StatusOK)
	}
	for query, want := range map[string]string{
		"":                                "j3 j2 j1 j0 |",
		"limit=2":                         "j3 j2 | j1 j0 |",
		"limit=2&queue=default":           "j3 j1 | j0 |",
		"status=failed":                   "|",
		"status=failed,cancelled":         "j3 j2 j1 j0 |",
		"language=go":                     "|",
		"since=2999-01-01":                "|",
		"until=2001-01-01T00:00:00+01:00": "|",
		"label=odd=true&label=text=" + url.QueryEscape("a=b, 'c'"): "j3 j1 |",
	} {
		var seen []string
		for cursor := new(""); cursor != nil; seen = append(seen, "|") {
			page := read[api.Page](t, operator.send(t, "GET /v1/jobs?"+query+"&cursor="+*cursor, ""), http.StatusOK)
			for _, entry := range page.Jobs {
				seen = append(seen, entry.ID)
			}
			cursor = page.NextCursor
		}
		equal(t, query, strings.Join(seen, " "), want)
	}
}

func TestRunCodeDropsAJobThatNoWorkerTakes(t *testing.T) {
	t.Parallel()
	client := startGateway(t, gateway.Config{})
	dropped := client.send(t, "POST /run_code", `{"language":"bash","code":"true","compile_timeout":0.01,"run_timeout":0.01}`)
	dropped.problem(t, http.StatusGatewayTimeout, "")
	status := read[jobs.Result](t, client.send(t, "GET "+dropped.header.Get("Location")+"&wait=true", ""), http.StatusOK).Status
	if status != jobs.StatusExpired && status != jobs.StatusCancelled {
		t.Errorf("the job ended as %s", status)
	}
}

// claimNext stands in for a worker: it claims the default queue's next job, and gives what is needed to finish it.
func (client apiClient) claimNext(t *testing.T) *ledger.Outcome {
	t.Helper()
	delivery, err := client.Broker.PullJob(jobs.DefaultQueue, testenv.Patience)
	must.Succeed(t, err)
	submission, err := client.Ledger.Read(t.Context(), delivery.Message)
	must.Succeed(t, err)
	request := client.Ledger.ClaimRequest(submission)
	request.Attempt = true
	claim, err := client.Store.Claim(t.Context(), request)
	must.Succeed(t, err)
	return &ledger.Outcome{Claim: claim, Seq: delivery.Seq, Result: submission.Result(ledger.Verdict{Status: jobs.StatusSucceeded})}
}

func TestRunCodeKeepsItsCallerWhileAJobIsStarved(t *testing.T) {
	t.Parallel()
	client := startGateway(t, gateway.Config{})
	stopping := client.anotherGateway(t, gateway.Config{Grace: time.Millisecond})
	begin := func(client apiClient) (*ledger.Outcome, chan *http.Response) {
		begun := make(chan *http.Response, 1)
		go func() {
			response, _ := client.open(t.Context(), "POST /run_code", `{"language":"bash","code":"true","compile_timeout":4,"run_timeout":0.01}`) //nolint:bodyclose // See below.
			begun <- response
		}()
		return client.claimNext(t), begun
	}
	rest := func(begun chan *http.Response, meanwhile func()) (reply fusion.RunCodeResponse) {
		response := <-begun
		if response == nil || response.StatusCode != http.StatusOK {
			t.Fatalf("the reply began with %+v", response)
		}
		defer response.Body.Close()
		// A caller gives up on silence, so more must come while the job runs.
		_, err := io.ReadFull(response.Body, make([]byte, 2))
		must.Succeed(t, err)
		meanwhile()
		must.Succeed(t, json.NewDecoder(response.Body).Decode(&reply))
		return reply
	}
	starved, first := begin(client) //nolint:bodyclose // rest closes it.
	_, second := begin(stopping)    //nolint:bodyclose // So it does this.
	starved.Result.Steps, starved.Result.Stdout = []jobs.StepResult{{Kind: jobs.KindRun, Status: jobs.StatusSucceeded}}, "late"
	reply := rest(first, func() { must.Succeed(t, client.Ledger.Finish(t.Context(), starved)) })
	equal(t, "the verdict", reply.Status+" "+reply.RunResult.Stdout, "Success late")
	reply = rest(second, stopping.stop)
	equal(t, "the reply with no verdict", reply.Status+": "+reply.Message, "SandboxError: this gateway is stopping")
}

func TestAWaitingCallersLargeResultIsLoadedUnderTheBudget(t *testing.T) {
	t.Parallel()
	client := startGateway(t, gateway.Config{})
	answered := client.sendAsync(t, "POST /v1/jobs?wait=true", asJSON(t, shell("large", ":")))
	outcome := client.claimNext(t)
	// Only the copy in Postgres is loaded after a reservation, so the one in NATS is made to differ.
	outcome.Result.Stdout = strings.Repeat("p", 2<<20)
	must.Succeed(t, client.Store.Commit(t.Context(), outcome.Claim, outcome.Result, ""))
	outcome.Result.Stdout = strings.Repeat("n", 2<<20)
	must.Succeed(t, client.Broker.PublishResult(t.Context(), outcome.Result, outcome.Seq))
	equal(t, "the output's start", read[jobs.Result](t, <-answered, http.StatusOK).Stdout[:3], "ppp")
}
