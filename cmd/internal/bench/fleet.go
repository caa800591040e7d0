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
func fleet(ctx context.Context, l *lab) error {
	for _, part := range []func(context.Context) error{l.serverCosts, l.moreWorkers, l.deepBacklog} {
		if err := part(ctx); err != nil {
			return err
		}
	}
	return nil
}

// serverCosts does to each server what one job does, with no worker and no program.
func (l *lab) serverCosts(ctx context.Context) error {
	const queue = "costs"
	if err := l.broker.Ensure(ctx, queue, broker.Topology{}); err != nil {
		return err
	}
	body := []byte(`{"language":"python","code":"print(1)"}`)
	inNATS := func(ctx context.Context, _ int) (float64, error) {
		began := time.Now()
		if _, err := l.broker.Publish(ctx, broker.Message{Queue: queue, ID: jobs.NewID(), Body: body}); err != nil {
			return 0, err
		}
		job, err := l.broker.PullJob(queue, time.Minute)
		if job == nil {
			return 0, errors.Join(errors.New("a published job was not delivered"), err)
		}
		defer job.Ack()
		_, queuedErr := l.broker.Queued(ctx, queue, job.ID)
		_, cancelErr := l.broker.Cancelled(ctx, queue, job.ID)
		err = l.broker.PublishResult(ctx, broker.NewResult(queue, job.ID, jobs.StatusSucceeded, nil), job.Seq)
		for _, kind := range []string{jobs.FrameStart, jobs.FrameStdout, jobs.FrameEnd} {
			err = errors.Join(err, l.broker.PublishFrame(queue, job.ID, jobs.Frame{Type: kind}))
		}
		return millisecondsSince(began), errors.Join(queuedErr, cancelErr, err)
	}
	inPostgres := func(ctx context.Context, _ int) (float64, error) {
		began, id := time.Now(), jobs.NewID()
		claim, err := l.store.Claim(ctx, store.ClaimRequest{
			Queue: queue, ID: id, Fingerprint: make([]byte, 32), Submitted: began, Body: body, Token: rand.Int64(), Lease: time.Minute, Attempt: true,
		})
		if err == nil {
			err = l.store.Commit(ctx, claim, broker.NewResult(queue, id, jobs.StatusSucceeded, nil), "")
		}
		return millisecondsSince(began), err
	}
	for _, server := range []baseline{{name: "NATS", try: inNATS}, {name: "Postgres", try: inPostgres}} {
		times, err := together(ctx, l.count(300), 1, server.try)
		if err != nil {
			return err
		}
		most, err := sustained(ctx, inFlight, l.window(6*time.Second), server.try)
		if err != nil {
			return err
		}
		l.record(server.name+": cost of a job", times.median(), "ms")
		l.record(server.name+": alone, it carries", most, "jobs/s")
	}
	return nil
}

func (l *lab) moreWorkers(ctx context.Context) error {
	waiting := printing("bash", "sleep 1; echo %d\n").reusing()
	var workers []*process
	var rates [2]float64
	for round, count := range []int{1, 4} {
		for len(workers) < count {
			worker, err := l.service(ctx, "worker", fourSlots, "SANDPIT_WARM=none")
			if err != nil {
				return err
			}
			workers = append(workers, worker)
		}
		var err error
		// The same callers for each slot, so that the wait in the queue is the same.
		if rates[round], err = sustained(ctx, 2*count*atOnce, l.window(21*time.Second), l.sandpit(waiting, nil)); err != nil {
			return err
		}
		l.record(fmt.Sprintf("jobs that wait 1 s, on %d of 4 workers", count), rates[round], "jobs/s")
	}
	l.record("4 workers / 1", rates[1]/rates[0], "x", atLeast(3.6))
	for _, worker := range workers {
		worker.stop()
	}
	return nil
}

// backlogLoad is a worker's state under a backlog.
type backlogLoad struct{ rate, memoryMB, goroutines, descriptors float64 }

func (l *lab) deepBacklog(ctx context.Context) error {
	var loads [2]backlogLoad
	measured := l.count(2000)
	for round, depth := range []int{l.count(1000), l.count(100_000)} {
		load, err := l.workOff(ctx, fmt.Sprint("backlog", round), depth, measured)
		if err != nil {
			return err
		}
		loads[round] = load
		name := fmt.Sprintf("with %d waiting: ", depth)
		l.record(name+"rate", load.rate, "jobs/s")
		l.record(name+"worker's memory", load.memoryMB, "MB")
		l.record(name+"goroutines", load.goroutines, "")
		l.record(name+"descriptors", load.descriptors, "")
	}
	l.record("rate, deep / shallow", loads[1].rate/loads[0].rate, "x", atLeast(0.9))
	return nil
}

// workOff fills a queue so that depth jobs still wait when a worker has run the measured ones.
func (l *lab) workOff(ctx context.Context, queue string, depth, measured int) (load backlogLoad, err error) {
	if err := l.broker.Ensure(ctx, queue, broker.Topology{}); err != nil {
		return load, err
	}
	work, warmUp := bashEcho.reusing(), measured/4
	_, err = together(ctx, warmUp+measured+depth, 64, func(ctx context.Context, number int) (float64, error) {
		job := work(number).Job
		job.Queue, job.ID, job.Runtime = queue, fmt.Sprint(number), l.Runtime
		message, err := broker.NewMessage(job)
		if err == nil {
			_, err = l.broker.Publish(ctx, message)
		}
		return 0, err
	})
	if err != nil {
		return load, err
	}
	var mutex sync.Mutex
	var arrivals []time.Time
	var wrong error
	results, err := l.conn.Subscribe("sandpit.results."+queue+".*", func(msg *nats.Msg) {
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
	worker, err := l.service(ctx, "worker", fourSlots, "SANDPIT_WARM=none", "SANDPIT_QUEUES="+queue)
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
	load = backlogLoad{memoryMB: worker.residentMB(), goroutines: l.goroutines(ctx, worker), descriptors: worker.descriptors()}
	mutex.Lock()
	defer mutex.Unlock()
	load.rate = float64(measured) / arrivals[warmUp+measured].Sub(arrivals[warmUp]).Seconds()
	return load, wrong
}
