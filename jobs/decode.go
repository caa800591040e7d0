package jobs

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"reflect"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
)

// MaxJSONBytes is the size of the largest job that Decode reads. It leaves room for the
// 64 MiB of input that a job may have, written as base64.
const MaxJSONBytes = 96 << 20

// Decode reads one job strictly, and validates it. The text may be UTF-8 or UTF-16, with or without
// a byte order mark. A null counts as an absent field.
//
// An error is an *InvalidError, and comes with as much of the job as was read.
func Decode(data []byte) (Job, error) {
	var job Job
	if len(data) > MaxJSONBytes {
		return job, invalid("", "the job is %d bytes of JSON, and the limit is %d MiB", len(data), MaxJSONBytes>>20)
	}
	text, err := asUTF8(data)
	if err != nil {
		return job, err
	}
	if len(bytes.TrimSpace(text)) == 0 {
		return job, invalid("", `the job is empty; the smallest is {"language":"python","code":"print(1)"}`)
	}
	r := reader{text: text, tokens: json.NewDecoder(bytes.NewReader(text)), values: new(int)}
	r.tokens.UseNumber()
	if err := r.required("", reflect.ValueOf(&job).Elem()); err != nil {
		return job, err
	}
	if rest := bytes.TrimLeft(text[r.tokens.InputOffset():], " \t\r\n"); len(rest) > 0 {
		line, column := position(text, len(text)-len(rest))
		return job, invalid("", "the job is not valid JSON: more follows the object, at line %d, column %d", line, column)
	}
	return job, job.Validate()
}

// asUTF8 refuses what is not Unicode: the JSON parser would replace it, and so alter the job's data.
func asUTF8(data []byte) ([]byte, error) {
	// JSON starts with an ASCII character, so a zero byte gives UTF-16 away where there is no mark.
	little := bytes.HasPrefix(data, []byte{0xff, 0xfe}) || len(data) > 1 && data[0] != 0 && data[1] == 0
	big := bytes.HasPrefix(data, []byte{0xfe, 0xff}) || len(data) > 1 && data[0] == 0 && data[1] != 0
	if little || big {
		order := unicode.BigEndian
		if little {
			order = unicode.LittleEndian
		}
		utf16 := unicode.UTF16(order, unicode.IgnoreBOM)
		text, err := utf16.NewDecoder().Bytes(data)
		if again, _ := utf16.NewEncoder().Bytes(text); err != nil || !bytes.Equal(again, data) {
			return nil, invalid("", "the job is not valid JSON: it is neither UTF-8 nor UTF-16")
		}
		data = text
	}
	data = bytes.TrimPrefix(data, []byte("\ufeff"))
	if utf8.Valid(data) {
		return data, nil
	}
	for offset := 0; ; {
		c, size := utf8.DecodeRune(data[offset:])
		if c == utf8.RuneError && size == 1 {
			line, column := position(data, offset)
			return nil, invalid("", "the job is not valid JSON: line %d, column %d is not UTF-8; "+
				"save it as UTF-8, and send other bytes as base64", line, column)
		}
		offset += size
	}
}

// syntaxError explains why the token at hand could not be read.
func syntaxError(text []byte, cause error) error {
	if errors.Is(cause, io.EOF) || errors.Is(cause, io.ErrUnexpectedEOF) {
		return invalid("", "the job is not valid JSON: it ends too early")
	}
	// A token's error has no true offset; one from reading the whole text does.
	var syntax *json.SyntaxError
	if !errors.As(json.Unmarshal(text, &struct{}{}), &syntax) {
		return invalid("", "the job is not valid JSON: %v", cause)
	}
	line, column := position(text, max(0, int(syntax.Offset)-1))
	return invalid("", "the job is not valid JSON: %v, at line %d, column %d", syntax, line, column)
}

func position(text []byte, offset int) (line, column int) {
	before := text[:offset]
	return bytes.Count(before, []byte("\n")) + 1, utf8.RuneCount(before[bytes.LastIndexByte(before, '\n')+1:]) + 1
}
