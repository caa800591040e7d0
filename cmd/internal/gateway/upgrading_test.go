package gateway_test

import (
	"encoding/json"
	"net/http"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/plan"
)

func TestNewFieldsAreRefusedWhileAWorkerWouldRejectThem(t *testing.T) {
	t.Parallel()
	client := startGateway(t, gateway.Config{})
	current := asJSON(t, plan.Offer{Policy: plan.DefaultPolicy(), Runtimes: []string{runtimes.Docker}, DefaultRuntime: runtimes.Docker, JobFormat: plan.JobFormat})
	earlier := strings.Replace(current, `"job_format"`, `"absent"`, 1)
	checkIn := func(id, queue, state, offer string) {
		_, err := client.Store.CheckIn(t.Context(), store.Worker{ID: id, Queues: []string{queue}, State: state, Offer: json.RawMessage(offer), Pools: json.RawMessage(`[]`)})
		must.Succeed(t, err)
	}
	checkIn("new", "default", store.WorkerReady, current)
	checkIn("old", "default", store.WorkerReady, earlier)
	checkIn("elsewhere", "other", store.WorkerReady, earlier)
	newer := map[string]string{
		"tests":                 `"code":":","tests":[{}]`,
		"limits.cpu_s":          `"code":":","limits":{"cpu_s":1}`,
		"build_limits.cpu_s":    `"code":":","build_limits":{"cpu_s":1}`,
		"steps[0].limits.cpu_s": `"steps":[{"command":":","limits":{"cpu_s":1}}]`,
	}
	for field, members := range newer {
		refused := client.send(t, "POST /v1/jobs", `{"language":"bash",`+members+`}`).problem(t, http.StatusUnprocessableEntity, field)
		contains(t, refused.Detail, "an earlier release, old,")
	}
	client.send(t, "POST /v1/sandboxes", `{"language":"bash"}`).problem(t, http.StatusUnprocessableEntity, "sandbox")
	client.send(t, "POST /v1/jobs", `{"sandbox":"a","command":":"}`).problem(t, http.StatusUnprocessableEntity, "sandbox")
	client.send(t, "POST /v1/jobs", `{"language":"bash","code":":"}`).want(t, http.StatusAccepted)

	checkIn("old", "default", store.WorkerDraining, earlier)
	for _, members := range newer {
		client.send(t, "POST /v1/jobs", `{"language":"bash",`+members+`}`).want(t, http.StatusAccepted)
	}
}
