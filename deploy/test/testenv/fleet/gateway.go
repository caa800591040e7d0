package fleet

import (
	"net/http"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
)

// StartGateway starts `sandpit serve` on the given servers, and returns its URL once it is ready.
func StartGateway(t testing.TB, natsURL, databaseURL string) (url string) {
	t.Helper()
	return startGateway(t, []string{"SANDPIT_NATS_URL=" + natsURL, "SANDPIT_DATABASE_URL=" + databaseURL})
}

// StartGateway starts one of the fleet's, and returns its URL once it is ready.
func (f *Fleet) StartGateway() (url string) {
	f.t.Helper()
	return startGateway(f.t, f.env)
}

func startGateway(t testing.TB, env []string) (url string) {
	t.Helper()
	address := freeAddress(t)
	StartSandpit(t, env, "serve", "--listen", address)
	url = "http://" + address
	testenv.Eventually(t, "the gateway is ready", func() bool { return status(url+"/readyz") == http.StatusOK })
	return url
}
