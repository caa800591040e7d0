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
func (s *stack) viaGateway(gateway *process, work workload) trial {
	return func(ctx context.Context, number int) (float64, error) {
		program, began := work(number), time.Now()
		program.Job.Runtime = cmp.Or(program.Job.Runtime, s.Runtime)
		body, err := json.Marshal(program.Job)
		if err != nil {
			return 0, err
		}
		answer, err := s.request(ctx, http.MethodPost, gateway.url+"/v1/jobs?wait=true", body)
		if err != nil {
			return 0, err
		}
		var result jobs.Result
		err = json.Unmarshal(answer, &result)
		return millisecondsSince(began), cmp.Or(err, program.check(result.Stdout))
	}
}

func overHTTP(ctx context.Context, s *stack) error {
	gateway, err := s.service(ctx, "serve")
	if err != nil {
		return err
	}
	// With fresh sandboxes, their refill would drown the difference.
	work := pythonPrint.reusing()
	worker, err := s.warmWorker(ctx, work, fourSlots)
	if err != nil {
		return err
	}
	// The two take turns, so that both meet the same machine.
	transports := []trial{s.sandpit(work, nil), s.viaGateway(gateway, work)}
	times, err := paced(ctx, 2*s.count(150), s.interval()/3, func(ctx context.Context, number int) (float64, error) {
		return transports[number%2](ctx, number)
	})
	if err != nil {
		return err
	}
	var byTransport [2]sample
	for number, ms := range times {
		byTransport[number%2] = append(byTransport[number%2], ms)
	}
	s.record("p50 over NATS", byTransport[0].median(), "ms")
	s.record("p50 over HTTP", byTransport[1].median(), "ms")
	s.record("HTTP / NATS", byTransport[1].median()/byTransport[0].median(), "x", atMost(1.15))

	reusing, callers := s.viaGateway(gateway, work), s.count(256)
	seconds, err := elapsed(ctx, 4*callers, callers, reusing)
	if err != nil {
		return err
	}
	s.record(fmt.Sprintf("%d waiting callers, each answer checked", callers), float64(4*callers)/seconds, "jobs/s")
	worker.stop()
	return s.holdCallers(ctx, gateway, reusing)
}

// holdCallers lets callers pile up while there is no worker, and then has them all answered.
func (s *stack) holdCallers(ctx context.Context, gateway *process, call trial) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	callers := s.count(2000)
	answered := make(chan error, 1)
	go func() {
		_, err := together(ctx, callers, callers, call)
		answered <- err
	}()
	err := gateway.await(ctx, func() bool {
		backlog, _ := s.broker.Backlog(ctx, jobs.DefaultQueue)
		return backlog.Waiting >= int64(callers) || len(answered) > 0
	})
	if err == nil {
		_, err = s.service(ctx, "worker", fourSlots)
	}
	if err != nil {
		cancel()
	}
	if err := cmp.Or(err, <-answered); err != nil {
		return err
	}
	s.record(fmt.Sprintf("gateway's peak with %d waiting callers", callers), gateway.peakMB(), "MB", atMost(200))
	return nil
}
