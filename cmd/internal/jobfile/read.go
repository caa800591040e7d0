package jobfile

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"

	"github.com/sandpit-run/sandpit/jobs"
)

// Read gives the text of the one job in a file, or a reader if there are several. A file that does
// not start with a whole job counts as one broken job, so that its fault can be placed.
func Read(source io.Reader) (only []byte, several *Reader, err error) {
	text, err := io.ReadAll(io.LimitReader(source, jobs.MaxJSONBytes+1))
	if err != nil {
		return nil, nil, err
	}
	reader := NewReader(bytes.NewReader(text))
	if first, err := reader.Next(); err == nil && json.Valid(first.Text) && first.Text[0] == '{' {
		second, err := reader.Next()
		if errors.Is(err, io.EOF) {
			return first.Text, nil, nil
		}
		if len(second.Text) > len("}") {
			return nil, NewReader(io.MultiReader(bytes.NewReader(text), source)), nil
		}
	}
	return text, nil, nil
}
