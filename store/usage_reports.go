package store

import (
	"context"
	"time"
)

// These are the operators' questions about who used what. They read the daily sums, so history's length costs them nothing.

// NoToken stands for the sender of what came straight through NATS. No token has such a name.
const NoToken = "-"

// UsageFilter selects use. An empty name selects all.
type UsageFilter struct {
	// Since is in the first day, in UTC.
	Since        time.Time
	Queue, Token string
}

// Used is an amount of use.
type Used struct {
	Jobs            int64
	CPUMS, SandboxS float64
}

// Spender is a queue or a token, with what it has used.
type Spender struct {
	Name string
	Used
}

// Dimension says whether use is summed for each queue, or for each token.
type Dimension struct{ column string }

// These are the dimensions.
var (
	ByQueue = Dimension{"queue"}
	ByToken = Dimension{"token"}
)

const (
	usedSums = `sum(jobs)::bigint, sum(cpu_ms), sum(sandbox_s)`
	usedRows = `(
		SELECT queue, coalesce(nullif(token, ''), '` + NoToken + `') AS token, day, jobs, cpu_ms, sandbox_s
		FROM (SELECT queue, token, day, jobs, cpu_ms, sandbox_s FROM sandpit_usage
		      UNION ALL SELECT queue, token, day, jobs, cpu_ms, sandbox_s FROM sandpit_usage_entries) counted
	) used WHERE day >= $1::date AND $2 IN ('', queue) AND $3 IN ('', token) AND (jobs > 0 OR cpu_ms > 0 OR sandbox_s > 0)`
)

func (f UsageFilter) arguments(more ...any) []any {
	return append([]any{f.Since.UTC().Format(time.DateOnly), cleanText(f.Queue), cleanText(f.Token)}, more...)
}

// Spenders lists the queues or the tokens that have used anything, in no order.
func (s *Store) Spenders(ctx context.Context, filter UsageFilter, by Dimension) ([]Spender, error) {
	return summary[Spender](ctx, s, `SELECT `+by.column+`, `+usedSums+` FROM `+usedRows+` GROUP BY 1`, filter.arguments()...)
}

// DailyUse is what one of some names has used on a day.
type DailyUse struct {
	// Day counts from the filter's first. Rank is the name's index, or their number for all others together.
	Day, Rank int
	Used
}

// DailyUse gives the use of some queues or tokens and that of the rest, by day and rank.
func (s *Store) DailyUse(ctx context.Context, filter UsageFilter, by Dimension, names []string) ([]DailyUse, error) {
	return summary[DailyUse](ctx, s, `
		SELECT day - $1::date, coalesce(array_position($4::text[], `+by.column+`) - 1, cardinality($4::text[])), `+usedSums+`
		FROM `+usedRows+` GROUP BY 1, 2 ORDER BY 1, 2`, filter.arguments(cleanAll(names))...)
}
