package store

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/semaphore"
)

const (
	reportConnections = 4
	reportWait        = 5 * time.Second
	reportLimit       = 15 * time.Second
	// reportMargin is how much longer we wait for a server that is silent.
	reportMargin = 3 * time.Second
	// ReportTimeout is the longest that a report can take, with its wait.
	ReportTimeout = reportWait + reportLimit + reportMargin
)

// These errors say why a report gave no answer.
var (
	ErrReportsBusy   = fmt.Errorf("earlier searches of history kept this one waiting for %v; send fewer at once, and try again", reportWait)
	ErrReportTooSlow = fmt.Errorf("reading history was stopped at its limit of %v; ask for a shorter span of time", reportLimit)
)

// summaries is the reader of the reports that sum up all queues. No queue has such a name.
const summaries = "(summaries)"

// reports runs the queries whose cost can grow with history, on connections that nothing else uses.
type reports struct {
	pool        *pgxpool.Pool
	wait, limit time.Duration
	// turns has a semaphore for each reader. A reader gets one connection at a time, which leaves the rest to others.
	turns sync.Map
}

func newReports(ctx context.Context, config *pgxpool.Config) (*reports, error) {
	config.MaxConns, config.MinConns, config.MinIdleConns, config.MaxConnIdleTime = reportConnections, 0, 0, time.Minute
	// Each query is then planned for its values. A generic plan is ruinous for a rare value or a short span.
	config.ConnConfig.DefaultQueryExecMode = unprepared
	pool, err := pgxpool.NewWithConfig(ctx, config)
	return &reports{pool: pool, wait: reportWait, limit: reportLimit}, err
}

// run waits for the reader's turn, and calls read in a transaction with a time limit.
func (r *reports) run(ctx context.Context, reader string, read func(context.Context, pgx.Tx) error) error {
	entry, _ := r.turns.LoadOrStore(reader, semaphore.NewWeighted(1))
	turn := entry.(*semaphore.Weighted)
	waiting, stopWaiting := context.WithTimeoutCause(ctx, r.wait, ErrReportsBusy)
	defer stopWaiting()
	if turn.Acquire(waiting, 1) != nil {
		return context.Cause(waiting)
	}
	defer turn.Release(1)
	conn, err := r.pool.Acquire(waiting)
	if err != nil {
		if waiting.Err() != nil && r.pool.Stat().AcquiredConns() == reportConnections {
			return context.Cause(waiting)
		}
		return err
	}
	defer conn.Release()

	// The server keeps the limit, so it holds even if this process dies. SET LOCAL ends with the transaction, and so
	// is safe behind a pooler. Compiling a query takes longer than any of these gain by it.
	begin := fmt.Sprintf(`BEGIN; SET LOCAL statement_timeout = %d; SET LOCAL jit = off`, r.limit.Milliseconds())
	ctx, cancel := context.WithTimeoutCause(ctx, r.limit+reportMargin, ErrReportTooSlow)
	defer cancel()
	err = pgx.BeginTxFunc(ctx, conn, pgx.TxOptions{BeginQuery: begin}, func(tx pgx.Tx) error { return read(ctx, tx) })
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if server, ok := errors.AsType[*pgconn.PgError](err); ok && server.Code == queryCanceled {
		return ErrReportTooSlow
	}
	return err
}

// summary is allRows for a report on all queues.
func summary[Row any](ctx context.Context, s *Store, query string, arguments ...any) (rows []Row, err error) {
	err = s.reports.run(ctx, summaries, func(ctx context.Context, tx pgx.Tx) error {
		rows, err = collect[Row](tx.Query(ctx, query, arguments...))
		return err
	})
	return rows, err
}
