package store

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
)

// Page sizes of History.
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
	Labels   map[string]string
	// Since and Until bound the time of submission.
	Since, Until time.Time
	// After is the last entry of the page before; only its SubmittedAt, Queue and ID count.
	After *Entry
	Limit int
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
}

// History returns one page of jobs, newest first.
func (s *Store) History(ctx context.Context, filter Filter) ([]Entry, error) {
	conditions, arguments, err := filter.conditions()
	if err != nil {
		return nil, err
	}
	limit := min(filter.Limit, MaxPageSize)
	if limit <= 0 {
		limit = DefaultPageSize
	}
	return report[Entry](ctx, s, fmt.Sprintf(`
		SELECT queue, id, status, reason, language, runtime, worker, attempts, exit_code, message, labels,
		       submitted_at, started_at, finished_at, queue_ms, run_ms, cpu_ms, peak_memory_mb
		FROM sandpit_jobs WHERE %s ORDER BY submitted_at DESC, queue DESC, id DESC LIMIT %d`,
		strings.Join(conditions, " AND "), limit), arguments...)
}

func (f Filter) conditions() (conditions []string, arguments []any, err error) {
	conditions = []string{"true"}
	add := func(condition string, values ...any) {
		for _, value := range values {
			arguments = append(arguments, value)
			condition = strings.Replace(condition, "?", fmt.Sprintf("$%d", len(arguments)), 1)
		}
		conditions = append(conditions, condition)
	}
	if len(f.Queues) > 0 {
		add("queue = ANY (?)", cleanAll(f.Queues))
	}
	if len(f.Statuses) > 0 {
		add("status = ANY (?)", cleanAll(f.Statuses))
		if !slices.ContainsFunc(f.Statuses, jobs.Status.Finished) {
			// This lets the small index of unfinished jobs serve.
			add("finished_at IS NULL")
		}
	}
	if f.Language != "" {
		add("language = ?", cleanText(f.Language))
	}
	if f.ID != "" {
		// Naming every queue lets the primary key serve.
		add("queue = ANY (ARRAY(SELECT queue FROM sandpit_queues)) AND id = ?", cleanText(f.ID))
	}
	if len(f.Labels) > 0 {
		labels, err := cleanLabels(f.Labels)
		if err != nil {
			return nil, nil, err
		}
		add("labels <> '{}' AND labels @> ?", labels)
	}
	if !f.Since.IsZero() {
		add("submitted_at >= ?", f.Since)
	}
	if !f.Until.IsZero() {
		add("submitted_at < ?", f.Until)
	}
	if f.After != nil {
		add("(submitted_at, queue, id) < (?, ?, ?)", f.After.SubmittedAt, cleanText(f.After.Queue), cleanText(f.After.ID))
	}
	return conditions, arguments, nil
}
