package memory

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

func TestOneTokenCannotFillABudgetAndNobodyWaitsForEver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const size = 1 << 20
		budget := NewBudget(size, size/2, time.Minute)
		reserve := func(token string, want error) (release func()) {
			release, err := budget.Reserve(t.Context(), token, 2*size)
			if !errors.Is(err, want) {
				t.Fatalf("%s got %v, want %v", token, err, want)
			}
			return release
		}
		first := reserve("a", nil)
		reserve("a", ErrBusy)
		second := reserve("b", nil)
		reserve("c", ErrBusy)
		first()
		reserve("c", nil)()
		second()
		if len(budget.quotas) > 0 {
			t.Errorf("%d tokens are remembered", len(budget.quotas))
		}
	})
}
