package jsonstream_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"math/rand/v2"
	"reflect"
	"runtime"
	"strings"
	"testing"
	"testing/iotest"
	"time"
	"unicode/utf8"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/jsonstream"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

type dice struct{ *rand.Rand }

func seeded(seed int) dice { return dice{rand.New(rand.NewPCG(uint64(seed), 0))} }

// text has a length near one at which the package changes course, and a few of the letters.
func (d dice) text(letters ...string) string {
	length := []int{0, 0, 0, 0, 0, 0, 24, 24, 24, 120, 120, 16<<10 - 24, 33 << 10}[d.IntN(13)] + d.IntN(32)
	letters = []string{letters[d.IntN(len(letters))], letters[d.IntN(len(letters))], letters[d.IntN(len(letters))]}
	var text strings.Builder
	for text.Len() < length {
		text.WriteString(letters[d.IntN(len(letters))])
	}
	return text.String()
}

// fill reaches every field, so one that is added to a job or a result is tested too.
func (d dice) fill(v reflect.Value) {
	if d.IntN(4) == 0 {
		return
	}
	text := func() string {
		return d.text("a", "<", "\x00", "\u2028", "é", "😀", "\ufffd", `"`, `\`, "\n", "\xff", "\x80", "\xf0\x9f")
	}
	switch target := v.Addr().Interface().(type) {
	case *time.Time:
		*target = time.Unix(d.Int64N(1<<32), 0).UTC()
		return
	case *[]byte:
		*target = []byte(text())
		return
	}
	switch v.Kind() {
	case reflect.String:
		v.SetString(text())
	case reflect.Bool:
		v.SetBool(true)
	case reflect.Int, reflect.Int64:
		v.SetInt(d.Int64N(3))
	case reflect.Float64:
		v.SetFloat([]float64{0.1, 1e21, 1e-7}[d.IntN(3)])
	case reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		d.fill(v.Elem())
	case reflect.Slice:
		length := d.IntN(3)
		v.Set(reflect.MakeSlice(v.Type(), length, length))
		for i := range length {
			d.fill(v.Index(i))
		}
	case reflect.Map:
		v.Set(reflect.MakeMap(v.Type()))
		for range d.IntN(3) {
			value := reflect.New(v.Type().Elem()).Elem()
			d.fill(value)
			v.SetMapIndex(reflect.ValueOf(text()), value)
		}
	case reflect.Struct:
		for i := range v.NumField() {
			d.fill(v.Field(i))
		}
	default:
		panic("no values for " + v.Type().String())
	}
}

func TestJobsAndResultsAreWrittenAndReadAsEncodingJSONDoes(t *testing.T) {
	for seed := range 200 {
		shape, escapeHTML := []reflect.Type{reflect.TypeFor[jobs.Job](), reflect.TypeFor[jobs.Result]()}[seed%2], seed%4 < 2
		value := reflect.New(shape).Elem()
		seeded(seed).fill(value)
		var want, got bytes.Buffer
		encoder := json.NewEncoder(&want)
		encoder.SetEscapeHTML(escapeHTML)
		err := errors.Join(encoder.Encode(value.Interface()), jsonstream.Encode(&got, value.Interface(), escapeHTML))
		if err != nil || got.String()+"\n" != want.String() {
			t.Fatalf("seed %d: the %s is written differently: %v", seed, shape, err)
		}
		wanted, read := reflect.New(shape).Interface(), reflect.New(shape).Interface()
		err = errors.Join(json.Unmarshal(want.Bytes(), wanted), jsonstream.Decode(iotest.HalfReader(&got), read))
		if err != nil || !reflect.DeepEqual(read, wanted) {
			t.Fatalf("seed %d: the %s is read differently: %v", seed, shape, err)
		}
	}
}

func TestAnOutlineHasTheFaultsOfItsSourceInTheirPlaces(t *testing.T) {
	faults := []string{"", "", `\ud83d`, `\uDE00`, "\xff", "\xf0\x9f", "\n", `\x`, `\u12`, `"`, `\`, "]"}
	for seed := range 1500 {
		d := seeded(seed)
		literal := func() string {
			return `"` + d.text("a", `\u0061`, "é", "😀", `\u0000`, `\ud83d\ude00`, `\\`, `\"`, `\ufffd`, `\\ud800`) + `"`
		}
		source := "[" + literal() + d.text(" ", "\n", "\r\n") + "," + literal() + "]" + d.text(" ", "\n")
		if at := d.IntN(len(source)); d.IntN(8) == 0 {
			source = source[:at]
		} else {
			source = source[:at] + faults[d.IntN(len(faults))] + source[at:]
		}
		outline, err := jsonstream.ReadOutline(strings.NewReader(source))
		if err != nil {
			t.Fatal(err)
		}
		var want, got []string
		wantErr, gotErr := json.Unmarshal([]byte(source), &want), outline.Unmarshal(outline.Text, &got)
		if !reflect.DeepEqual(got, want) || (gotErr == nil) != (wantErr == nil) || gotErr != nil && gotErr.Error() != wantErr.Error() {
			t.Fatalf("seed %d: read differently, with %v in place of %v", seed, gotErr, wantErr)
		}
		if syntax, ok := errors.AsType[*json.SyntaxError](wantErr); ok && int(syntax.Offset) < len(source) {
			before := source[:syntax.Offset-1]
			wantLine, wantColumn := strings.Count(before, "\n")+1, utf8.RuneCountInString(before[strings.LastIndex(before, "\n")+1:])+1
			syntax, _ = errors.AsType[*json.SyntaxError](gotErr)
			if line, column := outline.Position(int(syntax.Offset) - 1); line != wantLine || column != wantColumn {
				t.Fatalf("seed %d: the fault is at %d:%d, not %d:%d", seed, wantLine, wantColumn, line, column)
			}
		}
		sound := func(text []byte) bool { return utf8.Valid(text) && !jsonstream.HasLoneSurrogate(text) }
		if wantErr == nil && sound(outline.Text) != sound([]byte(source)) {
			t.Fatalf("seed %d: the outline and its source differ in whether they are Unicode", seed)
		}
	}
}

func TestAFieldIsFoundHoweverItsNameIsEscaped(t *testing.T) {
	var job jobs.Job
	err := jsonstream.Decode(strings.NewReader(`{"\u006c\u0061\u006e\u0067\u0075\u0061\u0067\u0065":"bash"}`), &job)
	if err != nil || job.Language != "bash" {
		t.Fatalf("got %+v, %v", job, err)
	}
}

func TestTheErrorOfAReaderOrWriterIsPassedOn(t *testing.T) {
	long, broken := strings.Repeat("a", 1<<20), errors.New("broken")
	for _, start := range []string{`{"a":1}`, `{"a":"` + long, `{"a":"\x` + long} {
		if _, err := jsonstream.ReadOutline(io.MultiReader(strings.NewReader(start), iotest.ErrReader(broken))); !errors.Is(err, broken) {
			t.Errorf("reading %.10s: %v", start, err)
		}
	}
	reader, writer := io.Pipe()
	reader.CloseWithError(broken)
	for _, value := range []any{"", long, []byte(long)} {
		if err := jsonstream.Encode(writer, value, false); !errors.Is(err, broken) {
			t.Errorf("writing a %T: %v", value, err)
		}
	}
}

// heapWatch notes the most live heap at every megabyte that passes.
type heapWatch struct{ passed, peak int }

func (w *heapWatch) Write(p []byte) (int, error) {
	if w.passed += len(p); w.passed%(1<<20) < len(p) {
		w.peak = max(w.peak, liveHeap())
	}
	return len(p), nil
}

func liveHeap() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func TestTheEscapedTextIsNeverHeld(t *testing.T) {
	const size = 2 << 20
	nuls := strings.Repeat("\x00", size)
	files := make([]jobs.File, 2048)
	for i := range files {
		files[i] = jobs.File{Path: string(rune('一' + i)), Content: nuls[:size/len(files)]}
	}
	readJob := func(text io.Reader) error { _, err := broker.DecodeJob(text); return err }
	for name, c := range map[string]struct {
		value any
		read  func(io.Reader) error
	}{
		"stdin":      {jobs.Job{Language: "bash", Code: ":", Stdin: strings.Repeat("<", size)}, readJob},
		"many files": {jobs.Job{Language: "bash", Code: ":", Files: files}, readJob},
		"output": {
			jobs.Result{Steps: []jobs.StepResult{{Output: jobs.Output{Stderr: nuls}}}},
			func(text io.Reader) error { return jsonstream.Decode(text, new(jobs.Result)) },
		},
	} {
		before, watch := liveHeap(), &heapWatch{}
		reader, writer := io.Pipe()
		go func() { writer.CloseWithError(jsonstream.Encode(writer, c.value, true)) }()
		if err := c.read(io.TeeReader(reader, watch)); err != nil {
			t.Fatal(err)
		}
		if held := watch.peak - before; watch.passed < 6*size || held > 2*size {
			t.Errorf("%s: %d bytes were held, for %d of data in %d of text", name, held, size, watch.passed)
		}
		runtime.KeepAlive(c.value)
	}
}
