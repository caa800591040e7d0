package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

const lampAPI = `
paths:
  /lamps/{id}:
    put:
      parameters: [{in: path}, {in: body, schema: {$ref: "#/definitions/Lamp"}}]
      responses: {204: {}}
definitions:
  Lamp:
    type: object
    required: [watts]
    properties:
      watts: {type: integer, minimum: 1, maximum: 100}
      lit: {type: boolean}
      colour: {type: string, enum: [red]}
`

func TestEachKindOfDisagreementIsFound(t *testing.T) {
	paths := []string{filepath.Join(t.TempDir(), "api"), filepath.Join(t.TempDir(), "requests")}
	for _, c := range []struct{ method, path, body, want string }{
		{"PUT", "/lamps/a", `{"watts": 60, "lit": true, "colour": "red"}`, "<nil>"},
		{"PUT", "/lamp", `{"watts": 60}`, "no such route"},
		{"POST", "/lamps/a", `{"watts": 60}`, "no such method"},
		{"PUT", "/lamps/a", `{}`, "lacks watts"},
		{"PUT", "/lamps/a", `{"watts": 0}`, "watts may not be 0"},
		{"PUT", "/lamps/a", `{"watts": 101}`, "watts may not be 101"},
		{"PUT", "/lamps/a", `{"watts": 60, "lit": "yes"}`, "lit may not be yes"},
		{"PUT", "/lamps/a", `{"watts": 60, "colour": "blue"}`, "colour may not be blue"},
		{"PUT", "/lamps/a", `{"watts": 60, "volts": 5}`, "no field volts"},
	} {
		requests := fmt.Appendf(nil, `[{"method": %q, "path": %q, "body": %s}]`, c.method, c.path, c.body)
		if err := errors.Join(os.WriteFile(paths[0], []byte(lampAPI), 0o600), os.WriteFile(paths[1], requests, 0o600)); err != nil {
			t.Fatal(err)
		}
		if got := fmt.Sprint(run(paths)); !strings.Contains(got, c.want) {
			t.Errorf("%s: got %s, want %s", requests, got, c.want)
		}
	}
}
