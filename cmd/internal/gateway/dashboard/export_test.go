package dashboard

import (
	"context"
	"time"

	"github.com/sandpit-run/sandpit/store"
)

func SessionUntil(ctx context.Context, tokens *store.Store, tokenID string, expiry time.Time) (string, error) {
	return newSessions(tokens).issue(ctx, tokenID, expiry)
}
