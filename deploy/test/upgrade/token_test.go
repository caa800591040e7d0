package upgrade_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/fleet"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/rig"
)

// wantAgentToken checks that a release's token still opens the queue "default", and nothing else.
func wantAgentToken(t *testing.T, r *rig.Rig, release string) {
	t.Helper()
	tokens, err := r.Store.Tokens(t.Context())
	if err != nil || len(tokens) != 1 || fmt.Sprint(tokens[0].Name, tokens[0].Queues, tokens[0].Operator) != "agent[default] false" {
		t.Errorf("the tokens are %+v: %v", tokens, err)
	}
	gateway := fleet.StartGateway(t, r.NATSURL, r.DatabaseURL)
	for path, want := range map[string]int{
		"/v1/jobs?queue=default": http.StatusOK, "/v1/jobs?queue=other": http.StatusForbidden, "/metrics": http.StatusForbidden,
	} {
		request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, gateway+path, nil)
		must.Succeed(t, err)
		request.Header.Set("Authorization", "Bearer "+strings.TrimSpace(string(frozen(t, release+"/token.txt"))))
		response, err := http.DefaultClient.Do(request)
		must.Succeed(t, err)
		if response.Body.Close(); response.StatusCode != want {
			t.Errorf("%s: got status %d, want %d", path, response.StatusCode, want)
		}
	}
}
