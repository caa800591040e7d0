package dashboard_test

import (
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/access"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/dashboard"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
)

func TestOnlyOperatorsGetIn(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.Start(t, jobs.Job{ID: "private", Language: "bash", Code: "echo classified"})
	limited := s.token(t, store.Token{Queues: []string{"default"}})
	for _, line := range []string{
		"GET /", "GET /jobs", "GET /limits", "GET /queues/default", "GET /nothing", "GET /jobs/default/private",
		"GET /jobs/default/private/output", "GET /jobs/default/private/artifact?path=a", "POST /jobs/default/private/cancel",
		"POST /jobs/default/private/replay", "GET /usage",
	} {
		s.send(t, line, nil).want(http.StatusUnauthorized, `name="token"`).without("classified")
		s.send(t, line, nil, "Authorization", "Bearer wrong").want(http.StatusUnauthorized, "unknown")
		s.send(t, line, nil, "Authorization", "Bearer "+limited).want(http.StatusForbidden, "operator").without("classified")
	}
	s.send(t, "POST /login", url.Values{"token": {limited}}).want(http.StatusForbidden).without(limited)
	s.send(t, "GET /?token="+s.secret, nil).want(http.StatusUnauthorized).without(s.secret)
	page := s.get(t, "/jobs/default/private").want(http.StatusOK, "classified")
	if policy := page.header.Get("Content-Security-Policy"); !strings.HasPrefix(policy, "default-src 'none'") || strings.Contains(policy, "unsafe") {
		t.Errorf("content policy: %s", policy)
	}
}

func TestALoginLeadsOnlyToOurOwnPages(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	for next, want := range map[string]string{
		"/jobs?status=failed": "/jobs?status=failed", "/jobs/default/a": "/jobs/default/a",
		"//example.com": "/", `/\example.com`: "/", "https://example.com/": "/", "": "/",
	} {
		reply := s.send(t, "POST /login", url.Values{"token": {" " + s.secret + "\r\n"}, "next": {next}}).want(http.StatusSeeOther)
		if got := reply.header.Get("Location"); got != want {
			t.Errorf("next=%q leads to %q, want %q", next, got, want)
		}
	}
}

func TestASessionNeedsItsCSRFTokenAndEndsWithItsToken(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.Start(t, jobs.Job{ID: "waits", Language: "bash", Code: ":"})
	link, err := dashboard.LoginPath(t.Context(), s.Store, s.secret)
	must.Succeed(t, err)
	session := s.send(t, "GET "+link, nil).want(http.StatusSeeOther).cookies[0]
	if !session.HttpOnly || session.SameSite != http.SameSiteLaxMode || strings.Contains(link+session.Value, s.secret) {
		t.Fatalf("link %s, cookie %v", link, session)
	}
	cookie := session.Name + "=" + session.Value
	page := s.send(t, "GET /jobs/default/waits", nil, "Cookie", cookie).want(http.StatusOK)
	key := url.Values{"csrf": {regexp.MustCompile(`name="csrf" value="([^"]+)"`).FindStringSubmatch(page.body)[1]}}

	const cancel = "POST /jobs/default/waits/cancel"
	cancelled := func() bool {
		stored, err := s.Broker.Cancelled(t.Context(), "default", "waits")
		must.Succeed(t, err)
		return stored
	}
	s.send(t, cancel, nil, "Cookie", cookie).want(http.StatusForbidden)
	s.send(t, cancel, url.Values{"csrf": {"guess"}}, "Cookie", cookie).want(http.StatusForbidden)
	s.send(t, cancel, key, "Cookie", cookie, "Origin", "https://example.com").want(http.StatusForbidden)
	s.send(t, cancel, key, "Cookie", cookie, "Sec-Fetch-Site", "same-site").want(http.StatusForbidden)
	s.send(t, "GET /jobs/default/waits/cancel?"+key.Encode(), nil, "Cookie", cookie).want(http.StatusNotFound)
	if cancelled() {
		t.Fatal("a refused request cancelled the job")
	}
	if s.send(t, cancel, key, "Cookie", cookie).want(http.StatusSeeOther); !cancelled() {
		t.Fatal("the form did not cancel the job")
	}

	const replay = "POST /jobs/default/waits/replay"
	s.send(t, replay, url.Values{"new_id": {"again"}}, "Cookie", cookie).want(http.StatusForbidden)
	key.Set("new_id", "again")
	s.send(t, replay, key, "Cookie", cookie, "Origin", "https://example.com").want(http.StatusForbidden)
	s.get(t, "/jobs/default/again").want(http.StatusNotFound)
	s.send(t, replay, key, "Cookie", cookie).want(http.StatusSeeOther)
	s.get(t, "/jobs/default/again").want(http.StatusOK, "replay_of=waits")

	parts := strings.Split(session.Value, ".")
	lapsed, err := dashboard.SessionUntil(t.Context(), s.Store, parts[0], time.Now().Add(-time.Minute))
	must.Succeed(t, err)
	for _, bad := range []string{lapsed, parts[0] + ".99999999999." + parts[2], parts[0] + "." + parts[1] + ".", s.secret} {
		s.send(t, "GET /", nil, "Cookie", session.Name+"="+bad).want(http.StatusUnauthorized)
	}
	_, err = access.Revoke(t.Context(), s.Store, s.secret)
	must.Succeed(t, err)
	s.send(t, "GET /", nil, "Cookie", cookie).want(http.StatusUnauthorized, "Log in again")
	s.send(t, "GET "+link, nil).want(http.StatusUnauthorized)
}

func TestASessionLastsNoLongerThanItsToken(t *testing.T) {
	t.Parallel()
	s, end := newSite(t), time.Now().Add(time.Hour)
	session := s.send(t, "POST /login", url.Values{"token": {s.token(t, store.Token{Operator: true, ExpiresAt: &end})}}).want(http.StatusSeeOther).cookies[0]
	if until := strings.Split(session.Value, ".")[1]; until != strconv.FormatInt(end.Unix(), 10) {
		t.Errorf("the session lasts until %s, and the token until %d", until, end.Unix())
	}
	s.send(t, "GET /", nil, "Cookie", session.Name+"="+session.Value).want(http.StatusOK)
}
