package main

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

// queueFlag names the queue that a command is about.
type queueFlag struct {
	Queue queueName `short:"q" env:"SANDPIT_QUEUE" placeholder:"NAME" help:"The queue that client commands use."`
}

type queueName string

// UnmarshalText checks the name.
func (n *queueName) UnmarshalText(text []byte) error {
	*n = queueName(text)
	return jobs.CheckQueue(string(text))
}

func (f queueFlag) name() string {
	if f.Queue == "" {
		return jobs.DefaultQueue
	}
	return string(f.Queue)
}

// find gives a job's state. With no queue named, an id that the default queue lacks may be in exactly one other.
func (f queueFlag) find(ctx context.Context, servers *servers, id string) (jobs.Result, error) {
	result, missing := servers.get(ctx, f.name(), id)
	if f.Queue != "" || !absent(missing) {
		return result, missing
	}
	queues, err := servers.broker.Queues(ctx)
	if err != nil {
		return result, missing
	}
	var holders []string
	for _, queue := range queues {
		if queue == jobs.DefaultQueue {
			continue
		}
		if state, err := servers.get(ctx, queue, id); err == nil {
			result, holders = state, append(holders, queue)
		} else if !absent(err) {
			return state, fmt.Errorf("queue %s: %w", queue, err)
		}
	}
	switch len(holders) {
	case 0:
		return result, fmt.Errorf("job %q: %w in any queue", id, broker.ErrNotFound)
	case 1:
		return result, nil
	}
	return result, fmt.Errorf("the queues %s each have a job %q: give --queue", strings.Join(holders, " and "), id)
}

// absent tells a job that is not there from a lookup that failed.
func absent(err error) bool {
	return errors.Is(err, broker.ErrNotFound) || errors.Is(err, broker.ErrUnknownQueue)
}
