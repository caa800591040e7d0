package batch

import (
	"context"
	"encoding/json"
	"slices"
	"sync"

	"github.com/nats-io/nats.go"
)

func stopSubject(queue string) string { return "sandpit.stop." + queue + ".labels" }

// Stop tells the running batches to cancel the jobs with these labels that they have yet to submit to a queue.
func Stop(ctx context.Context, b Broker, queue string, labels map[string]string) error {
	notice, err := json.Marshal(labels)
	if err == nil {
		err = b.JetStream().Conn().Publish(stopSubject(queue), notice)
	}
	if err != nil {
		return err
	}
	return b.Flush(ctx)
}

// stops collects the labels that Stop has published, for each queue that the batch uses.
type stops struct {
	conn          *nats.Conn
	subscriptions map[string]*nats.Subscription

	mutex  sync.Mutex
	labels map[string][]map[string]string
}

func newStops(b Broker) *stops {
	return &stops{conn: b.JetStream().Conn(), subscriptions: map[string]*nats.Subscription{}, labels: map[string][]map[string]string{}}
}

// match reports whether a job is to be cancelled. It subscribes to a queue's notices at its first job with labels.
func (s *stops) match(queue string, labels map[string]string) (bool, error) {
	if len(labels) > 0 && s.subscriptions[queue] == nil {
		subscription, err := s.conn.Subscribe(stopSubject(queue), func(notice *nats.Msg) { s.record(queue, notice.Data) })
		if err != nil {
			return false, err
		}
		s.subscriptions[queue] = subscription
	}
	s.mutex.Lock()
	defer s.mutex.Unlock()
	return slices.ContainsFunc(s.labels[queue], func(wanted map[string]string) bool {
		for name, value := range wanted {
			if own, has := labels[name]; !has || own != value {
				return false
			}
		}
		return true
	}), nil
}

func (s *stops) record(queue string, notice []byte) {
	var labels map[string]string
	if json.Unmarshal(notice, &labels) != nil || len(labels) == 0 {
		return
	}
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.labels[queue] = append(s.labels[queue], labels)
}

func (s *stops) close() {
	for _, subscription := range s.subscriptions {
		_ = subscription.Unsubscribe() // it fails only if the connection is closed
	}
}
