package runner

import (
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
)

// earlierOutputBytes bounds the output of all the steps before the last, together.
const earlierOutputBytes = 16 << 20

func newOutput(stdout, stderr runtimes.Captured) jobs.Output {
	output := jobs.Output{StdoutDropped: stdout.Dropped, StderrDropped: stderr.Dropped}
	output.Stdout, output.StdoutBase64 = asText(stdout.Data)
	output.Stderr, output.StderrBase64 = asText(stderr.Data)
	return output
}

func asText(data []byte) (text string, exact []byte) {
	if utf8.Valid(data) {
		return string(data), nil
	}
	return strings.ToValidUTF8(string(data), "\ufffd"), data
}

func captures(output jobs.Output) (stdout, stderr runtimes.Captured) {
	exact := func(text string, data []byte) []byte {
		if data != nil {
			return data
		}
		return []byte(text)
	}
	return runtimes.Captured{Data: exact(output.Stdout, output.StdoutBase64), Dropped: output.StdoutDropped},
		runtimes.Captured{Data: exact(output.Stderr, output.StderrBase64), Dropped: output.StderrDropped}
}

// fitOutput cuts the middle out of streams that together exceed room.
func fitOutput(output jobs.Output, room int) jobs.Output {
	stdout, stderr := captures(output)
	if len(stdout.Data)+len(stderr.Data) <= room {
		return output
	}
	stderr = clip(stderr, max(room/2, room-len(stdout.Data)))
	return newOutput(clip(stdout, room-len(stderr.Data)), stderr)
}

func clip(stream runtimes.Captured, room int) runtimes.Captured {
	excess := len(stream.Data) - room
	if excess <= 0 {
		return stream
	}
	return runtimes.Captured{
		Data: slices.Concat(stream.Data[:room/2], stream.Data[room/2+excess:]), Dropped: stream.Dropped + int64(excess),
	}
}
