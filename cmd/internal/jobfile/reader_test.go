package jobfile

import (
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"golang.org/x/text/encoding/unicode"

	"github.com/sandpit-run/sandpit/jobs"
)

// readAll gives "number:code" for a valid job, and "number:!" for another.
func readAll(input io.Reader) (read []string, err error) {
	for reader := NewReader(input); ; {
		entry, err := reader.Next()
		if errors.Is(err, io.EOF) {
			return read, nil
		}
		if err != nil {
			return read, err
		}
		job, err := jobs.Decode(entry.Text)
		if err != nil {
			job.Code = "!"
		}
		read = append(read, fmt.Sprint(entry.Number, ":", job.Code))
	}
}

func gzipped(text string) string {
	var packed bytes.Buffer
	packer := gzip.NewWriter(&packed)
	_, _ = io.WriteString(packer, text)
	_ = packer.Close()
	return packed.String()
}

func utf16(order unicode.Endianness, mark unicode.BOMPolicy) func(string) string {
	return func(text string) string {
		encoded, _ := unicode.UTF16(order, mark).NewEncoder().String(text)
		return encoded
	}
}

const (
	first    = `{"language":"sh","code":"é😀"}`
	second   = `{"language":"sh","code":"b"}`
	indented = "{\n  \"language\": \"sh\",\n  \"code\": \"c\"\n}"
)

func TestEveryLayoutReadsTheSameHoweverItIsSaved(t *testing.T) {
	layouts := map[string]string{
		"":                    "",
		first + "\n" + second: "1:é😀 2:b",
		"\n" + first + "\n \t\n\n" + second + "\n\n\x1a": "2:é😀 5:b",
		first + "\n\ufeff" + second:                      "1:é😀 2:b",
		"{\n" + second:                                   "1:! 2:b",
		`{"code":` + "\n" + second:                       "1:! 2:b",
		"[1]\n" + second:                                 "1:! 2:b",
		"[" + first + "]\n" + second:                     "1:! 2:b",
		"[" + first + "," + second + "]":                 "1:é😀 2:b",
		"[\n" + indented + ",\n3\n]\n":                   "1:c 2:!",
		indented + "\n" + indented:                       "1:c 2:c",
	}
	savings := map[string]func(string) string{
		"as it is": func(text string) string { return text },
		"Windows":  func(text string) string { return "\ufeff" + strings.ReplaceAll(text, "\n", "\r\n") },
		"CR":       func(text string) string { return strings.ReplaceAll(text, "\n", "\r") },
		"gzip":     gzipped,
		"UTF-16LE": utf16(unicode.LittleEndian, unicode.UseBOM),
		"UTF-16BE": utf16(unicode.BigEndian, unicode.UseBOM),
		"no mark":  utf16(unicode.LittleEndian, unicode.IgnoreBOM),
	}
	for text, want := range layouts {
		for name, save := range savings {
			got, err := readAll(iotest.OneByteReader(strings.NewReader(save(text))))
			if err != nil || !slices.Equal(got, strings.Fields(want)) {
				t.Errorf("%q, %s: got %q, %v; want %s", text, name, got, err, want)
			}
		}
	}
}

func TestAFileThatCannotBeReadToItsEndSaysSo(t *testing.T) {
	packed := gzipped(strings.Repeat(second+"\n", 100))
	open := "[" + second + strings.Repeat(" ", sniffBytes)
	for _, text := range []string{packed[:len(packed)-4], packed[:12], open, open + ",", indented + "\n{\n\"code\" 1}\n" + indented} {
		if got, err := readAll(strings.NewReader(text)); err == nil {
			t.Errorf("%.99q gave %d jobs and no error", text, len(got))
		}
	}
}

func TestAPipesFirstJobIsReadBeforeMoreComes(t *testing.T) {
	stalled := iotest.ErrReader(errors.New("it read on"))
	reads := 0
	counted := readerFunc(func(data []byte) (int, error) { reads++; return stalled.Read(data) })
	if entry, err := NewReader(io.MultiReader(strings.NewReader(second+"\n"), counted)).Next(); err != nil || string(entry.Text) != second || reads > 0 {
		t.Errorf("got %q, %v, after %d more reads", entry.Text, err, reads)
	}
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(data []byte) (int, error) { return f(data) }

func TestAnEndlessLineIsCutAndTheNextIsRead(t *testing.T) {
	filler := bytes.Repeat([]byte("x"), 1<<20)
	long := io.LimitReader(readerFunc(func(data []byte) (int, error) { return copy(data, filler), nil }), sniffBytes+100)
	reader := NewReader(io.MultiReader(long, strings.NewReader("\n"+second)))
	reader.longest = 100
	if entry, err := reader.Next(); err != nil || len(entry.Text) != 101 {
		t.Errorf("got %d bytes, %v", len(entry.Text), err)
	}
	if entry, err := reader.Next(); err != nil || string(entry.Text) != second {
		t.Errorf("got %.99q, %v", entry.Text, err)
	}
}

func TestReadTellsOneJobFromSeveral(t *testing.T) {
	broken := "{\n\"language\": \"sh\"\n\"code\": \"c\"\n}"
	for text, want := range map[string]string{gzipped(second): second, indented: indented, broken: broken, second + "\n}": second + "\n}", first + "\n" + second: ""} {
		if only, several, err := Read(strings.NewReader(text)); err != nil || string(only) != want || (several != nil) != (want == "") {
			t.Errorf("%q: got %q, %v, %v", text, only, several != nil, err)
		}
	}
}

func TestAnInvalidJobKeepsAsMuchOfItsAddressAsItCan(t *testing.T) {
	got := Parse([]byte(`{"typo":1,"id":"mine","queue":"q"}`), func(*jobs.Job) {})
	if got.Invalid == nil || got.ID != "mine" || got.Queue != "q" {
		t.Errorf("got %+v", got)
	}
	got = Parse([]byte(`{"language":"sh","code":":","id":"a.>","queue":"*"}`), func(*jobs.Job) {})
	if got.Invalid == nil || jobs.CheckID(got.ID) != nil || got.Queue != jobs.DefaultQueue {
		t.Errorf("got %+v", got)
	}
}
