package bench

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
)

// fleet measures how far the queue and the database carry, and what more workers add.
func fleet(ctx context.Context, s *stack) error {
	for _, part := range []func(context.Context) error{s.serverCosts, s.moreWorkers, s.deepBacklog} {
		if err := part(ctx); err != nil {
			return err
		}
	}
	return nil
}

// serverCosts does to each server what one job does, with no worker and no program.
func (s *stack) serverCosts(ctx context.Context) error {
	const queue = "costs"
	if err := s.broker.Ensure(ctx, queue, broker.Topology{}); err != nil {
		return err
	}
	body := []byte(`{"language":"python","code":"print(1)"}`)
	inNATS := func(ctx context.Context, _ int) (float64, error) {
		began := time.Now()
		if _, err := s.broker.Publish(ctx, broker.Message{Queue: queue, ID: jobs.NewID(), Body: body}); err != nil {
			return 0, err
		}
		job, err := s.broker.PullJob(queue, time.Minute)
		if job == nil {
			return 0, errors.Join(errors.New("a published job was not delivered"), err)
		}
		defer job.Ack()
		_, queuedErr := s.broker.Queued(ctx, queue, job.ID)
		_, cancelErr := s.broker.Cancelled(ctx, queue, job.ID)
		err = s.broker.PublishResult(ctx, broker.NewResult(queue, job.ID, jobs.StatusSucceeded, nil), job.Seq)
		for _, kind := range []string{jobs.FrameStart, jobs.FrameStdout, jobs.FrameEnd} {
			err = errors.Join(err, s.broker.PublishFrame(queue, job.ID, jobs.Frame{Type: kind}))
		}
		return millisecondsSince(began), errors.Join(queuedErr, cancelErr, err)
	}
	inPostgres := func(ctx context.Context, _ int) (float64, error) {
		began, id := time.Now(), jobs.NewID()
		claim, err := s.store.Claim(ctx, store.ClaimRequest{
			Queue: queue, ID: id, Fingerprint: make([]byte, 32), Submitted: began, Body: body, Token: rand.Int64(), Lease: time.Minute, Attempt: true,
		})
		if err == nil {
			err = s.store.Commit(ctx, claim, broker.NewResult(queue, id, jobs.StatusSucceeded, nil), "")
		}
		return millisecondsSince(began), err
	}
	for _, server := range []baseline{{name: "NATS", try: inNATS}, {name: "Postgres", try: inPostgres}} {
		times, err := together(ctx, s.count(300), 1, server.try)
		if err != nil {
			return err
		}
		most, err := sustained(ctx, inFlight, s.window(6*time.Second), server.try)
		if err != nil {
			return err
		}
		s.record(server.name+": cost of a job", times.median(), "ms")
		s.record(server.name+": alone, it carries", most, "jobs/s")
	}
	return nil
}

func (s *stack) moreWorkers(ctx context.Context) error {
	waiting := printing("bash", "sleep 1; echo %d\n").reusing()
	var workers []*process
	var rates [2]float64
	for round, count := range []int{1, 4} {
		for len(workers) < count {
			worker, err := s.service(ctx, "worker", fourSlots, "SANDPIT_WARM=none")
			if err != nil {
				return err
			}
			workers = append(workers, worker)
		}
		var err error
		// Each slot gets the same number of callers, so that the wait in the queue is the same.
		if rates[round], err = sustained(ctx, 2*count*atOnce, s.window(21*time.Second), s.sandpit(waiting, nil)); err != nil {
			return err
		}
		s.record(fmt.Sprintf("jobs that wait 1 s, on %d of 4 workers", count), rates[round], "jobs/s")
	}
	s.record("4 workers / 1", rates[1]/rates[0], "x", atLeast(3.6))
	for _, worker := range workers {
		worker.stop()
	}
	return nil
}

// backlogLoad is a worker's state under a backlog.
type backlogLoad struct{ rate, memoryMB, goroutines, descriptors float64 }

func (s *stack) deepBacklog(ctx context.Context) error {
	var loads [2]backlogLoad
	measured := s.count(2000)
	for round, depth := range []int{s.count(1000), s.count(100_000)} {
		load, err := s.drainBacklog(ctx, fmt.Sprint("backlog", round), depth, measured)
		if err != nil {
			return err
		}
		loads[round] = load
		name := fmt.Sprintf("with %d waiting: ", depth)
		s.record(name+"rate", load.rate, "jobs/s")
		s.record(name+"worker's memory", load.memoryMB, "MB")
		s.record(name+"goroutines", load.goroutines, "")
		s.record(name+"descriptors", load.descriptors, "")
	}
	s.record("rate, deep / shallow", loads[1].rate/loads[0].rate, "x", atLeast(0.9))
	return nil
}

// drainBacklog fills a queue so that depth jobs still wait when a worker has run the measured ones.
func (s *stack) drainBacklog(ctx context.Context, queue string, depth, measured int) (load backlogLoad, err error) {
	if err := s.broker.Ensure(ctx, queue, broker.Topology{}); err != nil {
		return load, err
	}
	work, warmUp := bashEcho.reusing(), measured/4
	_, err = together(ctx, warmUp+measured+depth, 64, func(ctx context.Context, number int) (float64, error) {
		job := work(number).Job
		job.Queue, job.ID, job.Runtime = queue, fmt.Sprint(number), s.Runtime
		message, err := broker.NewMessage(job)
		if err == nil {
			_, err = s.broker.Publish(ctx, message)
		}
		return 0, err
	})
	if err != nil {
		return load, err
	}
	var mutex sync.Mutex
	var arrivals []time.Time
	var wrong error
	results, err := s.conn.Subscribe("sandpit.results."+queue+".*", func(msg *nats.Msg) {
		mutex.Lock()
		defer mutex.Unlock()
		var result jobs.Result
		if arrivals = append(arrivals, time.Now()); json.Unmarshal(msg.Data, &result) != nil || result.Stdout != result.ID+"\n" {
			wrong = fmt.Errorf("wrong result: %.300s", msg.Data)
		}
	})
	if err != nil {
		return load, err
	}
	defer func() { err = errors.Join(err, results.Unsubscribe()) }()
	worker, err := s.service(ctx, "worker", fourSlots, "SANDPIT_WARM=none", "SANDPIT_QUEUES="+queue)
	if err != nil {
		return load, err
	}
	defer worker.stop()
	err = worker.await(ctx, func() bool {
		mutex.Lock()
		defer mutex.Unlock()
		return len(arrivals) > warmUp+measured
	})
	if err != nil {
		return load, err
	}
	load = backlogLoad{memoryMB: worker.residentMB(), goroutines: s.goroutines(ctx, worker), descriptors: worker.descriptors()}
	mutex.Lock()
	defer mutex.Unlock()
	load.rate = float64(measured) / arrivals[warmUp+measured].Sub(arrivals[warmUp]).Seconds()
	return load, wrong
}
