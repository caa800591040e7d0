package dashboard

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"
	"net"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/access"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/web"
	"github.com/sandpit-run/sandpit/store"
)

const sessionLife = 24 * time.Hour

var errSessionOver = web.Refuse(http.StatusUnauthorized, "", "The session has ended. Log in again.")

// TokenStore finds the operators' tokens.
type TokenStore interface {
	access.TokenFinder
	OperatorHash(ctx context.Context, id string) (hash []byte, err error)
}

// sessions issues and checks sessions of the form "<token id>.<expiry>.<signature>", signed with the token's stored hash.
// So any gateway can check one, it ends with the token, and no cookie or link holds a secret that the API would take.
type sessions struct {
	tokens  TokenStore
	secrets *access.Authenticator
	// lookups keeps a flood of guesses from taking every database connection.
	lookups *semaphore.Weighted
}

func newSessions(tokens TokenStore) *sessions {
	return &sessions{tokens: tokens, secrets: access.NewAuthenticator(tokens), lookups: semaphore.NewWeighted(2)}
}

func sign(key []byte, text string) string {
	mac := hmac.New(sha256.New, key)
	mac.Write([]byte(text))
	return base64.RawURLEncoding.EncodeToString(mac.Sum(nil))
}

func (s *sessions) issue(ctx context.Context, tokenID string, expiry time.Time) (string, error) {
	if err := s.lookups.Acquire(ctx, 1); err != nil {
		return "", err
	}
	defer s.lookups.Release(1)
	key, err := s.tokens.OperatorHash(ctx, tokenID)
	if errors.Is(err, store.ErrNotFound) {
		return "", errSessionOver
	}
	if err != nil {
		return "", err
	}
	claim := fmt.Sprintf("%s.%d", tokenID, expiry.Unix())
	return claim + "." + sign(key, claim), nil
}

func (s *sessions) check(ctx context.Context, session string) error {
	parts := strings.Split(session, ".")
	if len(parts) != 3 {
		return errSessionOver
	}
	expiry, err := strconv.ParseInt(parts[1], 10, 64)
	if err != nil || expiry <= time.Now().Unix() {
		return errSessionOver
	}
	genuine, err := s.issue(ctx, parts[0], time.Unix(expiry, 0))
	if err == nil && !hmac.Equal([]byte(genuine), []byte(session)) {
		return errSessionOver
	}
	return err
}

// LoginPath is the path of a link that logs the holder of an operator's secret in, for a day. It does not hold the secret.
func LoginPath(ctx context.Context, tokens TokenStore, secret string) (string, error) {
	session, err := newSessions(tokens).open(ctx, secret)
	return "/login?session=" + session, err
}

func (s *sessions) open(ctx context.Context, secret string) (string, error) {
	caller, err := s.operator(ctx, secret)
	if err != nil {
		return "", err
	}
	return s.issue(ctx, caller.ID, caller.Until(time.Now().Add(sessionLife)))
}

func (s *sessions) operator(ctx context.Context, secret string) (access.Caller, error) {
	caller, err := s.secrets.Authenticate(ctx, secret)
	if expired, ok := errors.AsType[access.ExpiredError](err); ok {
		return caller, web.Refuse(http.StatusUnauthorized, "", "That token expired at %s.", expired.At.UTC().Format(time.RFC3339))
	}
	switch {
	case errors.Is(err, access.ErrNoToken), errors.Is(err, access.ErrBadToken):
		return caller, web.Refuse(http.StatusUnauthorized, "", "That token is unknown, or has been revoked.")
	case err == nil && !caller.Operator:
		return caller, web.Refuse(http.StatusForbidden, "", "That token is limited to queues. The dashboard needs an operator's.")
	}
	return caller, err
}

// authenticate accepts an operator's token or a session cookie. A browser sends a cookie unasked, so a form needs the CSRF token too.
func (d *dashboard) authenticate(r *pageRequest) error {
	if secret := access.Bearer(r.request); secret != "" {
		caller, err := d.sessions.operator(r.ctx, secret)
		r.loggedIn, r.tokenID = err == nil, caller.ID
		return err
	}
	cookie, err := r.request.Cookie(cookieName(r.request))
	if err != nil {
		return &web.Problem{Status: http.StatusUnauthorized}
	}
	if err := d.sessions.check(r.ctx, cookie.Value); err != nil {
		return err
	}
	r.loggedIn, r.csrfToken = true, sign([]byte(cookie.Value), "form")
	r.tokenID, _, _ = strings.Cut(cookie.Value, ".")
	if r.request.Method == http.MethodPost && !hmac.Equal([]byte(r.request.PostFormValue("csrf")), []byte(r.csrfToken)) {
		return web.Refuse(http.StatusForbidden, "", "That form is not from this session. Load its page again.")
	}
	return nil
}

// cookieName holds the port, as browsers share cookies between the ports of a host.
func cookieName(request *http.Request) string {
	_, port, _ := net.SplitHostPort(request.Host)
	return "sandpit_session" + port
}

func (r *pageRequest) setSession(session string, life time.Duration) {
	http.SetCookie(r.writer, &http.Cookie{
		Name: cookieName(r.request), Value: session, Path: "/", MaxAge: int(life.Seconds()), HttpOnly: true, SameSite: http.SameSiteLaxMode,
		Secure: r.request.TLS != nil || r.request.Header.Get("X-Forwarded-Proto") == "https",
	})
}

type loginForm struct{ Problem, Next string }

var ownPage = regexp.MustCompile(`^/(jobs(/[\w-]+/[\w-]+)?|limits|usage|queues/[\w-]+)?(\?[\w%&=+.,:*~-]*)?$`)

// destination is where a login leads: the page that was asked for, if it is one of ours.
func destination(request *http.Request) string {
	next := request.URL.RequestURI()
	if request.Method == http.MethodPost {
		next = request.PostFormValue("next")
	}
	// A token that was put in the address must not come back in the form.
	if !ownPage.MatchString(next) || strings.Contains(next, "sandpit_") {
		return "/"
	}
	return next
}

func (d *dashboard) loginPage(r *pageRequest) error {
	session := r.request.URL.Query().Get("session")
	if session == "" {
		return r.render(http.StatusOK, "login", "Log in", loginForm{Next: "/"})
	}
	if err := d.sessions.check(r.ctx, session); err != nil {
		return err
	}
	r.setSession(session, sessionLife)
	return r.redirect("/")
}

func (d *dashboard) logIn(r *pageRequest) error {
	session, err := d.sessions.open(r.ctx, strings.TrimSpace(r.request.PostFormValue("token")))
	if err != nil {
		return err
	}
	r.setSession(session, sessionLife)
	return r.redirect(destination(r.request))
}

func (d *dashboard) logOut(r *pageRequest) error {
	r.setSession("", -time.Second)
	return r.redirect("/login")
}
