// Apicheck holds the requests that the Firecracker driver's tests pin against Firecracker's own
// API description, which is no part of this repository:
//
//	go run ./runtimes/microvm/internal/monitor/apicheck firecracker.yaml runtimes/microvm/internal/monitor/testdata/firecracker-requests.json
package main

import (
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

type request struct {
	Method, Path string
	Body         any
}

// description is the part of Swagger 2.0 that Firecracker's request bodies use.
type description struct {
	Info        struct{ Version string }
	Paths       map[string]map[string]operation
	Definitions map[string]schema
}

type operation struct {
	Parameters []struct {
		In     string
		Schema schema
	}
	Responses map[string]any
}

type schema struct {
	Ref              string `yaml:"$ref"`
	Type             string
	Required         []string
	Properties       map[string]schema
	Enum             []any
	Minimum, Maximum *int
}

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(paths []string) error {
	if len(paths) != 2 {
		return errors.New("usage: apicheck DESCRIPTION.yaml REQUESTS.json")
	}
	var api description
	var requests []request
	for i, into := range []any{&api, &requests} {
		text, err := os.ReadFile(paths[i])
		if err == nil {
			err = yaml.Unmarshal(text, into)
		}
		if err != nil {
			return fmt.Errorf("read %s: %w", paths[i], err)
		}
	}
	if len(requests) == 0 {
		return fmt.Errorf("%s holds no requests", paths[1])
	}
	for _, request := range requests {
		if err := api.check(request); err != nil {
			return fmt.Errorf("%s %s: %w", request.Method, request.Path, err)
		}
	}
	fmt.Printf("%d requests agree with version %s of the API\n", len(requests), api.Info.Version)
	return nil
}

func (d description) check(request request) error {
	for route, operations := range d.Paths {
		prefix, _, hasParameter := strings.Cut(route, "/{")
		if route != request.Path && (!hasParameter || prefix != path.Dir(request.Path)) {
			continue
		}
		operation := operations[strings.ToLower(request.Method)]
		if _, described := operation.Responses["204"]; !described {
			return errors.New("the route has no such method that answers 204, which the driver takes for success")
		}
		for _, parameter := range operation.Parameters {
			if parameter.In == "body" {
				return d.match("body", request.Body, parameter.Schema)
			}
		}
		return errors.New("the route takes no body")
	}
	return errors.New("there is no such route")
}

// match refuses unknown fields, as Firecracker does.
func (d description) match(name string, value any, want schema) error {
	if want.Ref != "" {
		want = d.Definitions[path.Base(want.Ref)]
	}
	var fits bool
	switch value := value.(type) {
	case string:
		fits = want.Type == "string"
	case bool:
		fits = want.Type == "boolean"
	case int:
		fits = want.Type == "integer" && (want.Minimum == nil || value >= *want.Minimum) && (want.Maximum == nil || value <= *want.Maximum)
	case map[string]any:
		if want.Type == "object" {
			return d.matchFields(name, value, want)
		}
	}
	if !fits || (want.Enum != nil && !slices.Contains(want.Enum, value)) {
		return fmt.Errorf("%s may not be %v", name, value)
	}
	return nil
}

func (d description) matchFields(name string, fields map[string]any, want schema) error {
	for _, field := range want.Required {
		if _, present := fields[field]; !present {
			return fmt.Errorf("%s lacks %s", name, field)
		}
	}
	for field, value := range fields {
		property, known := want.Properties[field]
		if !known {
			return fmt.Errorf("%s has no field %s", name, field)
		}
		if err := d.match(field, value, property); err != nil {
			return err
		}
	}
	return nil
}
