package worker

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/worker/queues"
)

// Queue is a queue that a worker serves.
type Queue struct {
	// Name may be a glob in a QueueList, whose weight and cap each queue that it matches then has.
	Name string
	// Weight is the queue's share of turns while others have jobs waiting too.
	Weight int
	// Cap is the most of its jobs that may run at once on this worker, resting ones too; 0 sets none.
	Cap int
}

// QueueList says which queues a worker serves.
type QueueList []Queue

// ParseQueues reads a list of the form name[:weight[:cap]],...
func ParseQueues(text string) (QueueList, error) {
	const largest = 1_000_000
	var list QueueList
	for entry := range strings.SplitSeq(text, ",") {
		if entry = strings.TrimSpace(entry); entry == "" {
			continue
		}
		parts := strings.SplitN(entry, ":", 3)
		queue := Queue{Name: strings.TrimSpace(parts[0]), Weight: 1}
		if err := queues.CheckPattern(queue.Name); err != nil {
			return nil, err
		}
		for i, part := range parts[1:] {
			number, err := strconv.Atoi(strings.TrimSpace(part))
			if err != nil || number < 1 || number > largest {
				return nil, fmt.Errorf("queue %q: the form is name[:weight[:cap]], with whole numbers from 1 to %d", entry, largest)
			}
			*[]*int{&queue.Weight, &queue.Cap}[i] = number
		}
		if slices.ContainsFunc(list, func(other Queue) bool { return other.Name == queue.Name }) {
			return nil, fmt.Errorf("queue %q is listed twice", queue.Name)
		}
		list = append(list, queue)
	}
	if len(list) == 0 {
		return nil, errors.New("no queue is listed")
	}
	return list, nil
}

// UnmarshalText is ParseQueues.
func (l *QueueList) UnmarshalText(text []byte) (err error) {
	*l, err = ParseQueues(string(text))
	return err
}

// Names lists the queues that are made at start: those that are named, and the default one if a glob matches it.
func (l QueueList) Names() (names []string) {
	for _, queue := range l {
		if !queues.IsPattern(queue.Name) {
			names = append(names, queue.Name)
		}
	}
	if l.Has(jobs.DefaultQueue) && !slices.Contains(names, jobs.DefaultQueue) {
		names = append(names, jobs.DefaultQueue)
	}
	return names
}

// Has reports whether the list names or matches a queue.
func (l QueueList) Has(name string) bool {
	_, found := l.find(name)
	return found
}

// find gives a queue the entry that names it, or else the first that matches it.
func (l QueueList) find(name string) (queue Queue, found bool) {
	i := slices.IndexFunc(l, func(entry Queue) bool { return entry.Name == name })
	if i < 0 {
		i = slices.IndexFunc(l, func(entry Queue) bool { return queues.Matches(entry.Name, name) })
	}
	if i < 0 {
		return queue, false
	}
	return Queue{Name: name, Weight: l[i].Weight, Cap: l[i].Cap}, true
}
