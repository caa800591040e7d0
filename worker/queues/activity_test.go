package queues_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandpit-run/sandpit/worker/queues"
)

// server stands for NATS, so that minutes can pass at once.
type server struct {
	sync.Mutex
	listeners  map[string]func()
	unfinished map[string]bool
	looks      int
	reconnects uint64
}

func (s *server) locked(do func()) {
	s.Lock()
	defer s.Unlock()
	do()
}

func (s *server) Check() error { return nil }

func (s *server) Reconnects() (count uint64) {
	s.locked(func() { count = s.reconnects })
	return count
}

func (s *server) OnWork(queue string, published func()) (func(), error) {
	s.locked(func() { s.listeners[queue] = published })
	return func() { s.locked(func() { delete(s.listeners, queue) }) }, nil
}

func (s *server) HasWork(_ context.Context, queue string) (hasWork bool, err error) {
	if s.locked(func() { s.looks, hasWork = s.looks+1, s.unfinished[queue] }); queue == "broken" {
		err = errors.New("no leader")
	}
	return hasWork, err
}

func TestOnlyQueuesWithWorkAreActive(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		nats := &server{listeners: map[string]func(){}, unfinished: map[string]bool{"q1": true}}
		activity, names := queues.NewActivity(nats), []string{"first", "broken"}
		for i := range 100 {
			names = append(names, fmt.Sprint("q", i))
		}
		activity.Set(names)
		var followed sync.Map
		go activity.Run(t.Context())
		go activity.Each(t.Context(), func(ctx context.Context, queue string) {
			followed.Store(queue, true)
			<-ctx.Done()
			followed.Delete(queue)
		})
		after := func(wait time.Duration, why string, want ...string) {
			t.Helper()
			time.Sleep(wait)
			synctest.Wait()
			var got []string
			for queue := range followed.Range {
				got = append(got, queue.(string))
			}
			if slices.Sort(got); !slices.Equal(got, append([]string{"broken", "first"}, want...)) {
				t.Fatalf("%s: %v are followed, want %v beside the first and the broken one", why, got, want)
			}
		}
		after(0, "at the start", "q1")
		after(time.Hour, "while a job is unfinished", "q1")
		nats.locked(func() { nats.unfinished["q1"] = false })
		after(12*time.Second, "once it has finished")

		var published func()
		nats.locked(func() { published = nats.listeners["q1"] })
		published()
		after(0, "at a new job", "q1")
		after(12*time.Second, "after that job")

		nats.locked(func() { nats.unfinished["q2"], nats.reconnects = true, 1 })
		after(time.Second, "after a reconnect", "q2")
		nats.locked(func() { nats.unfinished["q3"], nats.looks = true, 0 })
		after(61*time.Second, "when the news of a job is lost", "q2", "q3")
		if nats.locked(func() { published = nats.listeners["q2"] }); published != nil || nats.looks > 250 {
			t.Errorf("an active queue is listened to (%t), or a minute took too many looks (%d)", published != nil, nats.looks)
		}

		activity.Set([]string{"first", "broken", "new"})
		if after(0, "after a change of the queues", "new"); len(nats.listeners) > 0 {
			t.Errorf("%d removed queues are listened to", len(nats.listeners))
		}
	})
}
