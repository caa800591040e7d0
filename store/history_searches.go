package store

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/sandpit-run/sandpit/jobs"
)

// search is one way to find a page. Left to itself, the planner walks back through time until the page
// is full, which reads all of history when matches are few or old. So each search leaves it one good plan.
type search struct {
	settings, sql string
	arguments     pgx.NamedArgs
}

const (
	// A bitmap scan loses the order of an index, and with it the chance to stop early.
	inOrder  = `SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off`
	byBitmap = `SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = on`

	// recentRows are tried first for a label, as its index gives all of its jobs at once, which is slow for a common one.
	recentRows = 5000

	entryColumns = `queue, id, status, reason, language, runtime, worker, attempts, exit_code, message, labels,
		submitted_at, started_at, finished_at, queue_ms, run_ms, cpu_ms, peak_memory_mb, tests, tests_passed, template, sandbox, token`
	// groupTime is the time as the indexes sandpit_jobs_groups and sandpit_jobs_token_groups have it.
	groupTime = `(submitted_at AT TIME ZONE 'UTC')`
)

// everyQueue and everyLanguage step through an index from one distinct value to the next.
const (
	everyQueue = `(
		WITH RECURSIVE seen (name) AS (
		    SELECT min(queue) FROM sandpit_jobs
		    UNION ALL SELECT (SELECT min(queue) FROM sandpit_jobs WHERE queue > name) FROM seen WHERE name IS NOT NULL
		) SELECT name FROM seen WHERE name IS NOT NULL)`
	everyLanguage = `LATERAL (
		WITH RECURSIVE seen (name) AS (
		    (SELECT language FROM sandpit_jobs WHERE ` + inGroup + ` ORDER BY language LIMIT 1)
		    UNION ALL SELECT (SELECT language FROM sandpit_jobs WHERE ` + inGroup + ` AND language > seen.name ORDER BY language LIMIT 1)
		    FROM seen WHERE name IS NOT NULL
		) SELECT name FROM seen WHERE name IS NOT NULL)`
	inGroup = `finished_at IS NOT NULL AND queue = q.name AND status = s.name`
)

// firstFull gives the page of the first search that fills one, or else of the last.
func firstFull(ctx context.Context, tx pgx.Tx, searches []search, size int) (entries []Entry, err error) {
	for _, search := range searches {
		if _, err := tx.Exec(ctx, search.settings); err != nil {
			return nil, err
		}
		if entries, err = collect[Entry](tx.Query(ctx, search.sql, search.arguments)); err != nil || len(entries) == size {
			break
		}
	}
	return entries, err
}

// searches lists the ways to find the filter's page, for firstFull.
func (f Filter) searches() ([]search, error) {
	labels, err := cleanLabels(f.Labels)
	if err != nil {
		return nil, err
	}
	statuses := f.Statuses
	if len(statuses) == 0 {
		statuses = Statuses
	}
	arguments := pgx.NamedArgs{
		"queues": distinct(f.Queues), "statuses": distinct(statuses), "language": cleanText(f.Language),
		"id": cleanText(f.ID), "sandbox": cleanText(f.Sandbox), "token": cleanText(f.Token), "labels": labels, "since": f.Since, "until": f.Until,
	}
	if f.After != nil {
		arguments["after"], arguments["after_queue"], arguments["after_id"] = f.After.SubmittedAt, cleanText(f.After.Queue), cleanText(f.After.ID)
	}
	page := func(settings, rows string) search {
		return search{settings, fmt.Sprintf(`SELECT %s FROM (%s) found ORDER BY submitted_at DESC, queue DESC, id DESC LIMIT %d`, entryColumns, rows, f.Limit), arguments}
	}
	const rows = `SELECT ` + entryColumns + ` FROM sandpit_jobs WHERE `
	during, matching := f.during(`submitted_at`, `%s`), f.matching()
	// OFFSET 0 hides the page's order from the planner.
	unfinished := `(` + rows + `finished_at IS NULL AND ` + during + matching + ` OFFSET 0) UNION ALL `
	queues := everyQueue
	if len(f.Queues) > 0 {
		queues = `unnest(@queues::text[])`
	}
	switch {
	case f.ID != "":
		// Naming every queue lets the primary key serve.
		return []search{page(inOrder, `SELECT `+entryColumns+` FROM `+everyQueue+` q,
			LATERAL (`+rows+`queue = q.name AND id = @id OFFSET 0) job WHERE `+during+matching)}, nil
	case f.Sandbox != "":
		return []search{page(inOrder, fmt.Sprintf(`SELECT job.* FROM %s q (name),
			LATERAL (%s ORDER BY submitted_at DESC FETCH FIRST %d ROWS WITH TIES) job`, queues, rows+`queue = q.name AND `+during+matching, f.Limit))}, nil
	case len(f.Labels) > 0:
		recent := fmt.Sprintf(`SELECT * FROM (%s ORDER BY submitted_at DESC FETCH FIRST %d ROWS WITH TIES) recent WHERE true`, rows+during, recentRows)
		return []search{
			page(inOrder, recent+matching),
			page(byBitmap, unfinished+`(`+rows+`finished_at IS NOT NULL AND `+during+matching+` OFFSET 0)`),
		}, nil
	case matching == "":
		return []search{page(inOrder, rows+during)}, nil
	}

	// The page is among the newest jobs of each queue, status and language that the filter allows.
	languages := everyLanguage
	if f.Language != "" {
		languages = `(SELECT @language::text)`
	}
	group := inGroup
	if f.Token != "" {
		group += ` AND token = @token::text`
	}
	return []search{page(inOrder, unfinished+fmt.Sprintf(`
		SELECT job.* FROM %s q (name), unnest(@statuses::text[]) s (name), %s l (name),
		LATERAL (%s AND language = l.name AND %s ORDER BY %s DESC FETCH FIRST %d ROWS WITH TIES) job`,
		queues, languages, rows+group, f.during(groupTime, `(%s AT TIME ZONE 'UTC')`), groupTime, f.Limit))}, nil
}

// during is the filter's bounds on a column of time. The format turns a bound into that column's form.
func (f Filter) during(column, format string) string {
	condition := "true"
	add := func(operator, argument string) {
		condition += " AND " + column + operator + fmt.Sprintf(format, argument+"::timestamptz")
	}
	if !f.Since.IsZero() {
		add(" >= ", "@since")
	}
	if !f.Until.IsZero() {
		add(" < ", "@until")
	}
	if f.After != nil {
		add(" <= ", "@after")
		// IS TRUE changes no answer, but keeps the planner from picking an index for this.
		condition += " AND ((submitted_at, queue, id) < (@after, @after_queue, @after_id)) IS TRUE"
	}
	return condition
}

// matching is the filter's conditions on queue, status, language, sandbox, token and labels, each after an AND.
func (f Filter) matching() (conditions string) {
	if len(f.Queues) > 0 {
		conditions += " AND queue = ANY (@queues::text[])"
	}
	if len(f.Statuses) > 0 {
		conditions += " AND status = ANY (@statuses::text[])"
	}
	if f.Language != "" {
		conditions += " AND language = @language::text"
	}
	if f.Sandbox != "" {
		conditions += " AND sandbox = @sandbox::text"
	}
	if f.Token != "" {
		conditions += " AND token = @token::text"
	}
	if len(f.Labels) > 0 {
		conditions += " AND labels <> '{}' AND labels @> @labels"
	}
	return conditions
}

func distinct[T string | jobs.Status](values []T) []string {
	clean := cleanAll(values)
	slices.Sort(clean)
	return slices.Compact(clean)
}
