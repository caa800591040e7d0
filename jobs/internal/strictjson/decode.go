// Package strictjson reads the JSON of a job, and names the place and cause of each fault. It knows a job only by
// reflection, so that package jobs can import it without offering users more than jobs.Decode.
package strictjson

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"io"
	"reflect"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/sandpit-run/sandpit/jobs/jsonstream"
)

// MaxBytes is jobs.MaxJSONBytes.
const MaxBytes = 96 << 20

// Decode fills the *jobs.Job that it is given, without validating it. It holds the job, but never the whole text.
// An error is an *Error, or the source's own.
func Decode(source io.Reader, job any) error {
	limited := &io.LimitedReader{R: source, N: MaxBytes + 1}
	outline, err := readUnicode(limited)
	if limited.N == 0 {
		return invalid("", "the job is larger than %d MiB", MaxBytes>>20)
	}
	if err != nil {
		return err
	}
	text := outline.Text
	if len(bytes.TrimSpace(text)) == 0 {
		return invalid("", `the job is empty; the smallest is {"language":"python","code":"print(1)"}`)
	}
	r := reader{outline: outline, tokens: json.NewDecoder(bytes.NewReader(text)), values: new(int)}
	r.tokens.UseNumber()
	if err := r.required("", reflect.ValueOf(job).Elem()); err != nil {
		return err
	}
	if rest := bytes.TrimLeft(text[r.tokens.InputOffset():], " \t\r\n"); len(rest) > 0 {
		line, column := outline.Position(len(text) - len(rest))
		return invalid("", "the job is not valid JSON: more follows the object, at line %d, column %d", line, column)
	}
	return nil
}

// readUnicode refuses what is not Unicode: the JSON parser would replace it, and so alter the job's data.
func readUnicode(source io.Reader) (*jsonstream.Outline, error) {
	start, buffered, err := peek(source, 2)
	if err != nil {
		return nil, err
	}
	// JSON starts with an ASCII character, so a zero byte gives UTF-16 away where there is no mark.
	switch {
	case start == "\xff\xfe" || len(start) > 1 && start[0] != 0 && start[1] == 0:
		return readUTF16(buffered, unicode.LittleEndian)
	case start == "\xfe\xff" || len(start) > 1 && start[0] == 0 && start[1] != 0:
		return readUTF16(buffered, unicode.BigEndian)
	}
	return readUTF8(buffered)
}

// peek gives the first bytes of a source, and a reader that still has them.
func peek(source io.Reader, size int) (string, *bufio.Reader, error) {
	buffered := bufio.NewReaderSize(source, size)
	start, err := buffered.Peek(size)
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return string(start), buffered, err
}

// readUTF16 encodes the text again, as only that shows whether the decoder has replaced anything.
func readUTF16(source io.Reader, order unicode.Endianness) (*jsonstream.Outline, error) {
	utf16 := unicode.UTF16(order, unicode.IgnoreBOM)
	sent, again := sha256.New(), sha256.New()
	text := utf16.NewDecoder().Reader(io.TeeReader(source, sent))
	outline, err := readUTF8(io.TeeReader(text, transform.NewWriter(again, utf16.NewEncoder())))
	if err == nil && !bytes.Equal(sent.Sum(nil), again.Sum(nil)) {
		return nil, invalid("", "the job is not valid JSON: it is neither UTF-8 nor UTF-16")
	}
	return outline, err
}

func readUTF8(source io.Reader) (*jsonstream.Outline, error) {
	const byteOrderMark = "\ufeff"
	start, buffered, err := peek(source, len(byteOrderMark))
	if err != nil {
		return nil, err
	}
	if start == byteOrderMark {
		_, _ = buffered.Discard(len(start)) // It is buffered.
	}
	outline, err := jsonstream.ReadOutline(buffered)
	if err != nil || utf8.Valid(outline.Text) {
		return outline, err
	}
	for offset := 0; ; {
		c, size := utf8.DecodeRune(outline.Text[offset:])
		if c == utf8.RuneError && size == 1 {
			line, column := outline.Position(offset)
			return nil, invalid("", "the job is not valid JSON: line %d, column %d is not UTF-8; "+
				"save it as UTF-8, and send other bytes as base64", line, column)
		}
		offset += size
	}
}

// syntaxError explains why the token at hand could not be read.
func syntaxError(outline *jsonstream.Outline, cause error) error {
	if errors.Is(cause, io.EOF) || errors.Is(cause, io.ErrUnexpectedEOF) {
		return invalid("", "the job is not valid JSON: it ends too early")
	}
	// A token's error has no true offset; one from reading the whole text does.
	var syntax *json.SyntaxError
	if !errors.As(json.Unmarshal(outline.Text, &struct{}{}), &syntax) {
		return invalid("", "the job is not valid JSON: %v", cause)
	}
	line, column := outline.Position(max(0, int(syntax.Offset)-1))
	return invalid("", "the job is not valid JSON: %v, at line %d, column %d", syntax, line, column)
}
