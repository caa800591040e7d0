package store

import (
	"context"
	"sync/atomic"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

// unprepared is the mode for a connection that can keep no prepared statement. pgx's other such modes send
// bytes as hexadecimal text and guess at types, or need one session for two transactions, so this one stands in for them.
const unprepared = pgx.QueryExecModeCacheDescribe

// prepareIfDirect lets a pool prepare statements only if its URL allows that and no pooler is in the way.
// Behind a pooler each transaction may get another session, which lacks them.
func prepareIfDirect(config *pgxpool.Config) {
	if config.ConnConfig.DefaultQueryExecMode != pgx.QueryExecModeCacheStatement || config.ConnConfig.StatementCacheCapacity <= 0 {
		config.ConnConfig.DefaultQueryExecMode = unprepared
		return
	}
	var pooler atomic.Bool
	config.BeforeConnect = func(_ context.Context, config *pgx.ConnConfig) error {
		if pooler.Load() {
			config.DefaultQueryExecMode = unprepared
		}
		return nil
	}
	config.AfterConnect = func(ctx context.Context, conn *pgx.Conn) error {
		if pooler.Load() {
			conn.PgConn().CustomData()[wrongMode] = conn.Config().DefaultQueryExecMode != unprepared
			return nil
		}
		// The pool gives this no deadline, and would keep the connection's place for as long as the server is silent.
		ctx, cancel := context.WithTimeout(ctx, config.ConnConfig.ConnectTimeout)
		defer cancel()
		// A pooler makes up the process id that it gives a client.
		var pid uint32
		if err := conn.QueryRow(ctx, `SELECT pg_backend_pid()`, pgx.QueryExecModeExec).Scan(&pid); err != nil {
			return err
		}
		if pid != conn.PgConn().PID() {
			pooler.Store(true)
			conn.PgConn().CustomData()[wrongMode] = true
		}
		return nil
	}
	// The pool drops a connection that is refused here, and makes another.
	config.PrepareConn = func(_ context.Context, conn *pgx.Conn) (bool, error) {
		refuse, _ := conn.PgConn().CustomData()[wrongMode].(bool)
		return !refuse, nil
	}
}

// wrongMode marks a connection that was made to prepare statements, before the pooler was noticed.
const wrongMode = "wrong mode"
