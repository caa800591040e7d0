package janitor

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
)

// listed is an inventory that holds what a test puts in it. Its volume is in use while the sandbox "holder" exists.
type listed struct {
	mu        sync.Mutex
	resources map[string]runtimes.Resource
}

var errStuck = errors.New("it is stuck")

func (l *listed) put(kind runtimes.ResourceKind, name string, inUse bool, age, left time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.resources[name] = runtimes.Resource{Kind: kind, ID: name, Name: name, InUse: inUse, Created: time.Now().Add(-age), Deadline: time.Now().Add(left)}
}

func (l *listed) Resources(context.Context) (all []runtimes.Resource, _ error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, r := range l.resources {
		if r.Name == "held" {
			_, r.InUse = l.resources["holder"]
		}
		all = append(all, r)
	}
	return all, nil
}

func (l *listed) Remove(_ context.Context, r runtimes.Resource) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if r.Name == "stuck" {
		return errStuck
	}
	if r.Name == "taken" {
		return runtimes.ErrInUse
	}
	delete(l.resources, r.ID)
	return nil
}

func crowded() *listed {
	l := &listed{resources: map[string]runtimes.Resource{}}
	l.put(runtimes.KindSandbox, "warm", true, 20*time.Minute, time.Hour)
	l.put(runtimes.KindSandbox, "overdue", true, time.Minute, -time.Second)
	l.put(runtimes.KindSandbox, "holder", false, 0, time.Hour)
	l.put(runtimes.KindVolume, "held", true, time.Hour, -time.Hour)
	l.put(runtimes.KindVolume, "mounted", true, time.Hour, -time.Hour)
	l.put(runtimes.KindVolume, "spare", false, 0, 0)
	l.put(runtimes.KindImage, "current", true, 2*imageGrace, 0)
	l.put(runtimes.KindImage, "old", false, 2*imageGrace, 0)
	l.put(runtimes.KindImage, "upcoming", false, time.Hour, 0)
	return l
}

func expectActions(t *testing.T, actions []Action, want ...string) {
	t.Helper()
	var got []string
	for _, a := range actions {
		got = append(got, a.Kind+" "+a.Name+" "+a.Reason)
		if a.Detail == "" || a.Count < 1 {
			t.Errorf("an action does not say why, or how many: %+v", a)
		}
	}
	slices.Sort(got)
	slices.Sort(want)
	if !slices.Equal(got, want) {
		t.Errorf("actions:\n got %q\nwant %q", got, want)
	}
}

func TestOnlyWhatIsOverdueOrStaysUnusedGoes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := crowded()
		l.put(runtimes.KindSandbox, "stuck", true, 0, -time.Second)
		l.put(runtimes.KindSandbox, "starting", false, 0, time.Hour)
		l.put(runtimes.KindSandbox, "dying", true, time.Minute, time.Hour)
		time.AfterFunc(DefaultGrace/2, func() {
			l.put(runtimes.KindSandbox, "starting", true, 0, time.Hour)
			l.put(runtimes.KindSandbox, "dying", false, time.Minute, time.Hour)
		})
		began := time.Now()
		actions, err := New(Config{Inventories: []runtimes.Inventory{l}, OnAction: func(a Action) {
			if a.Reason == "overdue" && !a.At.Equal(began) {
				t.Errorf("an overdue sandbox lived for another %v", a.At.Sub(began))
			}
		}}).Sweep(t.Context())
		if !errors.Is(err, errStuck) {
			t.Errorf("got the error %v", err)
		}
		expectActions(t, actions, "sandbox overdue overdue", "sandbox holder orphaned", "volume held unused", "volume spare unused", "image old superseded")
		want := []string{"current", "dying", "mounted", "starting", "stuck", "upcoming", "warm"}
		if left := slices.Sorted(maps.Keys(l.resources)); !slices.Equal(left, want) {
			t.Errorf("left %q, want %q", left, want)
		}
	})
}

func TestWhatComesIntoUseJustBeforeItsRemovalIsNoFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := &listed{resources: map[string]runtimes.Resource{}}
		l.put(runtimes.KindVolume, "taken", false, 0, 0)
		actions, err := New(Config{Inventories: []runtimes.Inventory{l}}).Sweep(t.Context())
		if err != nil {
			t.Error(err)
		}
		expectActions(t, actions)
	})
}

func TestADryRunRemovesNoResource(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := crowded()
		actions, err := New(Config{Inventories: []runtimes.Inventory{l}, DryRun: true}).Sweep(t.Context())
		if err != nil || len(l.resources) != len(crowded().resources) {
			t.Errorf("left %v, with the error %v", l.resources, err)
		}
		expectActions(t, actions, "sandbox overdue overdue", "sandbox holder orphaned", "volume spare unused", "image old superseded")
	})
}

func TestRunSweepsAtOnceAndThenOnTheSchedule(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := &listed{resources: map[string]runtimes.Resource{}}
		l.put(runtimes.KindSandbox, "first", true, 0, -time.Second)
		l.put(runtimes.KindSandbox, "stuck", true, 0, -time.Second)
		l.put(runtimes.KindSandbox, "second", true, 0, 90*time.Second)
		schedule, err := ParseSchedule("* * * * *")
		if err != nil {
			t.Fatal(err)
		}
		began, removed := time.Now(), map[string]time.Duration{}
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		err = New(Config{Inventories: []runtimes.Inventory{l}, OnAction: func(a Action) { removed[a.Name] = a.At.Sub(began) }}).Run(ctx, schedule)
		if err != nil || !maps.Equal(removed, map[string]time.Duration{"first": 0, "second": 2 * time.Minute}) {
			t.Errorf("removed %v, with the error %v", removed, err)
		}
	})
}

func TestSchedules(t *testing.T) {
	from := time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	for text, next := range map[string]time.Duration{
		DefaultSchedule: 10 * time.Second, "30s": 30 * time.Second, " @every 2m\r\n": 2 * time.Minute, "TZ=UTC @hourly": time.Hour,
		"*/5 * * * *": 5 * time.Minute, "*/2 * * * * *": 2 * time.Second,
		"": 0, "TZ=UTC": 0, "CRON_TZ=UTC\t@daily": 0, "often": 0, "@every 0s": 0, "-1m": 0, "61 * * * *": 0, "0 0 30 2 *": 0,
	} {
		schedule, err := ParseSchedule(text)
		if (err != nil) != (next == 0) || err == nil && schedule.Next(from).Sub(from) != next {
			t.Errorf("%q gave %v, %v; want a first run after %v", text, schedule, err, next)
		}
	}
}
