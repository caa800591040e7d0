package broker

import (
	"strings"

	"github.com/nats-io/nats.go"
)

// restingPrefix makes a subject one word longer than a channel's, so that no tenant's account imports it.
const restingPrefix = "sandpit.worker.resting."

// PublishResting tells gateways that a running job has given its slot back. Nothing stores the news,
// and losing it only makes them send other jobs later.
func (b *Broker) PublishResting(queue, id string) error {
	if err := checkAddress(queue, id); err != nil {
		return err
	}
	return b.conn.Publish(restingPrefix+queue+"."+id, nil)
}

// OnResting reports the jobs of every queue that PublishResting names.
func (b *Broker) OnResting(resting func(queue, id string)) (stop func(), err error) {
	return b.subscribe(restingPrefix+"*.>", "", func(msg *nats.Msg) {
		queue, id, _ := strings.Cut(strings.TrimPrefix(msg.Subject, restingPrefix), ".")
		resting(queue, id)
	})
}
