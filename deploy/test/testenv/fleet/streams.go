package fleet

import (
	"errors"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandpit-run/sandpit/jobs"
)

// The streams of the default queue.
const (
	JobsStream    = "SANDPIT_JOBS_default"
	ResultsStream = "SANDPIT_RESULTS_default"
	OutputStream  = "SANDPIT_OUTPUT_default"
)

// Queued gives the ids of the jobs that are still in the queue, waiting or taken.
func (f *Fleet) Queued() (ids []string) {
	f.t.Helper()
	const prefix = "sandpit.jobs.default."
	f.retry("the queue can be listed", func() error {
		stream, err := f.JS.Stream(f.t.Context(), JobsStream)
		if err != nil {
			return err
		}
		info, err := stream.Info(f.t.Context(), jetstream.WithSubjectFilter(prefix+">"))
		if err == nil {
			for subject := range info.State.Subjects {
				ids = append(ids, strings.TrimPrefix(subject, prefix))
			}
		}
		return err
	})
	return ids
}

// DeleteStream returns once a worker has made the stream again.
func (f *Fleet) DeleteStream(name string) {
	f.t.Helper()
	var created time.Time
	f.retry(name+" is deleted, and made again", func() error {
		stream, err := f.JS.Stream(f.t.Context(), name)
		if err != nil {
			return err
		}
		if created.IsZero() {
			created = stream.CachedInfo().Created
		}
		if stream.CachedInfo().Created.Sub(created) > time.Second {
			if replicas := stream.CachedInfo().Config.Replicas; replicas != len(f.NATS) {
				f.t.Errorf("%s is back with %d replicas", name, replicas)
			}
			return nil
		}
		return errors.Join(f.JS.DeleteStream(f.t.Context(), name), errors.New("it is not back yet"))
	})
}

// ResultsAfter gives each result that has been published after a sequence, in order, and returns the last sequence. A large one is fetched whole.
func (f *Fleet) ResultsAfter(seq uint64, each func(jobs.Result)) (last uint64) {
	f.t.Helper()
	f.retry("the results can be read", func() error {
		ctx := f.t.Context()
		stream, err := f.JS.Stream(ctx, ResultsStream)
		if err != nil || stream.CachedInfo().State.LastSeq <= seq {
			return err
		}
		end := stream.CachedInfo().State.LastSeq
		consumer, err := stream.CreateConsumer(ctx, jetstream.ConsumerConfig{
			DeliverPolicy: jetstream.DeliverByStartSequencePolicy, OptStartSeq: seq + 1, AckPolicy: jetstream.AckNonePolicy, MemoryStorage: true, Replicas: 1,
		})
		if err != nil {
			return err
		}
		batch, err := consumer.Fetch(int(end-seq), jetstream.FetchMaxWait(5*time.Second))
		if err != nil {
			return err
		}
		for message := range batch.Messages() {
			result, err := f.decode(message.Data())
			if meta, _ := message.Metadata(); err != nil || meta == nil || meta.Sequence.Stream != seq+1 {
				return errors.Join(err, errors.New("a result was missed"))
			}
			each(result)
			seq++
		}
		if seq < end {
			return errors.Join(batch.Error(), errors.New("some results have not come"))
		}
		return nil
	})
	return seq
}
