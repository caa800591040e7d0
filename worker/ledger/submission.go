package ledger

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/jsonstream"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

// Submission is a job message, read.
type Submission struct {
	broker.Message
	// Job has its id and queue set. Of an invalid job it holds no more than labels and language.
	Job jobs.Job
	// Invalid says why the job must be rejected, or is nil.
	Invalid error
	// Fingerprint is the same for the same job, however its JSON is laid out.
	Fingerprint []byte
}

// Read decodes a message. An error is a fault of ours; a fault of the job is in Invalid.
func (l *Ledger) Read(ctx context.Context, message broker.Message) (Submission, error) {
	job, err := l.decode(ctx, message)
	if isInvalid(err) {
		return l.readInvalid(ctx, message, err)
	}
	if err != nil {
		return Submission{}, err
	}
	// Stored fingerprints are of what a json.Encoder writes: with HTML escapes, and a final newline.
	hash := sha256.New()
	if err := jsonstream.Encode(hash, job, true); err != nil {
		return Submission{}, err
	}
	hash.Write([]byte("\n"))
	return Submission{Message: message, Job: job, Fingerprint: hash.Sum(nil)}, nil
}

// readInvalid knows a job by its text, or by its pointer if that leads nowhere.
func (l *Ledger) readInvalid(ctx context.Context, message broker.Message, cause error) (Submission, error) {
	submission := Submission{Message: message, Invalid: cause}
	read := func(text io.Reader, _ int64) error {
		hash := sha256.New()
		outline, err := jsonstream.ReadOutline(io.TeeReader(text, hash))
		if err == nil {
			submission.Job, submission.Fingerprint = glance(outline), hash.Sum(nil)
			submission.Job.Queue, submission.Job.ID = message.Queue, message.ID
		}
		return err
	}
	err := l.Broker.ReadJob(ctx, message.Queue, message.Body, read)
	if isInvalid(err) {
		submission.Invalid, err = err, read(bytes.NewReader(message.Body), 0)
	}
	if err != nil {
		return Submission{}, err
	}
	return submission, nil
}

func (l *Ledger) decode(ctx context.Context, message broker.Message) (job jobs.Job, err error) {
	if message.Large != nil {
		return *message.Large, nil
	}
	if err := jobs.CheckID(message.ID); err != nil {
		return jobs.Job{}, err
	}
	err = l.Broker.ReadJob(ctx, message.Queue, message.Body, func(text io.Reader, _ int64) (err error) {
		job, err = broker.DecodeJob(text)
		return err
	})
	if err != nil {
		return jobs.Job{}, err
	}
	if err := message.CheckAddress(job.Queue, job.ID); err != nil {
		return jobs.Job{}, err
	}
	job.Queue, job.ID = message.Queue, message.ID
	return job, nil
}

// Glance takes the labels and language from a job that may be invalid, so that its row can still be found.
func Glance(body []byte) jobs.Job {
	outline, _ := jsonstream.ReadOutline(bytes.NewReader(body)) // This reader cannot fail.
	return glance(outline)
}

func glance(outline *jsonstream.Outline) jobs.Job {
	var seen struct {
		Labels   json.RawMessage
		Language string
	}
	// Whatever could be read is enough.
	_ = json.Unmarshal(bytes.TrimPrefix(outline.Text, []byte("\ufeff")), &seen)
	// Valid labels fit, even with every letter escaped. Millions of them must not become a map.
	const longestLabels = 512 << 10
	var labels map[string]string
	if len(seen.Labels) <= longestLabels {
		_ = outline.Unmarshal(seen.Labels, &labels)
	}
	if (jobs.Job{Language: "bash", Code: ":", Labels: labels}).Validate() != nil {
		labels = nil
	}
	const longestLanguage = 64
	if seen.Language = outline.Restore(seen.Language); len(seen.Language) > longestLanguage {
		seen.Language = ""
	}
	return jobs.Job{Labels: labels, Language: seen.Language}
}

func isInvalid(err error) bool {
	var invalid *jobs.InvalidError
	return errors.As(err, &invalid)
}

// StartBy is when the job expires unless it has started, or zero.
func (s Submission) StartBy() time.Time {
	if s.Job.StartWithinS == 0 {
		return time.Time{}
	}
	return s.Submitted.Add(time.Duration(s.Job.StartWithinS * float64(time.Second)))
}

// Overdue reports whether StartBy has passed.
func (s Submission) Overdue() bool {
	return !s.StartBy().IsZero() && time.Now().After(s.StartBy())
}

// Result starts the job's result with a verdict.
func (s Submission) Result(verdict Verdict) jobs.Result {
	result := broker.NewResult(s.Queue, s.ID, verdict.Status, s.Job.Labels)
	result.Reason, result.Message = verdict.Reason, verdict.Message
	result.Language, result.Runtime, result.Sandbox = s.Job.Language, s.Job.Runtime, s.Job.Sandbox
	result.QueueMS = float64(max(time.Since(s.Submitted), 0).Microseconds()) / 1000
	return result
}

// Verdict is how a job, or a step, ended.
type Verdict struct {
	Status          jobs.Status
	Reason, Message string
}

// Cancelled is the verdict on a cancelled job.
var Cancelled = Verdict{jobs.StatusCancelled, jobs.ReasonCancelled, "The job was cancelled."}

// Rejected is the verdict on an invalid job.
func Rejected(cause error) Verdict {
	return Verdict{jobs.StatusRejected, jobs.ReasonInvalidJob, cause.Error()}
}

// Expired is the verdict on an overdue job.
func (s Submission) Expired() Verdict {
	return Verdict{
		jobs.StatusExpired, jobs.ReasonNotStarted,
		fmt.Sprintf("The job did not start within start_within_s, %g s.", s.Job.StartWithinS),
	}
}
