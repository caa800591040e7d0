package secrets

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/egress"
)

const (
	// maxAge is how long a change takes to reach a job that runs.
	maxAge      = time.Second
	readTimeout = 5 * time.Second
)

// Grant is the secrets that one job or live sandbox has named. It is an egress.Secrets, and costs nothing while no request is made.
type Grant struct {
	vault     *Vault
	queue     string
	names     []string
	authority *egress.Authority

	mutex   sync.Mutex
	read    time.Time
	current []egress.Secret
}

// Grant reads a queue's secrets of these names. Check says whether all of them were found.
func (v *Vault) Grant(ctx context.Context, queue string, names []string) (_ *Grant, err error) {
	g := &Grant{vault: v, queue: queue, names: names}
	if g.authority, err = v.authority(ctx); errors.Is(err, store.ErrNotFound) {
		return nil, g.unknown(0)
	} else if err != nil {
		return nil, err
	}
	return g, g.refresh(ctx)
}

func (g *Grant) refresh(ctx context.Context) error {
	rows, err := g.vault.store.NamedSecrets(ctx, g.queue, g.names)
	if g.read = time.Now(); err != nil {
		return err
	}
	var current []egress.Secret
	for _, row := range rows {
		secret := egress.Secret{Name: row.Name, Header: row.Header, Hosts: row.Hosts, PlainHTTP: row.PlainHTTP}
		value, err := g.vault.decrypt(row.Encrypted, binding(row))
		if secret.Value = string(value); err != nil {
			// Nothing vouches for the hosts of such a row, so it keeps those that it had.
			secret = egress.Secret{Name: row.Name, Problem: "does not open with the worker's SANDPIT_SECRETS_KEY, or its row was edited"}
			if i := find(g.current, row.Name); i >= 0 {
				secret.Hosts, secret.PlainHTTP = g.current[i].Hosts, g.current[i].PlainHTTP
			}
		}
		current = append(current, secret)
	}
	g.current = current
	return nil
}

func find(secrets []egress.Secret, name string) int {
	return slices.IndexFunc(secrets, func(secret egress.Secret) bool { return secret.Name == name })
}

// Check gives a *jobs.InvalidError for a secret that the queue lacked at the last reading, or that did not open.
func (g *Grant) Check() error {
	current := g.last()
	for i, name := range g.names {
		found := find(current, name)
		if found < 0 {
			return g.unknown(i)
		}
		if problem := current[found].Problem; problem != "" {
			return &jobs.InvalidError{Field: fmt.Sprintf("secrets[%d]", i), Problem: name + " " + problem}
		}
	}
	return nil
}

// Hosts lists the hosts of the secrets at the last reading.
func (g *Grant) Hosts() (hosts []string) {
	for _, secret := range g.last() {
		hosts = append(hosts, secret.Hosts...)
	}
	return hosts
}

func (g *Grant) last() []egress.Secret {
	g.mutex.Lock()
	defer g.mutex.Unlock()
	return g.current
}

// unknown answers alike for another queue's secret and for none.
func (g *Grant) unknown(index int) error {
	problem := fmt.Sprintf("%q is unknown in queue %q; the operator adds one with `sandpit secret set`", g.names[index], g.queue)
	return &jobs.InvalidError{Field: fmt.Sprintf("secrets[%d]", index), Problem: problem}
}

// Authority is part of egress.Secrets.
func (g *Grant) Authority() *egress.Authority { return g.authority }

// Current is part of egress.Secrets. While Postgres is away no value is given out, as it may have been withdrawn.
func (g *Grant) Current(ctx context.Context) []egress.Secret {
	g.mutex.Lock()
	defer g.mutex.Unlock()
	if time.Since(g.read) < maxAge {
		return g.current
	}
	// The reading serves the job's next step too, so the end of this one must not fail it.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), readTimeout)
	defer cancel()
	if err := g.refresh(ctx); err != nil {
		g.current = slices.Clone(g.current)
		for i := range g.current {
			g.current[i].Value, g.current[i].Problem = "", "cannot be read from the database just now"
		}
	}
	return g.current
}
