package dashboard_test

import (
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/access"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/dashboard"
	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/rig"
	"github.com/sandpit-run/sandpit/store"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// site is a dashboard with no worker, and an operator's token.
type site struct {
	*rig.Rig
	url, secret string
}

func newSite(t *testing.T) site {
	t.Helper()
	s := site{Rig: rig.New(t, "batch")}
	server := httptest.NewServer(dashboard.New(s.Ledger, s.Broker, s.Store, s.Log))
	t.Cleanup(server.Close)
	s.url, s.secret = server.URL, s.token(t, store.Token{Operator: true})
	return s
}

func (s site) token(t *testing.T, token store.Token) string {
	t.Helper()
	_, secret, err := access.Create(t.Context(), s.Store, token)
	must.Succeed(t, err)
	return secret
}

type answer struct {
	t       *testing.T
	line    string
	status  int
	header  http.Header
	cookies []*http.Cookie
	body    string
}

// send sends "METHOD /path", with headers as pairs. It follows no redirect.
func (s site) send(t *testing.T, line string, form url.Values, headers ...string) answer {
	t.Helper()
	method, path, _ := strings.Cut(line, " ")
	request, err := http.NewRequestWithContext(t.Context(), method, s.url+path, strings.NewReader(form.Encode()))
	must.Succeed(t, err)
	request.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	response, err := http.DefaultTransport.RoundTrip(request)
	must.Succeed(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	must.Succeed(t, err)
	return answer{t, line, response.StatusCode, response.Header, response.Cookies(), string(body)}
}

func (s site) get(t *testing.T, path string) answer {
	t.Helper()
	return s.send(t, "GET "+path, nil, "Authorization", "Bearer "+s.secret)
}

func (a answer) want(status int, texts ...string) answer {
	a.t.Helper()
	if a.status != status {
		a.t.Fatalf("%s: status %d, want %d\n%s", a.line, a.status, status, a.body)
	}
	for _, text := range texts {
		if !strings.Contains(a.body, text) {
			a.t.Fatalf("%s lacks %q\n%s", a.line, text, a.body)
		}
	}
	return a
}

func (a answer) without(texts ...string) answer {
	a.t.Helper()
	for _, text := range texts {
		if strings.Contains(a.body, text) {
			a.t.Fatalf("%s shows %q\n%s", a.line, text, a.body)
		}
	}
	return a
}
