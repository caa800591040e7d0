package admin

import (
	"encoding/json"
	"errors"
	"slices"
	"testing"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
)

// A stored 0 means no limit, so only a null may lead to one.
func FuzzChange(f *testing.F) {
	f.Add(`{"weight": 2, "egress_allow": ["*.a.example:8443"], "max_running": null, "reserve_mb": 12}`)
	f.Add(`{"max_running": 0, "max_sandboxes": 1, "cpu_s_per_day": 3600, "storage_mb": 1073741824, "egress_allow": []}`)
	f.Fuzz(func(t *testing.T, text string) {
		var change Change
		if json.Unmarshal([]byte(text), &change) != nil {
			return
		}
		if err := change.Check(); err != nil {
			if _, invalid := errors.AsType[*jobs.InvalidError](err); !invalid {
				t.Fatalf("unfit error %q", err)
			}
			return
		}
		got := store.QueueSettings{Weight: 7, MaxRunning: 7, MaxSandboxes: 7, CPUSPerDay: 7, StorageMB: 7, EgressAllow: []string{"b.example"}}
		if err := change.apply(&got); err != nil {
			t.Fatal(err)
		}
		if !applied(change.Weight, got.Weight) || !applied(change.MaxRunning, got.MaxRunning) || !applied(change.MaxSandboxes, got.MaxSandboxes) ||
			!applied(change.CPUSPerDay, got.CPUSPerDay) || !applied(change.StorageMB, got.StorageMB) {
			t.Fatalf("got %+v", got)
		}
		if allow := change.EgressAllow; (got.EgressAllow == nil) != (allow.Given && allow.Value == nil) ||
			!allow.Given && !slices.Equal(got.EgressAllow, []string{"b.example"}) {
			t.Fatalf("the list became %#v", got.EgressAllow)
		}
		if size := change.reserveBytes(); size < 0 || (size > 0) != change.ReserveMB.Given {
			t.Fatalf("%d bytes are reserved", size)
		}
	})
}

// applied tells whether a number that was 7 has stayed, been cleared or been set, as the setting asks.
func applied[N int | int64](setting Setting[N], got N) bool {
	switch {
	case !setting.Given:
		return got == 7
	case setting.Value == nil:
		return got == 0
	}
	return got > 0 && got == *setting.Value
}
