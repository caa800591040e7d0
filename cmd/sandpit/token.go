package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/app"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/access"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/search"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
)

type tokenCommand struct {
	Servers app.ClientSettings `embed:"" group:"Servers"`
	Create  tokenCreateCommand `cmd:"" help:"Make a token, and print its secret."`
	List    tokenListCommand   `cmd:"" help:"List the tokens."`
	Revoke  tokenRevokeCommand `cmd:"" help:"Revoke a token."`
}

func (*tokenCommand) Help() string {
	return `Tokens give access to the HTTP gateway. One is limited to queues, or is an operator's. Only a hash is stored.

Examples:

	sandpit token create agents --queue interactive
	sandpit token create admin --operator
	sandpit token list
	sandpit token revoke agents`
}

func (c *tokenCommand) withStore(ctx context.Context, p *app.Process, use func(context.Context, *store.Store) error) error {
	ctx, servers, err := c.Servers.Connect(ctx, p, app.Needs{Database: true, Migrated: true})
	if err != nil {
		return err
	}
	return use(ctx, servers.Store)
}

type tokenCreateCommand struct {
	Name     string   `arg:"" optional:"" help:"Whose it is, for the list."`
	Queue    []string `aliases:"queues" sep:"none" xor:"reach" placeholder:"NAME,..." help:"The queues that it reaches; by default the queue named default."`
	Operator bool     `xor:"reach" help:"Reach every queue, the dashboard and the metrics."`
	Reuse    bool     `help:"Let the token's jobs follow each other in one scrubbed sandbox, unless they bring a reuse key of their own."`
	Expires  expiry   `placeholder:"WHEN" help:"When it ends: after a time such as 12h or 30d, at the start of a date such as 2030-01-31, or at a time such as 2030-01-31T12:00:00Z. By default never."`
	E2B      bool     `name:"e2b" help:"Print the secret as an API key for E2B's SDKs. The token must have one queue."`
	JSON     bool     `help:"Print the token as JSON, with its secret in the field token."`
}

// expiry is a moment to come. It is nil unless it was given.
type expiry struct{ at *time.Time }

// UnmarshalText reads a time from now, or a date or time, which is local unless it names a zone.
func (e *expiry) UnmarshalText(text []byte) error {
	at, err := search.Moment(string(text), time.Local)
	if life, notALength := search.Duration(string(text)); notALength == nil {
		at, err = time.Now().Add(life), nil
	}
	if err != nil {
		return fmt.Errorf("must be a time such as 12h or 30d, a date such as 2030-01-31, or a time such as 2030-01-31T12:00:00Z, not %.48q", text)
	}
	if e.at = &at; !at.After(time.Now()) {
		return fmt.Errorf("must be in the future, and %q is not", text)
	}
	return nil
}

func (*tokenCreateCommand) Help() string {
	return `The secret is printed once, and cannot be had again.

Examples:

	export SANDPIT_TOKEN=$(sandpit token create)
	sandpit token create trainer --queue batch --reuse --expires 30d
	sandpit token create admin --operator --json
	export E2B_API_KEY=$(sandpit token create agents --e2b)`
}

func (c *tokenCreateCommand) Run(ctx context.Context, p *app.Process, parent *tokenCommand) error {
	// An empty entry stays, to be refused: a variable that came out empty must not give a token for the default queue.
	var queues []string
	for _, entries := range c.Queue {
		queues = append(queues, strings.Split(strings.ReplaceAll(entries, ", ", ","), ",")...)
	}
	if queues == nil && !c.Operator {
		queues = []string{jobs.DefaultQueue}
	}
	if c.E2B && len(queues) != 1 {
		return errors.New("--e2b needs a token with one queue, as E2B's requests name none")
	}
	return parent.withStore(ctx, p, func(ctx context.Context, tokens *store.Store) error {
		if err := warnOfUnknownQueues(ctx, p, tokens, queues); err != nil {
			return err
		}
		token, secret, err := access.Create(ctx, tokens, store.Token{Name: c.Name, Operator: c.Operator, Queues: queues, Reuse: c.Reuse, ExpiresAt: c.Expires.at})
		if err != nil {
			return err
		}
		if c.E2B {
			secret = access.E2BKey(secret)
		}
		if !c.JSON {
			return p.Println(secret)
		}
		return p.PrintJSON(struct {
			store.Token
			Secret string `json:"token"`
		}{token, secret})
	})
}

func warnOfUnknownQueues(ctx context.Context, p *app.Process, database *store.Store, queues []string) error {
	unknown, err := database.UnknownQueues(ctx, queues)
	for _, queue := range unknown {
		// A bad name is refused with the token.
		if jobs.CheckQueue(queue) == nil {
			p.Note("there is no queue %s, so its jobs are refused until `sandpit queue create %[1]s` makes it", queue)
		}
	}
	return err
}

type tokenListCommand struct {
	JSON bool `help:"Print a JSON array."`
}

func (*tokenListCommand) Help() string {
	return `A token's id is the middle part of its secret.

Examples:

	sandpit token list
	sandpit token list --json`
}

func (c *tokenListCommand) Run(ctx context.Context, p *app.Process, parent *tokenCommand) error {
	return parent.withStore(ctx, p, func(ctx context.Context, tokens *store.Store) error {
		all, err := tokens.Tokens(ctx)
		if err != nil {
			return err
		}
		if c.JSON {
			return p.PrintJSON(all)
		}
		rows := make([][]string, len(all))
		for i, token := range all {
			reach, reuse, expires, revoked := strings.Join(token.Queues, ","), "no", "never", ""
			if token.Operator {
				reach = "all (operator)"
			}
			if token.Reuse {
				reuse = "yes"
			}
			if token.ExpiresAt != nil {
				expires = token.ExpiresAt.UTC().Format(time.RFC3339)
			}
			if token.Expired() {
				expires += " (expired)"
			}
			if token.RevokedAt != nil {
				revoked = token.RevokedAt.UTC().Format(time.RFC3339)
			}
			rows[i] = []string{token.ID, token.Name, reach, reuse, token.CreatedAt.UTC().Format(time.RFC3339), expires, revoked}
		}
		return p.PrintTable([]string{"ID", "NAME", "QUEUES", "REUSE", "CREATED", "EXPIRES", "REVOKED"}, rows)
	})
}

type tokenRevokeCommand struct {
	Token string `arg:"" help:"The token's id, name or secret."`
}

func (*tokenRevokeCommand) Help() string {
	return `When it returns, no gateway accepts the token any more. Jobs that it submitted run on.

Examples:

	sandpit token revoke agents`
}

func (c *tokenRevokeCommand) Run(ctx context.Context, p *app.Process, parent *tokenCommand) error {
	return parent.withStore(ctx, p, func(ctx context.Context, tokens *store.Store) error {
		token, err := access.Revoke(ctx, tokens, c.Token)
		if err != nil {
			return err
		}
		return p.Println("revoked " + token.ID)
	})
}
