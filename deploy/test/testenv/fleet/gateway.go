package fleet

import (
	"net/http"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
)

// StartGateway starts `sandpit serve` on the given servers, and returns its URL once it is ready.
func StartGateway(t testing.TB, natsURL, databaseURL string) (url string) {
	t.Helper()
	address := freeAddress(t)
	StartSandpit(t, []string{"SANDPIT_NATS_URL=" + natsURL, "SANDPIT_DATABASE_URL=" + databaseURL}, "serve", "--listen", address)
	url = "http://" + address
	testenv.Eventually(t, "the gateway is ready", func() bool { return status(url+"/readyz") == http.StatusOK })
	return url
}
