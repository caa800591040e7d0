package janitor

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"
)

func TestARoundComesToEveryQueueOnAnySchedule(t *testing.T) {
	for _, count := range []int{0, 1, leastShare, leastShare + 1, 500, 5000} {
		for _, every := range []time.Duration{10 * time.Second, time.Minute, time.Hour} {
			synctest.Test(t, func(t *testing.T) {
				queues, visited := make([]string, count), map[string]bool{}
				for i := range queues {
					queues[i] = fmt.Sprint(i)
				}
				r := &round{length: 10 * time.Minute}
				for began := time.Now(); time.Since(began) < r.length+every; time.Sleep(every) {
					share := r.share(queues)
					if every < time.Minute && len(share) > max(leastShare, count/50) {
						t.Fatalf("one sweep visits %d of %d queues", len(share), count)
					}
					for _, queue := range share {
						visited[queue] = true
					}
				}
				if len(visited) != count {
					t.Errorf("every %s: %d of %d queues were visited", every, len(visited), count)
				}
			})
		}
	}
}
