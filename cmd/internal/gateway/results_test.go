package gateway_test

import (
	"net/http"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
)

func testLargeAnswers(t *testing.T, client apiClient) {
	const size = 600_000
	client.run(t, shell("large-answer", "printf %600000s"))
	state, leftOut, err := client.Ledger.GetWithin(t.Context(), jobs.DefaultQueue, "large-answer", size)
	must.Succeed(t, err)
	if leftOut <= size || state.Stdout != "" || state.OutputExpired || state.Status != jobs.StatusSucceeded {
		t.Errorf("%d bytes are left out of %.300s", leftOut, asJSON(t, state))
	}
	// Each answer takes all that a token may hold, so the next needs it given back.
	tight := client.anotherGateway(t, gateway.Config{BodiesMB: 1})
	for _, line := range []string{"GET /v1/jobs/large-answer", "POST /v1/jobs/large-answer/cancel", "GET /v1/jobs/large-answer?wait=true"} {
		equal(t, line, read[jobs.Result](t, tight.send(t, line, ""), http.StatusOK).Stdout, strings.Repeat(" ", size))
	}
	m, image := tight.model(t), `<image/gif "GIF89a `
	contains(t, m.call(t.Context(), "run_command", arguments{"command": "printf GIF89a%300000s >a.gif"}), image)
	contains(t, m.call(t.Context(), "run_command", arguments{"command": "printf 1 >>a.gif"}), image)
}
