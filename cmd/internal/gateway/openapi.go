package gateway

import (
	"cmp"
	"net/http"
	"reflect"
	"regexp"
	"strconv"
	"strings"

	"github.com/danielgtaylor/huma/v2"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
)

var pathParameter = regexp.MustCompile(`\{(\w+)\}`)

// describe makes the OpenAPI description from the routes and their Go types.
func describe(routes []route, version string) *huma.OpenAPI {
	schemas := huma.NewMapRegistry("#/components/schemas/", huma.DefaultSchemaNamer)
	schemas.RegisterTypeAlias(reflect.TypeFor[jobs.Command](), reflect.TypeFor[commandSchema]())
	schemas.RegisterTypeAlias(reflect.TypeFor[jobs.Status](), reflect.TypeFor[statusSchema]())
	schemas.RegisterTypeAlias(reflect.TypeFor[jobs.Kind](), reflect.TypeFor[kindSchema]())
	schemas.Schema(reflect.TypeFor[jobs.Job](), true, "")
	strict := map[string]bool{}
	for name := range schemas.Map() {
		strict[name] = true
	}
	description := &huma.OpenAPI{
		OpenAPI: "3.1.0",
		Info:    &huma.Info{Title: "Sandpit", Version: cmp.Or(version, "dev"), Description: "Runs untrusted code in sandboxes."},
		Components: &huma.Components{
			Schemas:         schemas,
			SecuritySchemes: map[string]*huma.SecurityScheme{"token": {Type: "http", Scheme: "bearer"}},
		},
	}
	for _, route := range routes {
		description.AddOperation(route.operation(schemas))
	}
	// Only a job refuses unknown fields. Answers may gain some.
	for name, schema := range schemas.Map() {
		schema.AdditionalProperties = !strict[name]
	}
	for _, name := range []string{"compile_result", "run_result"} {
		steps := schemas.Map()["RunCodeResponse"].Properties
		steps[name] = &huma.Schema{OneOf: []*huma.Schema{steps[name], {Type: "null"}}}
	}
	return description
}

func (r route) operation(schemas huma.Registry) *huma.Operation {
	schemaOf := func(value any) *huma.Schema { return schemas.Schema(reflect.TypeOf(value), true, "") }
	content := func(value any) map[string]*huma.MediaType {
		switch value := value.(type) {
		case mediaType:
			return map[string]*huma.MediaType{string(value): {}}
		case jobs.Frame:
			return map[string]*huma.MediaType{eventStreamType: {Schema: schemaOf(value)}}
		case Problem:
			return map[string]*huma.MediaType{problemType: {Schema: schemaOf(value)}}
		}
		return map[string]*huma.MediaType{"application/json": {Schema: schemaOf(value)}}
	}
	operation := &huma.Operation{
		OperationID: r.name, Method: r.method, Path: strings.ReplaceAll(r.path, "...", ""), Summary: r.summary,
		Responses: map[string]*huma.Response{"default": {Description: "A refusal or a fault", Content: content(Problem{})}},
	}
	if r.audience != everyone {
		operation.Security = []map[string][]string{{"token": {}}}
	}
	for _, match := range pathParameter.FindAllStringSubmatch(operation.Path, -1) {
		operation.Parameters = append(operation.Parameters, &huma.Param{Name: match[1], In: "path", Required: true, Schema: schemaOf("")})
	}
	for _, p := range r.query {
		operation.Parameters = append(operation.Parameters, &huma.Param{Name: p.name, In: "query", Description: p.doc, Schema: schemaOf(p.kind)})
	}
	if r.body != nil {
		operation.RequestBody = &huma.RequestBody{Required: true, Content: content(r.body)}
	}
	for status, reply := range r.replies {
		operation.Responses[strconv.Itoa(status)] = &huma.Response{Description: http.StatusText(status), Content: content(reply)}
	}
	return operation
}

// These stand in for types whose JSON cannot be told from their Go form.
type (
	commandSchema struct{}
	statusSchema  struct{}
	kindSchema    struct{}
)

func (commandSchema) Schema(huma.Registry) *huma.Schema {
	return &huma.Schema{OneOf: []*huma.Schema{
		{Type: huma.TypeString, Description: "A line for the shell."},
		{Type: huma.TypeArray, Items: &huma.Schema{Type: huma.TypeString}, Description: "A program and its arguments."},
	}}
}

func (statusSchema) Schema(huma.Registry) *huma.Schema { return enumeration(store.Statuses...) }
func (kindSchema) Schema(huma.Registry) *huma.Schema {
	return enumeration(jobs.KindBuild, jobs.KindRun)
}

func enumeration[T ~string](values ...T) *huma.Schema {
	schema := &huma.Schema{Type: huma.TypeString}
	for _, value := range values {
		schema.Enum = append(schema.Enum, string(value))
	}
	return schema
}
