package config

import (
	"cmp"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/agnivade/levenshtein"
	"go.yaml.in/yaml/v3"

	"github.com/sandpit-run/sandpit/jobs"
)

// decode lays a YAML value over what is already there, by the types' JSON names: mappings are
// merged, lists are replaced, and a null changes nothing. Errors name the line and the setting.
func decode(field string, node *yaml.Node, into reflect.Value) error {
	node = followAlias(node)
	if isNull(node) {
		return nil
	}
	switch target := into.Addr().Interface().(type) {
	case *yaml.Node:
		*target = *node
		return nil
	case *jobs.Command:
		if *target = (jobs.Command{}); node.Kind == yaml.SequenceNode {
			return decode(field, node, reflect.ValueOf(&target.Argv).Elem())
		}
		return decode(field, node, reflect.ValueOf(&target.Shell).Elem())
	}
	switch into.Kind() {
	case reflect.Struct:
		return eachEntry(field, node, func(field string, key, value *yaml.Node) error {
			return decodeField(field, key, value, into)
		})
	case reflect.Map:
		return decodeMap(field, node, into)
	case reflect.Slice:
		return decodeList(field, node, into)
	}
	return decodeScalar(field, node, into)
}

func eachEntry(parent string, node *yaml.Node, visit func(field string, key, value *yaml.Node) error) error {
	if node = followAlias(node); isNull(node) {
		return nil
	}
	if node.Kind != yaml.MappingNode {
		return errorAt(node, parent, "must be a mapping of `name: value` lines")
	}
	seen := map[string]bool{}
	for pair := range slices.Chunk(node.Content, 2) {
		key := followAlias(pair[0])
		name, _, _ := strings.Cut(key.Value, "=") // NAME=value must not bring a value into a message.
		field := strings.TrimPrefix(parent+"."+name, ".")
		if seen[key.Value] {
			return errorAt(key, field, "appears twice")
		}
		seen[key.Value] = true
		if err := visit(field, key, pair[1]); err != nil {
			return err
		}
	}
	return nil
}

func decodeField(field string, key, value *yaml.Node, into reflect.Value) error {
	var names []string
	for _, member := range reflect.VisibleFields(into.Type()) {
		name, _, _ := strings.Cut(member.Tag.Get("json"), ",")
		if name == "" {
			continue
		}
		if name == key.Value {
			return decode(field, value, into.FieldByIndex(member.Index))
		}
		names = append(names, name)
	}
	written := strings.ToLower(key.Value)
	nearest := slices.MinFunc(names, func(a, b string) int {
		return cmp.Compare(levenshtein.ComputeDistance(written, a), levenshtein.ComputeDistance(written, b))
	})
	return errorAt(key, field, "unknown setting; the nearest known name is %q", nearest)
}

func decodeMap(field string, node *yaml.Node, into reflect.Value) error {
	// The map may be shared with the profile that this one extends.
	merged := reflect.MakeMap(into.Type())
	for key, value := range into.Seq2() {
		merged.SetMapIndex(key, value)
	}
	into.Set(merged)
	return eachEntry(field, node, func(field string, key, value *yaml.Node) error {
		if isNull(followAlias(value)) && !strings.Contains(key.Value, "=") {
			return nil
		}
		entry := reflect.New(into.Type().Elem()).Elem()
		err := decode(field, value, entry)
		merged.SetMapIndex(reflect.ValueOf(key.Value), entry)
		return err
	})
}

func decodeList(field string, node *yaml.Node, into reflect.Value) error {
	if node.Kind != yaml.SequenceNode {
		return errorAt(node, field, "must be a list, such as [a, b]")
	}
	into.Set(reflect.MakeSlice(into.Type(), len(node.Content), len(node.Content)))
	for i, item := range node.Content {
		itemField := fmt.Sprintf("%s[%d]", field, i)
		if isNull(followAlias(item)) {
			return errorAt(item, itemField, "is empty")
		}
		if err := decode(itemField, item, into.Index(i)); err != nil {
			return err
		}
	}
	return nil
}

func decodeScalar(field string, node *yaml.Node, into reflect.Value) error {
	switch into.Kind() {
	case reflect.String:
		if node.Kind != yaml.ScalarNode {
			return errorAt(node, field, "must be text; put it in quotes if it starts with a bracket")
		}
		into.SetString(node.Value)
	case reflect.Bool:
		if node.Decode(into.Addr().Interface()) != nil {
			return errorAt(node, field, "must be true or false")
		}
	default:
		// YAML would read 0256 as octal.
		number, err := strconv.ParseFloat(node.Value, 64)
		if err != nil || !(number > 0 && number < 1<<53) {
			return errorAt(node, field, "must be a number above 0, with no unit, not %.24q", node.Value)
		}
		if into.CanFloat() {
			into.SetFloat(number)
		} else if into.SetInt(int64(number)); number != math.Trunc(number) {
			return errorAt(node, field, "must be a whole number, not %s", node.Value)
		}
	}
	return nil
}

func followAlias(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}

func isNull(node *yaml.Node) bool { return node.IsZero() || node.ShortTag() == "!!null" }

func errorAt(node *yaml.Node, field, format string, args ...any) error {
	return fmt.Errorf("line %d: %s: %s", node.Line, cmp.Or(field, "the file"), fmt.Sprintf(format, args...))
}
