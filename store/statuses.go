package store

import "github.com/sandpit-run/sandpit/jobs"

// Statuses are those that a Filter may ask for.
var Statuses = []jobs.Status{
	jobs.StatusQueued, jobs.StatusRunning, jobs.StatusSucceeded, jobs.StatusFailed, jobs.StatusTimeout,
	jobs.StatusOutOfMemory, jobs.StatusRejected, jobs.StatusCancelled, jobs.StatusExpired, jobs.StatusError,
}
