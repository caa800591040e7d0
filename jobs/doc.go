// Package jobs defines what Sandpit runs (Job) and what it reports (Result).
//
// This package and jobs/queue are the only Go packages offered to users.
package jobs
