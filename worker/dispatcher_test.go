package worker

import (
	"context"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/worker/internal/capacity"
)

// backlogs stands for queues, with the number of jobs that wait in each.
type backlogs map[string]*atomic.Int64

func (b backlogs) PullJob(queue string, wait time.Duration) (*broker.Delivery, error) {
	if b[queue].Load() == 0 {
		time.Sleep(wait)
		return nil, nil
	}
	return &broker.Delivery{Message: broker.Message{Queue: queue}, More: b[queue].Add(-1) > 0}, nil
}

// turns runs jobs of one second each, and gives the queues' names in the order of the starts.
func turns(t *testing.T, slots int, queues []Queue, scenario func(waiting backlogs)) (order string) {
	synctest.Test(t, func(t *testing.T) {
		waiting := backlogs{}
		for _, queue := range queues {
			waiting[queue.Name] = &atomic.Int64{}
		}
		d := newDispatcher(waiting, func() ([]Queue, <-chan struct{}) { return queues, nil }, capacity.NewSlots(capacity.SlotsConfig{Count: slots}))
		d.paused = func(string) bool { return false }
		ctx, stop := context.WithCancel(t.Context())
		go func() {
			scenario(waiting)
			stop()
		}()
		synctest.Wait()
		var running atomic.Int64
		d.run(ctx, func(delivery *broker.Delivery, _ *capacity.Slot, done func()) {
			if order += delivery.Queue; running.Add(1) > int64(slots) {
				t.Error("more jobs than slots")
			}
			time.AfterFunc(time.Second, func() { running.Add(-1); done() })
		})
	})
	return order
}

func TestQueuesTakeWeightedTurns(t *testing.T) {
	order := turns(t, 4, []Queue{{Name: "a", Weight: 3}, {Name: "b", Weight: 1}}, func(waiting backlogs) {
		waiting["a"].Store(1e6)
		waiting["b"].Store(1e6)
		time.Sleep(99500 * time.Millisecond)
	})
	if a, b := strings.Count(order, "a"), strings.Count(order, "b"); a+b != 400 || a < 298 || a > 302 {
		t.Fatalf("a ran %d jobs, b %d", a, b)
	}
}

func TestACapLeavesSlotsFree(t *testing.T) {
	order := turns(t, 4, []Queue{{Name: "a", Cap: 1}, {Name: "b"}}, func(waiting backlogs) {
		waiting["a"].Store(1e6)
		time.Sleep(9500 * time.Millisecond)
	})
	if len(order) != 10 {
		t.Fatalf("one slot for 10 s ran %q", order)
	}
}

func TestAQuietQueueGetsTheNextSlotAndNoMore(t *testing.T) {
	order := turns(t, 1, []Queue{{Name: "b", Weight: 10}, {Name: "i"}}, func(waiting backlogs) {
		waiting["b"].Store(10000)
		time.Sleep(50500 * time.Millisecond)
		waiting["i"].Store(100)
		time.Sleep(11 * time.Second)
	})
	if late := order[51:]; !strings.Contains(late[:2], "i") || strings.Count(late, "i") > 2 {
		t.Fatalf("after the quiet queue woke: %q", late)
	}
}
