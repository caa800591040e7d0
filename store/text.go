package store

import (
	"bytes"
	"encoding/json"
	"strings"
)

// cleanText makes any string fit a text column, which takes neither NUL nor invalid UTF-8.
func cleanText(text string) string {
	return strings.ReplaceAll(strings.ToValidUTF8(text, "\ufffd"), "\x00", "\ufffd")
}

func cleanAll[T ~string](texts []T) []string {
	clean := make([]string, len(texts))
	for i, text := range texts {
		clean[i] = cleanText(string(text))
	}
	return clean
}

// cleanJSON encodes a value for a jsonb column, which refuses the escape of NUL.
func cleanJSON(value any) ([]byte, error) {
	data, err := json.Marshal(value)
	if err != nil {
		return nil, err
	}
	for i := 0; i < len(data); i++ {
		if data[i] != '\\' {
			continue
		}
		if bytes.HasPrefix(data[i:], []byte(`\u0000`)) {
			copy(data[i:], `\ufffd`)
		}
		// The escaped character may itself be a backslash.
		i++
	}
	return data, nil
}

func cleanLabels(labels map[string]string) ([]byte, error) {
	if len(labels) == 0 {
		return []byte("{}"), nil
	}
	return cleanJSON(labels)
}
