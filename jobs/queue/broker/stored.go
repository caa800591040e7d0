package broker

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// selector picks a stored message: the first on a subject from Seq on, or the last on one.
type selector struct {
	Seq  uint64 `json:"seq,omitempty"`
	Next string `json:"next_by_subj,omitempty"`
	Last string `json:"last_by_subj,omitempty"`
}

// next reads the first stored message for id, which may be ">", at or after seq.
func (b *Broker) next(ctx context.Context, c channel, queue, id string, seq uint64) (*jetstream.RawStreamMsg, error) {
	return b.stored(ctx, c.stream(queue), queue, selector{Seq: max(seq, 1), Next: c.subject(queue, id)})
}

func (b *Broker) last(ctx context.Context, c channel, queue, id string) (*jetstream.RawStreamMsg, error) {
	return b.stored(ctx, c.stream(queue), queue, selector{Last: c.subject(queue, id)})
}

// stored asks the stream's leader. The library's GetMsg fails on a message whose headers do not
// parse, and any publisher can store one.
func (b *Broker) stored(ctx context.Context, stream, queue string, which selector) (*jetstream.RawStreamMsg, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	request, err := json.Marshal(which)
	if err != nil {
		return nil, err
	}
	reply, err := b.conn.RequestWithContext(ctx, jetstream.DefaultAPIPrefix+"STREAM.MSG.GET."+stream, request)
	if err != nil {
		return nil, err
	}
	var answer struct {
		Error   *jetstream.APIError
		Message struct {
			Subject    string
			Seq        uint64
			Hdrs, Data []byte
			Time       time.Time
		}
	}
	switch err := json.Unmarshal(reply.Data, &answer); {
	case err != nil:
		return nil, fmt.Errorf("read a stored message: %w", err)
	case answer.Error == nil:
	case answer.Error.ErrorCode == jetstream.JSErrCodeMessageNotFound:
		return nil, ErrNotFound
	case answer.Error.ErrorCode == jetstream.JSErrCodeStreamNotFound:
		return nil, unknownQueue(queue)
	default:
		return nil, answer.Error
	}
	found := answer.Message
	msg := &jetstream.RawStreamMsg{Subject: found.Subject, Sequence: found.Seq, Data: found.Data, Time: found.Time}
	if len(found.Hdrs) > 0 {
		msg.Header, _ = nats.DecodeHeadersMsg(found.Hdrs)
	}
	return msg, nil
}
