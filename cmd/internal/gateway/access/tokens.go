// Package access makes, checks and revokes the gateway's tokens.
package access

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sender"
	"github.com/sandpit-run/sandpit/store"
)

// A secret is sandpit_<id>_<random>. The id is public, and lets an operator tell whose a leaked secret is.
var (
	secretForm = regexp.MustCompile(`^sandpit_([a-z2-7]{10})_[a-z2-7]{26,64}$`)
	nameForm   = regexp.MustCompile(`^[\pL\pN][\pL\pN _.@:/-]{0,63}$`)
)

// Store keeps the tokens.
type Store interface {
	CreateToken(ctx context.Context, token store.Token, hash []byte) (store.Token, error)
	Tokens(ctx context.Context) ([]store.Token, error)
	RevokeToken(ctx context.Context, id string) (store.Token, error)
}

// E2BKey gives a secret in the one form that E2B's SDKs take. Either form serves anywhere.
func E2BKey(secret string) string { return "e2b_" + hex.EncodeToString([]byte(secret)) }

// plain undoes E2BKey, and leaves anything else as it is.
func plain(key string) string {
	if digits, ok := strings.CutPrefix(key, "e2b_"); ok {
		if secret, err := hex.DecodeString(digits); err == nil && secretForm.Match(secret) {
			return string(secret)
		}
	}
	return key
}

type digest = [sha256.Size]byte

func hashOf(secret string) digest { return sha256.Sum256([]byte(secret)) }

// Create makes a token with the name, queues and settings of wanted. Only a hash of the secret is stored.
func Create(ctx context.Context, tokens Store, wanted store.Token) (token store.Token, secret string, err error) {
	if wanted.Name != "" && !nameForm.MatchString(wanted.Name) {
		return token, "", fmt.Errorf("name: must be up to 64 letters, digits, spaces and _ . @ : / -, not %.80q", wanted.Name)
	}
	if wanted.Operator == (len(wanted.Queues) > 0) {
		return token, "", errors.New("a token is either limited to queues or an operator's")
	}
	if wanted.Expired() {
		return token, "", fmt.Errorf("the token would have expired already, at %s", wanted.ExpiresAt.UTC().Format(time.RFC3339))
	}
	for _, queue := range wanted.Queues {
		if err := jobs.CheckQueue(queue); err != nil {
			return token, "", err
		}
	}
	wanted.Queues = slices.Compact(slices.Sorted(slices.Values(wanted.Queues)))
	wanted.ID = strings.ToLower(rand.Text()[:10])
	secret = "sandpit_" + wanted.ID + "_" + strings.ToLower(rand.Text())
	hash := hashOf(secret)
	token, err = tokens.CreateToken(ctx, wanted, hash[:])
	return token, secret, err
}

// Revoke revokes the token that has this id, secret or name. It returns once no gateway accepts it any more.
func Revoke(ctx context.Context, tokens Store, which string) (store.Token, error) {
	id, err := findID(ctx, tokens, which)
	if err != nil {
		return store.Token{}, err
	}
	token, err := tokens.RevokeToken(ctx, id)
	if err != nil {
		return token, err
	}
	select {
	case <-ctx.Done():
	case <-time.After(cacheLife):
	}
	return token, nil
}

func findID(ctx context.Context, tokens Store, which string) (id string, err error) {
	if parts := secretForm.FindStringSubmatch(plain(which)); parts != nil {
		which = parts[1]
	}
	all, err := tokens.Tokens(ctx)
	if err != nil {
		return "", err
	}
	var named []string
	for _, token := range all {
		if token.ID == which {
			return token.ID, nil
		}
		if which != "" && token.Name == which && token.RevokedAt == nil && !token.Expired() {
			named = append(named, token.ID)
		}
	}
	switch len(named) {
	case 0:
		// The argument may be a mistyped secret, so it is not repeated.
		return "", errors.New("no token has that id, and no live one that name; `sandpit token list` shows them")
	case 1:
		return named[0], nil
	}
	return "", fmt.Errorf("%d tokens have that name; give one of their ids: %s", len(named), strings.Join(named, ", "))
}

// These errors say why a caller is refused. Any other error means that the token could not be checked.
var (
	ErrNoToken   = errors.New("a token is needed: send the header Authorization: Bearer <token>; `sandpit token create` makes one")
	ErrBadToken  = errors.New("the token is unknown, or has been revoked")
	ErrForbidden = errors.New("forbidden")
)

// ExpiredError is the ErrBadToken of a token whose time is up.
type ExpiredError struct{ At time.Time }

func (e ExpiredError) Error() string {
	return "the token expired at " + e.At.UTC().Format(time.RFC3339)
}

// Unwrap makes all that ends with a revoked token end with an expired one.
func (ExpiredError) Unwrap() error { return ErrBadToken }

const (
	// Challenge is the WWW-Authenticate header of a reply that asks for a token.
	Challenge = `Bearer realm="sandpit"`
	// cacheLife keeps the database off the path of a busy caller. Revoke waits it out.
	cacheLife     = time.Second
	lookupTimeout = 5 * time.Second
)

// TokenFinder finds the token that has a hash or an id, unless it has been revoked.
type TokenFinder interface {
	LiveToken(ctx context.Context, hash []byte) (store.Token, error)
	LiveTokenByID(ctx context.Context, id string) (store.Token, error)
}

// Authenticator checks secrets against the database. It is safe for concurrent use.
type Authenticator struct {
	tokens TokenFinder
	// cache holds a *cacheEntry for each digest or id that was valid when last checked, so guesses cannot make it grow.
	cache sync.Map
	// uncachedLookups keeps a flood of guesses from taking every database connection.
	uncachedLookups *semaphore.Weighted
}

type cacheEntry struct {
	mutex sync.Mutex
	token store.Token
	// err is the outcome of the last lookup, which those who waited for it share.
	err          error
	began, ended time.Time
}

// NewAuthenticator starts nothing.
func NewAuthenticator(tokens TokenFinder) *Authenticator {
	return &Authenticator{tokens: tokens, uncachedLookups: semaphore.NewWeighted(2)}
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
	secret = plain(secret)
	hash := hashOf(secret)
	if entry, ok := a.cache.Load(hash); ok {
		return a.refresh(ctx, hash, entry.(*cacheEntry))
	}
	if !secretForm.MatchString(secret) {
		return Caller{}, ErrBadToken
	}
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	if err := a.uncachedLookups.Acquire(ctx, 1); err != nil {
		return Caller{}, fmt.Errorf("check the token: %w", err)
	}
	defer a.uncachedLookups.Release(1)
	if entry, ok := a.cache.Load(hash); ok {
		return a.refresh(ctx, hash, entry.(*cacheEntry))
	}
	entry := &cacheEntry{}
	caller, err := a.refresh(ctx, hash, entry)
	if err == nil {
		a.cache.Store(hash, entry)
	}
	return caller, err
}

// Recheck returns the caller whose token has an id, for one who has shown already that they hold it.
func (a *Authenticator) Recheck(ctx context.Context, id string) (Caller, error) {
	entry, _ := a.cache.LoadOrStore(id, &cacheEntry{})
	return a.refresh(ctx, id, entry.(*cacheEntry))
}

// refresh takes a digest or an id as its key.
func (a *Authenticator) refresh(ctx context.Context, key any, entry *cacheEntry) (Caller, error) {
	arrived := time.Now()
	entry.mutex.Lock()
	defer entry.mutex.Unlock()
	fresh := entry.err == nil && arrived.Sub(entry.began) < cacheLife
	justFailed := entry.err != nil && entry.ended.After(arrived)
	// A token's end never moves, so it also holds while the database is away.
	if !fresh && !justFailed && !entry.token.Expired() {
		// Others wait for this answer, so it must not be cancelled when this caller leaves.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), lookupTimeout)
		defer cancel()
		entry.began = time.Now()
		var found store.Token
		switch key := key.(type) {
		case digest:
			found, entry.err = a.tokens.LiveToken(ctx, key[:])
		case string:
			found, entry.err = a.tokens.LiveTokenByID(ctx, key)
		}
		if entry.ended = time.Now(); entry.err == nil {
			entry.token = found
		}
	}
	if errors.Is(entry.err, store.ErrNotFound) {
		a.cache.Delete(key)
		return Caller{}, ErrBadToken
	}
	if entry.token.Expired() {
		return Caller{}, ExpiredError{*entry.token.ExpiresAt}
	}
	if entry.err != nil {
		return Caller{}, fmt.Errorf("check the token: %w", entry.err)
	}
	return Caller{entry.token}, nil
}

// Caller is the holder of a live token. The zero value reaches nothing.
type Caller struct{ store.Token }

// Queue returns the queue that a request is for: the one named, or the token's only one, or else the default.
func (c Caller) Queue(named string) (string, error) {
	if named == "" {
		if named = jobs.DefaultQueue; len(c.Queues) == 1 {
			named = c.Queues[0]
		}
	}
	if err := jobs.CheckQueue(named); err != nil {
		return "", err
	}
	if !c.Operator && !slices.Contains(c.Queues, named) {
		return "", fmt.Errorf("%w: the token does not reach the queue %q, only %s", ErrForbidden, named, strings.Join(c.Queues, ", "))
	}
	return named, nil
}

// Key signs what is sent for the caller.
func (c Caller) Key() sender.Key { return sender.Key{TokenID: c.ID, Secret: c.SigningKey} }

// ReuseKey is the reuse key for those of the caller's jobs that have none. It is "" unless the token asks for reuse.
func (c Caller) ReuseKey() string {
	if !c.Reuse {
		return ""
	}
	return "token-" + c.ID
}
