package fleet

import (
	"encoding/json"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
)

// retry repeats try until it succeeds, as a client must while servers come and go.
func (f *Fleet) retry(what string, try func() error) {
	f.t.Helper()
	var err error
	defer func() {
		if err != nil {
			f.t.Logf("the last error: %v", err)
		}
	}()
	testenv.Eventually(f.t, what, func() bool { err = try(); return err == nil })
}

// Submit returns once the default queue has accepted the job. It may have published it more than once by then.
func (f *Fleet) Submit(job jobs.Job) {
	f.t.Helper()
	body, err := json.Marshal(job)
	must.Succeed(f.t, err)
	f.publish("sandpit.jobs.default."+job.ID, body)
}

// Cancel returns once the cancel is stored.
func (f *Fleet) Cancel(id string) {
	f.t.Helper()
	f.publish("sandpit.cancel.default."+id, nil)
}

func (f *Fleet) publish(subject string, body []byte) {
	f.t.Helper()
	f.retry(subject+" is accepted", func() error {
		_, err := f.JS.Publish(f.t.Context(), subject, body)
		return err
	})
}

// Unacked counts the jobs that are still in the queue, waiting or taken.
func (f *Fleet) Unacked() (count int) {
	f.t.Helper()
	f.retry("the queue can be read", func() error {
		stream, err := f.JS.Stream(f.t.Context(), JobsStream)
		if err == nil {
			count = int(stream.CachedInfo().State.Msgs)
		}
		return err
	})
	return count
}

// AwaitEmptyQueue returns once every job has been acked, and so must have its result.
func (f *Fleet) AwaitEmptyQueue() {
	f.t.Helper()
	testenv.Eventually(f.t, "the queue is empty", func() bool { return f.Unacked() == 0 })
}

// Published gives every result that has been published for a job, oldest first. A large one is fetched whole.
func (f *Fleet) Published(id string) (results []jobs.Result) {
	f.t.Helper()
	f.retry("the results of "+id+" can be read", func() (err error) {
		results, err = f.published(id)
		return err
	})
	return results
}

func (f *Fleet) published(id string) (results []jobs.Result, err error) {
	ctx := f.t.Context()
	stream, err := f.JS.Stream(ctx, ResultsStream)
	for from := uint64(1); err == nil; {
		var message *jetstream.RawStreamMsg
		message, err = stream.GetMsg(ctx, from, jetstream.WithGetMsgSubject("sandpit.results.default."+id))
		if errors.Is(err, jetstream.ErrMsgNotFound) {
			return results, nil
		}
		if err == nil {
			var result jobs.Result
			result, err = f.decode(message.Data)
			results, from = append(results, result), message.Sequence+1
		}
	}
	return nil, err
}

func (f *Fleet) decode(data []byte) (result jobs.Result, err error) {
	if err := json.Unmarshal(data, &result); err != nil || result.Object == "" {
		return result, err
	}
	bucket, err := f.JS.ObjectStore(f.t.Context(), "sandpit-default")
	if err == nil {
		data, err = bucket.GetBytes(f.t.Context(), result.Object)
	}
	if err != nil {
		return result, fmt.Errorf("object %s: %w", result.Object, err)
	}
	return f.decode(data)
}

// Row is a row of job_history.
type Row struct {
	ID       string
	Status   jobs.Status
	Worker   string
	Attempts int
}

// History gives the rows of job_history that meet an SQL condition, by id.
func (f *Fleet) History(condition string, args ...any) map[string]Row {
	f.t.Helper()
	history := map[string]Row{}
	f.retry("job_history can be read", func() error {
		rows, _ := f.DB.Query(f.t.Context(), "SELECT id, status, worker, attempts FROM job_history WHERE "+condition, args...)
		found, err := pgx.CollectRows(rows, pgx.RowToStructByPos[Row]) // it reports Query's error too
		for _, row := range found {
			history[row.ID] = row
		}
		return err
	})
	return history
}

// Row gives a job's row, or the zero Row if it has none.
func (f *Fleet) Row(id string) Row {
	f.t.Helper()
	return f.History("id = $1", id)[id]
}
