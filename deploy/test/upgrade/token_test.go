package upgrade_test

import (
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/fleet"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/rig"
	"github.com/sandpit-run/sandpit/store"
)

// wantAgentToken checks that a release's token still opens the queue "default", and nothing else.
func wantAgentToken(t *testing.T, r *rig.Rig, release string) {
	t.Helper()
	tokens, err := r.Store.Tokens(t.Context())
	isAgent := func(token store.Token) bool {
		return token.Name == "agent" && slices.Equal(token.Queues, []string{"default"}) && !token.Operator
	}
	if err != nil || !slices.ContainsFunc(tokens, isAgent) {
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
