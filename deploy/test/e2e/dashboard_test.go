package e2e

import (
	"io"
	"net/http"
	"net/http/cookiejar"
	"regexp"
	"strings"
	"testing"
)

func TestTheLinkOfDevLogsInToTheDashboard(t *testing.T) {
	t.Parallel()
	dev := SharedDev(t)
	// The id is also the last part of a route of the API.
	dev.Shell(t).Pipe(`{"id":"run_code","language":"bash","code":"echo $((6*7))th"}`, "run", "--job", "-").Want(0)
	link := regexp.MustCompile(`Dashboard: (\S+)`).FindStringSubmatch(dev.stdout.String())
	if link == nil || strings.Contains(dev.stdout.String()+dev.Log(), dev.Env["SANDPIT_TOKEN"]) {
		t.Fatalf("want a link, and no token: %s", dev.stdout.String())
	}
	jar, _ := cookiejar.New(nil)
	for _, page := range [][2]string{{link[1], "Backlog"}, {dev.Env["SANDPIT_URL"] + "/jobs/default/run_code", "42th"}} {
		request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, page[0], nil)
		if err != nil {
			t.Fatal(err)
		}
		response, err := (&http.Client{Jar: jar}).Do(request)
		if err != nil {
			t.Fatal(err)
		}
		body, err := io.ReadAll(response.Body)
		response.Body.Close()
		if err != nil || !strings.Contains(string(body), page[1]) {
			t.Fatalf("%s lacks %q: %v\n%s", page[0], page[1], err, body)
		}
	}
}
