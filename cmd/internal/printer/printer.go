package printer

import (
	"bytes"
	"io"

	"github.com/sandpit-run/sandpit/jobs"
)

// Printer writes a job's output once: first from its frames, then what those lack from its result.
type Printer struct {
	Stdout, Stderr io.Writer
	// Note tells of a retry, or of output that is missing.
	Note func(format string, args ...any)

	// printed is what the frames of the last try brought. The job's output limits bound it.
	printed map[source][]byte
	err     error
}

// source is one stream of one step.
type source struct {
	step   int
	stream string
}

// Frame prints the next frame.
func (p *Printer) Frame(frame jobs.Frame) error {
	switch {
	case frame.Type == jobs.FrameStart:
		if len(p.printed) > 0 {
			p.Note("the job starts again, through no fault of its own; its output so far is void")
		}
		p.printed = nil
	// A frame with no sequence is made from the result, of which Finish makes better use.
	case frame.Seq > 0 && (frame.Type == jobs.FrameStdout || frame.Type == jobs.FrameStderr):
		if p.printed == nil {
			p.printed = map[source][]byte{}
		}
		from, data := source{frame.Step, frame.Type}, exact(frame.Data, frame.Base64)
		p.printed[from] = append(p.printed[from], data...)
		p.write(from, data)
	}
	return p.err
}

// Finish prints what the frames did not: all of it, or the end of a stream that passed its limit.
func (p *Printer) Finish(result jobs.Result) error {
	for i, step := range result.Steps {
		if i == len(result.Steps)-1 {
			step.Output = result.Output
		}
		p.finish(source{i, jobs.FrameStdout}, exact(step.Stdout, step.StdoutBase64), step.StdoutDropped)
		p.finish(source{i, jobs.FrameStderr}, exact(step.Stderr, step.StderrBase64), step.StderrDropped)
	}
	if result.OutputExpired && len(p.printed) == 0 {
		p.Note("the job's output has passed its retention")
	}
	return p.err
}

func (p *Printer) finish(from source, kept []byte, dropped int64) {
	// Where bytes were dropped, the two halves of kept are the stream's start and end.
	head, sure := len(kept), len(kept)
	if dropped > 0 {
		head, sure = len(kept)-len(kept)/2, len(kept)/2
	}
	printed := p.printed[from]
	if both := min(len(printed), sure); !bytes.Equal(printed[:both], kept[:both]) {
		p.Note("part of the live %s was lost; here it is again from its start", from.stream)
		printed = nil
	}
	p.write(from, kept[min(len(printed), head):head])
	missing := int64(head) + dropped - int64(max(len(printed), head))
	if missing > 0 && p.err == nil {
		p.Note("%d bytes of %s are left out here, as it passed its limit, output_bytes", missing, from.stream)
	}
	p.write(from, kept[min(int64(head)-min(missing, 0), int64(len(kept))):])
}

func (p *Printer) write(from source, data []byte) {
	out := p.Stdout
	if from.stream == jobs.FrameStderr {
		out = p.Stderr
	}
	if p.err == nil && len(data) > 0 {
		_, p.err = out.Write(data)
	}
}

func exact(text string, data []byte) []byte {
	if data != nil {
		return data
	}
	return []byte(text)
}
