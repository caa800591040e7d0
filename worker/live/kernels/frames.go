package kernels

import "bytes"

// A driver's messages travel in its stdout and stderr, among the cell's own output, and so are in order with that.
//
//	worker  hello, with a new id
//	driver  a begin message with that id, on both streams
//	worker  the cell
//	driver  output and displays, and then an end message on both streams
//
// A message is JSON in one or more frames. A frame is 0x1e, the interpreter's token, a kind, a part of the JSON, and then
// a newline, or 0x1f if another follows. It takes one write of at most 4096 bytes, which other writers cannot split.
// On stderr, begin holds only the id, and end nothing. The token only prevents accidents: all of this is hostile.
const (
	kindBegin   = 'B'
	kindDisplay = 'D'
	// kindValue is the display of the last expression's value.
	kindValue = 'V'
	kindEnd   = 'E'
	// kindMore is that of each frame after a message's first.
	kindMore = '+'

	frameStart, frameLast, frameMore = "\x1e", "\n", "\x1f"

	maxFrameBytes = 64 << 10
	// maxMessageBytes leaves room for the escapes in the largest display.
	maxMessageBytes = 2 * maxDisplayBytes
)

// begin says that a driver is ready for a cell.
type begin struct {
	ID    string `json:"id"`
	Count int    `json:"count"`
	PID   int    `json:"pid"`
	// CPUMS is all that the interpreter, and the children that it has waited for, have used.
	CPUMS float64 `json:"cpu_ms"`
	// Before names the sandbox's processes, with anything but digits between them.
	Before string `json:"before"`
}

// end says how a cell ended.
type end struct {
	Exit      uint8   `json:"exit"`
	CPUMS     float64 `json:"cpu_ms"`
	Name      string  `json:"name"`
	Value     string  `json:"value"`
	Traceback string  `json:"traceback"`
	// Refused says why the cell's folder could not be entered. The cell has then not run.
	Refused string `json:"refused"`
}

// splitter parts one stream into output and messages.
type splitter struct {
	marker []byte
	output func(data []byte)
	// message gets nil for one that was too long.
	message func(kind byte, body []byte)

	// held may be the start of a frame.
	held    []byte
	kind    byte
	body    []byte
	tooLong bool
}

func (s *splitter) write(data []byte) {
	if len(s.held) > 0 {
		data = append(s.held, data...)
	}
	s.held = bytes.Clone(s.split(data))
}

// flush is for the stream's end.
func (s *splitter) flush() {
	s.output(s.held)
	s.held = nil
}

// split returns what it cannot judge yet.
func (s *splitter) split(data []byte) (rest []byte) {
	for {
		at := bytes.Index(data, s.marker)
		if at < 0 {
			if at = bytes.LastIndexByte(data, s.marker[0]); at < 0 || !bytes.HasPrefix(s.marker, data[at:]) {
				at = len(data)
			}
			s.output(data[:at])
			return data[at:]
		}
		s.output(data[:at])
		frame := data[at+len(s.marker):]
		length := bytes.IndexAny(frame, frameLast+frameMore)
		switch {
		case length < 0 && len(frame) <= maxFrameBytes:
			return data[at:]
		case length < 0:
			s.output(data[at:])
			return nil
		case length > 0:
			s.frame(frame[0], frame[1:length], frame[length] == frameLast[0])
		}
		data = frame[length+1:]
	}
}

func (s *splitter) frame(kind byte, part []byte, last bool) {
	if kind != kindMore {
		s.kind, s.body, s.tooLong = kind, nil, false
	}
	if s.tooLong = s.tooLong || len(s.body)+len(part) > maxMessageBytes; s.tooLong {
		s.body = nil
	} else {
		s.body = append(s.body, part...)
	}
	if last {
		s.message(s.kind, s.body)
		s.kind, s.body = 0, nil
	}
}
