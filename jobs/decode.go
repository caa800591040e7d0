package jobs

import (
	"bytes"
	"errors"

	"github.com/sandpit-run/sandpit/jobs/internal/strictjson"
)

// MaxJSONBytes is the size of the largest job that Decode reads. It leaves room for the
// 64 MiB of input that a job may have, written as base64.
const MaxJSONBytes = strictjson.MaxBytes

// Decode reads one job strictly, and validates it. The text may be UTF-8 or UTF-16, with or without
// a byte order mark. A null counts as an absent field.
//
// An error is an *InvalidError, and comes with as much of the job as was read.
func Decode(data []byte) (Job, error) {
	var job Job
	if len(data) > MaxJSONBytes {
		return job, invalid("", "the job is %d bytes of JSON, and the limit is %d MiB", len(data), MaxJSONBytes>>20)
	}
	if fault, ok := errors.AsType[*strictjson.Error](strictjson.Decode(bytes.NewReader(data), &job)); ok {
		return job, (*InvalidError)(fault)
	}
	return job, job.Validate()
}
