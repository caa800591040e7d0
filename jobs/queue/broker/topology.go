package broker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v7"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandpit-run/sandpit/jobs"
)

// A new queue gets these where Topology leaves a field zero.
const (
	DefaultMaxJobs         = 1_000_000
	DefaultMaxBytes        = 512 << 20
	DefaultResultRetention = 24 * time.Hour
	DefaultLease           = 15 * time.Second
)

// NATS reserves each stream's cap in full. These are what a queue's six streams reserve together, by default and if it is small.
const (
	DefaultReserveBytes = DefaultMaxBytes + resultsMaxBytes + outputMaxBytes + cancelMaxBytes + 2*sandboxStreamBytes
	SmallReserveBytes   = DefaultReserveBytes / 32
)

const (
	consumerName    = "workers"
	resultsMaxBytes = 512 << 20
	outputMaxBytes  = 128 << 20
	outputRetention = time.Hour
	cancelMaxBytes  = 128 << 20
	// leastStreamBytes holds the largest message that a server takes by default.
	leastStreamBytes = 2 << 20
	// requiredBucketBytes caps a bucket in an account that allows none without a cap.
	requiredBucketBytes = 4 << 30
	// A repeated job must reach a worker to be answered, so the server's own deduplication is all but off.
	duplicateWindow = 100 * time.Millisecond
)

// Topology sizes a queue. A zero field leaves an existing queue as it is, so a replica that was
// given no setting does not undo another's.
type Topology struct {
	Replicas int
	// MaxJobs and MaxBytes bound the unfinished jobs.
	MaxJobs, MaxBytes int64
	// MaxObjectBytes bounds each of the two buckets, which otherwise have only the server's limit.
	MaxObjectBytes  int64
	ResultRetention time.Duration
	// Lease is how long a job stays with a silent worker.
	Lease time.Duration
	// ReserveBytes scales the caps of the six streams to about this sum, with at least 2 MiB each. MaxBytes still sets that of the jobs.
	ReserveBytes int64
	// Small is a ReserveBytes of SmallReserveBytes for the streams that must be made, and leaves the others as they are.
	Small bool
}

// Ensure creates or updates a queue. Replicas may call it at the same time.
func (b *Broker) Ensure(ctx context.Context, queue string, topology Topology) error {
	if err := jobs.CheckQueue(queue); err != nil {
		return err
	}
	// A replica that loses a race to create, or meets an election, succeeds a moment later.
	pauses := &backoff.ExponentialBackOff{InitialInterval: 150 * time.Millisecond, Multiplier: 1.6, MaxInterval: time.Second}
	_, err := backoff.Retry(ctx, func() (struct{}, error) {
		err := b.ensure(ctx, queue, topology)
		if errors.Is(err, jetstream.ErrJetStreamNotEnabled) || errors.Is(err, jetstream.ErrJetStreamNotEnabledForAccount) {
			err = backoff.Permanent(err)
		}
		return struct{}{}, err
	}, backoff.WithBackOff(pauses), backoff.WithMaxTries(6))
	switch {
	case err == nil:
		return nil
	case errors.Is(err, backoff.ErrPermanent):
		return fmt.Errorf("%w: start nats-server with -js", backoff.AsRetryError(err).LastErr)
	}
	return fmt.Errorf("set up queue %q: %w", queue, backoff.AsRetryError(err).LastErr)
}

func (b *Broker) ensure(ctx context.Context, queue string, topology Topology) error {
	ctx, cancel := context.WithTimeout(ctx, 3*callTimeout)
	defer cancel()
	// A part that was deleted gets the replicas that the rest has, also from a worker that was told no number.
	var like jetstream.StreamConfig
	if stream, err := b.js.Stream(ctx, jobsChannel.stream(queue)); err == nil {
		like.Replicas = stream.CachedInfo().Config.Replicas
	} else if !errors.Is(err, jetstream.ErrStreamNotFound) {
		return err
	}
	objects, err := b.Objects(queue).ensure(ctx, topology, like)
	if err != nil {
		return err
	}
	if err := b.ensureSandboxes(ctx, queue, topology, objects); err != nil {
		return err
	}
	// The jobs stream is last: once it accepts a job, all that its submitter needs exists.
	for _, c := range []channel{resultsChannel, outputChannel, cancelChannel, jobsChannel} {
		config := topology.newStream(c, queue)
		config.Replicas = objects.Replicas
		err := b.ensureStream(ctx, c, config, topology)
		if LacksStorage(err) {
			return fmt.Errorf("%w: NATS reserves each stream's cap in full, and has no %d MiB left for %s; raise its max_file_store, or give queues smaller caps",
				err, config.MaxBytes>>20, config.Name)
		}
		if err != nil {
			return err
		}
	}
	for _, c := range []channel{cancelChannel, jobsChannel} {
		if err := b.ensureConsumer(ctx, c, queue, topology.Lease); err != nil {
			return err
		}
	}
	return b.ensureLayers(ctx, queue, topology, objects)
}

// ensureLayers makes the second bucket like the first, which is all that a queue of an earlier release has.
// NATS reserves a cap in full, and such a queue must go on working, so the cap is halved until it fits in what is left.
func (b *Broker) ensureLayers(ctx context.Context, queue string, topology Topology, objects jetstream.StreamConfig) error {
	const leastBytes = 1 << 20
	for {
		_, err := b.Layers(queue).ensure(ctx, topology, objects)
		if err == nil {
			return nil
		}
		if !LacksStorage(err) {
			return fmt.Errorf("the bucket of layers: %w", err)
		}
		if objects.MaxBytes /= 2; objects.MaxBytes < leastBytes {
			return fmt.Errorf("the bucket of layers: %w; give NATS more storage, or lower SANDPIT_OBJECTS_MAX_MB", err)
		}
		topology.MaxObjectBytes = min(topology.MaxObjectBytes, objects.MaxBytes)
	}
}

// LacksStorage reports whether NATS cannot reserve what a queue's streams may take.
func LacksStorage(err error) bool {
	refusal, ok := errors.AsType[*jetstream.APIError](err)
	// A cluster has one code for every reason not to place a stream, so only the text tells.
	return ok && strings.Contains(refusal.Description, "insufficient storage")
}

func (b *Broker) ensureStream(ctx context.Context, c channel, fresh jetstream.StreamConfig, topology Topology) error {
	stream, err := b.js.Stream(ctx, fresh.Name)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		if (c == outputChannel || c == statesChannel) && fresh.Replicas == 1 && b.serverHasAsyncPersist() {
			// Live output and states are conveniences; their syncs must not delay results.
			fresh.PersistMode = jetstream.AsyncPersistMode
		}
		_, err = b.js.CreateStream(ctx, fresh)
		return err
	}
	if err != nil {
		return err
	}
	old := stream.CachedInfo().Config
	config := topology.resize(c, old)
	// NATS drops the oldest messages of a stream that no longer fits, and those would be work. More may be on their way.
	if held := stream.CachedInfo().State; old.Retention == jetstream.WorkQueuePolicy {
		if int64(held.Bytes) > config.MaxBytes/2 {
			config.MaxBytes = max(config.MaxBytes, old.MaxBytes)
		}
		if int64(held.Msgs) > config.MaxMsgs/2 {
			config.MaxMsgs = max(config.MaxMsgs, old.MaxMsgs)
		}
	}
	if config.Replicas != old.Replicas || config.MaxMsgs != old.MaxMsgs || config.MaxBytes != old.MaxBytes || config.MaxAge != old.MaxAge {
		_, err = b.js.UpdateStream(ctx, config)
	}
	return err
}

func (t Topology) newStream(c channel, queue string) jetstream.StreamConfig {
	if t.Small {
		t.ReserveBytes = cmp.Or(t.ReserveBytes, SmallReserveBytes)
	}
	return t.resize(c, defaultStream(c, queue))
}

func defaultStream(c channel, queue string) jetstream.StreamConfig {
	config := jetstream.StreamConfig{
		Name:       c.stream(queue),
		Subjects:   []string{c.subject(queue, ">")},
		Storage:    jetstream.FileStorage,
		Replicas:   1,
		Duplicates: duplicateWindow,
	}
	switch c {
	case jobsChannel:
		config.Retention, config.Discard = jetstream.WorkQueuePolicy, jetstream.DiscardNew
		config.MaxMsgs, config.MaxBytes = DefaultMaxJobs, DefaultMaxBytes
	case cancelChannel:
		config.Retention, config.Discard = jetstream.WorkQueuePolicy, jetstream.DiscardNew
		config.MaxBytes, config.MaxMsgSize = cancelMaxBytes, 4096
	case sandboxesChannel:
		config.Retention, config.Discard = jetstream.WorkQueuePolicy, jetstream.DiscardNew
		config.Subjects, config.MaxBytes = append(config.Subjects, endChannel.subject(queue, ">")), sandboxStreamBytes
	case statesChannel:
		config.MaxBytes, config.MaxAge = sandboxStreamBytes, DefaultResultRetention
	case resultsChannel:
		config.MaxBytes, config.MaxAge = resultsMaxBytes, DefaultResultRetention
	default:
		config.MaxBytes, config.MaxAge = outputMaxBytes, outputRetention
	}
	return config
}

func (t Topology) resize(c channel, config jetstream.StreamConfig) jetstream.StreamConfig {
	if config.PersistMode != jetstream.AsyncPersistMode {
		config.Replicas = cmp.Or(t.Replicas, config.Replicas)
	}
	if t.ReserveBytes > 0 {
		share := float64(defaultStream(c, "").MaxBytes) / DefaultReserveBytes
		config.MaxBytes = max(int64(math.Round(share*float64(t.ReserveBytes))), leastStreamBytes)
	}
	if c == jobsChannel {
		config.MaxMsgs = cmp.Or(t.MaxJobs, config.MaxMsgs)
		config.MaxBytes = cmp.Or(t.MaxBytes, config.MaxBytes)
	}
	if c == resultsChannel {
		config.MaxAge = cmp.Or(t.ResultRetention, config.MaxAge)
	}
	return config
}

func (b *Broker) serverHasAsyncPersist() bool {
	var major, minor int
	_, err := fmt.Sscanf(b.conn.ConnectedServerVersion(), "%d.%d", &major, &minor)
	return err == nil && (major > 2 || minor >= 12)
}

func (b *Broker) ensureConsumer(ctx context.Context, c channel, queue string, lease time.Duration) error {
	stream, unacked := c.stream(queue), -1
	if c == sandboxesChannel {
		unacked = 1 // An end must not overtake the request that it ends.
	}
	consumer, err := b.js.Consumer(ctx, stream, consumerName)
	if err == nil && (lease == 0 || consumer.CachedInfo().Config.AckWait == lease) {
		return nil
	}
	if err != nil && !errors.Is(err, jetstream.ErrConsumerNotFound) {
		return err
	}
	_, err = b.js.CreateOrUpdateConsumer(ctx, stream, jetstream.ConsumerConfig{
		Durable:   consumerName,
		AckPolicy: jetstream.AckExplicitPolicy,
		AckWait:   cmp.Or(lease, DefaultLease),
		// Attempts are counted in Postgres: a delivery may be a hand-back, which is free.
		MaxDeliver:    -1,
		MaxAckPending: unacked,
		MaxWaiting:    16384,
	})
	return err
}

// ensure gives a new bucket the replicas and cap of like, where the topology sets none.
func (k Bucket) ensure(ctx context.Context, topology Topology, like jetstream.StreamConfig) (config jetstream.StreamConfig, err error) {
	b := k.broker
	stream, err := b.js.Stream(ctx, k.stream())
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		_, err = CreateBucket(ctx, b.js, jetstream.ObjectStoreConfig{
			Bucket: k.name, Replicas: cmp.Or(topology.Replicas, like.Replicas), MaxBytes: cmp.Or(topology.MaxObjectBytes, like.MaxBytes),
		})
		if err != nil {
			return config, err
		}
		stream, err = b.js.Stream(ctx, k.stream())
	}
	if err != nil {
		return config, err
	}
	old := stream.CachedInfo().Config
	config = old
	config.Replicas = cmp.Or(topology.Replicas, old.Replicas)
	config.MaxBytes = cmp.Or(topology.MaxObjectBytes, old.MaxBytes)
	// A direct get may reach a replica that lags, and report a stored object as missing.
	config.AllowDirect = false
	if config.Replicas != old.Replicas || config.MaxBytes != old.MaxBytes || old.AllowDirect {
		_, err = b.js.UpdateStream(ctx, config)
	}
	return config, err
}

// CreateBucket makes a bucket. One that was given no cap gets one if the NATS account has max_bytes_required.
func CreateBucket(ctx context.Context, js jetstream.JetStream, config jetstream.ObjectStoreConfig) (jetstream.ObjectStore, error) {
	const maxBytesRequired jetstream.ErrorCode = 10113
	bucket, err := js.CreateObjectStore(ctx, config)
	if refusal, ok := errors.AsType[*jetstream.APIError](err); !ok || refusal.ErrorCode != maxBytesRequired {
		return bucket, err
	}
	account, err := js.AccountInfo(ctx)
	if err != nil {
		return nil, err
	}
	limits := account.Limits
	if tier, ok := account.Tiers[fmt.Sprintf("R%d", max(config.Replicas, 1))]; ok {
		limits = tier.Limits
	}
	// A cap is reserved in full, so it leaves most of the account to the other streams.
	config.MaxBytes = requiredBucketBytes
	for _, limit := range []int64{limits.MaxStore / 8, limits.StoreMaxStreamBytes} {
		if limit > 0 {
			config.MaxBytes = min(config.MaxBytes, limit)
		}
	}
	return js.CreateObjectStore(ctx, config)
}

// Queues lists every queue that exists, sorted.
func (b *Broker) Queues(ctx context.Context) ([]string, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	var queues []string
	names := b.js.StreamNames(ctx)
	for name := range names.Name() {
		if queue, ok := strings.CutPrefix(name, jobsChannel.stream("")); ok {
			queues = append(queues, queue)
		}
	}
	slices.Sort(queues)
	return queues, names.Err()
}

// Backlog is the state of a queue.
type Backlog struct {
	// Waiting jobs have not been pulled yet; Taken ones are running, or were handed back.
	Waiting, Taken int64
	// Retaken are those of Taken that have been delivered more than once.
	Retaken int64
	// Oldest is when the first waiting job was submitted. With only retaken ones, it is of the first unfinished job.
	Oldest time.Time
}

// Backlog reads the state of a queue.
func (b *Broker) Backlog(ctx context.Context, queue string) (Backlog, error) {
	consumer, err := b.consumer(ctx, jobsChannel, queue)
	if err != nil {
		return Backlog{}, err
	}
	info := consumer.CachedInfo()
	backlog := Backlog{Waiting: int64(info.NumPending), Taken: int64(info.NumAckPending)}
	backlog.Retaken = min(int64(info.NumRedelivered), backlog.Taken)
	from := info.Delivered.Stream + 1
	if backlog.Waiting == 0 {
		if from = 1; backlog.Retaken == 0 {
			return backlog, nil
		}
	}
	first, err := b.next(ctx, jobsChannel, queue, ">", from)
	if errors.Is(err, ErrNotFound) {
		return backlog, nil
	}
	if err != nil {
		return Backlog{}, err
	}
	backlog.Oldest = first.Time
	return backlog, nil
}

func (b *Broker) consumer(ctx context.Context, c channel, queue string) (jetstream.Consumer, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	consumer, err := b.js.Consumer(ctx, c.stream(queue), consumerName)
	if errors.Is(err, jetstream.ErrStreamNotFound) || errors.Is(err, jetstream.ErrConsumerNotFound) {
		return nil, unknownQueue(queue)
	}
	return consumer, err
}
