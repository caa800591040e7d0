package secrets

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/store"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestVault(t *testing.T) {
	ctx, url := t.Context(), testenv.Postgres(t)
	records, err := store.Open(ctx, url)
	must.Succeed(t, err)
	defer records.Close()
	_, err = records.Migrate(ctx)
	must.Succeed(t, err)
	with := func(letters ...string) *Vault {
		for i := range letters {
			letters[i] = strings.Repeat(letters[i], minKeyLength)
		}
		vault, err := New(records, letters)
		must.Succeed(t, err)
		return vault
	}
	read := func(vault *Vault, queue, name string) string {
		grant, err := vault.Grant(ctx, queue, []string{name})
		if err == nil {
			err = grant.Check()
		}
		if err != nil {
			return err.Error()
		}
		return grant.Current(ctx)[0].Value
	}
	want := func(got, part string) {
		t.Helper()
		if !strings.Contains(got, part) {
			t.Errorf("got %q, want %q", got, part)
		}
	}
	secret := store.Secret{Queue: "q", Name: "KEY", Hosts: []string{"example.com"}, Header: "X-Key"}
	want(read(with("a"), "q", "KEY"), `"KEY" is unknown in queue "q"`)
	must.Succeed(t, with("a").Check(ctx))
	if err := with("b").Set(ctx, secret, "x"); !errors.Is(err, ErrWrongKey) {
		t.Errorf("a first secret with another key than the workers' gave %v", err)
	}

	database, err := pgx.Connect(ctx, url)
	must.Succeed(t, err)
	defer func() { _ = database.Close(ctx) }()
	for _, edit := range []string{`hosts = '{other.test}'`, `header = 'Referer'`, `plain_http = true`, `queue = 'other'`, `name = 'OTHER'`} {
		must.Succeed(t, with("a").Set(ctx, secret, "the-value"))
		var queue, name string
		must.Succeed(t, database.QueryRow(ctx, `UPDATE sandpit_secrets SET `+edit+` RETURNING queue, name`).Scan(&queue, &name))
		want(read(with("a"), queue, name), "its row was edited")
		must.Succeed(t, records.RemoveSecret(ctx, queue, name))
	}

	must.Succeed(t, with("a").Set(ctx, secret, "the-value"))
	want(read(with("a"), "other", "KEY"), "is unknown")
	_, _, rekeyErr := with("b").Rekey(ctx, false)
	for _, err := range []error{with("b").Check(ctx), with("b").Set(ctx, secret, "x"), rekeyErr} {
		if !errors.Is(err, ErrWrongKey) {
			t.Errorf("another key gave %v", err)
		}
	}
	want(read(with("b", "a"), "q", "KEY"), "the-value")
	authority, err := records.Authority(ctx)
	must.Succeed(t, err)
	_, _, err = with("b", "a").Rekey(ctx, false)
	must.Succeed(t, err)
	want(read(with("b"), "q", "KEY"), "the-value")
	want(read(with("a"), "q", "KEY"), "SANDPIT_SECRETS_KEY is not the key")
	if after, err := records.Authority(ctx); err != nil || string(after.Certificate) != string(authority.Certificate) {
		t.Errorf("a new key changed the authority: %v", err)
	}

	if kept, removed, err := with("c").Rekey(ctx, true); err != nil || kept != 0 || len(removed) != 1 {
		t.Errorf("after the loss of the key: kept %d, removed %v, %v", kept, removed, err)
	}
	must.Succeed(t, with("c").Set(ctx, secret, "the-next"))
	grant, err := with("c").Grant(ctx, "q", []string{"KEY"})
	must.Succeed(t, err)
	records.Close()
	grant.read = time.Time{}
	if away := grant.Current(ctx)[0]; away.Value != "" || away.Problem == "" || len(away.Hosts) != 1 {
		t.Errorf("without the database, the secret is %+v", away)
	}
}

func TestWhatCannotBeASecret(t *testing.T) {
	for _, secret := range []store.Secret{
		{Name: "a b", Header: "X-Key", Hosts: []string{"example.com"}},
		{Name: "KEY", Header: "X-Key"},
		{Name: "KEY", Header: "X-Key", Hosts: []string{"*"}},
		{Name: "KEY", Header: "host", Hosts: []string{"example.com"}},
		{Name: "KEY", Header: "Authorization: Bearer hunter2", Hosts: []string{"example.com"}},
	} {
		secret.Queue = "q"
		if err := CheckBinding(secret); err == nil || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%+v gave %v", secret, err)
		}
	}
	if _, err := New(nil, []string{"short"}); err == nil {
		t.Error("a short key was taken")
	}
}
