package access_test

import (
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/access"
	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/store"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestTokens(t *testing.T) {
	ctx, url := t.Context(), testenv.Postgres(t)
	tokens, err := store.Open(ctx, url)
	must.Succeed(t, err)
	defer tokens.Close()
	_, err = tokens.Migrate(ctx)
	must.Succeed(t, err)

	for _, bad := range []store.Token{
		{}, {Operator: true, Queues: []string{"a"}}, {Queues: []string{""}}, {Queues: []string{"a.*"}}, {Operator: true, Name: "a\x1b[2J"},
		{Operator: true, ExpiresAt: new(time.Now())},
	} {
		if _, _, err := access.Create(ctx, tokens, bad); err == nil {
			t.Errorf("%+v was created", bad)
		}
	}

	first, secret, err := access.Create(ctx, tokens, store.Token{Name: "twin", Queues: []string{"b", "a", "b"}})
	must.Succeed(t, err)
	second, _, err := access.Create(ctx, tokens, store.Token{Name: "twin", Operator: true})
	must.Succeed(t, err)
	caller, err := access.NewAuthenticator(tokens).Authenticate(ctx, secret)
	if err != nil || caller.ID != first.ID || strings.Join(caller.Queues, ",") != "a,b" {
		t.Errorf("got %+v, %v", caller, err)
	}

	conn, err := pgx.Connect(ctx, url)
	must.Succeed(t, err)
	defer conn.Close(ctx)
	var stored string
	must.Succeed(t, conn.QueryRow(ctx, `SELECT t::text || encode(hash, 'escape') FROM sandpit_tokens t WHERE id = $1`, first.ID).Scan(&stored))
	if strings.Contains(stored, secret[strings.LastIndex(secret, "_")+1:]) {
		t.Errorf("the secret is stored: %s", stored)
	}

	// This is the lookup of a gateway that knows nothing of expiry.
	_, expiring, err := access.Create(ctx, tokens, store.Token{Operator: true, ExpiresAt: new(time.Now().Add(time.Hour))})
	must.Succeed(t, err)
	for secret, want := range map[string]bool{secret: true, expiring: false} {
		var found bool
		must.Succeed(t, conn.QueryRow(ctx, `SELECT EXISTS (SELECT FROM sandpit_tokens WHERE hash = sha256($1) AND revoked_at IS NULL)`, []byte(secret)).Scan(&found))
		if _, err := access.NewAuthenticator(tokens).Authenticate(ctx, secret); err != nil || found != want {
			t.Errorf("an old gateway finds it: %t, want %t; this one says: %v", found, want, err)
		}
	}

	for _, which := range []string{"twin", "unknown", ""} {
		if _, err := access.Revoke(ctx, tokens, which); err == nil {
			t.Errorf("%q revoked a token", which)
		}
	}
	for _, c := range [][2]string{{secret, first.ID}, {"twin", second.ID}} {
		if revoked, err := access.Revoke(ctx, tokens, c[0]); err != nil || revoked.ID != c[1] || revoked.RevokedAt == nil {
			t.Errorf("got %+v, %v; want %s revoked", revoked, err, c[1])
		}
	}
}
