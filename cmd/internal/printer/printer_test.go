package printer

import (
	"fmt"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/sandpit-run/sandpit/jobs"
)

func newPrinter() (*Printer, *strings.Builder) {
	var out strings.Builder
	return &Printer{Stdout: &out, Stderr: &out, Note: func(format string, args ...any) { fmt.Fprintf(&out, "<%.12s>", fmt.Sprintf(format, args...)) }}, &out
}

func resultWith(output jobs.Output) jobs.Result {
	return jobs.Result{Output: output, Steps: []jobs.StepResult{{}}}
}

func TestEachByteIsPrintedOnceOrCounted(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		written := rapid.StringMatching("[a-z]{0,40}").Draw(t, "written")
		limit := rapid.IntRange(1, 30).Draw(t, "limit")
		framed := rapid.IntRange(0, min(limit, len(written))).Draw(t, "framed")
		output, want := jobs.Output{Stdout: written}, written
		if len(written) > limit {
			head, tail := limit-limit/2, len(written)-limit/2
			output = jobs.Output{Stdout: written[:head] + written[tail:], StdoutDropped: int64(len(written) - limit)}
			if seen := max(head, framed); seen < tail {
				want = fmt.Sprintf("%s<%.12s>%s", written[:seen], fmt.Sprint(tail-seen, " bytes of stdout"), written[tail:])
			}
		}
		printer, out := newPrinter()
		_ = printer.Frame(jobs.Frame{Seq: 1, Type: jobs.FrameStdout, Data: written[:framed]})
		if err := printer.Finish(resultWith(output)); err != nil || out.String() != want {
			t.Fatalf("got %q, %v; want %q", out, err, want)
		}
	})
}

func TestARetryAndALostFrameAreMarked(t *testing.T) {
	start, data := jobs.Frame{Seq: 1, Type: jobs.FrameStart}, func(text string) jobs.Frame { return jobs.Frame{Seq: 1, Type: jobs.FrameStderr, Data: text} }
	for want, frames := range map[string][]jobs.Frame{
		"ab<the job star>abc": {start, data("ab"), start, data("a")},
		"ac<part of the >abc": {start, data("a"), data("c")},
		"abc":                 {{Type: jobs.FrameStderr, Data: "made from the result"}},
	} {
		printer, out := newPrinter()
		for _, frame := range frames {
			_ = printer.Frame(frame)
		}
		if err := printer.Finish(resultWith(jobs.Output{Stderr: "abc"})); err != nil || out.String() != want {
			t.Errorf("got %q, %v; want %q", out, err, want)
		}
	}
}

func TestDisplaysAreTextOrNamed(t *testing.T) {
	result := jobs.Result{Cell: &jobs.Cell{Lost: true}, Displays: []jobs.Display{
		{"text/plain": "42", "text/html": "<b>42</b>"}, {"text/plain": "<Figure>", "image/png": "AAEC"}, {"text/html": "<hr>"}, {"image/svg+xml": "<svg/>"},
	}}
	printer, out := newPrinter()
	if err, want := printer.Finish(result), "42\n<it shows a p><it shows tex><it shows a p><the context'>"; err != nil || out.String() != want {
		t.Errorf("got %q, %v; want %q", out, err, want)
	}
	if files := Pictures(result); len(files) != 2 || files[0].Path != "display-2.png" || string(files[0].Base64) != "\x00\x01\x02" || files[1].Path != "display-4.svg" {
		t.Errorf("the pictures are %v", files)
	}
}
