package api

import (
	"cmp"
	"net/http"
	"reflect"
	"regexp"
	"strconv"
	"strings"

	"github.com/danielgtaylor/huma/v2"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/web"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/queues/admin"
)

// anyMethod stands in the pattern of a route that claims its requests, whatever their method.
const anyMethod = "ANY"

var pathParameter = regexp.MustCompile(`\{(\w+)\}`)

// WithDescription adds the route /openapi.json, which describes all the routes from their Go types.
func WithDescription(routes []web.Route, version string) []web.Route {
	routes = append(routes, web.Route{
		Pattern: "GET /openapi.json", Name: "describe", Summary: "This description", Replies: map[int]any{200: map[string]any{}},
		Handle: func(c *web.Call) error { return c.Reply(http.StatusOK, describe(routes, version)) },
	})
	return routes
}

func describe(routes []web.Route, version string) *huma.OpenAPI {
	schemas := huma.NewMapRegistry("#/components/schemas/", huma.DefaultSchemaNamer)
	schemas.RegisterTypeAlias(reflect.TypeFor[jobs.Command](), reflect.TypeFor[commandSchema]())
	schemas.RegisterTypeAlias(reflect.TypeFor[jobs.Status](), reflect.TypeFor[statusSchema]())
	schemas.RegisterTypeAlias(reflect.TypeFor[jobs.Kind](), reflect.TypeFor[kindSchema]())
	schemas.RegisterTypeAlias(reflect.TypeFor[jobs.CheckMode](), reflect.TypeFor[checkModeSchema]())
	schemas.RegisterTypeAlias(reflect.TypeFor[admin.Setting[int]](), reflect.TypeFor[*int]())
	schemas.RegisterTypeAlias(reflect.TypeFor[admin.Setting[int64]](), reflect.TypeFor[*int64]())
	schemas.RegisterTypeAlias(reflect.TypeFor[admin.Setting[[]string]](), reflect.TypeFor[[]string]())
	for _, request := range []any{jobs.Job{}, jobs.Sandbox{}, jobs.Process{}, NewQueue{}, admin.Change{}} {
		schemas.Schema(reflect.TypeOf(request), true, "")
	}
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
		if path, every := strings.CutPrefix(route.Pattern, anyMethod); every && !route.Unlisted {
			for _, method := range []string{"get", "post", "put", "patch", "delete"} {
				one := route
				one.Pattern, one.Name, one.Query = strings.ToUpper(method)+path, method+route.Name, queueOnly
				description.AddOperation(describeRoute(one, schemas))
			}
		} else if !route.Unlisted {
			description.AddOperation(describeRoute(route, schemas))
		}
	}
	// Only requests refuse unknown fields. Replies may gain some.
	for name, schema := range schemas.Map() {
		schema.AdditionalProperties = !strict[name]
	}
	return description
}

func describeRoute(r web.Route, schemas huma.Registry) *huma.Operation {
	schemaOf := func(value any) *huma.Schema { return schemas.Schema(reflect.TypeOf(value), true, "") }
	content := func(value any) map[string]*huma.MediaType {
		switch value := value.(type) {
		case nil:
			return nil
		case SandboxFrame:
			return map[string]*huma.MediaType{linesType: {Schema: schemaOf(value)}}
		case web.MediaType:
			return map[string]*huma.MediaType{string(value): {}}
		case jobs.Frame:
			return map[string]*huma.MediaType{web.EventStreamType: {Schema: schemaOf(value)}}
		case web.Problem:
			return map[string]*huma.MediaType{web.ProblemType: {Schema: schemaOf(value)}}
		}
		return map[string]*huma.MediaType{"application/json": {Schema: schemaOf(value)}}
	}
	method, path, _ := strings.Cut(r.Pattern, " ")
	operation := &huma.Operation{
		OperationID: r.Name, Method: method, Path: strings.ReplaceAll(path, "...", ""), Summary: r.Summary,
		Responses: map[string]*huma.Response{"default": {Description: "A refusal or a fault", Content: content(web.Problem{})}},
	}
	if r.Audience != web.Everyone {
		operation.Security = []map[string][]string{{"token": {}}}
	}
	for _, match := range pathParameter.FindAllStringSubmatch(operation.Path, -1) {
		operation.Parameters = append(operation.Parameters, &huma.Param{Name: match[1], In: "path", Required: true, Schema: schemaOf("")})
	}
	for _, p := range r.Query {
		operation.Parameters = append(operation.Parameters, &huma.Param{Name: p.Name, In: "query", Description: p.Doc, Schema: schemaOf(p.Type)})
	}
	if r.Body != nil {
		operation.RequestBody = &huma.RequestBody{Required: !r.OptionalBody, Content: content(r.Body)}
	}
	for status, reply := range r.Replies {
		operation.Responses[strconv.Itoa(status)] = &huma.Response{Description: http.StatusText(status), Content: content(reply)}
	}
	return operation
}

// These types give the schemas of types whose JSON cannot be told from their Go form.
type (
	commandSchema   struct{}
	statusSchema    struct{}
	kindSchema      struct{}
	checkModeSchema struct{}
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

func (checkModeSchema) Schema(huma.Registry) *huma.Schema {
	return enumeration(jobs.CheckLines, jobs.CheckTokens, jobs.CheckExact)
}

func enumeration[T ~string](values ...T) *huma.Schema {
	schema := &huma.Schema{Type: huma.TypeString}
	for _, value := range values {
		schema.Enum = append(schema.Enum, string(value))
	}
	return schema
}
