package store

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/sandpit-run/sandpit/jobs"
)

// These are the page sizes of History.
const (
	DefaultPageSize = 50
	MaxPageSize     = 1000
)

// Filter selects history. A zero field selects everything.
type Filter struct {
	Queues   []string
	Statuses []jobs.Status
	Language string
	ID       string
	Sandbox  string
	// Token is a name, as Entry has it.
	Token  string
	Labels map[string]string
	// Since and Until bound the time of submission.
	Since, Until time.Time
	// After is the last entry of the page before; only its SubmittedAt, Queue and ID count.
	After *Entry
	Limit int
	// Reader selects nothing. It says who asks: one reader's searches take turns, and hold up no other's.
	Reader string
}

// Entry is a row of the view job_history.
type Entry struct {
	Queue        string            `json:"queue"`
	ID           string            `json:"id"`
	Status       jobs.Status       `json:"status"`
	Reason       string            `json:"reason"`
	Language     string            `json:"language"`
	Runtime      string            `json:"runtime"`
	Worker       string            `json:"worker"`
	Attempts     int               `json:"attempts"`
	ExitCode     *int              `json:"exit_code"`
	Message      string            `json:"message"`
	Labels       map[string]string `json:"labels"`
	SubmittedAt  time.Time         `json:"submitted_at"`
	StartedAt    *time.Time        `json:"started_at"`
	FinishedAt   *time.Time        `json:"finished_at"`
	QueueMS      *float64          `json:"queue_ms"`
	RunMS        *float64          `json:"run_ms"`
	CPUMS        *float64          `json:"cpu_ms"`
	PeakMemoryMB *float64          `json:"peak_memory_mb"`
	Tests        *int              `json:"tests"`
	TestsPassed  *int              `json:"tests_passed"`
	Template     *string           `json:"template"`
	Sandbox      *string           `json:"sandbox"`
	Token        *string           `json:"token"`
}

// History returns one page of jobs, newest first. It is a report: see ErrReportsBusy and ErrReportTooSlow.
func (s *Store) History(ctx context.Context, filter Filter) (entries []Entry, err error) {
	// One more than a page lets a caller see whether another follows.
	if filter.Limit = min(filter.Limit, MaxPageSize+1); filter.Limit <= 0 {
		filter.Limit = DefaultPageSize
	}
	searches, err := filter.searches()
	if err != nil {
		return nil, err
	}
	err = s.reports.run(ctx, filter.Reader, func(ctx context.Context, tx pgx.Tx) error {
		entries, err = firstFull(ctx, tx, searches, filter.Limit)
		return err
	})
	return entries, err
}
