package strictjson

import (
	"maps"
	"math"
	"reflect"
	"slices"
	"strings"
	"sync"

	"github.com/agnivade/levenshtein"
)

// fieldIndexes maps the JSON names of a struct's fields to their places in it.
func fieldIndexes(shape reflect.Type) map[string]int {
	if known, ok := indexed.Load(shape); ok {
		return known.(map[string]int)
	}
	indexes := map[string]int{}
	for i := range shape.NumField() {
		name, _, _ := strings.Cut(shape.Field(i).Tag.Get("json"), ",")
		indexes[name] = i
	}
	indexed.Store(shape, indexes)
	return indexes
}

var indexed sync.Map

// usualNames are what other services call our fields, where spelling would not find them.
var usualNames = map[string]string{
	"args": "command", "argv": "command", "cmd": "command", "run": "command",
	"source": "code", "script": "code", "input": "stdin", "tags": "labels", "metadata": "labels",
	"name": "path", "filename": "path", "data": "content", "text": "content", "hosts": "allow",
	"output": "expect", "stdout": "expect", "answer": "expect", "expected_output": "expect", "cases": "tests", "test_cases": "tests",
}

// nearestField finds the known name most like key. A limit outside its object is found too.
func nearestField(shape reflect.Type, key string) string {
	known := fieldIndexes(shape)
	key = strings.ToLower(key[:min(len(key), 64)])
	if _, ok := known[usualNames[key]]; ok {
		return usualNames[key]
	}
	names := slices.Sorted(maps.Keys(known))
	if index, ok := known["limits"]; ok {
		for _, limit := range slices.Sorted(maps.Keys(fieldIndexes(shape.Field(index).Type))) {
			names = append(names, "limits."+limit)
		}
	}
	nearest, least := "", math.MaxFloat64
	for _, name := range names {
		own := strings.TrimPrefix(name, "limits.")
		distance := float64(levenshtein.ComputeDistance(key, own))
		if min(len(key), len(own)) >= 3 && (strings.HasPrefix(own, key) || strings.HasPrefix(key, own)) {
			distance /= 3 // "lang" is nearer to "language" than to "kind".
		}
		if distance < least {
			nearest, least = name, distance
		}
	}
	return nearest
}
