package bench

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
)

// viaGateway times a job as a caller who waits over HTTP sees it.
func (l *lab) viaGateway(gateway *process, work workload) trial {
	return func(ctx context.Context, number int) (float64, error) {
		program, began := work(number), time.Now()
		program.Job.Runtime = cmp.Or(program.Job.Runtime, l.Runtime)
		body, err := json.Marshal(program.Job)
		if err != nil {
			return 0, err
		}
		answer, err := l.request(ctx, http.MethodPost, gateway.url+"/v1/jobs?wait=true", body)
		if err != nil {
			return 0, err
		}
		var result jobs.Result
		err = json.Unmarshal(answer, &result)
		return millisecondsSince(began), cmp.Or(err, program.check(result.Stdout))
	}
}

func overHTTP(ctx context.Context, l *lab) error {
	gateway, err := l.service(ctx, "serve")
	if err != nil {
		return err
	}
	// With fresh sandboxes, their refill would drown the difference.
	work := pythonPrint.reusing()
	worker, err := l.warmWorker(ctx, work, fourSlots)
	if err != nil {
		return err
	}
	// The two take turns, so that both meet the same machine.
	doors := []trial{l.sandpit(work, nil), l.viaGateway(gateway, work)}
	times, err := paced(ctx, 2*l.count(150), l.interval()/3, func(ctx context.Context, number int) (float64, error) {
		return doors[number%2](ctx, number)
	})
	if err != nil {
		return err
	}
	var byDoor [2]sample
	for number, ms := range times {
		byDoor[number%2] = append(byDoor[number%2], ms)
	}
	l.record("p50 over NATS", byDoor[0].median(), "ms")
	l.record("p50 over HTTP", byDoor[1].median(), "ms")
	l.record("HTTP / NATS", byDoor[1].median()/byDoor[0].median(), "x", atMost(1.15))

	reusing, callers := l.viaGateway(gateway, work), l.count(256)
	seconds, err := elapsed(ctx, 4*callers, callers, reusing)
	if err != nil {
		return err
	}
	l.record(fmt.Sprintf("%d waiting callers, each answer checked", callers), float64(4*callers)/seconds, "jobs/s")
	worker.stop()
	return l.holdCallers(ctx, gateway, reusing)
}

// holdCallers lets callers pile up while there is no worker, and then has them all answered.
func (l *lab) holdCallers(ctx context.Context, gateway *process, call trial) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	callers := l.count(2000)
	answered := make(chan error, 1)
	go func() {
		_, err := together(ctx, callers, callers, call)
		answered <- err
	}()
	err := gateway.await(ctx, func() bool {
		backlog, _ := l.broker.Backlog(ctx, jobs.DefaultQueue)
		return backlog.Waiting >= int64(callers) || len(answered) > 0
	})
	if err == nil {
		_, err = l.service(ctx, "worker", fourSlots)
	}
	if err != nil {
		cancel()
	}
	if err := cmp.Or(err, <-answered); err != nil {
		return err
	}
	l.record(fmt.Sprintf("gateway's peak with %d waiting callers", callers), gateway.peakMB(), "MB", atMost(200))
	return nil
}
