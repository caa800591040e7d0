package worker

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/sandpit-run/sandpit/jobs"
)

// Queue is a queue that a worker serves.
type Queue struct {
	Name string
	// Weight is the queue's share of turns while others have jobs waiting too.
	Weight int
	// Cap is the most slots that its jobs may hold on this worker; 0 is all.
	Cap int
}

// ParseQueues reads a list of the form name[:weight[:cap]],...
func ParseQueues(list string) ([]Queue, error) {
	const largest = 1_000_000
	var queues []Queue
	for entry := range strings.SplitSeq(list, ",") {
		if entry = strings.TrimSpace(entry); entry == "" {
			continue
		}
		parts := strings.SplitN(entry, ":", 3)
		queue := Queue{Name: strings.TrimSpace(parts[0]), Weight: 1}
		if err := jobs.CheckQueue(queue.Name); err != nil {
			return nil, err
		}
		for i, part := range parts[1:] {
			number, err := strconv.Atoi(strings.TrimSpace(part))
			if err != nil || number < 1 || number > largest {
				return nil, fmt.Errorf("queue %q: the form is name[:weight[:cap]], with whole numbers from 1 to %d", entry, largest)
			}
			*[]*int{&queue.Weight, &queue.Cap}[i] = number
		}
		if slices.ContainsFunc(queues, func(other Queue) bool { return other.Name == queue.Name }) {
			return nil, fmt.Errorf("queue %q is listed twice", queue.Name)
		}
		queues = append(queues, queue)
	}
	if len(queues) == 0 {
		return nil, errors.New("no queue is listed")
	}
	return queues, nil
}
