package dashboard

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/sandpit-run/sandpit/store"
)

const sessionLife = 24 * time.Hour

var errSessionOver = &refusal{http.StatusUnauthorized, "The session has ended. Log in again."}

// sessions are "<token id>.<expiry>.<signature>", signed with the token's stored hash. So any gateway
// can check one, revoking the token ends it, and no cookie or link holds a secret that the API would take.
type sessions struct {
	tokens *store.Store
	// lookups keeps a flood of guesses from taking every database connection.
	lookups *semaphore.Weighted
}

func newSessions(tokens *store.Store) *sessions {
	return &sessions{tokens: tokens, lookups: semaphore.NewWeighted(2)}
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
	if err != nil || expiry < time.Now().Unix() {
		return errSessionOver
	}
	genuine, err := s.issue(ctx, parts[0], time.Unix(expiry, 0))
	if err == nil && !hmac.Equal([]byte(genuine), []byte(session)) {
		return errSessionOver
	}
	return err
}
