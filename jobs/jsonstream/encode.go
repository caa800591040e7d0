// Package jsonstream reads and writes JSON without holding its text, which escapes can make six times
// the size of the data. encoding/json buffers each string whole, but stored fingerprints and our error messages
// depend on its escapes and its syntax checks. So this package hands it long strings in pieces.
package jsonstream

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/base64"
	"encoding/json"
	"io"
	"reflect"
	"slices"
	"strings"
	"unicode/utf8"
)

// pieceBytes is how much of a string is worked on at once.
const pieceBytes = 16 << 10

// Encode writes what a json.Encoder with SetEscapeHTML(escapeHTML) would, without the final newline.
// It is for plain data such as jobs and results: maps have string keys, embedded structs are no pointers
// and repeat no name, marshalers have value receivers, and tags have no option but omitempty and omitzero.
// It flushes a bufio.Writer that it is given.
func Encode(to io.Writer, value any, escapeHTML bool) error {
	e := &encoder{out: bufio.NewWriter(to)}
	e.json = json.NewEncoder(&e.scratch)
	e.json.SetEscapeHTML(escapeHTML)
	e.value(reflect.ValueOf(value))
	return cmp.Or(e.err, e.out.Flush())
}

// Measure gives the length of a value's JSON, without HTML escapes, and the JSON too if it is within maxBytes.
func Measure(value any, maxBytes int) (text []byte, size int64, err error) {
	sink := &measure{maxBytes: int64(maxBytes)}
	err = Encode(sink, value, false)
	return sink.text, sink.size, err
}

type measure struct {
	text           []byte
	size, maxBytes int64
}

func (m *measure) Write(p []byte) (int, error) {
	if m.size += int64(len(p)); m.size <= m.maxBytes {
		m.text = append(m.text, p...)
	} else {
		m.text = nil
	}
	return len(p), nil
}

type encoder struct {
	// out keeps its first error for Flush.
	out     *bufio.Writer
	json    *json.Encoder
	scratch bytes.Buffer
	err     error
}

func (e *encoder) mark(sign byte) { _ = e.out.WriteByte(sign) }

// delegate has encoding/json write a value, less trim bytes at each end.
func (e *encoder) delegate(value any, trim int) {
	e.scratch.Reset()
	if e.err == nil {
		e.err = e.json.Encode(value)
	}
	if e.err == nil {
		_, e.err = e.out.Write(e.scratch.Bytes()[trim : e.scratch.Len()-len("\n")-trim])
	}
}

func (e *encoder) value(v reflect.Value) {
	switch kind := v.Kind(); {
	case v.IsZero() && kind != reflect.Struct, v.Type().Implements(reflect.TypeFor[json.Marshaler]()):
		e.delegate(v.Interface(), 0)
	case kind == reflect.Pointer:
		e.value(v.Elem())
	case kind == reflect.String:
		e.text(v.String())
	case v.Type() == reflect.TypeFor[[]byte]():
		e.mark('"')
		inBase64 := base64.NewEncoder(base64.StdEncoding, e.out)
		_, err := inBase64.Write(v.Bytes())
		e.err = cmp.Or(e.err, err, inBase64.Close())
		e.mark('"')
	case kind == reflect.Slice:
		e.mark('[')
		for i := range v.Len() {
			if i > 0 {
				e.mark(',')
			}
			e.value(v.Index(i))
		}
		e.mark(']')
	case kind == reflect.Map:
		e.object(entries(v))
	case kind == reflect.Struct:
		e.object(fields(v))
	default:
		e.delegate(v.Interface(), 0)
	}
}

func (e *encoder) text(text string) {
	e.mark('"')
	for text != "" && e.err == nil {
		end := min(len(text), pieceBytes)
		// A character has at most three bytes after its first.
		for most := end + utf8.UTFMax - 1; end < min(most, len(text)) && !utf8.RuneStart(text[end]); {
			end++
		}
		e.delegate(text[:end], len(`"`))
		text = text[end:]
	}
	e.mark('"')
}

type member struct {
	name  string
	value reflect.Value
}

func (e *encoder) object(members []member) {
	e.mark('{')
	for i, member := range members {
		if i > 0 {
			e.mark(',')
		}
		e.text(member.name)
		e.mark(':')
		e.value(member.value)
	}
	e.mark('}')
}

// entries lists a map in the order of its keys.
func entries(v reflect.Value) (members []member) {
	for key, value := range v.Seq2() {
		members = append(members, member{key.String(), value})
	}
	slices.SortFunc(members, func(a, b member) int { return strings.Compare(a.name, b.name) })
	return members
}

// fields lists those of a struct that its tags do not leave out.
func fields(v reflect.Value) (members []member) {
	for field, value := range v.Fields() {
		name, option, _ := strings.Cut(field.Tag.Get("json"), ",")
		switch {
		case !field.IsExported(), name == "-", option == "omitempty" && isEmpty(value), option == "omitzero" && value.IsZero():
		case field.Anonymous && name == "":
			members = append(members, fields(value)...)
		default:
			members = append(members, member{cmp.Or(name, field.Name), value})
		}
	}
	return members
}

func isEmpty(v reflect.Value) bool {
	if v.Kind() == reflect.Slice || v.Kind() == reflect.Map {
		return v.Len() == 0
	}
	return v.Kind() != reflect.Struct && v.IsZero()
}
