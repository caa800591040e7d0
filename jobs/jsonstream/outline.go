package jsonstream

import (
	"bufio"
	"bytes"
	"cmp"
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf16"
	"unicode/utf8"
)

const (
	// Strings and runs of white space up to these lengths stay in an outline. That is enough for a field's name or a time.
	shortString, shortSpace = 40, 16
	// A marker is a random prefix and a number. Its length makes it valid base64, so it can stand for bytes too.
	prefixBytes, markerBytes = 12, 20
	whiteSpace               = " \t\r\n"
)

var plainName = regexp.MustCompile(`^\w{1,40}$`)

// Outline is a JSON text whose long strings have been decoded and set aside.
type Outline struct {
	// Text has a marker in place of each long string, and less white space. It has a fault of syntax,
	// a byte that is not UTF-8 or half a surrogate pair only if the source has, and then has the first.
	Text []byte

	prefix  string
	strings []string
	// cuts has an entry for each place where Text stops following the source.
	cuts []cut
	// read is the place in the source of what comes next.
	read place
}

// place counts the lines, and the characters of the last line, before a point.
type place struct{ line, column int }

func (p place) after(text []byte) place {
	if last := bytes.LastIndexByte(text, '\n'); last >= 0 {
		p, text = place{line: p.line + bytes.Count(text, []byte("\n"))}, text[last+1:]
	}
	p.column += utf8.RuneCount(text)
	return p
}

// cut says where in the source the byte at an offset of Text was.
type cut struct {
	offset int
	place
}

// Decode is json.Unmarshal for a reader.
func Decode(from io.Reader, into any) error {
	outline, err := ReadOutline(from)
	if err != nil {
		return err
	}
	return outline.Unmarshal(outline.Text, into)
}

// ReadOutline reads to the end. An error is the reader's: the text is for a parser of the outline to judge.
func ReadOutline(from io.Reader) (*Outline, error) { return readOutline(from, shortString) }

// ReadCoarseOutline is ReadOutline for a parser that acts on strings before they can be restored. Those of up to 8 KiB stay.
func ReadCoarseOutline(from io.Reader) (*Outline, error) { return readOutline(from, pieceBytes/2) }

func readOutline(from io.Reader, longestKept int) (*Outline, error) {
	o := &Outline{prefix: rand.Text()[:prefixBytes]}
	source := bufio.NewReaderSize(from, pieceBytes)
	for {
		window, err := peek(source, longestKept)
		if err != nil || len(window) == 0 {
			return o, err
		}
		if spaces := len(window) - len(bytes.TrimLeft(window, whiteSpace)); spaces > shortSpace {
			if !o.justCut() {
				o.Text = append(o.Text, window[0])
			}
			o.skip(source, window[:spaces])
		} else if window[0] != '"' {
			o.keep(source, window[:untilToken(window)])
		} else if length, closed := scanString(window[1:], longestKept); closed {
			o.keep(source, window[:length+2])
		} else {
			o.keep(source, window[:1])
			if err := o.setAside(source); err != nil {
				return nil, err
			}
		}
	}
}

// lookAhead is more than the longest form of one character, a pair of escapes.
const lookAhead = 16

// peek gives all that is buffered, which is more than size and lookAhead unless the source ends there.
func peek(source *bufio.Reader, size int) ([]byte, error) {
	if _, err := source.Peek(size + lookAhead); err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	return source.Peek(source.Buffered())
}

// untilToken gives the length up to the next string or white space, without splitting a character.
func untilToken(window []byte) (length int) {
	for length == 0 || length < min(len(window), shortString) && !strings.ContainsRune(`"`+whiteSpace, rune(window[length])) {
		_, size := utf8.DecodeRune(window[length:])
		length += size
	}
	return length
}

func (o *Outline) keep(source *bufio.Reader, text []byte) {
	o.Text, o.read = append(o.Text, text...), o.read.after(text)
	_, _ = source.Discard(len(text)) // The text is buffered.
}

func (o *Outline) skip(source *bufio.Reader, text []byte) {
	o.read = o.read.after(text)
	_, _ = source.Discard(len(text)) // The text is buffered.
	o.noteCut()
}

func (o *Outline) justCut() bool {
	return len(o.cuts) > 0 && o.cuts[len(o.cuts)-1].offset == len(o.Text)
}

func (o *Outline) noteCut() {
	if o.justCut() {
		o.cuts = o.cuts[:len(o.cuts)-1]
	}
	o.cuts = append(o.cuts, cut{len(o.Text), o.read})
}

// setAside reads a string from after its opening quote. A piece with a fault follows the marker, for the parser to find.
func (o *Outline) setAside(source *bufio.Reader) error {
	start := len(o.Text)
	o.Text = fmt.Appendf(o.Text, "%s%0*d", o.prefix, markerBytes-prefixBytes, len(o.strings))
	o.noteCut()
	var pieces []string
	var quoted []byte
	for flawed := false; ; {
		window, err := peek(source, pieceBytes-lookAhead)
		if err != nil || len(window) == 0 {
			return err
		}
		length, closed := scanString(window, pieceBytes-lookAhead)
		text, piece := window[:length], ""
		quoted = append(append(append(quoted[:0], '"'), text...), '"')
		if json.Unmarshal(quoted, &piece) != nil {
			// No parser gets past this piece.
			o.keep(source, window[:length])
			if closed {
				o.Text = append(o.Text, '"')
			}
			_, err := io.Copy(io.Discard, source)
			return err
		}
		if !flawed && strings.Contains(piece, string(utf8.RuneError)) && (!utf8.Valid(text) || HasLoneSurrogate(text)) {
			flawed = true
			o.keep(source, text)
		} else {
			o.skip(source, text)
		}
		if pieces = append(pieces, piece); closed {
			if len(pieces) == 1 && plainName.MatchString(piece) {
				// It may be a field's name that only escapes made long, and a parser must see that.
				o.Text = append(o.Text[:start], piece...)
				o.cuts[len(o.cuts)-1].offset = len(o.Text)
			} else {
				o.strings = append(o.strings, strings.Join(pieces, ""))
			}
			o.keep(source, window[length:length+1])
			return nil
		}
	}
}

// scanString passes whole characters up to the closing quote, or until it has passed enough bytes.
func scanString(text []byte, enough int) (length int, closed bool) {
	for length < min(enough, len(text)) {
		switch c := text[length]; {
		case c == '"':
			return length, true
		case c == '\\':
			size, _ := scanEscape(text[length:])
			length += size
		case c < utf8.RuneSelf:
			length++
		default:
			_, size := utf8.DecodeRune(text[length:])
			length += size
		}
	}
	return min(length, len(text)), false
}

// scanEscape gives the length of the escape, or surrogate pair of escapes, that text starts with.
func scanEscape(text []byte) (length int, loneSurrogate bool) {
	const unitBytes = len(`\uD800`)
	if len(text) < unitBytes || text[1] != 'u' {
		return len(`\n`), false
	}
	if text[2] != 'd' && text[2] != 'D' {
		return unitBytes, false
	}
	unit := func(text []byte) rune {
		if len(text) < unitBytes || string(text[:2]) != `\u` {
			return 0
		}
		number, _ := strconv.ParseUint(string(text[2:unitBytes]), 16, 16) // What is no number is no surrogate.
		return rune(number)
	}
	if utf16.DecodeRune(unit(text), unit(text[unitBytes:])) != utf8.RuneError {
		return 2 * unitBytes, false
	}
	return unitBytes, utf16.IsSurrogate(unit(text))
}

// HasLoneSurrogate looks for the escapes that a parser turns into U+FFFD, in a valid string literal.
func HasLoneSurrogate(literal []byte) bool {
	for {
		start := bytes.IndexByte(literal, '\\')
		if start < 0 {
			return false
		}
		length, lone := scanEscape(literal[start:])
		if lone {
			return true
		}
		literal = literal[start+length:]
	}
}

// Position gives the line and column in the source, both from 1, of the byte at an offset of Text.
func (o *Outline) Position(offset int) (line, column int) {
	var from cut
	if next, _ := slices.BinarySearchFunc(o.cuts, offset+1, func(c cut, offset int) int { return c.offset - offset }); next > 0 {
		from = o.cuts[next-1]
	}
	at := from.after(o.Text[from.offset:offset])
	return at.line + 1, at.column + 1
}

// Restore gives the string that was in the source, for one that was parsed from Text.
func (o *Outline) Restore(parsed string) string {
	if len(parsed) < markerBytes || !strings.HasPrefix(parsed, o.prefix) {
		return parsed
	}
	index, _ := strconv.Atoi(parsed[prefixBytes:markerBytes]) // No sender can guess the prefix, so this is our number.
	return o.strings[index]
}

// Unmarshal is json.Unmarshal for Text or a part of it. What it fills has the source's strings, even
// after an error. As with Encode, that must be plain data, which has no interface values.
func (o *Outline) Unmarshal(text []byte, into any) error {
	return cmp.Or(json.Unmarshal(text, into), o.RestoreAll(into))
}

// RestoreAll is Restore for every string of the value that parsed points to.
func (o *Outline) RestoreAll(parsed any) error {
	if len(o.strings) == 0 {
		return nil
	}
	return o.restoreAll(reflect.ValueOf(parsed))
}

func (o *Outline) restoreAll(v reflect.Value) (err error) {
	switch kind := v.Kind(); {
	case v.IsZero(), kind != reflect.Pointer && !v.CanSet():
	case kind == reflect.Pointer:
		return o.restoreAll(v.Elem())
	case kind == reflect.String:
		v.SetString(o.Restore(v.String()))
	case kind == reflect.Slice && v.Type().Elem().Kind() == reflect.Uint8:
		if v.Len() == base64.StdEncoding.DecodedLen(markerBytes) {
			data, err := base64.StdEncoding.DecodeString(o.Restore(base64.StdEncoding.EncodeToString(v.Bytes())))
			v.SetBytes(data)
			return err
		}
	case kind == reflect.Slice:
		for i := range v.Len() {
			err = cmp.Or(err, o.restoreAll(v.Index(i)))
		}
	case kind == reflect.Struct:
		for i := range v.NumField() {
			err = cmp.Or(err, o.restoreAll(v.Field(i)))
		}
	case kind == reflect.Map:
		// Markers sort as they came, so of two equal keys the later one still wins.
		members := entries(v)
		v.Clear()
		for _, member := range members {
			value := reflect.New(member.value.Type()).Elem()
			value.Set(member.value)
			err = cmp.Or(err, o.restoreAll(value))
			v.SetMapIndex(reflect.ValueOf(o.Restore(member.name)).Convert(v.Type().Key()), value)
		}
	}
	return err
}
