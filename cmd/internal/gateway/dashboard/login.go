package dashboard

import (
	"context"
	"crypto/hmac"
	"errors"
	"net"
	"net/http"
	"regexp"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/access"
	"github.com/sandpit-run/sandpit/store"
)

// LoginPath is the path of a link that logs the holder of an operator's secret in, for a day. It does not hold the secret.
func LoginPath(ctx context.Context, tokens *store.Store, secret string) (string, error) {
	session, err := openSession(ctx, access.NewAuthenticator(tokens), newSessions(tokens), secret)
	return "/login?session=" + session, err
}

func openSession(ctx context.Context, tokens *access.Authenticator, sessions *sessions, secret string) (string, error) {
	id, err := operatorID(ctx, tokens, secret)
	if err != nil {
		return "", err
	}
	return sessions.issue(ctx, id, time.Now().Add(sessionLife))
}

func operatorID(ctx context.Context, tokens *access.Authenticator, secret string) (string, error) {
	caller, err := tokens.Authenticate(ctx, secret)
	switch {
	case errors.Is(err, access.ErrNoToken), errors.Is(err, access.ErrBadToken):
		return "", &refusal{http.StatusUnauthorized, "That token is unknown, or has been revoked."}
	case err == nil && !caller.Operator:
		return "", &refusal{http.StatusForbidden, "That token is limited to queues. The dashboard needs an operator's."}
	}
	return caller.ID, err
}

// admit lets in an operator's token or a session. A browser sends a cookie unasked, so a session's forms need its key too.
func (d *dashboard) admit(v *visit) error {
	if secret := access.Bearer(v.request); secret != "" {
		_, err := operatorID(v.ctx, d.tokens, secret)
		v.admitted = err == nil
		return err
	}
	cookie, err := v.request.Cookie(cookieName(v.request))
	if err != nil {
		return &refusal{status: http.StatusUnauthorized}
	}
	if err := d.sessions.check(v.ctx, cookie.Value); err != nil {
		return err
	}
	v.admitted, v.formKey = true, sign([]byte(cookie.Value), "form")
	if v.request.Method == http.MethodPost && !hmac.Equal([]byte(v.request.PostFormValue("csrf")), []byte(v.formKey)) {
		return &refusal{http.StatusForbidden, "That form is not from this session. Load its page again."}
	}
	return nil
}

// cookieName holds the port, as browsers share cookies between the ports of a host.
func cookieName(request *http.Request) string {
	_, port, _ := net.SplitHostPort(request.Host)
	return "sandpit_session" + port
}

func (v *visit) setSession(session string, life time.Duration) {
	http.SetCookie(v.writer, &http.Cookie{
		Name: cookieName(v.request), Value: session, Path: "/", MaxAge: int(life.Seconds()), HttpOnly: true, SameSite: http.SameSiteLaxMode,
		Secure: v.request.TLS != nil || v.request.Header.Get("X-Forwarded-Proto") == "https",
	})
}

type loginForm struct{ Problem, Next string }

var ownPage = regexp.MustCompile(`^/(jobs(/[\w-]+/[\w-]+)?|limits|queues/[\w-]+)?(\?[\w%&=+.,:*~-]*)?$`)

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

func (d *dashboard) loginPage(v *visit) error {
	session := v.request.URL.Query().Get("session")
	if session == "" {
		return d.render(v, http.StatusOK, "login", "Log in", loginForm{Next: "/"})
	}
	if err := d.sessions.check(v.ctx, session); err != nil {
		return err
	}
	v.setSession(session, sessionLife)
	return v.redirect("/")
}

func (d *dashboard) logIn(v *visit) error {
	session, err := openSession(v.ctx, d.tokens, d.sessions, strings.TrimSpace(v.request.PostFormValue("token")))
	if err != nil {
		return err
	}
	v.setSession(session, sessionLife)
	return v.redirect(destination(v.request))
}

func (d *dashboard) logOut(v *visit) error {
	v.setSession("", -time.Second)
	return v.redirect("/login")
}
