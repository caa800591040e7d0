package access

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/sandpit-run/sandpit/store"
)

// Why a caller is turned away. Any other error means that the token could not be checked.
var (
	ErrNoToken  = errors.New("a token is needed: send the header Authorization: Bearer <token>; `sandpit token create` makes one")
	ErrBadToken = errors.New("the token is unknown, or has been revoked")
)

const (
	// cacheLife keeps the database off the path of a busy caller. Revoke waits it out.
	cacheLife     = time.Second
	lookupTimeout = 5 * time.Second
)

// Authenticator checks secrets against the database. It is safe for concurrent use.
type Authenticator struct {
	tokens *store.Store
	// seen holds a *remembered for each digest that was good when last checked, so strangers cannot make it grow.
	seen sync.Map
	// strangers keeps a flood of guesses from taking every database connection.
	strangers *semaphore.Weighted
}

type remembered struct {
	mutex sync.Mutex
	token store.Token
	// err is the outcome of the last lookup, which those who waited for it share.
	err          error
	asked, ended time.Time
}

// NewAuthenticator starts nothing.
func NewAuthenticator(tokens *store.Store) *Authenticator {
	return &Authenticator{tokens: tokens, strangers: semaphore.NewWeighted(2)}
}

// Bearer returns the secret in a request's Authorization header, or "".
func Bearer(request *http.Request) string {
	scheme, secret, _ := strings.Cut(request.Header.Get("Authorization"), " ")
	if !strings.EqualFold(scheme, "Bearer") {
		return ""
	}
	return strings.TrimSpace(secret)
}

// Authenticate returns the caller who holds a secret.
func (a *Authenticator) Authenticate(ctx context.Context, secret string) (Caller, error) {
	if secret == "" {
		return Caller{}, ErrNoToken
	}
	hash := hashOf(secret)
	if entry, ok := a.seen.Load(hash); ok {
		return a.recheck(ctx, hash, entry.(*remembered))
	}
	if !secretForm.MatchString(secret) {
		return Caller{}, ErrBadToken
	}
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	if err := a.strangers.Acquire(ctx, 1); err != nil {
		return Caller{}, fmt.Errorf("check the token: %w", err)
	}
	defer a.strangers.Release(1)
	if entry, ok := a.seen.Load(hash); ok {
		return a.recheck(ctx, hash, entry.(*remembered))
	}
	entry := &remembered{}
	caller, err := a.recheck(ctx, hash, entry)
	if err == nil {
		a.seen.Store(hash, entry)
	}
	return caller, err
}

func (a *Authenticator) recheck(ctx context.Context, hash digest, entry *remembered) (Caller, error) {
	arrived := time.Now()
	entry.mutex.Lock()
	defer entry.mutex.Unlock()
	fresh := entry.err == nil && arrived.Sub(entry.asked) < cacheLife
	justFailed := entry.err != nil && entry.ended.After(arrived)
	if !fresh && !justFailed {
		// Others wait for this answer, so it must not depend on one caller's staying.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), lookupTimeout)
		defer cancel()
		entry.asked = time.Now()
		entry.token, entry.err = a.tokens.LiveToken(ctx, hash[:])
		entry.ended = time.Now()
	}
	if errors.Is(entry.err, store.ErrNotFound) {
		a.seen.Delete(hash)
		return Caller{}, ErrBadToken
	}
	if entry.err != nil {
		return Caller{}, fmt.Errorf("check the token: %w", entry.err)
	}
	return Caller{entry.token}, nil
}
