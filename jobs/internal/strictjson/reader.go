package strictjson

import (
	"encoding/base64"
	"encoding/json"
	"math"
	"reflect"
	"strings"

	"github.com/sandpit-run/sandpit/jobs/jsonstream"
)

// reader fills a Job from JSON tokens. Unlike json.Unmarshal it knows the path of each value,
// matches keys exactly, and sees repeated keys and explicit zeros. It follows the Job's own
// shape, so text that nests any deeper is refused at its first bracket.
type reader struct {
	outline *jsonstream.Outline
	tokens  *json.Decoder
	// values counts those read so far.
	values *int
}

const (
	// MaxEntries bounds each list and object.
	MaxEntries = 10000
	// maxValues is for the whole job, as lists within lists multiply the limit of each.
	maxValues = 250_000
)

// command has the fields of jobs.Command, which in JSON is an array or a string.
type command struct {
	Argv  []string
	Shell string
}

func (r reader) token(field string) (json.Token, error) {
	start := r.tokens.InputOffset()
	token, err := r.tokens.Token()
	if err != nil {
		return nil, syntaxError(r.outline, err)
	}
	text, isString := token.(string)
	if !isString {
		return token, nil
	}
	if jsonstream.HasLoneSurrogate(r.outline.Text[start:r.tokens.InputOffset()]) {
		return nil, invalid(field, "has a \\u escape that is half of a surrogate pair; send bytes that are not text as base64")
	}
	return r.outline.Restore(text), nil
}

// required reads a value for which null is no answer.
func (r reader) required(field string, into reflect.Value) error {
	token, err := r.token(field)
	if err != nil {
		return err
	}
	return r.value(field, token, into)
}

func (r reader) value(field string, token json.Token, into reflect.Value) error {
	if *r.values++; *r.values > maxValues {
		return invalid("", "the job has more than %d JSON values", maxValues)
	}
	text, isString := token.(string)
	number, isNumber := token.(json.Number)
	truth, isBool := token.(bool)
	wantsCommand := into.CanConvert(reflect.TypeFor[command]())
	wantsBytes := into.Type() == reflect.TypeFor[[]byte]()

	switch kind := into.Kind(); {
	case wantsCommand && isString:
		into.FieldByName("Shell").SetString(text)
	case wantsCommand && token == json.Delim('['):
		return r.array(field, into.FieldByName("Argv"))
	case wantsCommand:
		return wrongType(field, "a string or an array of strings", token)
	case wantsBytes && isString:
		return setBytes(field, text, into)
	case wantsBytes:
		return wrongType(field, "a base64 string", token)
	case kind == reflect.Pointer:
		into.Set(reflect.New(into.Type().Elem()))
		return r.value(field, token, into.Elem())
	case (kind == reflect.Struct || kind == reflect.Map) && token == json.Delim('{'):
		return r.object(field, into)
	case kind == reflect.Slice && token == json.Delim('['):
		return r.array(field, into)
	case kind == reflect.String && isString:
		into.SetString(text)
	case kind == reflect.Bool && isBool:
		into.SetBool(truth)
	case (kind == reflect.Int || kind == reflect.Float64) && isNumber:
		return setNumber(field, number, into)
	default:
		return wrongType(field, typeNames[kind], token)
	}
	return nil
}

func (r reader) object(field string, into reflect.Value) error {
	seen := map[string]bool{}
	for r.tokens.More() {
		token, err := r.token(field)
		if err != nil {
			return err
		}
		key, _ := token.(string)
		if seen[key] {
			return invalid(Member(field, key), "appears twice")
		}
		if seen[key] = true; len(seen) > MaxEntries {
			return invalid(field, "has more than %d entries", MaxEntries)
		}
		if err := r.entry(field, key, into); err != nil {
			return err
		}
	}
	_, err := r.token(field)
	return err
}

func (r reader) entry(parent, key string, into reflect.Value) error {
	field := Member(parent, key)
	var target reflect.Value
	var mayBeZero bool
	if into.Kind() == reflect.Map {
		target = reflect.New(into.Type().Elem()).Elem()
	} else if index, ok := fieldIndexes(into.Type())[key]; ok {
		target, mayBeZero = into.Field(index), into.Type().Field(index).Tag.Get("zero") == "allowed"
	} else {
		return invalid(field, "unknown field; the nearest known name is %q", nearestField(into.Type(), key))
	}
	token, err := r.token(field)
	if err != nil || token == nil || mayBeZero && isZero(token) {
		return err
	}
	if err := r.value(field, token, target); err != nil {
		return err
	}
	if into.Kind() == reflect.Map {
		if into.IsNil() {
			into.Set(reflect.MakeMap(into.Type()))
		}
		into.SetMapIndex(reflect.ValueOf(key), target)
	}
	return nil
}

func (r reader) array(field string, into reflect.Value) error {
	into.Set(reflect.MakeSlice(into.Type(), 0, 0))
	for i := 0; r.tokens.More(); i++ {
		if i == MaxEntries {
			return invalid(field, "has more than %d entries", MaxEntries)
		}
		into.Grow(1)
		into.SetLen(i + 1)
		if err := r.required(Element(field, i), into.Index(i)); err != nil {
			return err
		}
	}
	_, err := r.token(field)
	return err
}

func isZero(token json.Token) bool {
	number, _ := token.(json.Number)
	value, err := number.Float64()
	return err == nil && value == 0
}

// setNumber refuses zero, which in a Job would mean the default. 256.0 is a whole number.
func setNumber(field string, number json.Number, into reflect.Value) error {
	value, err := number.Float64()
	switch {
	case value <= 0:
		return invalid(field, "must be above 0, not %.24s; leave it out for the default", number)
	case err != nil || value > 1<<53:
		return invalid(field, "%.24s is too large", number)
	case into.Kind() == reflect.Float64:
		into.SetFloat(value)
	case value != math.Trunc(value):
		return invalid(field, "must be a whole number, not %.24s", number)
	default:
		into.SetInt(int64(value))
	}
	return nil
}

// setBytes takes both alphabets, with or without padding and line breaks.
func setBytes(field, text string, into reflect.Value) error {
	encoding := base64.RawStdEncoding
	if strings.ContainsAny(text, "-_") {
		encoding = base64.RawURLEncoding
	}
	data, err := encoding.DecodeString(strings.TrimRight(text, "=\r\n"))
	if err != nil {
		return invalid(field, "is not valid base64: %v", err)
	}
	into.SetBytes(data)
	return nil
}

var typeNames = map[reflect.Kind]string{
	reflect.Struct: "an object", reflect.Map: "an object", reflect.Slice: "an array", reflect.String: "a string",
	reflect.Bool: "true or false", reflect.Int: "a whole number", reflect.Float64: "a number",
}

func wrongType(field, want string, token json.Token) error {
	got := "null"
	switch token := token.(type) {
	case string:
		got = "a string"
	case json.Number:
		got = "a number"
	case bool:
		got = "a boolean"
	case json.Delim:
		if got = "an array"; token == '{' {
			got = "an object"
		}
	}
	if field == "" {
		return invalid("", "the job must be one JSON object, not %s", got)
	}
	return invalid(field, "must be %s, not %s", want, got)
}
