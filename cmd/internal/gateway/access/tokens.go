// Package access makes, checks and revokes the gateway's tokens.
package access

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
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
	if parts := secretForm.FindStringSubmatch(which); parts != nil {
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
		if which != "" && token.Name == which && token.RevokedAt == nil {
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
