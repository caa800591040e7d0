// Package jobfile reads jobs from files as people save them, or makes one from a command line, and
// makes them ready to publish.
package jobfile

import (
	"bufio"
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"os"

	"golang.org/x/text/encoding/unicode"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/jsonstream"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

var byteOrderMark = []byte("\ufeff")

// sniffBytes is how much of a file is read to tell JSON Lines from JSON that spans lines.
const sniffBytes = 1 << 20

// Entry is one job's text.
type Entry struct {
	// Number is its line, or its place in a file that is not JSON Lines. Both count from 1.
	Number int
	// Text is cut one byte past jobs.MaxJSONBytes, which is enough to have it refused.
	Text []byte
}

// Reader reads JSON Lines, a JSON array of jobs, or indented jobs one after another. The input may
// be gzipped, and in UTF-8 or UTF-16. It holds one job in memory at a time.
type Reader struct {
	source io.Reader
	text   *bufio.Reader
	// values is set for JSON that spans lines, and budget bounds what it reads for one job.
	values  *json.Decoder
	budget  io.LimitedReader
	inArray bool
	number  int
	longest int
	// afterCR keeps the two halves of a Windows line end from counting as two.
	afterCR bool
}

// NewReader returns a reader that has read nothing yet.
func NewReader(source io.Reader) *Reader { return &Reader{source: source, longest: jobs.MaxJSONBytes} }

// Next gives io.EOF after the last job. It skips blank lines. A line that is not JSON is an entry like any other.
func (r *Reader) Next() (Entry, error) {
	if r.text == nil {
		if err := r.open(); err != nil {
			return Entry{}, err
		}
	}
	if r.values != nil {
		return r.nextValue()
	}
	for {
		line, err := r.readLine()
		if err != nil && !errors.Is(err, io.EOF) {
			return Entry{}, fmt.Errorf("line %d: %w", r.number, err)
		}
		// Files that were joined have byte order marks in the middle, and some Windows tools end one with Ctrl-Z.
		if len(line) <= r.longest {
			line = bytes.Trim(bytes.TrimSpace(line), "\ufeff\x1a \t")
		}
		if len(line) > 0 {
			return Entry{Number: r.number, Text: line}, nil
		}
		if err != nil {
			return Entry{}, io.EOF
		}
	}
}

func (r *Reader) open() error {
	r.text = bufio.NewReaderSize(r.source, sniffBytes)
	if start, _ := r.text.Peek(2); bytes.Equal(start, []byte{0x1f, 0x8b}) {
		unpacked, err := gzip.NewReader(r.text)
		if err != nil {
			return err
		}
		r.text = bufio.NewReaderSize(unpacked, sniffBytes)
	}
	start, err := r.text.Peek(2)
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	if order, wide := utf16Order(start); wide {
		r.text = bufio.NewReaderSize(unicode.UTF16(order, unicode.UseBOM).NewDecoder().Reader(r.text), sniffBytes)
	}
	if start, _ := r.text.Peek(len(byteOrderMark)); bytes.Equal(start, byteOrderMark) {
		_, _ = r.text.Discard(len(byteOrderMark)) // they are in the buffer
	}
	if spans, isArray := r.spansLines(); spans {
		r.budget = io.LimitedReader{R: r.text, N: jobs.MaxJSONBytes}
		if r.values = json.NewDecoder(&r.budget); isArray {
			r.inArray = true
			_, err := r.values.Token()
			return err
		}
	}
	return nil
}

// utf16Order detects UTF-16 by its byte order mark, or by the zero byte of the ASCII character that JSON starts with.
func utf16Order(start []byte) (order unicode.Endianness, wide bool) {
	switch {
	case len(start) < 2:
		return order, false
	case bytes.Equal(start, []byte{0xff, 0xfe}) || (start[0] != 0 && start[1] == 0):
		return unicode.LittleEndian, true
	}
	return unicode.BigEndian, bytes.Equal(start, []byte{0xfe, 0xff}) || (start[0] == 0 && start[1] != 0)
}

// spansLines reports whether the input is JSON that spans lines. It must not take JSON Lines with a
// broken first line for that, nor wait for more of a pipe whose first line is a whole job.
func (r *Reader) spansLines() (spans, isArray bool) {
	first := r.peekLine()
	if isArray = bytes.HasPrefix(first, []byte("[")); !isArray && json.Valid(first) {
		return false, false
	}
	start, err := r.text.Peek(sniffBytes)
	values := json.NewDecoder(bytes.NewReader(start))
	var value json.RawMessage
	problem := values.Decode(&value)
	if isArray {
		holdsJobs := bytes.HasPrefix(bytes.TrimSpace(bytes.TrimSpace(start)[1:]), []byte("{"))
		alone := problem == nil && len(bytes.TrimSpace(start[values.InputOffset():])) == 0
		return holdsJobs && (alone || (err == nil && errors.Is(problem, io.ErrUnexpectedEOF))), true
	}
	if errors.Is(problem, io.ErrUnexpectedEOF) {
		return err == nil && string(first) == "{", false
	}
	return problem == nil && value[0] == '{' && bytes.ContainsAny(value, "\r\n"), false
}

// peekLine gives the first line that is not blank, or as much of it as fits the buffer.
func (r *Reader) peekLine() []byte {
	for {
		buffered, _ := r.text.Peek(r.text.Buffered())
		start := bytes.TrimLeft(buffered, " \t\r\n")
		if end := bytes.IndexAny(start, "\r\n"); end >= 0 {
			return bytes.Clone(bytes.TrimSpace(start[:end]))
		}
		if all, err := r.text.Peek(len(buffered) + 1); err != nil {
			return bytes.Clone(bytes.TrimSpace(all))
		}
	}
}

func (r *Reader) nextValue() (Entry, error) {
	r.number++
	r.budget.N = jobs.MaxJSONBytes
	var value json.RawMessage
	var err error
	if r.values.More() {
		err = r.values.Decode(&value)
	} else if _, err = r.values.Token(); err == nil {
		r.inArray = false
		return r.nextValue()
	}
	if errors.Is(err, io.EOF) {
		if !r.inArray {
			return Entry{}, io.EOF
		}
		err = io.ErrUnexpectedEOF
	}
	if err != nil {
		return Entry{}, fmt.Errorf("job %d is not valid JSON of at most %d MiB, and as the file is not JSON Lines, no more of it can be read: %w",
			r.number, jobs.MaxJSONBytes>>20, err)
	}
	return Entry{Number: r.number, Text: value}, nil
}

// readLine takes LF, CRLF and CR as line ends: none can stand inside a JSON string.
func (r *Reader) readLine() (line []byte, err error) {
	r.number++
	for {
		if _, err := r.text.Peek(1); err != nil {
			return line, err
		}
		chunk, _ := r.text.Peek(r.text.Buffered())
		end := lineEnd(chunk)
		secondHalf := r.afterCR && chunk[0] == '\n'
		r.afterCR = end >= 0 && chunk[end] == '\r'
		used := len(chunk)
		if end >= 0 {
			chunk, used = chunk[:end], end+1
		}
		line = append(line, chunk[:min(len(chunk), r.longest+1-len(line))]...)
		if _, err := r.text.Discard(used); err != nil || (end >= 0 && !secondHalf) {
			return line, err
		}
	}
}

// lineEnd is bytes.IndexAny for the two line ends, many times faster on a long line.
func lineEnd(text []byte) int {
	end := bytes.IndexByte(text, '\n')
	if end >= 0 {
		text = text[:end]
	}
	if earlier := bytes.IndexByte(text, '\r'); earlier >= 0 {
		return earlier
	}
	return end
}

// Read gives the text of the one job in a file, or a reader if there are several. A file that does
// not start with a whole job counts as one broken job, so that the error can name a line and a column.
func Read(source io.Reader) (only []byte, several *Reader, err error) {
	text, err := io.ReadAll(io.LimitReader(source, jobs.MaxJSONBytes+1))
	if err != nil {
		return nil, nil, err
	}
	reader := NewReader(bytes.NewReader(text))
	if first, err := reader.Next(); err == nil && json.Valid(first.Text) && first.Text[0] == '{' {
		second, err := reader.Next()
		if errors.Is(err, io.EOF) {
			return first.Text, nil, nil
		}
		if len(second.Text) > len("}") {
			return nil, NewReader(io.MultiReader(bytes.NewReader(text), source)), nil
		}
	}
	return text, nil, nil
}

// Count returns the number of jobs in a file, or -1 for a pipe. It also finds a damaged file before any of its jobs is run.
func Count(ctx context.Context, input io.Reader) (count int, err error) {
	file, isFile := input.(*os.File)
	if !isFile {
		return -1, nil
	}
	if info, err := file.Stat(); err != nil || (!info.Mode().IsRegular() && !info.IsDir()) {
		return -1, err
	}
	start, err := file.Seek(0, io.SeekCurrent)
	if err != nil {
		return 0, err
	}
	for reader := NewReader(file); ctx.Err() == nil; count++ {
		if _, err := reader.Next(); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return 0, err
		}
	}
	_, err = file.Seek(start, io.SeekStart)
	return count, err
}

// Submission is a job that is ready to publish. An invalid one is published too, so that a worker
// gives it a result and a row that name its fault.
type Submission struct {
	broker.Message
	// Job has an ID and a Queue only if they were named. For an invalid job it may be incomplete.
	Job     jobs.Job
	Invalid error
}

// New makes the submission of a job, valid or not.
func New(job jobs.Job) Submission {
	message, err := broker.NewMessage(job)
	if message.Large != nil {
		// Submissions are compared by their bodies.
		message.Body, _, err = jsonstream.Measure(message.Large, math.MaxInt)
		message.Large = nil
	}
	if err == nil {
		return Submission{Message: message, Job: job}
	}
	body, _ := json.Marshal(job) // if this fails, an empty body is rejected as well
	return invalid(job, body, err)
}

// Parse makes the submission of a job's JSON, with what amend changes in it.
func Parse(text []byte, amend func(*jobs.Job)) Submission {
	job, err := jobs.Decode(text)
	// A job that was read whole and only fails validation may be made valid by amend, which can give it a language.
	if again := job.Validate(); err == nil || (again != nil && again.Error() == err.Error()) {
		amend(&job)
		return New(job)
	}
	// Decode stops at the fault, and the id may come after it.
	var address struct{ ID, Queue string }
	_ = json.Unmarshal(bytes.TrimPrefix(text, byteOrderMark), &address)
	job.ID, job.Queue = cmp.Or(address.ID, job.ID), cmp.Or(address.Queue, job.Queue)
	amend(&job)
	return invalid(job, text, err)
}

// invalid makes the submission of an invalid job. It keeps the job's queue and id if they can be part of a NATS subject.
func invalid(job jobs.Job, body []byte, cause error) Submission {
	message := broker.Message{Queue: job.Queue, ID: job.ID, Body: body}
	if jobs.CheckQueue(message.Queue) != nil {
		message.Queue = jobs.DefaultQueue
	}
	if jobs.CheckID(message.ID) != nil {
		message.ID = jobs.NewID()
	}
	return Submission{Message: message, Job: job, Invalid: cause}
}

// Refused returns the result of a submission that no queue took. That result is stored nowhere.
func (s Submission) Refused(cause error) jobs.Result {
	result := broker.NewResult(s.Queue, s.ID, jobs.StatusRejected, s.Job.Labels)
	result.Reason, result.Message = jobs.ReasonInvalidJob, cmp.Or(s.Invalid, cause).Error()
	return result
}
