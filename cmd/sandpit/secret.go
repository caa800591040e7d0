package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"golang.org/x/term"

	"github.com/sandpit-run/sandpit/cmd/internal/app"
	"github.com/sandpit-run/sandpit/cmd/internal/terminal"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/secrets"
)

type secretCommand struct {
	Servers app.ClientSettings  `embed:"" group:"Servers"`
	Set     secretSetCommand    `cmd:"" help:"Add a secret, or replace it. The value comes from stdin."`
	List    secretListCommand   `cmd:"" help:"List the secrets, without their values."`
	Remove  secretRemoveCommand `cmd:"" help:"Remove a secret."`
	Rekey   secretRekeyCommand  `cmd:"" help:"Encrypt all secrets again, with a new key."`
}

func (*secretCommand) Help() string {
	return `A job that names a secret has only a placeholder. The proxy puts the value in one header, for the secret's hosts alone.

Examples:

	sandpit secret set API_KEY --host api.example.com --header Authorization < key.txt
	sandpit run --secret API_KEY agent.py
	sandpit secret list
	sandpit secret remove API_KEY`
}

var needsSchema = app.Needs{Database: true, Migrated: true}

type secretSetCommand struct {
	Name      string   `arg:"" help:"Its name, which is also that of the variable with the placeholder."`
	Host      app.List `required:"" placeholder:"HOSTS" help:"The hosts that get it, written as in an allow list."`
	Header    string   `required:"" placeholder:"NAME" help:"The header that carries it."`
	PlainHTTP bool     `name:"plain-http" help:"Send it over plain HTTP too, where the network can read it."`
	queueFlag
	Keys app.KeySettings `embed:"" group:"Secrets"`
}

func (*secretSetCommand) Help() string {
	return `The value replaces the placeholder in that header, also inside Basic authentication. A request without the header gets
the value as all of it, so give "Bearer KEY" where that must work too. A change reaches what is running within seconds.

Examples:

	sandpit secret set API_KEY --host api.example.com --header X-Api-Key
	echo "Bearer $TOKEN" | sandpit secret set GIT_TOKEN --host git.example.com --header Authorization --queue agents`
}

func (c *secretSetCommand) Run(ctx context.Context, p *app.Process, parent *secretCommand) error {
	secret := store.Secret{Queue: c.name(), Name: c.Name, Hosts: c.Host, Header: c.Header, PlainHTTP: c.PlainHTTP}
	if err := secrets.CheckBinding(secret); err != nil {
		return err
	}
	value, err := readSecret(ctx, p.Console)
	if err != nil {
		return err
	}
	ctx, servers, vault, err := c.Keys.OpenVault(ctx, p, parent.Servers)
	if err != nil {
		return err
	}
	if err := warnOfUnknownQueues(ctx, p, servers.Store, []string{secret.Queue}); err != nil {
		return err
	}
	if err := vault.Set(ctx, secret, value); err != nil {
		return err
	}
	return p.Println("set " + secret.Name)
}

// readSecret reads a value from stdin, less the white space around it. A terminal does not show it.
func readSecret(ctx context.Context, console terminal.Console) (string, error) {
	read := func() (string, error) {
		// The spare bytes are for line ends.
		text, tooLong, err := app.ReadText(console.Stdin, secrets.MaxValueBytes+64)
		if tooLong {
			return string(text), err
		}
		return strings.TrimSpace(string(text)), err
	}
	if file, ok := console.Stdin.(*os.File); ok && terminal.Is(file) {
		// In its line mode, a terminal would cut a long value short without a word.
		state, err := term.MakeRaw(int(file.Fd()))
		if err != nil {
			return "", err
		}
		defer func() { _ = term.Restore(int(file.Fd()), state) }()
		read = func() (string, error) { return readUnseen(file, console.Stderr) }
	}
	value, err := terminal.Interruptible(ctx, read)
	if err != nil {
		return "", fmt.Errorf("read the value from stdin: %w", err)
	}
	return value, secrets.CheckValue(value)
}

// readUnseen reads a line from a terminal in raw mode.
func readUnseen(from io.Reader, prompt io.Writer) (string, error) {
	const mostTyped = 4096 // The editor drops what comes after so many characters.
	line, err := term.NewTerminal(struct {
		io.Reader
		io.Writer
	}{from, prompt}, "").ReadPassword("Value: ")
	if len(line) >= mostTyped {
		return "", errors.New("it is too long for a terminal; pipe it in")
	}
	return strings.TrimSpace(line), err
}

type secretListCommand struct {
	queueFlag
	JSON bool `help:"Print a JSON array."`
}

func (*secretListCommand) Help() string {
	return `Without a queue, it lists those of all queues.

Examples:

	sandpit secret list
	sandpit secret list --queue agents --json`
}

func (c *secretListCommand) Run(ctx context.Context, p *app.Process, parent *secretCommand) error {
	ctx, servers, err := parent.Servers.Connect(ctx, p, needsSchema)
	if err != nil {
		return err
	}
	all, err := servers.Store.Secrets(ctx, string(c.Queue))
	if err != nil {
		return err
	}
	if c.JSON {
		return p.PrintJSON(all)
	}
	rows := make([][]string, len(all))
	for i, secret := range all {
		over := "https"
		if secret.PlainHTTP {
			over = "https,http"
		}
		rows[i] = []string{secret.Queue, secret.Name, secret.Header, strings.Join(secret.Hosts, ","), over, secret.UpdatedAt.UTC().Format(time.RFC3339)}
	}
	return p.PrintTable([]string{"QUEUE", "NAME", "HEADER", "HOSTS", "OVER", "UPDATED"}, rows)
}

type secretRemoveCommand struct {
	Name string `arg:"" help:"The secret's name."`
	queueFlag
}

func (*secretRemoveCommand) Help() string {
	return `Within seconds, no new request gets it. A response or a WebSocket that is open goes on.

Examples:

	sandpit secret remove API_KEY --queue agents`
}

func (c *secretRemoveCommand) Run(ctx context.Context, p *app.Process, parent *secretCommand) error {
	if err := jobs.CheckSecret(c.Name); err != nil {
		return err
	}
	ctx, servers, err := parent.Servers.Connect(ctx, p, needsSchema)
	if err != nil {
		return err
	}
	if err := servers.Store.RemoveSecret(ctx, c.name(), c.Name); errors.Is(err, store.ErrNotFound) {
		return fmt.Errorf("the queue %s has no secret %s", c.name(), c.Name)
	} else if err != nil {
		return err
	}
	return p.Println("removed " + c.Name)
}

type secretRekeyCommand struct {
	Discard bool            `help:"Remove the secrets that no key opens, as after the loss of a key."`
	Keys    app.KeySettings `embed:"" group:"Secrets"`
}

func (*secretRekeyCommand) Help() string {
	return `First give every worker SANDPIT_SECRETS_KEY=NEW,OLD. Run this with the same, and then take OLD away.

Examples:

	SANDPIT_SECRETS_KEY=$NEW,$OLD sandpit secret rekey
	SANDPIT_SECRETS_KEY=$NEW sandpit secret rekey --discard`
}

func (c *secretRekeyCommand) Run(ctx context.Context, p *app.Process, parent *secretCommand) error {
	ctx, _, vault, err := c.Keys.OpenVault(ctx, p, parent.Servers)
	if err != nil {
		return err
	}
	kept, removed, err := vault.Rekey(ctx, c.Discard)
	if errors.Is(err, secrets.ErrWrongKey) {
		return fmt.Errorf("%w; add the old key after a comma, or if it is lost, use --discard", err)
	} else if err != nil {
		return err
	}
	for _, secret := range removed {
		p.Note("removed %s of the queue %s", secret.Name, secret.Queue)
	}
	return p.Println(fmt.Sprint("secrets encrypted with the first key: ", kept))
}
