package admin

import (
	"cmp"
	"encoding/json"
	"fmt"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/egress"
)

// Setting is a part of a Change. Unless Given is set it changes nothing, and a nil Value clears.
type Setting[T any] struct {
	Given bool
	Value *T
}

// To gives the setting that sets a value.
func To[T any](value T) Setting[T] { return Setting[T]{Given: true, Value: &value} }

// UnmarshalJSON tells a null from a field that is absent.
func (s *Setting[T]) UnmarshalJSON(text []byte) error {
	s.Given = true
	return json.Unmarshal(text, &s.Value)
}

func (s Setting[T]) apply(to *T) {
	if s.Given {
		*to = *cmp.Or(s.Value, new(T))
	}
}

// Change is what an operator asks of a queue. As JSON, an absent field stays as it is, and null clears one.
type Change struct {
	Weight       Setting[int]      `json:"weight,omitempty" doc:"Its share of a worker's turns while other queues have jobs waiting too."`
	EgressAllow  Setting[[]string] `json:"egress_allow,omitempty" doc:"The hosts that its jobs may ask for, in place of each worker's own list. An empty list allows none."`
	MaxRunning   Setting[int]      `json:"max_running,omitempty" doc:"The most jobs that run at once, on all workers together."`
	MaxSandboxes Setting[int]      `json:"max_sandboxes,omitempty" doc:"The same for live sandboxes."`
	CPUSPerDay   Setting[int64]    `json:"cpu_s_per_day,omitempty" doc:"The CPU seconds that it may use in a day of UTC."`
	StorageMB    Setting[int64]    `json:"storage_mb,omitempty" doc:"The most that it may keep stored."`
	ReserveMB    Setting[int64]    `json:"reserve_mb,omitempty" doc:"What NATS sets aside for its waiting jobs, results and output. It cannot be cleared."`
}

const (
	maxCount       = 1_000_000
	maxCPUS        = 1_000_000_000_000
	maxMB          = 1 << 30
	leastReserveMB = 12
	maxEntries     = 1000
)

// Check returns a *jobs.InvalidError that names the first field at fault.
func (c Change) Check() error {
	if c.ReserveMB.Given && c.ReserveMB.Value == nil {
		return &jobs.InvalidError{Field: "reserve_mb", Problem: "cannot be cleared, as every queue has a size"}
	}
	return cmp.Or(
		checkNumber("weight", c.Weight, 1, maxCount),
		checkEntries(c.EgressAllow),
		checkNumber("max_running", c.MaxRunning, 1, maxCount),
		checkNumber("max_sandboxes", c.MaxSandboxes, 1, store.MaxOpenSandboxes),
		checkNumber("cpu_s_per_day", c.CPUSPerDay, 1, maxCPUS),
		checkNumber("storage_mb", c.StorageMB, 1, maxMB),
		checkNumber("reserve_mb", c.ReserveMB, leastReserveMB, maxMB),
	)
}

// checkNumber refuses 0 too. One who writes that may mean that nothing is allowed, and must not get no limit.
func checkNumber[N int | int64](field string, number Setting[N], least, most N) error {
	if number.Value == nil || *number.Value >= least && *number.Value <= most {
		return nil
	}
	return &jobs.InvalidError{Field: field, Problem: fmt.Sprintf("must be from %d to %d, not %d", least, most, *number.Value)}
}

func checkEntries(allow Setting[[]string]) error {
	var entries []string
	if allow.apply(&entries); len(entries) > maxEntries {
		return &jobs.InvalidError{Field: "egress_allow", Problem: fmt.Sprintf("has %d entries, and the limit is %d", len(entries), maxEntries)}
	}
	for i, entry := range entries {
		if err := egress.CheckEntry(entry); err != nil {
			return &jobs.InvalidError{Field: fmt.Sprintf("egress_allow[%d]", i), Problem: err.Error()}
		}
	}
	return nil
}

func (c Change) apply(settings *store.QueueSettings) error {
	if settings.Removing {
		return beingRemoved(settings.Queue)
	}
	c.Weight.apply(&settings.Weight)
	c.EgressAllow.apply(&settings.EgressAllow)
	c.MaxRunning.apply(&settings.MaxRunning)
	c.MaxSandboxes.apply(&settings.MaxSandboxes)
	c.CPUSPerDay.apply(&settings.CPUSPerDay)
	c.StorageMB.apply(&settings.StorageMB)
	return nil
}

// reserveBytes is 0 if the queue's size is to stay.
func (c Change) reserveBytes() (size int64) {
	c.ReserveMB.apply(&size)
	return size << 20
}
