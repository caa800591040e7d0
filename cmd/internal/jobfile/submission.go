// Package jobfile reads jobs from files as people save them, or makes one from a command line, and
// makes them ready to publish.
package jobfile

import (
	"bytes"
	"cmp"
	"encoding/json"
	"math"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/jsonstream"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

// Submission is a job that is ready to publish. An invalid one is published too, so that a worker
// gives it a result and a row that name its fault.
type Submission struct {
	broker.Message
	// Job has an ID and a Queue only if they were named. For an invalid job it may be incomplete.
	Job     jobs.Job
	Invalid error
}

// New makes the submission of a job, valid or not.
func New(job jobs.Job) Submission {
	message, err := broker.NewMessage(job)
	if message.Large != nil {
		// Submissions are compared by their bodies.
		message.Body, _, err = jsonstream.Measure(message.Large, math.MaxInt)
		message.Large = nil
	}
	if err == nil {
		return Submission{Message: message, Job: job}
	}
	body, _ := json.Marshal(job) // if this fails, an empty body is rejected as well
	return invalid(job, body, err)
}

// Parse makes the submission of a job's JSON, with what amend changes in it.
func Parse(text []byte, amend func(*jobs.Job)) Submission {
	job, err := jobs.Decode(text)
	// A job that was read whole and only fails validation may be made valid by amend, which can give it a language.
	if again := job.Validate(); err == nil || (again != nil && again.Error() == err.Error()) {
		amend(&job)
		return New(job)
	}
	// Decode stops at the fault, and the id may come after it.
	var address struct{ ID, Queue string }
	_ = json.Unmarshal(bytes.TrimPrefix(text, byteOrderMark), &address)
	job.ID, job.Queue = cmp.Or(address.ID, job.ID), cmp.Or(address.Queue, job.Queue)
	amend(&job)
	return invalid(job, text, err)
}

// invalid makes the submission of an invalid job. It keeps the job's queue and id if they can be part of a NATS subject.
func invalid(job jobs.Job, body []byte, cause error) Submission {
	message := broker.Message{Queue: job.Queue, ID: job.ID, Body: body}
	if jobs.CheckQueue(message.Queue) != nil {
		message.Queue = jobs.DefaultQueue
	}
	if jobs.CheckID(message.ID) != nil {
		message.ID = jobs.NewID()
	}
	return Submission{Message: message, Job: job, Invalid: cause}
}

// Refused returns the result of a submission that no queue took. That result is stored nowhere.
func (s Submission) Refused(cause error) jobs.Result {
	result := broker.NewResult(s.Queue, s.ID, jobs.StatusRejected, s.Job.Labels)
	result.Reason, result.Message = jobs.ReasonInvalidJob, cmp.Or(s.Invalid, cause).Error()
	return result
}
