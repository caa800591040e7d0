package store

import (
	"bufio"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/jsonstream"
)

// JSON takes up to 6 bytes for each byte of output, and pgx copies a value twice more. So JSON above
// largeBytes is streamed to and from its column. It is stored as any other, so older replicas read it too.
const (
	largeBytes = 4 << 20
	pieceBytes = 256 << 10
	// largestValue is Postgres's own limit.
	largestValue = 1<<30 - 1
	// largeReaders is how many connections may be kept busy with reading large results.
	largeReaders = 2
)

// streamResult stores a result whose JSON has that size. Only COPY takes a value as a stream,
// and it only adds rows, so the job's row of bodies is taken out and put back.
func streamResult(ctx context.Context, tx pgx.Tx, claim Claim, result jobs.Result, size int64) error {
	if size > largestValue {
		return fmt.Errorf("%w: the result takes %d bytes as JSON, and Postgres holds at most %d", ErrRefused, size, largestValue)
	}
	var job []byte
	var finished time.Time
	err := tx.QueryRow(ctx, `DELETE FROM sandpit_job_bodies WHERE queue = $1 AND id = $2 RETURNING job, finished_at`,
		claim.Queue, claim.ID).Scan(&job, &finished)
	if errors.Is(err, pgx.ErrNoRows) {
		// This is a repeat, and the output has expired since.
		return nil
	}
	if err != nil {
		return err
	}
	finishedAt, err := tx.Conn().TypeMap().Encode(pgtype.TimestamptzOID, pgx.BinaryFormatCode, finished, nil)
	if err != nil {
		return err
	}

	// COPY's binary format is a header, a row's number of fields, each field after its length, and a trailer.
	const header, trailer = "PGCOPY\n\xff\r\n\x00" + "\x00\x00\x00\x00" + "\x00\x00\x00\x00", "\xff\xff"
	fields := [][]byte{[]byte(claim.Queue), []byte(claim.ID), job, finishedAt}
	start := binary.BigEndian.AppendUint16([]byte(header), uint16(len(fields)+1))
	for _, field := range fields {
		start = append(binary.BigEndian.AppendUint32(start, uint32(len(field))), field...)
	}
	start = binary.BigEndian.AppendUint32(start, uint32(size))

	reader, writer := io.Pipe()
	written := make(chan struct{})
	go func() {
		defer close(written)
		// The buffer keeps its first error for Flush.
		out := bufio.NewWriterSize(writer, pieceBytes)
		_, _ = out.Write(start)
		err := jsonstream.Encode(out, result, false)
		_, _ = out.WriteString(trailer)
		writer.CloseWithError(cmp.Or(err, out.Flush()))
	}()
	_, err = tx.Conn().PgConn().CopyFrom(ctx, reader, `COPY sandpit_job_bodies (queue, id, job, finished_at, result) FROM STDIN (FORMAT binary)`)
	_ = reader.Close() // This stops the writer, and cannot fail.
	<-written
	return err
}

// readLargeResult finds none once the output has expired.
func (s *Store) readLargeResult(ctx context.Context, queue, id string, result *jobs.Result) (found bool, err error) {
	if err := s.largeReads.Acquire(ctx, 1); err != nil {
		return false, err
	}
	defer s.largeReads.Release(1)
	// The subquery unpacks the value once, where each substring would unpack it from its start.
	rows, err := s.pool.Query(ctx, `
		SELECT substring(whole FROM generate_series(1, octet_length(whole), $3::integer) FOR $3::integer)
		FROM (SELECT result || '' AS whole FROM sandpit_job_bodies WHERE queue = $1 AND id = $2 OFFSET 0) body`, queue, id, pieceBytes)
	if err != nil {
		return false, err
	}
	defer rows.Close()
	source := &rowReader{rows: rows}
	if err := source.next(); errors.Is(err, io.EOF) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	return true, jsonstream.Decode(source, result)
}

// rowReader reads rows of one bytea each as a stream.
type rowReader struct {
	rows pgx.Rows
	rest pgtype.DriverBytes
}

func (p *rowReader) next() error {
	if !p.rows.Next() {
		return cmp.Or(p.rows.Err(), io.EOF)
	}
	return p.rows.Scan(&p.rest)
}

func (p *rowReader) Read(into []byte) (int, error) {
	if len(p.rest) == 0 {
		if err := p.next(); err != nil {
			return 0, err
		}
	}
	n := copy(into, p.rest)
	p.rest = p.rest[n:]
	return n, nil
}
